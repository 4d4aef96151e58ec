"""Which examples make each step, and how a step is dealt to ranks and cut into micro-batches."""

import dataclasses
import functools
import heapq
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from retorta_ml.data.encoding import Encoded
from retorta_ml.models.locate import Family


@dataclasses.dataclass(frozen=True)
class MicroBatchLimit:
    tokens: int
    examples: int | None = None
    may_recompute: bool = False
    """Whether gradient checkpointing may be turned on, should one example prove too much."""


def steps_per_epoch(examples: int, batch_size: int) -> int:
    return math.ceil(examples / batch_size)


def indices_of_step(step: int, examples: int, batch_size: int, seed: int) -> list[int]:
    """For steps from 1. A function of its arguments alone, so resuming needs no state but the step."""
    epoch, position = divmod(step - 1, steps_per_epoch(examples, batch_size))
    return list(map(int, _order(examples, seed, epoch)[position * batch_size :][:batch_size]))


@functools.lru_cache(maxsize=1)
def _order(examples: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(examples)


def size_of(example: Encoded, family: Family) -> int:
    """The tokens that pass through the model's layers."""
    return len(example.inputs) + (len(example.targets) if family == "seq2seq" else 0)


def deal(sizes: Sequence[int], hands: int) -> list[list[int]]:
    """Indices into `sizes` for each of so many ranks, whose totals differ by no more than one example's size."""
    if hands == 1:
        return [list(range(len(sizes)))]
    dealt: list[list[int]] = [[] for _ in range(hands)]
    loads = [(0, hand) for hand in range(hands)]
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        load, hand = loads[0]
        dealt[hand].append(index)
        heapq.heapreplace(loads, (load + sizes[index], hand))
    return dealt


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
