"""Whole jobs on tiny models: what they record, and that their results load and have learned."""

import json
import math
import sys

import pytest
import torch
import transformers
from sklearn.metrics import accuracy_score, f1_score

import tiny
from launcher.errors import JobError, RequestError
from support import events_of, write_jsonl

pytestmark = pytest.mark.slow

GPT2 = ("job=finetune", "job.model={gpt2}")
DISTILL = ("job=distill", "job.teacher={gpt2-teacher}", "job.student={gpt2}")


def metrics(run):
    return json.loads((run / "metrics.json").read_text())


def losses(run):
    return [event["loss"] for event in events_of(run, "step")]


def plain_loss(run, rows):
    """Of the saved causal model on the answers, as transformers computes it."""
    model = transformers.AutoModelForCausalLM.from_pretrained(run / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model")
    total = count = 0
    for row in rows:
        prompt, answer = tokenizer.encode(row["prompt"] + "\n"), [*tokenizer.encode(row["response"]), 1]
        labels = torch.tensor([[-100] * len(prompt) + answer])
        total += model(torch.tensor([prompt + answer]), labels=labels).loss.item() * len(answer)
        count += len(answer)
    return total / count


@pytest.fixture
def test_split(tmp_path):
    rows = tiny.sample_rows()
    train, test = write_jsonl(tmp_path / "a.jsonl", rows[8:]), write_jsonl(tmp_path / "b.jsonl", rows[:8])
    return f"data.train={train}", f"data.test={test}"


def test_distillation_goes_through_its_stages_in_order(train, test_split, capsys):
    run = train(*DISTILL, *test_split, "train.samples=2", "train.max_steps=12", "train.eval_steps=5")
    names = [event["event"] for event in events_of(run)]
    stages = [
        "gpu_check",
        "memory_tuning",
        "refit_skipped",
        "eval",
        "step",
        "checkpoint",
        "sample",
        "model_saved",
    ]
    assert sorted(stages, key=names.index) == stages
    assert all(f"  {stage} " in (run / "logs/run.log").read_text() for stage in stages)
    evaluated = [(event["split"], event["step"]) for event in events_of(run, "eval")]
    assert evaluated == [("valid", 0), ("valid", 5), ("valid", 10), ("valid", 12), ("test", 12)]
    figures = metrics(run)
    assert figures["valid_loss"] < figures["valid_loss_before"]
    assert figures["test_perplexity"] == pytest.approx(math.exp(figures["test_loss"]))
    assert figures["parameters"] < figures["teacher_parameters"]
    assert {"valid_kl", "valid_agreement"} <= set(figures)


@pytest.mark.parametrize(
    "words",
    [
        GPT2,
        (*GPT2, "train.lora_rank=4"),
        (*GPT2, "refit.mode=always"),
        (*DISTILL, "refit.mode=always"),
        ("job=distill", "job.teacher={gpt2-teacher}", "job.student_layers=2"),
        ("job=distill", "job.teacher={gpt2-teacher}", "job.student_layers=2", "train.lora_rank=4"),
    ],
    ids=lambda words: " ".join(words[1:]),
)
def test_from_pretrained_loads_the_model_that_was_evaluated(train, test_split, words):
    run = train(*words, *test_split, "train.samples=1")
    assert plain_loss(run, tiny.sample_rows()[:8]) == pytest.approx(metrics(run)["test_loss"], rel=1e-5)
    assert bool(events_of(run, "refit_done")) == ("refit.mode=always" in words)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5"])
def test_a_model_learns_its_answer_and_to_stop(train, tmp_path, kind):
    data = write_jsonl(tmp_path / "d.jsonl", [{"prompt": f"Item {n}?", "response": "não há"} for n in range(40)])
    words = f"data.train={data}", "train.max_steps=60", "train.lr=1e-2", "train.samples=2", "train.dropout=0"
    run = train("job=finetune", f"job.model={{{kind}}}", *words)
    assert [event["answer"] for event in events_of(run, "sample")] == ["não há", "não há"]


@pytest.mark.parametrize("rank", [0, 4])
def test_a_classifier_reports_what_scikit_learn_would_and_can_teach(train, tmp_path, rank):
    rows = tiny.labelled_rows()[:31]
    test = f"data.test={write_jsonl(tmp_path / 't.jsonl', rows)}"
    run = train("job=finetune", "job.model={bert}", test, "train.max_steps=30", f"train.lora_rank={rank}")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(run / "model").eval()
    inputs = transformers.AutoTokenizer.from_pretrained(run / "model")(
        [r["text"] for r in rows], padding=True, return_tensors="pt"
    )
    predicted = [model.config.id2label[index.item()] for index in model(**inputs).logits.argmax(-1)]
    expected = [row["label"] for row in rows]
    assert metrics(run)["test_accuracy"] == pytest.approx(accuracy_score(expected, predicted))
    assert metrics(run)["test_macro_f1"] == pytest.approx(f1_score(expected, predicted, average="macro"))
    student = train("job=distill", f"job.teacher={run}/model", "job.student={bert}", "train.max_steps=20")
    assert 0 <= metrics(student)["valid_agreement"] <= 1


def test_an_adapter_over_16_bit_weights_is_kept_beside_its_altered_base_and_can_be_trained_on(train, test_split):
    cut = "job=distill", "job.teacher={gpt2-teacher}", "job.student_layers=2", "train.lr=3e-2"
    first = train(*cut, *test_split, "train.lora_rank=4", "train.precision=bf16")
    assert {"adapter_model.safetensors", "model.safetensors"} <= {path.name for path in first.glob("model/*")}
    assert plain_loss(first, tiny.sample_rows()[:8]) == pytest.approx(metrics(first)["test_loss"], rel=5e-3)
    second = train("job=finetune", f"job.model={first}/model", *test_split)
    assert metrics(second)["valid_loss_before"] == pytest.approx(metrics(first)["valid_loss"], rel=5e-3)
    assert metrics(first)["valid_loss"] < 0.99 * metrics(first)["valid_loss_before"]


def test_the_saved_model_stops_where_its_template_ends_a_turn(train, tmp_path):
    tiny.make_model("llama", eos_token_id=0).save_pretrained(tmp_path / "base")
    tokenizer = tiny.make_tokenizer(chat_template=tiny.CHAT_TEMPLATE)
    tokenizer.eos_token = "<pad>"
    tokenizer.save_pretrained(tmp_path / "base")
    run = train("job=finetune", "job.model=base")
    assert transformers.GenerationConfig.from_pretrained(run / "model").eos_token_id == [0, 1]


def test_a_constant_in_all_logits_does_not_drown_them_in_16_bits(train):
    model = tiny.make_model("llama")
    model.lm_head.weight.data = 20 * model.lm_head.weight.data + 300
    model.save_pretrained("shifted")
    tiny.make_tokenizer().save_pretrained("shifted")
    exact, half = (
        metrics(train("job=finetune", "job.model=shifted", "train.max_steps=1", f"train.precision={precision}"))
        for precision in ("fp32", "bf16")
    )
    assert half["valid_loss_before"] == pytest.approx(exact["valid_loss_before"], rel=5e-3)


def test_an_untrained_encoder_cannot_teach(train):
    with pytest.raises(RequestError, match="job=finetune on it first"):
        train("job=distill", "job.teacher={bert}", "job.student={bert}")


@pytest.mark.parametrize("kind", ["t5-teacher", "bert-teacher", "llama"])
def test_a_student_is_cut_from_any_family(train, kind):
    run = train("job=distill", f"job.teacher={{{kind}}}", "job.student_layers=1", "train.samples=1")
    loaded = transformers.AutoModel.from_pretrained(run / "model", output_loading_info=True)
    assert loaded[0].config.num_hidden_layers == 1
    assert not loaded[1]["missing_keys"]
    assert metrics(run)["parameters"] < metrics(run)["teacher_parameters"]


def test_a_student_that_equals_its_lora_teacher_starts_at_no_divergence(train):
    teacher = train(*GPT2, "train.lora_rank=4", "train.lr=3e-2")
    same = train("job=distill", f"job.teacher={teacher}/model", f"job.student={teacher}/model")
    base = train("job=distill", f"job.teacher={teacher}/model", "job.student={gpt2}")
    assert metrics(same)["valid_kl_before"] < 1e-6 < 1e-4 < metrics(base)["valid_kl_before"]
    assert metrics(same)["valid_loss_before"] == pytest.approx(metrics(teacher)["valid_loss"], rel=1e-5)


@pytest.mark.parametrize("quantize", ["8bit", "4bit"])
def test_quantized_weights_adapt_and_teach(train, quantize):
    run = train(
        "job=finetune",
        "job.model={llama}",
        "train.lora_rank=4",
        f"train.quantize={quantize}",
        "train.samples=1",
    )
    assert metrics(run)["valid_loss"] < metrics(run)["valid_loss_before"]
    assert transformers.AutoModelForCausalLM.from_pretrained(run / "model").peft_config
    student = train(
        "job=distill", f"job.teacher={run}/model", "job.student={llama}", f"job.teacher_quantize={quantize}"
    )
    assert metrics(student)["valid_loss"] < metrics(student)["valid_loss_before"]


def test_without_bitsandbytes_an_optimizer_falls_back_and_quantizing_fails(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    run = train(*GPT2, "train.optimizer=adam_8bit")
    assert any("adam replaces adam_8bit" in event["message"] for event in events_of(run, "warning"))
    with pytest.raises(JobError, match="bitsandbytes"):
        train(*GPT2, "train.lora_rank=2", "train.quantize=8bit")


def test_the_micro_batch_does_not_change_the_curve(train):
    whole = train(*DISTILL, "train.dropout=0", "name=whole")
    cut = train(*DISTILL, "train.dropout=0", "name=cut", "train.micro_batch=3", "train.gradient_checkpointing=true")
    assert losses(cut) == pytest.approx(losses(whole), rel=1e-5)


def test_early_stopping_keeps_the_best_model(train, tmp_path):
    rows = tiny.sample_rows()
    few, held = (
        write_jsonl(tmp_path / "few.jsonl", rows[8:12]),
        write_jsonl(tmp_path / "held.jsonl", rows[:8]),
    )
    words = (
        f"data.train={few}",
        f"data.valid={held}",
        "train.max_steps=200",
        "train.lr=2e-2",
        "train.eval_steps=4",
    )
    words += "train.patience=3", "train.save_steps=1"
    train(*GPT2, *words, stop_at=14)
    run = train(*GPT2, *words)
    (stop,) = events_of(run, "early_stop")
    assert 0 < stop["best_step"] == stop["step"] - 12
    best = min(event["loss"] for event in events_of(run, "eval"))
    assert plain_loss(run, rows[:8]) == pytest.approx(best, rel=1e-5) == metrics(run)["valid_loss"]


def test_a_loss_that_is_not_finite_stops_the_run_with_that_cause(train, tmp_path):
    model = tiny.make_model("gpt2")
    model.transformer.ln_f.bias.data[0] = math.inf
    model.save_pretrained(tmp_path / "broken")
    tiny.make_tokenizer().save_pretrained(tmp_path / "broken")
    with pytest.raises(JobError, match="not finite"):
        train("job=finetune", "job.model=broken", "name=a")
    assert not (tmp_path / "runs/a/model").exists()


def test_no_targets_is_an_error_before_the_queue_or_in_the_job(train):
    with pytest.raises(RequestError, match="prompts alone fill"):
        train(*GPT2, "data.max_length=4")
    with pytest.raises(JobError, match="No train example"):  # the template's own tokens fill these
        train("job=finetune", "job.model={llama}", "data.max_length=16")


def test_a_model_with_its_own_code_runs_only_when_trusted(train, tmp_path, models):
    folder = tmp_path / "custom"
    tiny.make_model("gpt2").save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    (folder / "own.py").write_text(
        "from transformers import GPT2Config, GPT2LMHeadModel\n"
        "class OwnConfig(GPT2Config):\n    model_type = 'own'\n"
        "class Own(GPT2LMHeadModel):\n    config_class = OwnConfig\n"
    )
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "own", "auto_map": auto_map}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(RequestError, match="trust_remote_code"):
        train("job=finetune", "job.model=custom")
    assert losses(train("job=finetune", "job.model=custom", "job.trust_remote_code=true"))


class TestTeacherCache:
    EPOCHS = (*DISTILL, "train.batch_size=43", "train.dropout=0", "job.temperature=4")

    def cached(self, run):
        return {
            event["split"]: (event["examples"], event["bytes_written"]) for event in events_of(run, "teacher_cache")
        }

    def test_it_is_unbiased_and_serves_later_runs(self, train):
        live = train(*self.EPOCHS, "job.teacher_cache=0", "name=live")
        first, second = train(*self.EPOCHS, "name=first"), train(*self.EPOCHS, "train.lr=1e-3")
        assert losses(first) == pytest.approx(losses(live), rel=1e-6)
        assert self.cached(live) == {}
        assert self.cached(first)["train"][1] > 0
        assert self.cached(second) == {"valid": (10, 0), "train": (86, 0)}

    def test_a_cached_teacher_is_not_run_in_any_step(self, train, monkeypatch):
        from retorta_ml.tasks.teacher import Teacher

        train(*self.EPOCHS)
        prepared, prepare = [], Teacher.collate
        monkeypatch.setattr(Teacher, "collate", lambda *args: prepared.append(prepare(*args)) or prepared[-1])
        train(*self.EPOCHS, "train.lr=1e-3")
        assert {each.live for each in prepared} == {None}

    def test_it_stays_within_its_budget_and_the_rest_is_computed(self, train, tmp_path):
        rows = [
            {"prompt": f"{n} {row['prompt']}", "response": "Sim, sim."} for n in range(12) for row in tiny.sample_rows()
        ]
        words = (
            *DISTILL,
            f"data.train={write_jsonl(tmp_path / 'd.jsonl', rows)}",
            "train.batch_size=400",
            "train.dropout=0",
            "train.max_steps=4",
        )
        run = train(*words, "job.teacher_cache=1M", "name=partial")
        assert 0 < self.cached(run)["train"][0] < 1000
        assert (
            sum(file.stat().st_size for file in tmp_path.glob("runs/.retorta-cache/teachers/**/*.safetensors")) <= 2**20
        )
        assert losses(run) == pytest.approx(losses(train(*words, "job.teacher_cache=0", "name=live")), rel=1e-6)


@pytest.mark.parametrize("quantize", ["4bit", "8bit"])
def test_an_encoder_without_a_pooler_is_adapted_on_quantized_weights(train, quantize):
    run = train("job=finetune", "job.model={bert}", "train.lora_rank=4", f"train.quantize={quantize}")
    assert math.isfinite(metrics(run)["valid_loss"])
    assert (run / "model/adapter_model.safetensors").exists()
