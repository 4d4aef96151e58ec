"""Judging what a model answered: the figures with their intervals, the run's files of them, and the warnings."""

import dataclasses
import math
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from launcher.api import Job
from retorta_ml.data.examples import Example, Family, Prediction, label_kind
from retorta_ml.evaluation.confusion import Confusion
from retorta_ml.evaluation.faults import FAULTS, warn_of_answers as warn_of_answers
from retorta_ml.evaluation.files import (
    encode_prediction,
    store_evaluation,
    whole_file,
    write_predictions as write_predictions,
)
from retorta_ml.evaluation.intervals import Figure
from retorta_ml.evaluation.metrics import LABELS, parse_metrics
from retorta_ml.evaluation.tally import FullTally, Tally
from retorta_ml.stages.metric_checks import answer_figures

_SPLIT_NAMES = {"valid": "validation"}
_ONE_SIDED_Z = 1.645

Scores = dict[str, float]


class Judge:
    """`examples` is a sample of the data, which decides the usual figures. `labels` are a classifier's."""

    def __init__(self, job: Job, family: Family, examples: Sequence[Example], labels: Sequence[str] | None) -> None:
        self.figures = answer_figures(job.config, family, examples)
        self._job, self._labels = job, labels or ()
        self._of_classes = family == "classifier" and label_kind(examples) == "class"
        asked = parse_metrics(job.config.eval.metrics)
        self._own = {name: own.load(job.path / "work") for name, own in asked.items() if own}
        # A mistake in the user's function should show now, and not after hours of training.
        self.score(Prediction(0, example, text) for example in examples[:1] for text in example.references()[:1])

    def score(self, predictions: Iterable[Prediction]) -> Scores:
        """The figures' values. Nothing is written."""
        tally = self._tally()
        for prediction in predictions:
            tally.add(prediction)
            self._job.alive()
        return tally.values()

    def record(
        self,
        split: str,
        predictions: Iterable[Prediction],
        *,
        file: str,
        available: int,
        seen_in_training: int | None,
        before: Sequence[Prediction] | None = None,
    ) -> Scores:
        """On rank 0, write the predictions to `file`, report the figures, and warn. Return the figures' values.

        `available` counts the split's rows, and `before` has the answers of the untrained model.
        """
        job, untrained = self._job, self._tally()
        earlier = {prediction.row: untrained.add(prediction) for prediction in before or ()}
        pairs = []

        def pair(prediction: Prediction, scores: Scores) -> None:
            if earlier.get(prediction.row):
                pairs.append((earlier[prediction.row], scores))

        tally, figures = self._tabulate(predictions, job.path / file, job.path / "scores" / f"{split}.npy", pair)
        if not tally.rows:
            return {}
        entry = dict(predictions=file, rows=tally.rows, available=available, digest=tally.digest)
        entry |= dict(seen_in_training=seen_in_training, figures=_as_json(figures))
        by_class = tally.pool.describe(self._labels) if isinstance(tally.pool, Confusion) else {}
        store_evaluation(job.path, split, entry | by_class)
        values, values_before = tally.values(), untrained.values()
        job.report(
            **{f"{split}_{name}": value for name, value in values.items()},
            **{f"{split}_{name}_before": value for name, value in values_before.items()},
        )
        self._announce(split, figures, tally.rows, available, values_before)
        self._warn(_SPLIT_NAMES.get(split, split), tally, pairs)
        return values

    def examine(self, predictions: Iterable[Prediction], file: Path, table: Path) -> dict[str, dict[str, float]]:
        """The figures of another model than the run's own, with their intervals. Only the two files are written."""
        return _as_json(self._tabulate(predictions, file, table)[1])

    def _tabulate(
        self,
        predictions: Iterable[Prediction],
        file: Path,
        table: Path,
        note: Callable[[Prediction, Scores], None] = lambda *_: None,
    ) -> tuple[FullTally, dict[str, Figure]]:
        with tempfile.TemporaryFile(dir=self._job.path) as scratch:  # /tmp may be memory
            tally = FullTally(self.figures, self._own, scratch, of_classes=self._of_classes)
            with whole_file(file) as lines:
                for prediction in predictions:
                    lines.write(encode_prediction(prediction, scores := tally.add(prediction)))
                    note(prediction, scores)
                    self._job.alive()
            if not tally.rows:
                return tally, {}
            with whole_file(table) as rows:
                return tally, tally.finish(rows, self._job.alive)

    def _tally(self) -> Tally:
        return Tally(self.figures, self._own, of_classes=self._of_classes)

    def _announce(self, split: str, figures: Mapping[str, Figure], rows: int, available: int, before: Scores) -> None:
        shown = [
            f"{name} {figure.value:.3f} ({figure.low:.3f} to {figure.high:.3f}"
            + (f"; untrained {before[name]:.3f})" if before else ")")
            for name, figure in figures.items()
            if figure.value or name not in FAULTS
        ]
        count = f"{rows:,} rows" if rows == available else f"{rows:,} of {available:,} rows"
        message = f"{split}, {count}, with 95% intervals: {', '.join(shown)}"
        self._job.event("judged", message, split=split, rows=rows, figures=_as_json(figures))

    def _warn(self, split: str, tally: Tally, pairs: list[tuple[Scores, Scores]]) -> None:
        warn_of_answers(self._job, tally.values(), f"the {split} answers")
        if isinstance(tally.pool, Confusion) and (label := tally.pool.sole_prediction()):
            self._job.warn(
                f"The model gives every {split} example the class {label!r}, so it has not learnt to tell them apart. "
                "If that class is much the commonest, set train.class_weights=balanced. Otherwise train it for "
                "longer, or with another train.lr.",
                answers="one_class",
            )
        if pairs:
            self._warn_if_worse(split, pairs)

    def _warn_if_worse(self, split: str, pairs: list[tuple[Scores, Scores]]) -> None:
        """By the first figure that rows have of their own, and a one-sided sign-flip test in its normal form."""
        name = next((name for name in self.figures if name in pairs[0][0]), "accuracy")
        sign = -1 if self.figures.get(name) == "lower" else 1
        losses = [sign * (before[name] - now[name]) for before, now in pairs]
        if sum(losses) > _ONE_SIDED_Z * math.hypot(*losses):
            was, now = (sum(scores[name] for scores in side) / len(pairs) for side in zip(*pairs, strict=True))
            self._job.warn(
                f"The answers are worse than before training: on the same {len(pairs):,} {split} rows, "
                f"{LABELS.get(name, name)} went from {was:.3f} to {now:.3f}. Most often train.lr is too high, there "
                "are too many epochs for the data, or a teacher is poor at the task: lower it, keep the best "
                f"checkpoint with train.best_by={name}, or fine-tune the teacher first.",
                answers="worse",
            )


def _as_json(figures: Mapping[str, Figure]) -> dict[str, dict[str, float]]:
    return {name: dataclasses.asdict(figure) for name, figure in figures.items()}
