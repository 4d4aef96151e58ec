"""What follows from the step alone: its examples, its learning rate, and whether to log, validate or save."""

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from launcher.api import Train

_AUTO_EPOCHS, _MOST_AUTO_EPOCHS, _TEXTS_TO_CLASSIFY = 3, 10, 7000
_SAVE_AFTER_S, _SAVE_AT_LATEST_S = 600, 3600
_WORK_PER_PAUSE = 50


@dataclasses.dataclass(frozen=True)
class Schedule:
    total_steps: int
    epochs: float
    logging_steps: int
    eval_steps: int
    save_steps: int


def should_save(train: Train, *, is_its_step: bool, unsaved_s: float, pause_s: Callable[[], float]) -> bool:
    """Unless the user has set the steps, a save waits until it would take a fiftieth of the work that it keeps."""
    if is_its_step and train.save_steps:
        return True
    is_due = is_its_step or unsaved_s > _SAVE_AFTER_S
    return is_due and unsaved_s >= min(_WORK_PER_PAUSE * pause_s(), _SAVE_AT_LATEST_S)


def auto_epochs(examples: int, *, classifies: bool) -> int:
    """A classifier has one target a text, so over few texts it needs more passes than a model that writes."""
    wanted = round(_TEXTS_TO_CLASSIFY / max(examples, 1)) if classifies else 0
    return max(min(wanted, _MOST_AUTO_EPOCHS), _AUTO_EPOCHS)


def plan_schedule(train: Train, examples: int) -> Schedule:
    per_epoch = steps_per_epoch(examples, train.batch_size)
    total = train.max_steps or (train.epochs or _AUTO_EPOCHS) * per_epoch
    by_size = next(
        steps
        for most, steps in ((999, 5), (5000, 10), (10_000, 20), (100_000, 50), (math.inf, 100))
        if examples <= most
    )
    return Schedule(
        total_steps=total,
        epochs=total / per_epoch,
        logging_steps=train.logging_steps or min(by_size, max(total // 4, 1)),
        # Below 50 steps apart, validating would take as long as training.
        eval_steps=train.eval_steps or min(max(total // 10, 50), 2000),
        save_steps=train.save_steps or min(max(total // 4, 10), 500),
    )


def steps_per_epoch(examples: int, batch_size: int) -> int:
    return math.ceil(examples / batch_size)


def indices_of_step(step: int, examples: int, batch_size: int, seed: int) -> list[int]:
    """For steps from 1. A function of its arguments alone, so resuming needs no state but the step."""
    epoch, position = divmod(step - 1, steps_per_epoch(examples, batch_size))
    return list(map(int, _order(examples, seed, epoch)[position * batch_size :][:batch_size]))


@functools.lru_cache(maxsize=1)
def _order(examples: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(examples)


def lr_factor(step: int, total_steps: int, train: Train) -> float:
    """For steps from 1. Neither the first nor the last step is wasted at a rate of zero."""
    warmup_steps = math.ceil(train.warmup * total_steps)
    if step <= warmup_steps:
        return step / warmup_steps
    done = (step - 1 - warmup_steps) / (total_steps - warmup_steps)
    return {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[train.schedule]
