"""How many steps a run takes, and how often it logs, validates and saves."""

import dataclasses
import math

from jobs.training.batches import steps_per_epoch
from launcher.api import Train

SAVE_SECONDS = 600


@dataclasses.dataclass(frozen=True)
class Cadence:
    total_steps: int
    epochs: float
    logging_steps: int
    eval_steps: int
    save_steps: int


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
