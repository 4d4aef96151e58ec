"""JSON Lines, and JSON arrays, which are streamed too. Numbers keep their spelling."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

from launcher.api import RequestError
from retorta_ml.data.formats.decoding import read_blocks, read_lines, read_start
from retorta_ml.data.formats.table import CountKnown, Row, Rows, Table
from retorta_ml.data.limits import (
    MAX_NESTING,
    MAX_ROW_SIZE,
    SAMPLE_ROWS,
    check_nesting,
    nested_too_deeply,
    row_too_large,
)

_BLANK = re.compile(r"[\s\ufeff]*")  # files joined with `cat` keep their byte-order marks


class Number(str):
    """A number as it was written: `1.10` is not `1.1`."""

    __slots__ = ()


class _RepeatedKey(ValueError):
    pass


def _object(pairs: list[tuple[str, Any]]) -> Row:
    row = dict(pairs)
    if len(row) < len(pairs):
        raise _RepeatedKey(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return row


# pandas writes NaN for an empty cell.
_DECODER = json.JSONDecoder(
    object_pairs_hook=_object,
    parse_float=Number,
    parse_int=Number,
    parse_constant=lambda word: None if word == "NaN" else Number(word),
)


def parse_json(text: str, place: str) -> Any:
    try:
        value = _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        raise _refusal(error, place) from None
    if isinstance(value, dict | list):
        check_nesting(value, place)
    return value


def _refusal(error: Exception, place: str, detail: str = "") -> RequestError:
    if isinstance(error, json.JSONDecodeError):
        cause = f"{error.msg.removesuffix(' at')} at {detail or f'column {error.colno}'}"
        return RequestError(f"{place}: it is not valid JSON ({cause}); mend or remove it.")
    if isinstance(error, _RepeatedKey):
        return RequestError(f"{place}: the key {error} stands twice; keep one.")
    return nested_too_deeply(place)


def _not_a_row(place: str) -> RequestError:
    return RequestError(f'{place}: a row must be a JSON object; write it as {{"text": "..."}}, say.')


def open_json(path: Path, count_known: CountKnown) -> Table:
    read: Callable[[], Generator[tuple[int, Row]]]
    first_line = read_start(path).lstrip().partition("\n")[0].rstrip()
    is_lines = first_line.startswith("{") and first_line.endswith("}")
    read = (lambda: _line_rows(path)) if is_lines else (lambda: _streamed_rows(path))
    first_two = list(itertools.islice(read(), 2))
    if len(first_two) == 1 and (wrapped := _unwrap(path, first_two[0][1], count_known)):
        return Table(_keys(_numbered(wrapped)), lambda _: _numbered(wrapped), f"{path}, row")
    return Table(_keys(read()), lambda _: read(), f"{path}, line")


def _numbered(rows: list[Row]) -> Generator[tuple[int, Row]]:
    yield from enumerate(rows, 1)


def _keys(rows: Rows) -> list[str]:
    return list(dict.fromkeys(key for _, row in itertools.islice(rows, SAMPLE_ROWS) for key in row))


def _unwrap(path: Path, whole: Row, count_known: CountKnown) -> list[Row] | None:
    """The rows inside a file that is one object: `{"data": [...]}`, or columns as pandas saves them."""
    values = list(whole.values())
    lists = [
        key
        for key, value in whole.items()
        if isinstance(value, list) and value and all(isinstance(item, dict) for item in value)
    ]
    if lists and not count_known(list(whole)):
        if len(lists) > 1:
            raise RequestError(f"{path} holds several lists ({', '.join(lists)}): save each in its own file.")
        return list(whole[lists[0]])
    if values and all(isinstance(value, dict) and value.keys() == values[0].keys() for value in values):
        if count_known(list(whole)):
            return [{name: column[index] for name, column in whole.items()} for index in values[0]]
        return values
    if values and not lists and all(isinstance(value, list) for value in values):
        if len({len(value) for value in values}) > 1:
            raise RequestError(f"{path} holds columns of different lengths: save one object for each row.")
        return [dict(zip(whole, cells, strict=True)) for cells in zip(*values, strict=True)]
    return None


def _line_rows(path: Path) -> Generator[tuple[int, Row]]:
    decode = _DECODER.raw_decode
    for number, line in enumerate(read_lines(path), 1):
        try:
            row, end = decode(line)
        except (ValueError, RecursionError):
            row, end = None, -1
        # The careful way is for the few lines that are padded, broken or possibly deep.
        if end != len(line) or (end > 2 * MAX_NESTING and line.count("{") + line.count("[") > MAX_NESTING):
            if _BLANK.fullmatch(line):
                continue
            row = parse_json(line.lstrip("\ufeff"), f"{path}, line {number}")
        if type(row) is not dict:
            raise _not_a_row(f"{path}, line {number}")
        yield number, row


def _streamed_rows(path: Path) -> Generator[tuple[int, Row]]:
    """The objects of an array, or objects that follow each other over several lines each."""
    stream = _Stream(path)
    while stream.peek():
        if not stream.take("["):
            yield stream.row()
            continue
        while not stream.take("]"):
            if not stream.peek():
                raise RequestError(f"{stream.place}: the file ends before its closing ]; copy it again.")
            yield stream.row()
            if not stream.take(",") and stream.peek() not in ("]", ""):
                raise RequestError(f"{stream.place}: a comma is missing between two rows; add it.")


class _Stream:
    """A window on a file's text, from which the standard decoder takes one value at a time."""

    def __init__(self, path: Path) -> None:
        self._path, self._blocks = path, read_blocks(path)
        self._text, self._position, self._line = "", 0, 1

    @property
    def place(self) -> str:
        return f"{self._path}, line {self._line}"

    def peek(self) -> str:
        """The next character that is not blank; nothing at the end."""
        while True:
            blank = _BLANK.match(self._text, self._position)
            self._advance(blank.end() if blank else self._position)
            if self._position < len(self._text) or not self._extend():
                return self._text[self._position : self._position + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._position += found
        return found

    def row(self) -> tuple[int, Row]:
        row, end = self._decode()
        if type(row) is not dict:
            raise _not_a_row(self.place)
        if end - self._position > MAX_ROW_SIZE:
            raise row_too_large(self.place)
        if sum(self._text.count(bracket, self._position, end) for bracket in "{[") > MAX_NESTING:
            check_nesting(row, self.place)
        line = self._line
        self._advance(end)
        return line, row

    def _decode(self) -> tuple[Any, int]:
        while True:
            try:
                return _DECODER.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                line = self._line + self._text.count("\n", self._position, error.pos)
                # The window's edge may have cut a string, a word such as `false`, or an escape.
                may_be_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if may_be_cut and len(self._text) - self._position > MAX_ROW_SIZE:
                    raise row_too_large(self.place) from None
                if not (may_be_cut and self._extend()):
                    raise _refusal(error, self.place, f"line {line}") from None
            except (ValueError, RecursionError) as error:
                raise _refusal(error, self.place) from None

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _extend(self) -> bool:
        """Doubles what is unread, so that a long row is parsed only a few times."""
        unread = text = self._text[self._position :]
        for block in self._blocks:
            text += block
            if len(text) > 2 * len(unread):
                break
        self._text, self._position = text, 0
        return len(text) > len(unread)
