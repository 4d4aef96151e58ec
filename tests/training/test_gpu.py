"""Jobs on a GPU, with no download and no Slurm."""

import pytest
import torch

import architectures
import tiny
from gpus import NEEDS_CUDA, losses
from support import events_of, write_jsonl

pytestmark = NEEDS_CUDA

TOLERANCES = {"fp32": 1e-3, "bf16": 3e-2, "fp16": 1e-2}
SHORT = ("train.dropout=0", "train.max_steps=3", "train.logging_steps=1", "data.valid_max=4")


def distilling(kind):
    """A new classifier's head would be drawn by the device's own generator, so that student is cut from its teacher."""
    student = "job.student_layers=2" if kind == "bert" else f"job.student={{{kind}}}"
    return "job=distill", f"job.teacher={{{kind}-teacher}}", student, *SHORT


def test_the_main_job_completes_with_no_network(retorta, models):
    retorta.environment |= {"HF_HUB_OFFLINE": "1"}
    retorta.environment.pop("USE_HUB_KERNELS", None)
    words = f"job.teacher={models['llama-teacher']}", f"job.student={models['llama']}", "train.max_steps=8"
    retorta(
        "job=distill",
        *words,
        "device=cuda",
        "train.lr=3e-3",
        "train.samples=1",
        "data.valid_max=4",
        "generate.max_new_tokens=4",
        "job.alpha=0.5",
        "name=a",
    )
    metrics = retorta.status("a")["metrics"]
    assert metrics["valid_loss"] < metrics["valid_loss_before"]
    assert retorta.events("a", "model")[0]["packed"]
    assert "would not repay" in retorta.events("a", "compile")[0]["reason"]
    assert "valid_rouge_l" in metrics
    assert all(
        {"answers", "teacher"} & set(event) for event in retorta.events("a", "warning")
    )  # as tiny models deserve
    assert "Warning" not in retorta("logs", "a").stdout


@pytest.mark.parametrize(
    ("kind", "precision"),
    [(kind, precision) for kind in ("gpt2", "llama", "t5", "bert") for precision in TOLERANCES
     if (kind, precision) != ("t5", "fp16")],
)  # fmt: skip
def test_distillation_follows_the_cpus_curve(train, kind, precision):
    on_gpu = train(*distilling(kind), "device=cuda", f"train.precision={precision}")
    assert events_of(on_gpu, "model")[0]["packed"]
    assert len(losses(on_gpu)) == 3
    assert losses(on_gpu) == pytest.approx(losses(train(*distilling(kind))), rel=TOLERANCES[precision])


@pytest.mark.parametrize(
    ("kind", "method"),
    [("llama", "train.lora_rank=4"), ("llama", "train.quantize=8bit train.lora_rank=4 train.precision=fp16"),
     ("gpt2", "train.quantize=8bit train.lora_rank=4"), ("t5", "train.quantize=4bit train.lora_rank=4"),
     ("llama", "train.quantize=4bit train.lora_rank=4 train.gradient_checkpointing=true"),
     ("bert", "job.teacher_quantize=8bit train.lora_rank=4"), ("gpt2", "train.optimizer=adamw_8bit"),
     ("llama", "refit.mode=always refit.new_tokens=37")],
)  # fmt: skip
def test_each_method_follows_the_cpus_curve_through_a_stop(train, caplog, monkeypatch, kind, method):
    monkeypatch.setattr("retorta_ml.stages.reporting._NEW_TOKENS", 4)
    words = *distilling(kind), *method.split(), "train.samples=1"
    train(*words, "device=cuda", stop_at=2)
    on_gpu, on_cpu = train(*words, "device=cuda"), train(*words)
    assert events_of(on_gpu, "model")[0]["packed"]
    assert losses(on_gpu) == pytest.approx(losses(on_cpu), rel=TOLERANCES["bf16"])
    assert not events_of(on_gpu, "warning")
    assert not [record for record in caplog.records if record.name.startswith("bitsandbytes")]


@pytest.mark.parametrize("words", ["job.on_policy=1", "job.teacher={foreign}", "job.teacher={foreign} job.on_policy=1"])
def test_on_policy_steps_and_another_tokenizer_follow_the_cpus_curve(train, words):
    words = *distilling("gpt2"), *words.split(), "train.precision=fp32", "train.batch_size=3"
    assert losses(train(*words, "device=cuda")) == pytest.approx(losses(train(*words)), rel=TOLERANCES["fp32"])


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_preferences_follow_the_cpus_curve(train, tmp_path, precision):
    rows = [{"prompt": row["prompt"], "chosen": row["response"], "rejected": "Não."} for row in tiny.sample_rows()]
    words = "job=dpo", "job.model={llama}", f"data.train={write_jsonl(tmp_path / 'pairs.jsonl', rows)}", *SHORT
    on_gpu = train(*words, "device=cuda", f"train.precision={precision}")
    assert losses(on_gpu) == pytest.approx(losses(train(*words)), rel=TOLERANCES[precision])


@pytest.mark.parametrize("kind", ["mixtral", "mamba", "gemma3"])
def test_other_architectures_follow_the_cpus_curve(train, tmp_path, kind):
    for part in (architectures.build(kind), tiny.make_tokenizer()):
        part.save_pretrained(tmp_path / kind)
    words = "job=finetune", f"job.model={tmp_path / kind}", *SHORT, "train.batch_size=2", "train.micro_batch=1"
    words += ("data.max_length=24",)
    assert losses(train(*words, "device=cuda")) == pytest.approx(losses(train(*words)), rel=TOLERANCES["bf16"])


def test_a_padded_vocabulary_is_saved_at_its_true_size(train):
    from safetensors.torch import load_file

    run = train("job=finetune", "job.model={gpt2}", *SHORT, "device=cuda", "refit.mode=always", "refit.new_tokens=37")
    assert load_file(run / "model/model.safetensors")["transformer.wte.weight"].shape == (437, 32)


@pytest.mark.parametrize(
    ("words", "result"),
    [
        ("job=generate data.unlabeled=a.jsonl generate.max_new_tokens=4 eval.examples=null", "predictions.jsonl"),
        ("job=refit refit.mode=always", "model/tokenizer.json"),
    ],
)
def test_answers_and_a_refit_are_as_on_the_cpu(train, tmp_path, words, result):
    write_jsonl(tmp_path / "a.jsonl", tiny.sample_rows()[:8])
    words = *words.split(), "job.model={llama}", "train.precision=fp32"
    on_gpu, on_cpu = (train(*words, f"device={device}", f"name={device}") / result for device in ("cuda", "cpu"))
    assert on_gpu.read_text() == on_cpu.read_text()


def test_an_adapter_from_a_gpu_is_exported_on_either_device(train, tmp_path):
    run = train("job=finetune", "job.model={llama}", *SHORT, "device=cuda", "train.lora_rank=2")
    for device in ("cuda", "cpu"):
        train("job=export", f"job.model=run:{run}", "job.format=gguf", f"job.to={device}.gguf", f"device={device}")
        assert (tmp_path / f"{device}.gguf").read_bytes().startswith(b"GGUF")


def test_a_checkpoint_holds_up_no_step_while_it_is_written(train):
    run = train("job=finetune", "job.model={gpt2}", *SHORT, "device=cuda", "train.save_steps=1")
    assert [(event["step"], event["in_background"]) for event in events_of(run, "checkpoint")] == [
        (step, True) for step in (1, 2, 3)
    ]


def test_8_bit_weights_keep_no_activations_under_gradient_checkpointing(tmp_path):
    import transformers

    from retorta_ml.models.quantization import prepare_quantized_layers, quantization_config

    def kept_bytes(quantize):
        config = quantization_config(quantize, torch.bfloat16, "causal")
        load = transformers.AutoModel.from_pretrained
        model = load(tmp_path, dtype=torch.bfloat16, device_map={"": "cuda"}, quantization_config=config).train()
        prepare_quantized_layers(model.requires_grad_(False))
        model.activation_checkpointing_enable({"use_reentrant": False})
        inputs = torch.ones(8, 64, 32, dtype=torch.bfloat16, device="cuda", requires_grad=True)
        model(inputs_embeds=inputs, use_cache=False)  # for cuBLAS's workspace
        before = torch.cuda.memory_allocated()
        _output = model(inputs_embeds=inputs, use_cache=False)
        return torch.cuda.memory_allocated() - before

    tiny.make_model("llama").save_pretrained(tmp_path)
    assert 0 < kept_bytes("8bit") <= kept_bytes("none")


def test_a_job_with_shards_keeps_to_its_part_of_the_card(retorta, models):
    shards = "cluster.gpu_flag=shard", "cluster.shards=1", "cluster.shards_per_gpu=4"
    words = f"job.model={models['llama']}", "device=cuda", "eval.examples=0", "train.samples=0", "refit.mode=never"
    retorta("job=finetune", *words, *SHORT, *shards, "name=a")
    step, quarter = retorta.events("a", "step")[-1], torch.cuda.mem_get_info()[1] / 4
    assert quarter - 2**30 <= step["gpu_limit_bytes"] < quarter
    assert step["gpu_peak_bytes"] < step["gpu_limit_bytes"]
