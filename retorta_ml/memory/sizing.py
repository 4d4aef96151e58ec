"""Choosing the micro-batch and gradient checkpointing. The plan does it with estimates, the node with measures."""

import bisect
import dataclasses
from collections.abc import Callable

# Matrix products are at full speed by these many tokens, so more would only take memory.
USEFUL_TOKENS = {"cpu": 400, "cuda": 16384}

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
