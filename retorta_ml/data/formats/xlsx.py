"""Excel workbooks: the one visible sheet that has a header of known names."""

import contextlib
import datetime
import itertools
import re
import warnings
import zipfile
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.utils.cell import coordinate_to_tuple

from launcher.api import RequestError
from retorta_ml.data.formats.excel_numbers import show_number
from retorta_ml.data.formats.table import CountKnown, Rounded, Rows, Table, count_filled, find_header, header_rank
from retorta_ml.data.limits import HEADER_ROWS, MAX_WORKBOOK_SIZE, MB, check_expansion

_MERGE = re.compile(rb'mergeCell ref="([A-Z]+\d+):([A-Z]+\d+)"')
# openpyxl lets through whatever a damaged part raises; XML parsers raise SyntaxError.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, LookupError, SyntaxError, TypeError, ValueError, OSError)


def open_xlsx(path: Path, count_known: CountKnown) -> Table:
    with _opened(path) as book:
        tops = {sheet.title: _top_rows(sheet) for sheet in book.worksheets if sheet.sheet_state == "visible"}
    indexes = {title: find_header(top, count_known) for title, top in tops.items() if any(map(any, top))}
    if not indexes:
        raise RequestError(f"{path} is empty: check that it was saved.")
    ranks = {title: header_rank(tops[title][index], count_known) for title, index in indexes.items()}
    title, *rivals = (title for title, rank in ranks.items() if rank == max(ranks.values()))
    if rivals and ranks[title][0]:
        raise RequestError(
            f"{path} has data on several sheets ({', '.join([title, *rivals])}): "
            "hide the others, or save each in its own file."
        )
    *above, header = tops[title][: indexes[title] + 1]
    place = f"{path}, sheet {title}, row"

    def rows(needed: Collection[str]) -> Rows:
        for number, texts in enumerate(above, 1):
            if count_filled(texts) > 1:
                yield number, "above the header"
        positions = {name: index for index, name in enumerate(header) if name in needed}
        with _opened(path) as book:
            for number, cells in _filled_rows(book[title], first=len(above) + 2):
                row = {name: _text(cells.get(index), place, number) for name, index in positions.items()}
                is_header = all(name == text.strip() for name, text in row.items())
                yield number, "repeats the header" if is_header else row

    return Table([name for name in header if name], rows, place)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    # openpyxl warns of every feature that it would not save again, and nothing is saved here.
    warnings.filterwarnings("ignore", module=r"openpyxl\.")
    with path.open("rb") as file:
        try:
            size = sum(part.file_size for part in zipfile.ZipFile(file).infolist())
            check_expansion(path, path.stat().st_size, size)
            if size > MAX_WORKBOOK_SIZE:
                limit = f"{MAX_WORKBOOK_SIZE // MB} MB"
                raise RequestError(f"{path} unpacks to over the limit of {limit}: save it as CSV.")
            book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
            sheet: Any
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # some programs state a wrong size, which would cut rows off
            yield book
        except _DAMAGE:
            raise RequestError(
                f"{path} is damaged, or is not an Excel workbook: unpack it, or save it as xlsx or CSV."
            ) from None


def _top_rows(sheet: Any) -> list[list[str]]:
    rows = itertools.islice(sheet.iter_rows(values_only=True), HEADER_ROWS)
    return [["" if value is None else str(value).strip() for value in row] for row in rows]


def _filled_rows(sheet: Any, first: int) -> Iterator[tuple[int, dict[int, Any]]]:
    """Rows as cells by position. A cell merged downwards, such as one menu, counts for each of its rows."""
    last_rows = _merged_downwards(sheet)
    merged: dict[int, tuple[int, Any]] = {}
    for number, row in enumerate(sheet.iter_rows(min_row=first), first):
        cells = {index: cell for index, cell in enumerate(row) if cell.value is not None}
        if not any(str(cell.value).strip() for cell in cells.values()):
            continue
        for index, cell in cells.items():
            if last := last_rows.get((number, index + 1)):
                merged[index] = last, cell
        yield number, cells | {index: cell for index, (last, cell) in merged.items() if number <= last}


def _merged_downwards(sheet: Any) -> dict[tuple[int, int], int]:
    """The last row of each merged range, by its first cell. openpyxl's streaming mode leaves them out."""
    last_rows, tail = {}, b""
    with sheet._get_source() as xml:  # private, so pyproject.toml bounds openpyxl's version
        while block := xml.read(MB):
            for start, end in _MERGE.findall(tail + block):
                last_rows[coordinate_to_tuple(start.decode())] = coordinate_to_tuple(end.decode())[0]
            tail = block[-64:]
    return last_rows


def _text(cell: Any, place: str, number: int) -> str:
    if cell is None:
        return ""
    value = cell.value
    if cell.data_type == "e":
        raise RequestError(f"{place} {number}: cell {cell.coordinate} shows the error {value}; mend it.")
    if isinstance(value, str):
        return re.sub(r"(\r|_x000D_)\n?", "\n", value)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        if (shown := show_number(value, cell.number_format)) is None:
            raise RequestError(
                f"{place} {number}: cell {cell.coordinate} holds {value} in the format {cell.number_format}, "
                "which is not read; save the sheet as CSV."
            )
        if isinstance(value, float) and not value.is_integer():
            shown = Rounded(shown)
            shown.exact = show_number(value, "general") or shown
        return shown
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return str(value)
