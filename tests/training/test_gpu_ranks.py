"""Two ranks over NCCL. `make gpu` runs these on a machine with two GPUs, and `make cuda` on two stand-ins."""

import pytest
import torch

from faulty import faulty_gpt2
from gpus import needs_stand_in
from results import COMPARABLE, assert_same_training
from support import events_of

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two NVIDIA GPUs"),
]

ON_GPUS = (
    *COMPARABLE,
    "train.max_steps=3",
    "train.samples=1",
    "eval.examples=3",
    "generate.max_new_tokens=2",
    "data.valid_max=4",
    "refit.mode=never",
    "device=cuda",
)


@pytest.fixture
def launch(retorta, models):
    def run(name, *words):
        retorta(*ON_GPUS, *(word.format_map(models) for word in words), f"name={name}")
        return retorta.folder / "runs" / name

    return run


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("fp16", 1e-2)])
def test_two_gpus_distil_as_one_does(launch, precision, tolerance):
    words = "job=distill", "job.teacher={gpt2-teacher}", "job.student={gpt2}", f"train.precision={precision}"
    alone = launch("alone", *words, "refit.mode=always", "gpus=1")
    for parallel in ("ddp", "fsdp"):
        run = launch(parallel, *words, "refit.mode=always", "gpus=2", f"train.parallel={parallel}")
        assert events_of(run, "ranks")[0]["backend"] == "nccl"
        assert_same_training(run, alone, tolerance)


def test_one_gpu_that_runs_out_of_memory_keeps_no_other_waiting(launch, retorta, models, tmp_path):
    retorta.environment["HF_MODULES_CACHE"] = str(tmp_path / "modules")
    words = "train.precision=fp32", "train.micro_batch=8"  # left at auto, tuning's trial steps would find the limit
    run = launch("two", *faulty_gpt2(models, tmp_path / "faulty", holds=90, rank=1), *words, "gpus=2")
    assert {event["rank"] for event in events_of(run, "out_of_memory")} == {1}
    assert_same_training(run, launch("alone", "job=finetune", "job.model={gpt2}", *words), 1e-4)


@needs_stand_in
def test_a_first_collective_that_raises_is_tried_again_without_direct_copies(launch, retorta):
    retorta.environment["STAND_IN_FAULT"] = "p2p"
    run = launch("a", "job=finetune", "job.model={gpt2}", "gpus=2")
    assert [attempt["outcome"] for attempt in retorta.status("a")["attempts"]] == ["retried", "completed"]
    assert "NCCL_P2P_DISABLE=1" in events_of(run, "warning")[0]["message"]


@needs_stand_in
def test_ranks_that_spin_in_nccl_before_the_first_step_are_a_hang(retorta, models):
    retorta.environment["STAND_IN_FAULT"] = "spin"
    words = "job=finetune", f"job.model={models['gpt2']}", "gpus=2", "recovery.hang_after=30s", "recovery.retries=1"
    assert "copy_from_first" in retorta(*ON_GPUS, *words, "name=a", expect=1).stdout
    assert [attempt["fault"] for attempt in retorta.status("a")["attempts"]] == ["hang"]
