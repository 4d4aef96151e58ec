"""JSON Lines, and JSON arrays, which are streamed too. Numbers keep their spelling."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import ijson

from launcher.api import RequestError
from retorta_ml.data.formats.table import CountKnown, Row, Rows, Table
from retorta_ml.data.formats.text_file import TextFile
from retorta_ml.data.limits import MAX_NESTING, MAX_ROW_SIZE, SAMPLE_ROWS, row_too_large

_BLANK = re.compile(r"[\s\ufeff]*")  # files joined with `cat` keep their byte-order marks
_BEFORE_A_ROW = re.compile(r"(?:[\s\ufeff,\]]|\[\s*\])*+\[?[\s\ufeff]*")
# ijson refuses NaN, half an emoji and a comma before ], and crashes on thousands of digits. So it is shown none.
_SHOWN_AS_ZERO = re.compile(r"\\.|[0-9][0-9]{8,}|NaN|Infinity")
_LAST_COMMA = re.compile(r",(?=\s*\])")


class Number(str):
    """A number as it was written: `1.10` is not `1.1`."""

    __slots__ = ()


def _object(pairs: list[tuple[str, Any]]) -> Row:
    row = dict(pairs)
    if len(row) < len(pairs):
        raise KeyError(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return row


# pandas writes NaN for an empty cell.
_DECODER = json.JSONDecoder(
    object_pairs_hook=_object,
    parse_float=Number,
    parse_int=Number,
    parse_constant=lambda word: None if word == "NaN" else Number(word),
)


def parse_json(text: str, place: str, first_line: int = 1) -> Any:
    try:
        value = _DECODER.decode(text)
        # Few rows have enough brackets to be deep.
        if text.count("{") + text.count("[") <= MAX_NESTING or _nesting(value) <= MAX_NESTING:
            return value
    except json.JSONDecodeError as error:
        where = f"line {first_line + error.lineno - 1}" if error.lineno > 1 else f"its character {error.colno}"
        cause = f"{error.msg.removesuffix(' at')} at {where}"
        raise RequestError(f"{place}: it is not valid JSON ({cause}); mend or remove it.") from None
    except KeyError as error:
        raise RequestError(f"{place}: the key {error.args[0]} stands twice; keep one.") from None
    except RecursionError:
        pass
    raise RequestError(f"{place}: the row is nested over the limit of {MAX_NESTING} levels; flatten it.")


def _nesting(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_nesting, value.values() if isinstance(value, dict) else value), default=0)


def _parse_row(text: str, place: str, line: int) -> Row:
    place = f"{place} {line}"
    if not text.lstrip().startswith("{"):
        raise RequestError(f'{place}: a row must be a JSON object; write it as {{"text": "..."}}, say.')
    row: Row = parse_json(text, place, line)
    return row


def open_json(file: TextFile, count_known: CountKnown) -> Table:
    first_line = file.start().lstrip().partition("\n")[0].rstrip()
    read = _line_rows if first_line.startswith("{") and first_line.endswith("}") else _streamed_rows
    first_two = list(itertools.islice(read(file), 2))
    if len(first_two) == 1 and (wrapped := _unwrap(file.path, first_two[0][1], count_known)):
        return _table(lambda: enumerate(_flattened(wrapped), 1), f"{file.path}, row", file)
    if first_two and _is_squad(first_two[0][1]):
        return _table(lambda: enumerate(_flattened(row for _, row in read(file)), 1), f"{file.path}, question", file)
    return _table(lambda: read(file), file.place, file)


def _table(rows: Callable[[], Rows], place: str, file: TextFile) -> Table:
    return Table(_keys(rows()), lambda _: rows(), place, file.encoding, has_lists=True)


def _is_squad(row: Row) -> bool:
    return _objects(row, "qas") is not None or any(map(_is_squad, _objects(row, "paragraphs") or ()))


def _objects(row: Row, key: str) -> list[Row] | None:
    value = row.get(key)
    return value if isinstance(value, list) and all(isinstance(item, dict) for item in value) else None


def _flattened(rows: Iterable[Row]) -> Iterator[Row]:
    """SQuAD has articles of paragraphs, and those have questions: each is a row."""
    for row in rows:
        if not _is_squad(row):
            yield row
            continue
        key = "qas" if _objects(row, "qas") is not None else "paragraphs"
        shared = {name: value for name, value in row.items() if name != key}
        yield from _flattened(shared | inner for inner in row[key])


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
    if _is_squad(whole):
        return [whole]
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


def _line_rows(file: TextFile) -> Iterator[tuple[int, Row]]:
    for number, line in enumerate(file.lines(), 1):
        if not _BLANK.fullmatch(line):
            yield number, _parse_row(line.lstrip("\ufeff"), file.place, number)


def _streamed_rows(file: TextFile) -> Iterator[tuple[int, Row]]:
    """The objects of an array, or objects that follow each other over several lines each.

    ijson checks the file and finds where each row ends. `parse_json` gives the values, as ijson respells numbers.
    """
    events = ijson.sendable_list()
    parser = ijson.basic_parse_coro(events, multiple_values=True)
    text, line, depth, in_string = "", 1, 0, False
    try:
        for part in file.cut_after("}"):
            text += part
            if len(text) > MAX_ROW_SIZE:
                raise row_too_large(f"{file.place} {_row_start(text, line)[1]}")
            shown = _LAST_COMMA.sub("", _SHOWN_AS_ZERO.sub("0", part)).replace("\ufeff", "")
            if in_string and '"' not in shown:  # ijson would read the string again from its start
                continue
            parser.send(shown.encode() + b" ")
            kinds = [kind for kind, _ in events]
            events.clear()
            depth += kinds.count("start_map") - kinds.count("end_map")
            in_string = "end_map" not in kinds  # or the part's last } would have closed an object
            if depth == 0 and not in_string:
                row, line = _row_start(text, line)
                yield line, _parse_row(row, file.place, line)
                text, line = "", line + row.count("\n")
        parser.close()
        if not _row_start(text, line)[0]:
            return
    except ijson.JSONError:
        depth += any(kind == "start_map" for kind, _ in events)
    row, line = _row_start(text, line)
    if row and (depth or not row.startswith("{")):
        _parse_row(row, file.place, line)  # names the fault inside the row, with its line
    fault = "a comma is missing or astray before this row" if row else "the file ends before its closing ]"
    raise RequestError(f"{file.place} {line}: {fault}; mend it, or copy the file again.")


def _row_start(text: str, line: int) -> tuple[str, int]:
    """The text without the punctuation before its row, and the line on which that begins."""
    row = _BEFORE_A_ROW.sub("", text, count=1)
    return row, line + text.count("\n", 0, len(text) - len(row))
