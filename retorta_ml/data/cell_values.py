"""A cell's value as clean text, or as the plain objects that a chat template is given."""

import json
import unicodedata
from collections.abc import Sequence
from typing import Any

from retorta_ml.data.columns import fold
from retorta_ml.data.formats.json_rows import Number
from retorta_ml.data.formats.table import Row

BLANK_LINE = "\n\n"


class BadCell(Exception):
    """The cause and the fix; the reader adds the file and the line."""


def value_of(row: Row, name: str) -> Any:
    """JSON rows need not agree on how a key is written."""
    if name in row:
        return row[name]
    return next((value for key, value in row.items() if fold(key) == fold(name)), None)


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}", "null")
    if isinstance(value, dict | list):
        return all(map(is_blank, value.values() if isinstance(value, dict) else value))
    return value is None


def first_of(fields: Row, *keys: str) -> Any:
    """Parquet gives an object the keys of all the others, with nulls."""
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def paragraphs(*texts: str) -> str:
    return BLANK_LINE.join(filter(None, texts))


def clean_text(value: Any, normalize: Sequence[str]) -> str:
    """Empty for a blank cell."""
    text = value if type(value) is str else _as_text(value)
    if not text.isascii():
        text = _to_nfc(text)
    if "strip" in normalize or text.isspace():
        text = text.strip()
    return text.lower() if "lower" in normalize else text


def as_plain(value: Any) -> Any:
    """With numbers as numbers, so that a template writes 5 and not "5"."""
    if isinstance(value, dict):
        return {_to_nfc(str(key)): as_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_plain, value))
    if isinstance(value, Number):
        try:
            return json.loads(value)
        except ValueError:  # thousands of digits
            return str(value)
    return value if isinstance(value, int | float | None) else _to_nfc(str(value))


def without_nulls(value: Any, *, but: Sequence[str] = ()) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(item, but=but) for key, item in value.items() if item is not None or key in but}
    return [without_nulls(item, but=but) for item in value] if isinstance(value, list) else value


def as_json(value: Any) -> str:
    """As `json.dumps`, but with numbers as they were written."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{as_json(key)}: {as_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(as_json, value)) + "]"
    return str(value) if isinstance(value, Number) else _encode(value)


_encode = json.JSONEncoder(ensure_ascii=False, default=str).encode


def _to_nfc(text: str) -> str:
    """With accents as single characters: a tokenizer takes macOS's separate ones for other words."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = ascii(text[error.start]).strip("'")
        raise BadCell(f"{half} is half of a character, such as an emoji cut in two; remove it") from None
    return unicodedata.normalize("NFC", text)


def _as_text(value: Any) -> str:
    if value is None:
        return ""
    first = value[0] if isinstance(value, list) and value else None
    if isinstance(first, dict) and ({"role", "content"} <= first.keys() or {"from", "value"} <= first.keys()):
        raise BadCell("a cell holds chat messages, not text; name its column with data.messages")
    if isinstance(value, bytes) or (isinstance(value, dict) and isinstance(value.get("bytes"), bytes)):
        raise BadCell("a cell holds bytes, not text; choose another column, or save it as strings")
    if isinstance(value, dict | list):
        return as_json(value) if value else ""
    return as_json(value) if isinstance(value, bool) else str(value)
