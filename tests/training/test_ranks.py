"""Several ranks, with whole or sharded weights, learn what one rank does."""

import functools
import json
import time
import types

import psutil
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from hypothesis import given, strategies as st
from torch.distributed import DistError

import tiny
from launcher.errors import Transient
from ranked import on_ranks
from results import COMPARABLE, assert_same_bits, assert_same_training
from retorta_ml.distributed import joining, ranks
from retorta_ml.distributed.gradients import Replicas
from support import events_of, write_jsonl

GPT2 = ("job=finetune", "job.model={gpt2}")
LORA = ("job=finetune", "job.model={llama}", "train.lora_rank=2")
DISTILL = ("job=distill", "job.teacher={gpt2-teacher}", "job.student={gpt2}")
GROWING = ("refit.mode=always", "refit.new_tokens=300", "refit.every_samples=16")
JOBS = {
    "causal": (*GPT2, "train.micro_batch=2", "train.samples=1"),
    "encoder-decoder": ("job=finetune", "job.model={t5}", "train.samples=1"),
    "classifier": ("job=finetune", "job.model={bert}", "train.samples=1"),
    "padded, recomputed": ("job=finetune", "job.model={windowed}", "train.gradient_checkpointing=true"),
    "a rank without examples": (*GPT2, "train.batch_size=1"),
    "untied tables, a rank without examples": ("job=finetune", "job.model={llama}", "train.batch_size=1"),
    "hastened new rows": ("job=finetune", "job.model={t5}", *GROWING),
    "LoRA with growth, a rank without examples": (*LORA, *GROWING, "train.batch_size=1", "refit.every_samples=2"),
    "refit judged by the model": (*GPT2, "refit.mode=auto"),
    "teacher, cached": (*DISTILL, "train.batch_size=24", "train.samples=1"),
    "teacher, growth": (*DISTILL, *GROWING),
    "cut student": ("job=distill", "job.teacher={t5-teacher}", "job.student_layers=1"),
    "other tokenizer": (*DISTILL, "job.teacher={foreign}", "train.batch_size=24"),
    "on-policy": (*DISTILL, "job.on_policy=0.5"),
    "on-policy, other tokenizer": (*DISTILL, "job.teacher={foreign}", "job.on_policy=1"),
    "on-policy, encoder-decoder": ("job=distill", "job.teacher={t5-teacher}", "job.student={t5}", "job.on_policy=1"),
    "quantized teacher": (*DISTILL, "job.teacher_quantize=4bit"),
    "early stop": (*GPT2, "train.patience=1", "train.eval_steps=1", "train.lr=1", "train.max_grad_norm=0"),
}
slow = pytest.mark.slow
EITHER = pytest.mark.parametrize("parallel", ["ddp", "fsdp"])


@given(st.lists(st.integers(1, 500)), st.integers(1, 9))
def test_every_example_is_dealt_once_and_shares_are_even(sizes, hands):
    dealt = ranks.balance(sizes, hands)
    assert sorted(index for hand in dealt for index in hand) == list(range(len(sizes)))
    loads = [sum(sizes[index] for index in hand) for hand in dealt]
    assert len(loads) == hands
    assert max(loads) - min(loads) <= max(sizes, default=0)


@slow
@pytest.mark.parametrize("words", JOBS.values(), ids=JOBS)
def test_two_ranks_train_as_one_does(train, words):
    alone = train(*COMPARABLE, *words, "name=alone")
    for parallel in ("ddp", "fsdp"):
        run = train(*COMPARABLE, *words, f"train.parallel={parallel}", f"name={parallel}", ranks=2)
        assert events_of(run, "model")[0]["sharded"] == (parallel == "fsdp")
        assert_same_training(run, alone, tolerance=1e-3 if "train.lr=1" in words else 1e-5)
        assert not events_of(run, "warning")
        for event, key in (("sample", "answer"), ("refit_done", "vocabulary_after"), ("early_stop", "best_step")):
            assert [e[key] for e in events_of(run, event)] == [e[key] for e in events_of(alone, event)]
        for file in ("config.json", "adapter_config.json"):
            if (alone / "model" / file).exists():
                ours, theirs = (json.loads((path / "model" / file).read_text()) for path in (run, alone))
                assert ours | {"target_modules": None} == theirs | {"target_modules": None}


@slow
def test_the_comparison_notices_a_share_that_is_left_out(train):
    with pytest.raises(AssertionError, match="not close"):
        assert_same_training(
            train(*COMPARABLE, *GPT2, "name=two", ranks=2, before=_add_up_nothing), train(*COMPARABLE, *GPT2)
        )


def _add_up_nothing(_rank):
    torch.distributed.all_reduce = functools.partial(_keep_own_bucket, torch.distributed.all_reduce)


def _keep_own_bucket(all_reduce, tensor, *options, async_op=False):
    own = tensor.clone()
    work = all_reduce(tensor, *options, async_op=async_op)
    if async_op:
        work.wait()
        tensor.copy_(own)
    return work


@slow
@pytest.mark.parametrize("method", ["train.quantize=4bit", "train.optimizer=sgd_8bit"])
def test_what_bitsandbytes_packs_stays_whole(train, method):
    words = *COMPARABLE, *LORA, method
    run = train(*words, ranks=2)
    assert not events_of(run, "parallel")[0]["sharded"]
    assert_same_training(run, train(*words, "name=alone"))


@slow
@pytest.mark.parametrize("words", [(*GPT2, "train.precision=fp16"), (*LORA, "train.precision=bf16")], ids=str)
def test_sharded_layers_in_16_bits_follow_one_ranks_curve(train, words):
    words = *COMPARABLE, *words, "train.max_steps=3", "train.gradient_checkpointing=true"
    assert_same_training(train(*words, "train.parallel=fsdp", ranks=2), train(*words, "name=alone"), tolerance=5e-3)


@slow
@pytest.mark.parametrize(
    ("words", "parallel", "count"),
    # Three, since the order of a sum matters only from there on.
    [((*LORA, *GROWING), "ddp", 3), ((*DISTILL, "train.batch_size=24"), "fsdp", 2)],
    ids=["ddp", "fsdp"],
)
def test_a_stop_that_one_rank_sees_changes_nothing(train, words, parallel, count):
    words = *words, f"train.parallel={parallel}"
    train(*words, ranks=count, stop_at=3)
    resumed = train(*words, ranks=count)
    assert [event["step"] for event in events_of(resumed, "resumed")] == [3]
    assert_same_bits(resumed, train(*words, "name=undisturbed", ranks=count))


@slow
def test_a_run_goes_on_with_other_ranks_and_either_layout(train):
    words = *COMPARABLE, "job=finetune", "job.model={llama}", "train.optimizer=adamw", "train.lr=3e-3"
    words += ("train.max_steps=10",)
    for stop_at, count, parallel in ((2, 3, "fsdp"), (4, 2, "fsdp"), (6, 1, "auto"), (8, 3, "fsdp"), (None, 2, "ddp")):
        run = train(*words, f"train.parallel={parallel}", ranks=count, stop_at=stop_at)
    assert [event["sharded"] for event in events_of(run, "model")] == [True, True, False, True, False]
    assert [event["step"] for event in events_of(run, "resumed")] == [2, 4, 6, 8]
    assert_same_training(run, train(*words, "name=alone"))


@slow
def test_sharded_ranks_each_save_a_part_and_one_damaged_part_spoils_the_checkpoint(train):
    words = *GPT2, "train.parallel=fsdp", "train.save_steps=1"
    run = train(*words, ranks=2, stop_at=4)
    stored = dcp.FileSystemReader(run / "checkpoints/step-0000004").read_metadata().state_dict_metadata
    for name, rows in (("h.0.mlp.c_fc", 16), ("wte", 200)):
        for key in (f"weights.transformer.{name}.weight", f"optimizer.transformer.{name}.weight.exp_avg"):
            assert [chunk.sizes[0] for chunk in stored[key].chunks] == [rows, rows]
    (run / "checkpoints/step-0000004/__1_0.distcp").unlink()
    train(*words, ranks=2)
    assert [event["step"] for event in events_of(run, "resumed")] == [3]
    assert_same_bits(run, train(*words, "name=undisturbed", ranks=2))
    assert type(transformers.AutoModelForCausalLM.from_pretrained(run / "model")).__name__ == "GPT2LMHeadModel"


@slow
@EITHER
def test_ranks_share_the_teachers_work(train, tmp_path, parallel):
    rows = [row | {"prompt": f"{copy} {row['prompt']}"} for copy in range(7) for row in tiny.sample_rows()]
    data = f"data.train={write_jsonl(tmp_path / 'many.jsonl', rows)}"
    words = *COMPARABLE, *DISTILL, data, "train.batch_size=332", "train.max_steps=3", "data.valid_max=8"
    run = train(*words, f"train.parallel={parallel}", ranks=2)
    assert events_of(run, "teacher_cache")[-1]["examples"] == len(rows) - 8  # in three shards
    assert_same_training(run, train(*words, "job.teacher_cache=0", "name=alone"))


@slow
@EITHER
def test_the_refit_job_on_two_ranks(train, parallel):
    words = "job=refit", "job.model={gpt2}", "refit.mode=always"
    run = train(*words, f"train.parallel={parallel}", ranks=2)
    assert len(events_of(run, "refit_done")) == 1
    assert_same_bits(run, train(*words, "name=alone"))


@slow
def test_ranks_draw_different_dropout(train, tmp_path):
    """Each has the same example, so equal masks would give two ranks the loss that one has on it."""
    data = write_jsonl(tmp_path / "one.jsonl", tiny.sample_rows()[:1] * 2)
    words = *GPT2, f"data.train={data}", f"data.valid={data}", "train.max_steps=1"
    alone, both = train(*words, "train.batch_size=1"), train(*words, "train.batch_size=2", ranks=2)
    assert events_of(both, "step")[0]["loss"] != pytest.approx(events_of(alone, "step")[0]["loss"], rel=1e-5)


@slow
def test_here_a_model_is_sharded_once_it_does_not_fit_whole(retorta, tmp_path):
    folder = tmp_path / "deep"
    tiny.make_model("llama", num_hidden_layers=32, hidden_size=256, intermediate_size=1024).save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    words = "job=finetune", f"job.model={folder}", "device=cpu", "ranks=2", "cpus=1", "refit.mode=never"
    words += "train.max_steps=1", "train.batch_size=2", "data.valid_max=2", "train.samples=0", "eval.examples=0"
    assert "DDP over 2 ranks" in retorta("plan", *words, "mem=4G").stdout
    assert "sharded over the ranks" in retorta(*words, "mem=2400M", "name=a").stdout
    assert [event["sharded"] for event in retorta.events("a", "parallel")] == [True]
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "runs/a/model").config.num_hidden_layers == 32


def _job_of(rank):
    job = types.SimpleNamespace(rank=rank.number, world_size=rank.world_size, device="cpu")
    job.alive = job.recall = job.event = lambda *_, **__: None
    return job


def _add_up_in_small_buckets(rank):
    ranks._BUCKET_BYTES = 64
    tensors = [
        torch.ones(3),
        torch.ones(2, 2),
        torch.ones(40),
        torch.ones(5, 6).T,
        torch.ones(2).double(),
        torch.ones(()),
    ]
    tensors = [tensor.mul_(index + 10 * rank.number) for index, tensor in enumerate(tensors)]
    with joining.joined(rank.number, rank.world_size, "cpu", _job_of(rank)):
        ranks.add_up(tensors)
        listening = {found.laddr.ip for found in psutil.Process().net_connections() if found.status == "LISTEN"}
    return [tensor.unique().tolist() for tensor in tensors], listening


@slow
def test_tensors_of_any_size_add_up_and_ranks_listen_on_loopback_only():
    sums = [[3 * index + 30] for index in range(6)]
    assert on_ranks(3, _add_up_in_small_buckets) == [(sums, {"127.0.0.1"})] * 3


def _exchange_gradients(rank):
    """Three layers of 16 MiB, which is more than two of DDP's buckets, and a weight that nothing uses."""
    layers = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048, bias=False) for _ in range(3)))
    unused, story, all_reduce = torch.nn.Parameter(torch.ones(1)), [], torch.distributed.all_reduce

    def note_bucket(tensor, *options, async_op=False):
        story.extend(["bucket"] * async_op)
        return all_reduce(tensor, *options, async_op=async_op)

    with joining.joined(rank.number, rank.world_size, "cpu", _job_of(rank)):
        replicas = Replicas([unused, *layers.parameters()])
        torch.distributed.all_reduce = note_bucket
        layers[0].weight.register_hook(lambda _: story.append("first layer"))
        layers(torch.ones(2048)).sum().backward()
        torch.autograd.backward([layers(torch.ones(2048)).sum(), *replicas.begin()])
        return story, replicas.finish(rank.number == 1), unused.grad


@slow
def test_gradients_travel_during_the_last_backward_pass_and_only_then():
    for story, has_failed, unused_gradient in on_ranks(2, _exchange_gradients):
        assert story[:4] == ["first layer", "bucket", "first layer", "bucket"]
        assert (has_failed, unused_gradient) == (True, None)


def _join(rank, absence):
    if absence == "never comes":
        joining._MEETING_LIMIT_S = 2
        if rank.number:
            return None
    joining._TRIAL_LIMIT_S = 2
    if absence == "stalls" and rank.number:
        ranks.add_up = lambda _: time.sleep(600)
    with joining.joined(rank.number, rank.world_size, "cpu", _job_of(rank)):
        return "joined"


@slow
def test_a_stalled_collective_ends_in_time_with_a_cause_that_is_retried():
    ends = on_ranks(2, _join, "stalls")
    assert any(isinstance(end, Transient) and "did not finish a trial sum within 2 s" in str(end) for end in ends)
    assert "joined" not in ends


@slow
def test_a_rank_that_never_comes_is_not_waited_for():
    assert isinstance(on_ranks(2, _join, "never comes")[0], Transient | DistError)
