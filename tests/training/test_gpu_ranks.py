"""Two ranks over NCCL. `make gpu` runs these on a machine with two GPUs."""

import pytest
import torch

from faulty import faulty_gpt2
from results import COMPARABLE, assert_same_training
from support import events_of

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two NVIDIA GPUs"),
]

ON_GPUS = (*COMPARABLE, "train.max_steps=6", "train.samples=1", "refit.mode=never", "device=cuda")


@pytest.fixture
def launch(retorta, models):
    def run(name, *words):
        retorta(*ON_GPUS, *(word.format_map(models) for word in words), f"name={name}")
        return retorta.folder / "runs" / name

    return run


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 1e-2), ("fp16", 1e-2)])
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
