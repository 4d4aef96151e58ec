"""`plan`, and what submission makes of it, as a user meets them."""

import json
import re

import pytest
import yaml

from support import write_jsonl

GIB = 2**30
LLAMA_7B = dict(
    architectures=["LlamaForCausalLM"],
    model_type="llama",
    hidden_size=4096,
    intermediate_size=11008,
    num_hidden_layers=32,
    num_attention_heads=32,
    vocab_size=32000,
    max_position_embeddings=4096,
    dtype="bfloat16",
)
LLAMA_1B = LLAMA_7B | dict(hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, tie_word_embeddings=True)
LLAMA_3B = LLAMA_1B | dict(hidden_size=2560, num_hidden_layers=28)
LLAMA_13B = LLAMA_7B | dict(hidden_size=5120, intermediate_size=13824, num_hidden_layers=40, num_attention_heads=40)
LLAMA_70B = LLAMA_7B | dict(hidden_size=8192, intermediate_size=28672, num_hidden_layers=80, num_attention_heads=64)
LLAMA_70B["num_key_value_heads"] = 8
CARBONO = ("+cluster=carbono", "env=current", "job=finetune")


def model(retorta, config, *, complete=False):
    """Submission wants weights and a tokenizer to exist, but does not read the weights."""
    folder = retorta.write("model/config.json", json.dumps(config)).parent
    for name in ("model.safetensors", "vocab.json") if complete else ():
        (folder / name).touch()
    return f"job.model={folder}"


def plan(retorta, *words, expect=0):
    return json.loads(retorta("plan", "--json", *words, expect=expect).stdout)


def one_card(retorta, size):
    retorta.write("conf/cluster/site.yaml", f"partitions: {{gpu: {{gpus_per_node: 1, gpu_memory: {size}}}}}")
    return "cluster=site"


def test_a_config_alone_tells_what_an_a30_and_an_a40_can_do(retorta):
    retorta.command[1:1] = ["-X", "importtime"]
    result = retorta("plan", *CARBONO, model(retorta, LLAMA_7B))
    assert "metano (A30), 23.5 GiB: LoRA (train.lora_rank=16" in result.stdout
    assert "etileno (A40), 44.4 GiB: LoRA (train.lora_rank=16" in result.stdout
    assert "not full training, which needs" in result.stdout
    assert not {"torch", "transformers"} & {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert not (retorta.folder / "runs").exists()


def test_the_parts_of_full_training_follow_from_the_parameters(retorta):
    full = plan(retorta, *CARBONO, model(retorta, LLAMA_7B), "refit.mode=never")["places"][0]["methods"][0]
    parameters = 6_738_415_616
    sizes = [full["parts"][name] / parameters for name in ("weights", "gradients", "optimizer")]
    assert sizes == pytest.approx([4, 4, 8], rel=1e-3)
    assert full["disk_bytes"] == pytest.approx((3 * 12 + 4) * parameters, rel=1e-3)


def test_the_refit_is_allowed_its_rows_and_lora_trains_only_those(retorta):
    def gradients(mode):
        planned = plan(retorta, *CARBONO, model(retorta, LLAMA_7B), f"refit.mode={mode}")["places"][0]["planned"]
        return planned["parts"]["gradients"]

    new_rows_in_fp32, tables_in_bf16 = 2 * 2000 * 4096 * 4, 2 * 34000 * 4096 * 2
    assert gradients("auto") - gradients("never") == new_rows_in_fp32 + tables_in_bf16


@pytest.mark.parametrize(
    ("config", "words", "chosen"),
    [
        (LLAMA_1B | dict(num_hidden_layers=20), [], (0, "none", "adamw", "etileno")),
        (
            LLAMA_1B | dict(num_hidden_layers=20),
            ["partition=metano,etileno"],
            (0, "none", "adamw_8bit", "metano,etileno"),
        ),
        (LLAMA_3B, [], (0, "none", "adamw_8bit", "etileno")),
        (LLAMA_3B, ["train.optimizer=adamw"], (16, "none", "adamw", "metano,etileno")),
        (LLAMA_7B, ["train.lora_rank=2"], (2, "none", "adamw", "metano,etileno")),
        (LLAMA_1B, ["train.quantize=4bit"], (16, "4bit", "adamw", "metano,etileno")),
        (LLAMA_13B, [], (16, "none", "adamw", "etileno")),
        (LLAMA_13B, ["partition=metano"], (16, "8bit", "adamw", "metano")),
    ],
)
def test_auto_takes_the_least_lossy_method_and_every_partition_that_it_fits(retorta, config, words, chosen):
    settings = plan(retorta, *CARBONO, model(retorta, config), *words)["settings"]
    keys = "train.lora_rank", "train.quantize", "train.optimizer", "partition"
    assert tuple(settings[key] for key in keys) == chosen


@pytest.mark.parametrize(("size", "rank"), [("3G", 4), ("5.8G", 8), ("7.8G", 16)])
def test_small_cards_get_small_ranks(retorta, size, rank):
    assert plan(retorta, one_card(retorta, size), model(retorta, LLAMA_1B))["settings"]["train.lora_rank"] == rank


@pytest.mark.parametrize(
    ("config", "words", "way"),
    [
        (LLAMA_7B, ["train.lora_rank=0"], "train.lora_rank=16"),
        (LLAMA_13B, ["partition=metano", "train.quantize=none"], "partition=etileno"),
        (LLAMA_13B, ["partition=metano", "train.quantize=none"], "train.quantize=8bit"),
        (LLAMA_7B, ["train.lora_rank=4096"], "train.lora_rank=16"),
        (LLAMA_1B, ["device=cpu", "mem=4G", "train.lora_rank=0"], "mem="),
    ],
)
def test_what_cannot_fit_is_refused_with_settings_that_do(retorta, config, words, way):
    words = *CARBONO, model(retorta, config, complete=True), *words
    ways = retorta.refuses(*words, "--dry-run").partition("would fit with ")[2].strip(".\n").split(", or with ")
    (suggested,) = [found for found in ways if found.startswith(way)]
    assert plan(retorta, *words, *suggested.split())["places"][0]["planned"]["verdict"] == "fits"


def test_long_examples_are_refused_with_a_length_that_fits(retorta):
    data = write_jsonl(retorta.folder / "long.jsonl", [{"text": "word " * 4000}] * 4)
    words = *CARBONO, model(retorta, LLAMA_7B), "data.max_length=4096", "train.gradient_checkpointing=false"
    words += "partition=metano", "train.quantize=none"
    assert plan(retorta, *words)["refusal"] is None
    refusal = plan(retorta, *words, f"data.train={data}", expect=2)["refusal"]
    assert "data.max_length=512" in refusal
    assert "train.gradient_checkpointing=auto" in refusal


def test_a_teacher_counts_and_may_be_what_has_to_shrink(retorta):
    teacher = retorta.write("teacher/config.json", json.dumps(LLAMA_13B)).parent
    student = model(retorta, LLAMA_1B).replace("job.model", "job.student")
    shown = plan(retorta, *CARBONO, "job=distill", student, f"job.teacher={teacher}", "partition=metano", expect=2)
    assert shown["places"][0]["methods"][0]["parts"]["teacher"] == pytest.approx(2 * 13.016e9, rel=1e-3)
    assert "job.teacher_quantize=8bit" in shown["refusal"]


def test_a_distillations_plan_covers_the_teachers_tuning_and_the_students_answering(retorta):
    teacher = retorta.write("teacher/config.json", json.dumps(LLAMA_7B)).parent
    student = model(retorta, LLAMA_1B | dict(num_hidden_layers=2)).replace("job.model", "job.student")
    asked = *CARBONO, "job=distill", student, f"job.teacher={teacher}", "partition=etileno"
    plain, tuning, on_policy = (
        plan(retorta, *asked, *words)["places"][0]["planned"]
        for words in (["job.tune_teacher=never"], [], ["job.tune_teacher=never", "job.on_policy=0.5"])
    )
    assert "the teacher can be tuned with LoRA" in tuning["remark"]
    assert tuning["disk_bytes"] > plain["disk_bytes"]
    assert tuning["peak_bytes"] >= plain["peak_bytes"]
    assert on_policy["parts"]["answering"] > 0
    assert "answering" not in plain["parts"]


def test_nothing_is_refused_on_a_guess(retorta):
    words = *CARBONO, "partition=metano"
    assert "does not fit" in plan(retorta, *words, model(retorta, LLAMA_70B), expect=2)["refusal"]
    guessed = plan(retorta, *words, model(retorta, LLAMA_70B | {"model_type": "novel"}))
    assert "a guess" in guessed["notes"][-1]
    unknown_card = plan(retorta, one_card(retorta, "null"), model(retorta, LLAMA_70B))
    assert unknown_card["settings"]["train.lora_rank"] == 0
    assert "gpu_memory would tell" in unknown_card["notes"][-1]
    shapeless = model(retorta, {"model_type": "novel", "auto_map": {}}, complete=True)
    assert "No plan" in retorta(*words, shapeless, "job.trust_remote_code=true", "--dry-run").stdout


def test_mem_follows_the_need_unless_it_was_set(retorta):
    def asked(config, *words):
        shown = json.loads(
            retorta(*CARBONO, model(retorta, config, complete=True), *words, "--dry-run", "--json").stdout
        )
        assert f"--mem={shown['config']['mem']}\n" in shown["script"]
        return int(shown["config"]["mem"].removesuffix("G")), shown["notes"][-1]

    assert 2 * 6.74e9 / GIB < asked(LLAMA_7B)[0] < 2 * 13e9 / GIB < asked(LLAMA_13B)[0]
    size, note = asked(LLAMA_13B, "mem=8G")
    assert size == 8
    assert "over mem=8G" in note


def script_config(script):
    return yaml.safe_load(script.partition("<<'END_OF_CONFIG'\n")[2].partition("END_OF_CONFIG")[0])


def test_a_script_carries_the_plan_or_else_leaves_it_for_its_first_start(retorta):
    script = retorta("script", *CARBONO, model(retorta, LLAMA_13B, complete=True)).stdout
    assert "--partition=etileno\n" in script
    assert script_config(script)["train"]["lora_rank"] == 16
    assert script_config(retorta("script", *CARBONO, "job.model=/not/here").stdout)["train"]["optimizer"] == "auto"


def test_a_job_without_a_plan_says_so(retorta):
    assert "cannot tell" in retorta.refuses("plan", "job=gpucheck")


def planned(retorta, config, *words):
    return plan(retorta, *CARBONO, "partition=etileno", model(retorta, config), *words)["places"][0]["planned"]


def test_ranks_shard_only_what_does_not_fit_whole_and_before_any_lossier_method(retorta):
    small, large = (planned(retorta, config, "gpus=2", "nodes=2") for config in (LLAMA_1B, LLAMA_7B))
    assert (small["method"], small["is_sharded"]) == ("full training", False)
    assert (large["method"], large["is_sharded"]) == ("full training", True)
    in_layers, outside = 6_476_005_376, 2 * 34000 * 4096
    assert large["parts"]["optimizer"] == pytest.approx(8 * (in_layers + outside) / 4, rel=1e-3)
    assert planned(retorta, LLAMA_7B, "gpus=2", "nodes=2", "train.parallel=ddp")["method"] == "LoRA"
    assert planned(retorta, LLAMA_1B, "gpus=2", "train.parallel=fsdp")["is_sharded"]


def test_a_nodes_memory_is_planned_for_all_of_its_ranks(retorta):
    one, two = (planned(retorta, LLAMA_1B, f"gpus={gpus}") for gpus in (1, 2))
    assert two["host_bytes"] - one["host_bytes"] == pytest.approx(5 * GIB)
    words = "device=cpu", "train.lora_rank=0", "train.parallel=ddp", "train.micro_batch=1"
    one, two = (planned(retorta, LLAMA_1B, *words, f"ranks={ranks}") for ranks in (1, 2))
    assert two["peak_bytes"] == 2 * one["peak_bytes"]


@pytest.mark.parametrize(
    ("words", "way"), [([], "gpus=2 nodes=2"), (["gpus=2", "nodes=2", "train.parallel=ddp"], "train.parallel=auto")]
)
def test_a_refusal_names_the_gpus_or_the_sharding_that_would_do(retorta, words, way):
    words = *CARBONO, model(retorta, LLAMA_7B), "train.lora_rank=0", *words
    assert f"with {way}" in plan(retorta, *words, expect=2)["refusal"]
    assert plan(retorta, *words, *way.split())["settings"]["train.lora_rank"] == 0


@pytest.mark.parametrize("method", ["train.quantize=4bit", "train.optimizer=adamw_8bit"])
def test_what_cannot_be_sharded_is_refused_before_the_queue(retorta, method):
    words = *CARBONO, model(retorta, LLAMA_1B, complete=True), "gpus=2", "train.parallel=fsdp", method
    assert f"{method} packs values" in retorta.refuses(*words, "--dry-run")


def test_it_tells_from_which_batch_more_gpus_are_faster(retorta):
    words = "plan", *CARBONO, "partition=etileno", model(retorta, LLAMA_1B)
    advice = r"2 GPUs over PCIe would not be faster than one.*from train.batch_size=(\d+)"
    (enough,) = {int(re.search(advice, retorta(*words, gpus).stdout)[1]) for gpus in ("gpus=1", "gpus=2")}
    assert "PCIe" in retorta(*words, "gpus=2", f"train.batch_size={enough // 2}").stdout
    assert "PCIe" not in retorta(*words, "gpus=2", f"train.batch_size={enough}").stdout
    assert "PCIe" not in retorta(*words, "gpus=2", "train.lora_rank=16", "train.batch_size=16").stdout
