"""Whether a teacher would help its student, and whether it did."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from retorta_ml.evaluation.faults import FAULTS
from retorta_ml.evaluation.metrics import LABELS
from retorta_ml.evaluation.own_metric import Better

_ONE_SIDED_Z, _TWO_SIDED_Z = 1.645, 1.96
_MOST_FAULTY = 0.5
_MOST_GAPS = 5  # a student that lies further from the baseline has no gap worth dividing by
_LOSSES: dict[str, Better] = {"bits_per_byte": "lower", "loss": "lower"}  # the first compares across tokenizers
_LABELS = LABELS | {"bits_per_byte": "Bits per byte", "loss": "Loss"}


@dataclasses.dataclass(frozen=True)
class Scored:
    """A model on one split."""

    figures: Mapping[str, Mapping[str, float]]
    table: Path
    """Of its rows' scores, if it has answered."""

    def value(self, name: str) -> float:
        return self.figures[name]["value"]


@dataclasses.dataclass(frozen=True)
class Verdict:
    verdict: str
    helped: bool | None
    """None where the run cannot tell."""
    figure: str
    gap_closed: float | None = None


def why_no_help(teacher: Scored, trial: Scored, better: Mapping[str, Better]) -> str | None:
    """What speaks against the teacher, as a predicate. The answers decide, and the loss where they are within noise."""
    for name in FAULTS.keys() & teacher.figures.keys() & trial.figures.keys():
        if teacher.value(name) >= _MOST_FAULTY and teacher.value(name) > trial.value(name):
            name = max(FAULTS, key=teacher.value)
            return f"gives {name.removesuffix('_share')} answers to {teacher.value(name):.0%} of the prompts"
    if not (quality := _first_shared([teacher, trial], better)):
        return "has no answer to learn within data.max_length tokens"
    lead = _lead(teacher, trial, *quality)
    name, way = quality if abs(lead) > _ONE_SIDED_Z else _first_shared([teacher, trial], {}) or quality
    if _gain(teacher, trial, name, way) > 0:
        return None
    return f"is no better at the task than the student after a short trial ({_against(teacher, trial, name)})"


def give_verdict(
    sides: Mapping[str, Scored], better: Mapping[str, Better], objection: str | None, *, is_ignored: bool
) -> Verdict:
    """`sides` has the student, and may have the teacher and the baseline."""
    student, teacher, baseline = sides["student"], sides.get("teacher"), sides.get("baseline")
    name, way = _first_shared(list(sides.values()), better) or ("loss", "lower")
    if is_ignored:
        return Verdict(
            f"The teacher did not help: it {objection}, so the student learnt from the labels alone.", False, name
        )
    if not teacher:
        said = f"{_label(name)} {_number(name, student.value(name))}"
        return Verdict(
            f"The student was judged against its teacher's answers, as the data has none: {said}.", None, name
        )
    if not baseline:
        return _without_baseline(student, teacher, name, way, objection)
    gain, gap = _gain(student, baseline, name, way), _gain(teacher, baseline, name, way)
    closed = gain / gap if gap > abs(gain) / _MOST_GAPS else None
    said = f"the student has {_against(student, baseline, name)} when trained alone"
    if gain <= 0:
        return Verdict(f"The teacher did not help: {said}.", False, name, closed)
    said += "" if closed is None else f", which closes {closed:.0%} of the gap to the teacher"
    if name in _LOSSES:
        return Verdict(f"The teacher lowered the loss, but no answers were judged: {said}.", None, name, closed)
    if _lead(student, baseline, name, way) < _TWO_SIDED_Z:
        return Verdict(f"The teacher did not help beyond noise: {said}.", None, name, closed)
    return Verdict(f"The teacher helped: {said}.", True, name, closed)


def _without_baseline(student: Scored, teacher: Scored, name: str, way: Better, objection: str | None) -> Verdict:
    said, advice = f"{_against(student, teacher, name)} for its teacher", "job.baseline=true would measure"
    if objection:
        return Verdict(f"The teacher probably did not help: it {objection}; {advice} it.", False, name)
    if _gain(teacher, student, name, way) <= 0:
        return Verdict(f"The teacher may not have helped: the student has {said}; {advice} it.", None, name)
    return Verdict(f"The student has {said}; {advice} what the teacher added.", None, name)


def _first_shared(sides: list[Scored], better: Mapping[str, Better]) -> tuple[str, Better] | None:
    ranked = {**better, **_LOSSES}.items()
    return next(((n, way) for n, way in ranked if n not in FAULTS and all(n in side.figures for side in sides)), None)


def _gain(first: Scored, second: Scored, name: str, way: Better) -> float:
    return (first.value(name) - second.value(name)) * (-1 if way == "lower" else 1)


def _lead(first: Scored, second: Scored, name: str, way: Better) -> float:
    """In standard errors, on the rows that both answered: a sign-flip test in its normal form. 0 without such rows."""
    if not all("low" in side.figures[name] for side in (first, second)):
        return 0.0
    ours, theirs = np.load(first.table), np.load(second.table)
    if not np.array_equal(ours["row key"], theirs["row key"]):
        _, our_rows, their_rows = np.intersect1d(ours["row key"], theirs["row key"], return_indices=True)
        ours, theirs = ours[our_rows], theirs[their_rows]
    gains = (ours[name] - theirs[name]) * (-1 if way == "lower" else 1)
    return float(gains.sum()) / (math.sqrt(gains @ gains) or 1)


def _against(first: Scored, second: Scored, name: str) -> str:
    return f"{_label(name)} {_number(name, first.value(name))} against {_number(name, second.value(name))}"


def _label(name: str) -> str:
    label = _LABELS.get(name, name)
    return label.lower()[0] + label[1:] if label[1:2].islower() else label


def _number(name: str, value: float) -> str:
    return f"{value:.1%}" if name in LABELS else f"{value:.4g}"
