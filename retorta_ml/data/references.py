"""Several right answers in one cell: a list of texts, or SQuAD's objects."""

import ast
import contextlib
import json
import re
import warnings
from typing import Any

from launcher.api import RequestError
from retorta_ml.data.formats.json_rows import parse_json

_SQUAD_KEYS = {"text", "answer_start", "answer_end", "answer_id", "answer_category", "document_id", "question_id"}
# A list of bare numbers, such as the interval [1, 2], is an answer.
_WRITTEN_OUT = re.compile(r"""\[\s*(["'“{].*)?\]|\{\s*["'](text|answer_start)["'].*\}""", re.DOTALL)
_WITHOUT_COMMA = re.compile(r"""["']\s+["']""")  # as NumPy prints a list, whose texts Python would join
_NUMBERS, _BETWEEN_NUMBERS = re.compile(r"\[[\d\s]+\]"), re.compile(r"(?<=\d)\s+(?=\d)")  # likewise
_MOST_CHARACTERS = 2**16  # Python's parser takes a hundred times the memory of its text


def is_written_out(value: Any) -> bool:
    """Whether it is a text that spells a list, well or badly."""
    return isinstance(value, str) and bool(_WRITTEN_OUT.fullmatch(value.strip()))


def parse_cell(value: Any, *, numbers: bool = False) -> Any:
    """A list that a spreadsheet holds as JSON, or as pandas writes it. Any other value is returned as it is.

    With `numbers`, also a list of those, or of lists.
    """
    if not is_written_out(value) and not (numbers and isinstance(value, str) and value.lstrip().startswith("[")):
        return value
    try:
        return parse_structure(_BETWEEN_NUMBERS.sub(",", value) if _NUMBERS.fullmatch(value) else value, "the cell")
    except RequestError:
        return value


def parse_structure(text: str, place: str) -> Any:
    """JSON, or a list or an object as Python prints it."""
    try:
        return parse_json(text, place)
    except RequestError:
        with contextlib.suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            with warnings.catch_warnings(action="ignore"):
                parsed = ast.literal_eval(text.strip()) if len(text) < _MOST_CHARACTERS else None
            if isinstance(parsed, dict | list) and (not _WITHOUT_COMMA.search(text) or repr(parsed) == text.strip()):
                return json.loads(json.dumps(parsed))  # without tuples, sets and keys that are not texts
        raise


def listed_texts(value: Any) -> list[Any] | None:
    is_list = isinstance(value, list) and all(isinstance(item, str | int | float | None) for item in value)
    return value if is_list else None


def squad_texts(value: Any) -> list[Any] | None:
    """Of `{"text": [...], "answer_start": [...]}` or `[{"text": ..., "answer_start": ...}, ...]`."""
    if _is_span(value):
        return listed_texts(
            [value["text"]] if "answer_start" in value and isinstance(value["text"], str) else value["text"]
        )
    if isinstance(value, list) and value and all(map(_is_span, value)):
        return listed_texts([span["text"] for span in value])
    return None


def _is_span(value: Any) -> bool:
    return isinstance(value, dict) and "text" in value and value.keys() <= _SQUAD_KEYS
