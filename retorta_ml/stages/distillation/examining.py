"""Judging the models that a student is compared with, on the rows that it is judged on."""

import dataclasses
import itertools
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from launcher.api import Config, Job
from retorta_ml.data.splits import Split, Splits
from retorta_ml.distributed import ranks
from retorta_ml.generation.journal import CannotAnswer, Journal, Rows
from retorta_ml.models.loading import Model
from retorta_ml.stages.answering import answer_rows, journal_of, room_for_references
from retorta_ml.stages.inference import measure_loss
from retorta_ml.stages.judging import Judge
from retorta_ml.stages.training import train_aside
from retorta_ml.stages.training_answers import DEBUG_ROWS, validation_rows
from retorta_ml.tasks.supervised import Supervised
from retorta_ml.tasks.task import Better

FEWEST_VALIDATION_ROWS = 32
"""That a distillation answers, as with fewer its models could not be told apart."""

Figures = dict[str, dict[str, float]]
"""By name, each with its `value`, and those of answers with `low` and `high`."""


def examined(job: Job, role: str, split: str) -> Figures | None:
    """What `examine` found, in this attempt or an earlier one."""
    figures: Figures | None = ranks.from_first(lambda: job.recall(f"examined-{role}-{split}"))
    return figures


def scores_file(job: Job, role: str, split: str) -> Path:
    return job.path / "compared" / f"{role}_{split}.npy"


def examine(job: Job, model: Model, role: str, splits: Splits, split: Split) -> Figures:
    """Its loss, and the figures of its answers. Once for each `role` and split, going on after a stop."""
    if (figures := examined(job, role, split.name)) is not None:
        return figures
    figures = {name: {"value": value} for name, value in measure_loss(job, model, split, splits).items()}
    judge, journal = Judge(job, model.network.family, splits.references, model.labels), _journal(job, role, split)
    try:
        if judge.figures and any(True for _ in _rows(job, model, splits, split)):
            room = room_for_references(job.config, model, (e for _, e in _rows(job, model, splits, split)))
            what = f"{split.name} prompts by the {role.replace('_', ' ')}"
            answer_rows(job, model, _rows(job, model, splits, split), journal, what=what, max_new_tokens=room)
            predictions, table = (
                journal.predictions(_rows(job, model, splits, split)),
                scores_file(job, role, split.name),
            )
            answered = ranks.from_first(lambda: judge.examine(predictions, table.with_suffix(".jsonl"), table))
            figures = answered | {name: figure for name, figure in figures.items() if name not in answered}
    except CannotAnswer as error:
        job.warn(f"The {role.replace('_', ' ')} is judged by its loss alone. {error}", answers="impossible")
    shown = ", ".join(f"{name} {figure['value']:.3f}" for name, figure in figures.items() if figure["value"])
    job.event(
        "examined", f"{role.replace('_', ' ')}, {split.name}: {shown}", role=role, split=split.name, figures=figures
    )
    job.remember(f"examined-{role}-{split.name}", figures)
    journal.discard()
    return figures


def train_and_examine(job: Job, model: Model, role: str, splits: Splits, config: Config, held: Sequence[Split]) -> None:
    """On the labels alone. Only what it scored is kept."""
    task = Supervised(model, dataclasses.replace(splits, test=None))
    train_aside(job, task, role, config, _Examination(job, model, role, splits, held))
    remove_checkpoints(job, role)


def remove_checkpoints(job: Job, name: str) -> None:
    ranks.wait_for_all()
    if ranks.own() == 0:
        shutil.rmtree(job.checkpoints_dir / name, ignore_errors=True)


def report_figures(job: Job, role: str, split: str, figures: Figures, suffix: str = "") -> None:
    job.report(**{f"{role}_{split}_{name}{suffix}": figure["value"] for name, figure in figures.items()})


@dataclasses.dataclass
class _Examination:
    """It runs inside the loop, which saves the weights if a stop comes while they answer."""

    job: Job
    model: Model
    role: str
    splits: Splits
    held: Sequence[Split]
    figures: Mapping[str, Better] = dataclasses.field(default_factory=dict)

    def validate(self) -> dict[str, float]:
        return {}

    def after_training(self, *, has_new_weights: bool) -> None:
        for split in self.held:
            if has_new_weights:  # steps that were taken again may have rounded differently
                _journal(self.job, self.role, split).discard()
                self.job.remember(f"examined-{self.role}-{split.name}", None)
        for split in self.held:
            examine(self.job, self.model, self.role, self.splits, split)


def _journal(job: Job, role: str, split: Split) -> Journal:
    return journal_of(job, f"{role}-{split.name}")


def _rows(job: Job, model: Model, splits: Splits, split: Split) -> Rows:
    if split.name == "valid":
        return validation_rows(job, model, splits, FEWEST_VALIDATION_ROWS)
    most = DEBUG_ROWS if job.config.debug else None
    return enumerate(itertools.islice(split, most)) if job.config.eval.answer_test else ()
