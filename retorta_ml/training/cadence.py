"""How many steps a run takes, and how often it logs, validates and saves."""

import dataclasses
import math
from collections.abc import Callable

from launcher.api import Train
from retorta_ml.training.batches import steps_per_epoch

_SAVE_AFTER_S, _SAVE_AT_LATEST_S = 600, 3600
_WORK_PER_PAUSE = 50


@dataclasses.dataclass(frozen=True)
class Cadence:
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


def plan_cadence(train: Train, examples: int) -> Cadence:
    per_epoch = steps_per_epoch(examples, train.batch_size)
    total = train.max_steps or train.epochs * per_epoch
    by_size = next(
        steps
        for most, steps in ((999, 5), (5000, 10), (10_000, 20), (100_000, 50), (math.inf, 100))
        if examples <= most
    )
    return Cadence(
        total_steps=total,
        epochs=total / per_epoch,
        logging_steps=train.logging_steps or min(by_size, max(total // 4, 1)),
        # Below 50 steps apart, validating would take as long as training.
        eval_steps=train.eval_steps or min(max(total // 10, 50), 2000),
        save_steps=train.save_steps or min(max(total // 4, 10), 500),
    )
