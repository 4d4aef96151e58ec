"""A task's figures on held-out examples."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from launcher.api import JobError, Stopped
from retorta_ml.distributed import ranks
from retorta_ml.tasks.task import Dataset, Task, add_up
from retorta_ml.training.micro_batching import LocalBatch, MicroBatcher

_EXAMPLES_AT_ONCE = 64


@torch.no_grad()
def evaluate(
    batcher: MicroBatcher,
    examples: Dataset[Any],
    most: int | None = None,
    should_stop: Callable[[], bool] = lambda: False,
    *,
    alone: bool = False,
) -> dict[str, float]:
    """On the first `most`, shared among the ranks unless `alone`. Raises `Stopped` on all if one should stop."""
    task, at_once = batcher.task, _EXAMPLES_AT_ONCE * (1 if alone else ranks.count())
    task.network.module.eval()
    indices, count = range(len(examples))[:most], 0
    sums: dict[str, Tensor] = {}
    for start in indices[::at_once]:
        local = batcher.local_batch([examples[index] for index in indices[start : start + at_once]], alone=alone)
        own = batcher.run(local, functools.partial(_measure, task, local, should_stop))
        for measure in [own] if alone else ranks.gather(own):
            if measure is None:
                raise Stopped
            sums = add_up([sums, measure])
        count += local.global_count
    figures = task.summarize(sums, count)
    if figures.keys() != task.figures.keys():
        raise JobError(
            f"{type(task).__name__} measures {', '.join(figures)}, but its `figures` are {', '.join(task.figures)}: "
            'give each as "lower" or "higher" there.'
        )
    return {name: figures[name] for name in task.figures}


def _measure(task: Task[Any], local: LocalBatch, should_stop: Callable[[], bool]) -> dict[str, Tensor] | None:
    sums: dict[str, Tensor] = {}
    for batch in local.micro_batches:
        if should_stop():
            return None
        with task.network.autocast():
            sums = add_up([sums, task.measure(batch)])
    return {name: total.cpu() for name, total in sums.items()}
