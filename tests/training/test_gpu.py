"""The CUDA path. `make gpu` runs these and the benchmark, with no download and no Slurm."""

import pytest
import torch

import tiny
from jobs.models.network import Network
from jobs.training.batches import MicroBatchLimit
from jobs.training.objective import Objective
from jobs.training.optimizer import Updater
from launcher.api import Train
from support import events_of

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU"),
]


def losses(run):
    return [event["loss"] for event in events_of(run, "step")]


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 3e-2)])
@pytest.mark.parametrize("kind", ["gpt2", "t5", "bert"])
def test_distillation_follows_the_cpus_curve(train, kind, precision, tolerance):
    words = "job=distill", f"job.teacher={{{kind}-teacher}}", f"job.student={{{kind}}}", "train.dropout=0"
    on_gpu = train(*words, "device=cuda", f"train.precision={precision}")
    assert events_of(on_gpu, "model")[0]["packed"]
    # A classifier's new head is drawn by the device's own generator.
    assert losses(on_gpu) == pytest.approx(losses(train(*words)), rel=0.2 if kind == "bert" else tolerance)


@pytest.mark.parametrize(
    "method",
    ["train.precision=fp16", "train.optimizer=adamw_8bit", "train.compile=true", "train.gradient_checkpointing=true",
     "train.lora_rank=4 train.quantize=4bit", "train.lora_rank=4 train.quantize=8bit", "refit.mode=always"],
)  # fmt: skip
def test_each_method_learns_through_a_stop(train, method):
    words = (
        "job=finetune",
        "job.model={llama}",
        "device=cuda",
        "train.max_steps=20",
        "train.samples=1",
        *method.split(),
    )
    train(*words, stop_at=10)
    before, after = (event["loss"] for event in events_of(train(*words), "eval"))
    assert after < before


def test_nothing_in_a_step_waits_for_the_gpu():
    network = Network(tiny.make_model("llama").cuda(), "causal", torch.bfloat16, 64)
    objective = Objective(network, MicroBatchLimit(50))
    updater = Updater(list(network.model.train().parameters()), Train(optimizer="adamw"), torch.bfloat16, print)
    examples = [network.example(20 + seed, seed) for seed in range(4)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = objective.backward(objective.prepare(examples, range(4)), updater.loss_scale())
        updater.update(1e-3)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()
