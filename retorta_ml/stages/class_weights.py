"""`train.class_weights`: read and checked before the queue, and given to the task in the job. No torch."""

import itertools
import math
import unicodedata
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

from launcher.api import Config, Data, Preflight, RequestError, suggest
from retorta_ml.context import Reporter
from retorta_ml.data.examples import label_kind
from retorta_ml.data.limits import SAMPLE_ROWS
from retorta_ml.data.reading import SAMPLE, open_reader
from retorta_ml.stages.inputs import DataSample

if TYPE_CHECKING:
    from retorta_ml.tasks.supervised import TokenTask

_BALANCED = "balanced"
_FORM = "write `balanced`, or each class with its weight, as in spam:5,ham:1"
_MOST_WEIGHT = 1e6
_MOST_ROWS_SEARCHED = 100_000  # about a second
_SHOWN_CLASSES = 20


def check_class_weights(preflight: Preflight, sample: DataSample) -> None:
    if (text := preflight.config.train.class_weights) is None:
        return
    data, named = preflight.config.data, parse_weights(text, preflight.config.data)
    if sample.columns.shape != "label" and not sample.is_guess:
        raise _not_a_classifier()
    if label_kind(sample.examples) != "class":
        raise RequestError("train.class_weights is for texts that have one class each, and these do not: drop it.")
    classes = {example.label for example in sample.examples if example.label}
    if sample.is_coming or named.keys() <= classes:
        return
    if len(sample.examples) == SAMPLE_ROWS:  # a rare class may first come later
        classes, is_whole = preflight.once(_find_classes, data)
        if not is_whole:
            return
    _check_known(named, classes)


def weigh_classes(task: "TokenTask", config: Config, reporter: Reporter) -> None:
    if (text := config.train.class_weights) is None:
        return
    if not (labels := task.model.labels):
        raise _not_a_classifier()
    named = parse_weights(text, config.data) or balanced_weights(task.splits.class_counts)
    _check_known(named, labels)
    weights = {label: named.get(label, 1.0) for label in labels}
    task.weigh_classes(list(weights.values()))
    shown = ", ".join(f"{label} {weight:.3g}" for label, weight in list(weights.items())[:_SHOWN_CLASSES])
    reporter.event("class_weights", shown + ", ..." * (len(weights) > _SHOWN_CLASSES), weights=weights)


def balanced_weights(counts: Mapping[str, int]) -> dict[str, float]:
    """Each class weighs the same in all, and an example 1 on average."""
    total = sum(counts.values())
    return {label: total / (len(counts) * count) for label, count in counts.items()}


def parse_weights(text: str, data: Data) -> dict[str, float]:
    """By class, spelt as the data's cells are read. Empty for `balanced`."""
    if text.strip().lower() == _BALANCED:
        return {}
    weights: dict[str, float] = {}
    begun = ""  # of a label that holds commas
    for part in unicodedata.normalize("NFC", text).split(","):
        if weights and not begun and part.isdecimal():
            raise RequestError(f"train.class_weights={text} seems to have a decimal comma: write 1.5, with a point.")
        if ":" not in part:
            begun += part + ","
            continue
        label, _, number = (begun + part).rpartition(":")
        label, begun = (label.lower() if "lower" in data.normalize else label).strip(), ""
        if label in weights:
            raise RequestError(f"train.class_weights names the class {label!r} twice: keep one.")
        weights[label] = _parse_weight(number, label)
    if begun.strip(", ") or not weights or "" in weights:
        raise RequestError(f"train.class_weights={text} cannot be read: {_FORM}.")
    return weights


def _parse_weight(number: str, label: str) -> float:
    try:
        weight = float(number)
    except ValueError:
        weight = math.nan
    if not 0 < weight <= _MOST_WEIGHT:
        raise RequestError(
            f"train.class_weights gives {label!r} the weight {number.strip()!r}: "
            f"write a number above 0 and at most {_MOST_WEIGHT:,.0f}."
        )
    return weight


def _find_classes(data: Data) -> tuple[set[str], bool]:
    """With whether they are those of all rows."""
    examples = iter(open_reader(data.train or SAMPLE, data, "data.train"))
    classes = {str(example.label) for example in itertools.islice(examples, _MOST_ROWS_SEARCHED)}
    return classes, next(examples, None) is None


def _check_known(named: Collection[str], classes: Collection[str]) -> None:
    if unknown := next((label for label in named if label not in classes), None):
        raise RequestError(
            f"train.class_weights names the class {unknown!r}, which data.train does not have: "
            f"{suggest(unknown, sorted(classes))}"
        )


def _not_a_classifier() -> RequestError:
    return RequestError("train.class_weights is for a classifier, which learns from texts and labels: drop it.")
