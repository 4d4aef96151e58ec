"""Choosing the micro-batch and gradient checkpointing. The plan does it with estimates, the node with measures."""

import bisect
import dataclasses
import math
from collections.abc import Callable

from launcher.api import Train
from retorta_ml.memory.estimate import Method, StepMemory, Workload, heap_hole_bytes, step_memory

# Matrix products are at full speed by these many tokens, so more would only take memory.
USEFUL_TOKENS = {"cpu": 400, "cuda": 16384}
# Beside the tensors. On the CPU: Python, torch, transformers and the supervisor. On a GPU: CUDA's context.
RUNTIME_BYTES = {"cpu": 600 * 2**20, "cuda": 600 * 2**20}

Peak = Callable[[int, bool], float]
"""The bytes of a step, given a micro-batch's tokens and whether activations are recomputed."""


@dataclasses.dataclass(frozen=True)
class Sizing:
    tokens: int
    recomputes: bool


def choose_sizing(peak: Peak, room: float, *, least: int, most: int, recomputes: bool | None) -> Sizing:
    """The largest micro-batch within `room`, or else the least. Recomputing costs a third, so it comes last."""
    if recomputes is None:
        recomputes = peak(least, False) > room and peak(least, True) < peak(least, False)
    sizes = range(least, max(most, least) + 1)
    fitting = bisect.bisect_right(sizes, room, key=lambda tokens: peak(tokens, recomputes))
    return Sizing(sizes[max(fitting - 1, 0)], recomputes)


def shrink(sizing: Sizing, *, least: int, may_recompute: bool) -> Sizing:
    """Half the tokens, or else recomputing; the same sizing once nothing is left to give."""
    if sizing.tokens > least:
        return Sizing(max(sizing.tokens // 2, least), sizing.recomputes)
    return Sizing(sizing.tokens, sizing.recomputes or may_recompute)


def confirm_sizing(
    sizing: Sizing, rehearse: Peak, room: float, *, least: int, may_recompute: bool
) -> tuple[Sizing, float]:
    """Shrink until a real step is within `room`, or nothing is left to give. Return the last one's peak too."""
    while (peak := rehearse(sizing.tokens, sizing.recomputes)) > room:
        if sizing.tokens > least:
            sizing = Sizing(max(sizing.tokens * 2 // 3, least), sizing.recomputes)
        elif may_recompute and not sizing.recomputes:
            sizing = Sizing(least, recomputes=True)
        else:
            break
    return sizing, peak


@dataclasses.dataclass(frozen=True)
class Fit:
    """One rank's step, as the node is expected to arrange it."""

    work: Workload
    sizing: Sizing
    step: StepMemory
    runtime: int

    @property
    def peak(self) -> int:
        return self.step.peak + self.runtime


def fit_step(work: Workload, method: Method, train: Train, memory: float, shardable_over: int) -> Fit:
    """In one rank's `memory`. Under `train.parallel=auto`, sharded only if whole weights do not leave the reserve."""
    room = memory * (1 - train.memory_reserve)
    whole = _fit(work, method, train, room)
    if shardable_over == 1 or train.parallel == "ddp" or (train.parallel == "auto" and whole.peak <= room):
        return whole
    sharded = _fit(dataclasses.replace(work, shards=shardable_over), method, train, room)
    return sharded if train.parallel == "fsdp" or sharded.peak < whole.peak else whole


def _fit(work: Workload, method: Method, train: Train, room: float) -> Fit:
    runtime, longest = RUNTIME_BYTES[work.device], work.lengths.longest
    if method.quantize != "none":
        runtime += heap_hole_bytes(map(math.prod, work.shape.matrices), work.value_bytes, work.device)
    least, most = longest, min(USEFUL_TOKENS[work.device], work.step_tokens)
    if train.micro_batch:
        least = most = min(dataclasses.replace(work, batch_size=train.micro_batch).step_tokens, work.step_tokens)
    sizing = choose_sizing(
        lambda tokens, recomputes: step_memory(work, method, tokens, recomputes=recomputes).peak + runtime,
        room=room,
        least=least,
        most=most,
        recomputes=train.gradient_checkpointing,
    )
    return Fit(work, sizing, step_memory(work, method, sizing.tokens, recomputes=sizing.recomputes), runtime)
