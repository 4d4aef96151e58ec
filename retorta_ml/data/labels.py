"""A label's cell: one class, several, or a score."""

import math
import re
from collections.abc import Sequence
from typing import Any

from retorta_ml.data.cell_values import BadCell, clean_text, is_blank
from retorta_ml.data.examples import Example
from retorta_ml.data.formats.json_rows import Number
from retorta_ml.data.formats.table import Rounded
from retorta_ml.data.marks import as_mark
from retorta_ml.data.references import is_written_out, listed_texts, parse_cell

SEPARATOR = re.compile(r"\s*[,;|]\s*")
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)
_MOST_SCORE = 1e15  # its square must fit in 32 bits


def as_score(label: str) -> float | None:
    """With a point or a comma before its decimals."""
    return float(label.replace(",", ".")) if _NUMBER.fullmatch(label) else None


def label_form(values: list[Any], kind: str) -> str:
    """`one` class, a `score`, a `list` of classes, those `joined` in a text, or `flags`: a 0 or 1 for each class."""
    if kind == "score":
        return "score"
    lists = [parsed for value in values if isinstance(parsed := parse_cell(value, numbers=True), list)]
    if not lists or (not any(isinstance(value, list) for value in values) and 10 * len(lists) < len(values)):
        return "joined" if kind == "classes" else "one"
    marks = [[as_mark(item) if str(item)[:1] in "01TF" else None for item in each] for each in lists]
    are_flags = len(set(map(len, marks))) == 1 and len(marks[0]) > 1 and not any(None in each for each in marks)
    return "flags" if are_flags and any(each != [False, True] for each in marks) else "list"


def put_label(example: Example, value: Any, form: str, normalize: Sequence[str]) -> None:
    """A stray space must not make a new class."""
    if form not in ("one", "score"):
        value = parse_cell(value, numbers=True)
        if is_written_out(value):
            raise BadCell('the list of labels cannot be read; write it as ["one", "another"]')
    if isinstance(value, dict) or (isinstance(value, list) and listed_texts(value) is None):
        raise BadCell("the label is an object, or has one; give each row a label, or a list of them")
    if isinstance(value, list):
        classes = _listed_classes(value, form)
    elif not (label := clean_text(value.exact if isinstance(value, Rounded) else value, normalize).strip()):
        return
    elif form in ("one", "score"):
        example.label, example.score = label, _score(label) if form == "score" else None
        return
    else:
        classes = SEPARATOR.split(label) if form == "joined" else [label]
    example.labels = sorted({clean_text(item, normalize).strip() for item in classes if not is_blank(item)})
    example.label = ", ".join(example.labels)


def _score(label: str) -> float:
    if (score := as_score(label)) is None or not math.fabs(score) < _MOST_SCORE:
        raise BadCell(f"the label {label[:40]} is no score; write a number, or set data.label_kind=class")
    return score


def _listed_classes(items: list[Any], form: str) -> list[Any]:
    if form in ("one", "score"):
        raise BadCell("the label is a list, where one value is expected; write every label as a list, or none")
    if form == "flags":
        if None in (flags := list(map(as_mark, items))):
            raise BadCell("the labels are a 0 or 1 for each class, and this row has something else; mend it")
        return [str(index) for index, flag in enumerate(flags) if flag]
    numbers = [float(item) for item in items if isinstance(item, Number | float | int)]
    if len(set(numbers)) < len(numbers) or any(number % 1 for number in numbers):
        raise BadCell("the label has a number for each token or class; give the classes that the text has")
    return items
