"""Reading what a run that has answered leaves behind: `evaluation.json`, and the predictions that it names."""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from launcher import files
from launcher.results.figures import SPLITS, Interval, is_number
from launcher.runs.folder import RunFolder

PREDICTIONS = "predictions.jsonl"


@dataclasses.dataclass(frozen=True)
class Estimate:
    value: float
    interval: Interval | None


@dataclasses.dataclass(frozen=True)
class ClassScores:
    label: str
    support: int
    figures: dict[str, Estimate]
    """Precision, recall and F1."""


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """Of the answers to one split."""

    split: str
    predictions: Path
    rows: int
    available: int
    digest: str
    seen_in_training: int | None
    figures: dict[str, Estimate]
    """By their full names, as in `test_rouge_l`."""
    classes: list[ClassScores]
    confusion: dict[tuple[str, str], int]
    """By reference and prediction."""

    def describe_rows(self, *, with_split: bool = True) -> str:
        some = f"{self.rows:,} of " if self.rows < self.available else ""
        return f"{some}{self.available:,} {f'{SPLITS[self.split]} ' * with_split}row{'s' * (self.available != 1)}"

    def worst_classes(self) -> list[ClassScores]:
        """All, from the lowest F1 up."""
        return sorted(
            self.classes, key=lambda own: (own.figures["f1"].value if "f1" in own.figures else 0, -own.support)
        )


def read_evaluations(run: RunFolder) -> dict[str, Evaluation]:
    """By split. A user's job may have written a file of that name with anything in it."""
    try:
        stored = files.read_json(run.path / "evaluation.json") or {}
        return {split: _parse(run, split, stored[split]) for split in SPLITS if split in stored}
    except (ValueError, LookupError, TypeError, AttributeError):
        return {}


def read_benchmarks(run: RunFolder) -> dict[str, Estimate]:
    """The figures of `job.lm_eval`, by their full names. They are of no split's rows."""
    try:
        stored = files.read_json(run.path / "evaluation.json")["lm_eval"]["figures"]
        return {f"test_{name}": estimate for name, estimate in read_estimates(stored).items()}
    except (ValueError, LookupError, TypeError, AttributeError):
        return {}


def read_predictions(path: Path) -> Iterator[dict[str, Any]]:
    """One at a time, less the lines that are not predictions. There are none if the file was deleted."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        for index, line in enumerate(file):
            try:
                found = json.loads(line)
            except ValueError:
                continue
            if isinstance(found, dict) and "prompt" in found and "prediction" in found:
                found.setdefault("row", index)
                yield found


def _parse(run: RunFolder, split: str, stored: dict[str, Any]) -> Evaluation:
    return Evaluation(
        split=split,
        predictions=run.path / stored["predictions"],
        rows=int(stored["rows"]),
        available=int(stored["available"]),
        digest=stored["digest"],
        seen_in_training=stored.get("seen_in_training"),
        figures={f"{split}_{name}": estimate for name, estimate in read_estimates(stored["figures"]).items()},
        classes=[
            ClassScores(label, own["support"], read_estimates(own)) for label, own in stored.get("classes", {}).items()
        ],
        confusion={(reference, prediction): count for reference, prediction, count in stored.get("confusion", ())},
    )


def read_estimates(stored: dict[str, Any]) -> dict[str, Estimate]:
    found = {}
    for name, own in stored.items():
        if isinstance(own, dict) and is_number(own["value"]):
            has_interval = is_number(own.get("low")) and is_number(own.get("high"))
            found[name] = Estimate(own["value"], Interval(own["low"], own["high"]) if has_interval else None)
    return found
