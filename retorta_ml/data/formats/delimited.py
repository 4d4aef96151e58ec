"""CSV and TSV. The separator is the one that makes a header of known names."""

import csv
import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from launcher.api import RequestError
from retorta_ml.data.formats.table import CountKnown, Rows, Table, count_filled, find_header, header_rank
from retorta_ml.data.formats.text_file import TextFile
from retorta_ml.data.limits import HEADER_ROWS, MAX_ROW_SIZE, row_too_large

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\0"  # for a single column; decoded text never holds it
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_LINES_FOR_QUOTING = 200_000
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t ]*', re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Layout:
    separator: str
    header: list[str]
    header_line: int
    is_padded: bool  # a space follows each separator
    usual_width: int  # some programs end every row but the header with a separator
    rank: tuple[int, ...]


def find_layout(file: TextFile, count_known: CountKnown) -> Layout:
    csv.field_size_limit(MAX_ROW_SIZE)
    lines, size = [], 0
    for line in itertools.islice(file.lines(), 2 * HEADER_ROWS):
        lines.append(line)
        if (size := size + len(line)) > MAX_ROW_SIZE // 16:
            break
    separators = _SEPARATORS
    if declared := _SEP_LINE.fullmatch(lines[0]):
        separators, lines[0] = declared[1], ""
    return max((_try_layout(lines, each, count_known) for each in separators), key=lambda found: found.rank)


def _try_layout(lines: list[str], separator: str, count_known: CountKnown) -> Layout:
    # Line by line, so that a stray quote in a title cannot swallow the header.
    rows = [next(csv.reader([line], delimiter=separator, skipinitialspace=True)) for line in lines]
    first = next((index for index, row in enumerate(rows) if count_filled(row)), 0)
    index = find_header(rows[:HEADER_ROWS], count_known)
    if not count_known(rows[index]):
        index = next((index for index, row in enumerate(rows) if count_filled(row) > 1), first)
    parser = csv.reader((line + "\n" for line in lines[index:]), delimiter=separator, skipinitialspace=True)
    try:
        header = next(parser)
        widths = Counter(len(row) for row in parser if count_filled(row))
    except csv.Error:  # an oversized cell, which is refused with its line when the rows are read
        header, widths = rows[index], Counter()
    is_single = len(header) < 2
    usual = next((width for width, count in widths.items() if 2 * count > widths.total()), 0)
    starts_single = len(rows[first]) == 1 and count_known(rows[first])
    if index > first and starts_single and widths[1] > widths[len(header)]:
        # A single column, in which one sentence happens to hold a separator and a known name.
        header, index, is_single = rows[first], first, True
    return Layout(
        separator=_NO_SEPARATOR if is_single else separator,
        header=header,
        header_line=index + 1,
        is_padded=not is_single and lines[index].count(separator + " ") >= count_filled(header) - 1 > 0,
        usual_width=1 if is_single else max(usual, len(header)),
        rank=(*header_rank(header, count_known), not is_single, widths[len(header)]),
    )


def open_delimited(file: TextFile, layout: Layout) -> Table:
    header = [name.strip() for name in layout.header]
    named_width = max((index + 1 for index, name in enumerate(header) if name), default=0)

    is_typed = layout.separator == "\t" and _has_quotes_as_typed(file, layout)

    def rows(_: Collection[str]) -> Rows:
        lines = file.lines()
        for number, title in enumerate(itertools.islice(lines, layout.header_line - 1), 1):
            if count_filled(title.split(layout.separator)) > 1 and not _SEP_LINE.fullmatch(title):
                yield number, "above the header"
        records = _records(file, lines, layout, csv.QUOTE_NONE if is_typed else csv.QUOTE_MINIMAL)
        _line, header_cells = next(records)
        for number, cells in records:
            if not "".join(cells).strip():
                continue
            if cells[1:] == header_cells[1:] and cells[0].lstrip("\ufeff") == header_cells[0]:
                yield number, "repeats the header"
            elif named_width <= len(cells) <= layout.usual_width and not count_filled(cells[len(header) :]):
                yield number, dict(zip(header, cells, strict=False))
            else:
                raise RequestError(
                    f"{file.place} {number}: the header has {len(header)} cells and this row {len(cells)}; "
                    f"give it one for each column, with quotes around any that holds {layout.separator!r} "
                    "or a line break."
                )

    return Table([name for name in header if name], rows, file.place, file.encoding)


def _has_quotes_as_typed(file: TextFile, layout: Layout) -> bool:
    """Much TSV is written with no quoting at all. The first quote that only one kind of writer would leave decides."""
    lines = itertools.islice(file.lines(), layout.header_line - 1, _LINES_FOR_QUOTING)
    width, has_needless = len(layout.header), False
    for index, (line, following) in enumerate(itertools.pairwise(itertools.chain(lines, [None]))):
        if not line or '"' not in line:
            continue
        cells = [cell.strip() for cell in line.split("\t")]
        quoted = [cell[1:-1] for cell in cells if _QUOTED.fullmatch(cell)]
        runs_on = cells[-1].startswith('"') and following is not None and following.count("\t") < width - 1
        if sum('"' in cell for cell in cells) > len(quoted):
            return width <= len(cells) <= layout.usual_width and not (runs_on and cells[-1].count('"') % 2)
        if not index or len(quoted) == len(cells) or any('""' in text for text in quoted):
            return False
        has_needless |= any(text and text == text.strip() and not re.search("[,;]", text) for text in quoted)
    return has_needless


def _records(file: TextFile, lines: Iterator[str], layout: Layout, quoting: Any) -> Iterator[tuple[int, list[str]]]:
    """Each record with the line on which it begins."""
    number, size = layout.header_line, 0

    def measured() -> Iterator[str]:
        nonlocal size
        for line in lines:
            if (size := size + len(line) + 1) > MAX_ROW_SIZE:
                raise row_too_large(f"{file.place} {number}")
            yield line + "\n"

    parser = csv.reader(
        measured(), delimiter=layout.separator, skipinitialspace=layout.is_padded, strict=True, quoting=quoting
    )
    try:
        for cells in parser:
            yield number, cells
            number, size = layout.header_line + parser.line_num, 0
    except csv.Error:
        raise RequestError(
            f"{file.place} {number}: a cell opens with a quote but does not end with one; "
            'put the whole cell in quotes, and write any quote inside it twice ("").'
        ) from None
