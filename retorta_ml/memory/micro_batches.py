"""Cutting a rank's examples into micro-batches that fit its memory."""

import dataclasses
import math
from collections.abc import Sequence

NO_TOKEN_LIMIT = 2**31


@dataclasses.dataclass(frozen=True)
class MicroBatchLimit:
    tokens: int = NO_TOKEN_LIMIT
    examples: int | None = None
    may_recompute: bool = False
    """Whether gradient checkpointing may be turned on, should one example prove too much."""


def cut(sizes: Sequence[int], limit: MicroBatchLimit, *, packed: bool) -> list[list[int]]:
    """Groups of indices into `sizes`, longest first. An example over the limit goes alone."""
    groups: list[list[int]] = []
    loads: list[int] = []
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        # Packed, an example takes the first gap that it fits. Padded, it joins only its nearest in length.
        for number in range(len(groups)) if packed else range(len(groups))[-1:]:
            group = groups[number]
            load = loads[number] + (sizes[index] if packed else sizes[group[0]])
            is_near = packed or 4 * sizes[index] >= 3 * sizes[group[0]]
            if load <= limit.tokens and len(group) < (limit.examples or math.inf) and is_near:
                group.append(index)
                loads[number] = load
                break
        else:
            groups.append([index])
            loads.append(sizes[index])
    return groups
