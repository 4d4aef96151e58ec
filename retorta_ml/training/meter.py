"""Telling how training goes: the progress bar, the log's lines, and why a run is slow."""

import time

from launcher.api import Job
from retorta_ml.memory.watch import MemoryWatch
from retorta_ml.training.cadence import Cadence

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
    def __init__(self, job: Job, cadence: Cadence, step: int, parameters: int, *, recomputes: bool) -> None:
        self._job, self._cadence = job, cadence
        self._parameters, self._recomputes = parameters, recomputes
        self._losses: list[float] = []
        self._tokens, self._seconds, self._steps = 0, 0.0, 0
        self._has_advised = False
        self._started = time.monotonic()
        self._memory = MemoryWatch(job)
        job.progress(step, cadence.total_steps)

    def start_step(self) -> None:
        self._started = time.monotonic()

    def end_step(self, step: int, loss: float, grad_norm: float, lr: float, tokens: int) -> None:
        self._tokens, self._steps = self._tokens + tokens, self._steps + 1
        self._seconds += time.monotonic() - self._started
        self._losses.append(loss)
        mean, speed = sum(self._losses) / len(self._losses), self._tokens / self._seconds
        line = self._job.progress(step, self._cadence.total_steps, loss=mean, tokens_per_s=speed)
        if step % self._cadence.logging_steps == 0 or step == self._cadence.total_steps:
            figures = {"loss": mean, "lr": lr, "grad_norm": grad_norm, "tokens_per_s": round(speed, 1)}
            figures |= self._memory.read()
            self._job.event("step", line.removeprefix("step "), step=step, tokens=self._tokens, **figures)
            self._advise_once(step)
            self._losses, self._tokens, self._seconds, self._steps = [], 0, 0.0, 0

    def skip_step(self, step: int) -> None:
        self._job.progress(step, self._cadence.total_steps)
        self._job.event("step_skipped", f"step {step}: the loss or gradient is not finite", step=step)

    def _advise_once(self, step: int) -> None:
        seconds_left = self._seconds / self._steps * (self._cadence.total_steps - step)
        if self._has_advised or seconds_left < _SLOW_RUN_S:
            return
        self._has_advised = True
        reasons = advise(
            on_gpu=self._job.device != "cpu",
            tokens_per_step=self._tokens / self._steps / self._job.world_size,
            tokens_per_example=self._tokens / self._steps / self._job.config.train.batch_size,
            parameters=self._parameters,
            recomputes=self._recomputes,
        )
        if reasons:
            self._job.event("slow", f"{seconds_left / 3600:.1f} h to go: {'; '.join(reasons)}", reasons=reasons)
