"""Telling how training goes: the progress bar, the log's lines, and why a run is slow."""

import time
from typing import Any

from retorta_ml.context import Allocation, Reporter
from retorta_ml.distributed import ranks
from retorta_ml.memory.watch import MemoryWatch
from retorta_ml.tasks.task import Task
from retorta_ml.training.schedule import Schedule

_SLOW_RUN_S = 1800


def advise(
    *, on_gpu: bool, tokens_per_step: float, tokens_per_example: float, parameters: int, recomputes: bool
) -> list[str]:
    """Why steps are slow, each with the key that helps."""
    reasons = []
    if not on_gpu:
        reasons.append("it runs on the CPU, and a GPU (+cluster=NAME gpus=1) is far faster")
    elif tokens_per_step < 2048:
        reasons.append(f"{tokens_per_step:,.0f} tokens a step leave a GPU idle, so raise train.batch_size")
    if tokens_per_example > 1024:
        reasons.append(f"examples average {tokens_per_example:,.0f} tokens, so lower data.max_length")
    if parameters > (3e9 if on_gpu else 3e8):
        reasons.append(f"the model has {parameters / 1e6:,.0f} M parameters, so take a smaller, or train.lora_rank=16")
    if recomputes:
        reasons.append("activations are recomputed for lack of memory, which train.lora_rank=16 would free")
    return reasons


class Meter:
    def __init__(
        self, task: Task[Any], schedule: Schedule, batch_size: int, allocation: Allocation, reporter: Reporter
    ) -> None:
        self._task, self._schedule, self._batch_size, self._reporter = task, schedule, batch_size, reporter
        self._losses: list[float] = []
        self._size, self._seconds, self._started = 0, 0.0, time.monotonic()
        self._may_advise = task.unit == "tokens"
        self._memory = MemoryWatch(allocation, reporter)

    def start_step(self) -> None:
        self._started = time.monotonic()

    def end_step(self, step: int, loss: float, grad_norm: float, lr: float, size: int) -> None:
        self._size += size
        self._seconds += time.monotonic() - self._started
        self._losses.append(loss)
        unit, total_steps = self._task.unit, self._schedule.total_steps
        mean, speed = sum(self._losses) / len(self._losses), self._size / self._seconds
        line = self._reporter.progress(step, total_steps, loss=mean, tokens_per_s=speed if unit == "tokens" else None)
        if step % self._schedule.logging_steps == 0 or step == total_steps:
            figures = {
                unit: self._size,
                "loss": mean,
                "lr": lr,
                "grad_norm": grad_norm,
                f"{unit}_per_s": round(speed, 1),
            }
            self._reporter.event("step", line.removeprefix("step "), step=step, **figures, **self._memory.read())
            self._advise_once(total_steps - step)
            self._losses, self._size, self._seconds = [], 0, 0.0

    def skip_step(self, step: int) -> None:
        self._reporter.progress(step, self._schedule.total_steps)
        self._reporter.event("step_skipped", f"step {step}: the loss or gradient is not finite", step=step)

    def _advise_once(self, steps_left: int) -> None:
        network, steps = self._task.network, len(self._losses)
        seconds_left = self._seconds / steps * steps_left
        if not self._may_advise or seconds_left < _SLOW_RUN_S:
            return
        self._may_advise = False
        reasons = advise(
            on_gpu=network.device.type != "cpu",
            tokens_per_step=self._size / steps / ranks.count(),
            tokens_per_example=self._size / steps / self._batch_size,
            parameters=network.size(),
            recomputes=network.recomputes,
        )
        if reasons:
            self._reporter.event("slow", f"{seconds_left / 3600:.1f} h to go: {'; '.join(reasons)}", reasons=reasons)
