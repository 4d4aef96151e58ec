"""One side of `benchmarks.speed`, in a process of its own, so that its peak memory is its own.

It takes a step for each line that it reads, and answers with a line of JSON.
"""

import contextlib
import dataclasses
import functools
import json
import os
import resource
import sys
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from launcher.node import gpu_check
from launcher.node.libraries import set_library_defaults

ON_STAND_IN = "stand_in.values" in sys.modules
if ON_STAND_IN:
    import stand_in
    from stand_in.model import profiling

LEARNING_RATE = 5e-5


@dataclasses.dataclass(frozen=True)
class Work:
    model: str
    teacher: str | None
    data: str
    folder: str
    device: str
    threads: int
    batch_size: int
    steps: int
    lora_rank: int = 0
    has_pairs: bool = False

    @property
    def words(self) -> list[str]:
        """The same work, as a user asks it of Retorta. With `alpha=1` and `temperature=1` the loss is TRL's."""
        job = ["job=dpo" if self.has_pairs else "job=finetune", f"job.model={self.model}"]
        if self.teacher:
            job = ["job=distill", f"job.teacher={self.teacher}", f"job.student={self.model}"]
            job += ["job.alpha=1", "job.temperature=1", "job.tune_teacher=never"]
        return [
            *job,
            *(f"data.train={self.data}", f"data.valid={self.folder}/valid.jsonl", f"runs_dir={self.folder}/runs"),
            *(f"device={self.device}", f"cpus={self.threads}", f"train.batch_size={self.batch_size}"),
            *(f"train.lr={LEARNING_RATE}", "train.schedule=constant", "train.warmup=0", "train.dropout=0"),
            *("train.save_steps=1000", "train.eval_steps=1000", "refit.mode=never", "eval.examples=0"),
            *(f"train.lora_rank={self.lora_rank}", "train.optimizer=adamw", "train.quantize=none"),
        ]


class Turns:
    """On one CPU thread the clock is CPU time, which other processes disturb least. The stand-in's is a model."""

    def __init__(self, work: Work) -> None:
        self._on_gpu = work.device == "cuda"
        self._clock = time.process_time if work.threads == 1 and not self._on_gpu else time.perf_counter
        self._answers = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
        self._started: float | None = None
        self._profile = contextlib.ExitStack()
        self._preparing = 0.0

    def preparing(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """For work that is done once for all steps, such as the reference model's."""

        def timed(*args: Any, **kwargs: Any) -> Any:
            started, result = self._clock(), function(*args, **kwargs)
            self._preparing += self._clock() - started
            return result

        return timed

    def wait(self) -> None:
        if self._started is None:
            print("ready", file=self._answers, flush=True)
        if not sys.stdin.readline():
            os._exit(0)
        if ON_STAND_IN:
            self._costs, self._before = self._profile.enter_context(profiling()), stand_in.counts()
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats()
        self._started = self._clock()

    def answer(self, loss: float) -> None:
        assert self._started is not None
        counted = self._count() if ON_STAND_IN else {}
        if self._on_gpu:
            torch.cuda.synchronize()
        seconds = self._clock() - self._started
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        peak = torch.cuda.max_memory_allocated() if self._on_gpu else resident
        counted["preparing"] = self._preparing
        print(json.dumps({"seconds": seconds, "loss": loss, "peak": peak} | counted), file=self._answers, flush=True)

    def _count(self) -> dict[str, Any]:
        now = stand_in.counts()
        self._profile.close()
        kernels = [(name, cost.launches, cost.seconds) for name, cost in self._costs.items()]
        return {
            "seconds": sum(seconds for _, _, seconds in kernels),
            "launches": now.launches - self._before.launches,
            "waits": now.waits - self._before.waits,
            "kernels": sorted(kernels, key=lambda kernel: -kernel[2]),
        }


def run_retorta(work: Work, turns: Turns, settings: list[str]) -> None:
    """The real job, paused between its steps."""
    from retorta_ml.training import reference_scores
    from retorta_ml.training.meter import Meter

    reference_scores._write_shard = turns.preparing(reference_scores._write_shard)
    start_step, end_step = Meter.start_step, Meter.end_step

    def start_in_turn(meter: Meter) -> None:
        turns.wait()
        start_step(meter)

    def end_and_answer(meter: Meter, step: int, loss: float, *rest: Any) -> None:
        end_step(meter, step, loss, *rest)
        turns.answer(loss)
        if step == work.steps:
            turns.wait()

    Meter.start_step, Meter.end_step = start_in_turn, end_and_answer
    run_here([*work.words, *settings, f"name={os.urandom(4).hex()}"])


def checking_gpus_once() -> Any:
    """For many jobs in one process. Each check starts another Python, which imports torch."""
    read = gpu_check.read_gpus
    once = functools.cache(lambda readings: read(readings, 1, 1, with_bitsandbytes=True))
    return mock.patch.object(gpu_check, "read_gpus", lambda readings, *_, **__: once(readings))


def run_here(words: list[str]) -> None:
    from launcher.config.compose import compose
    from launcher.requests.checker import locate
    from launcher.requests.request import make_request
    from launcher.runtime.local import run_in_process
    from launcher.submission.freeze import Freezer

    request = make_request(compose(words).config, may_download=True)
    Freezer().create(request, run := locate(request))
    run_in_process(run)


if __name__ == "__main__":
    side, described, *extra = sys.argv[1:]
    asked = Work(**json.loads(described))
    set_library_defaults()
    if ON_STAND_IN:
        stand_in.make_hollow()
    if side == "retorta":
        run_retorta(asked, Turns(asked), extra)
    else:
        from benchmarks.peers import run_peer

        run_peer(asked, Turns(asked), extra)
