"""What every format gives: named columns, and numbered rows."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from launcher.api import RequestError
from retorta_ml.data.limits import SAMPLE_ROWS

Row = dict[str, Any]
# A row comes with its number. In place of a row there may be the reason why it is passed over.
Rows = Iterator[tuple[int, Row | str]]
# The number of cells that name a known column.
CountKnown = Callable[[Sequence[str]], int]


@dataclasses.dataclass(frozen=True)
class Table:
    columns: list[str]
    # Takes the columns that are needed; a row may hold others too.
    rows: Callable[[Collection[str]], Rows]
    # A row's number completes it, as in "train.csv, line" 7.
    place: str
    encoding: str | None = None  # of a text format
    has_lists: bool = False  # its cells may be lists and objects, and need not spell them out
    fills_gaps: bool = False  # an object has the keys of all the others, with nulls
    media: dict[str, str] = dataclasses.field(default_factory=dict)  # the kind, by column, if the format tells


class Rounded(str):
    """A number as a spreadsheet shows it, which knows its value."""

    __slots__ = ("exact",)
    exact: str


class FirstRows:
    """What a table's first rows hold, read when it is asked for. A fault ends them: reading all rows will report it."""

    def __init__(self, table: Table) -> None:
        self.table, self.header = table, list(table.columns)
        self._values: dict[str, list[Any]] = {}

    def rows(self, names: Collection[str], count: int) -> list[Row]:
        rows = []
        with contextlib.suppress(RequestError):
            for _, row in itertools.islice(self.table.rows(names), count):
                if not isinstance(row, str):
                    rows.append({name: row.get(name) for name in names})
        return rows

    def values(self, name: str) -> list[Any]:
        if name not in self._values:
            self._values[name] = [row[name] for row in self.rows([name], SAMPLE_ROWS)]
        return self._values[name]

    def add_keys_of(self, row: Row) -> None:
        """In JSON a key may first appear in any row."""
        for name in [name for name in row if name not in self.header]:
            self.header.append(name)
            self._values[name] = [row[name]]


def header_rank(cells: Sequence[str], count_known: CountKnown) -> tuple[int, bool]:
    """Higher for a likelier header. Two known names settle it, and a title has just one cell."""
    return min(count_known(cells), 2), count_filled(cells) > 1


def find_header(rows: Sequence[Sequence[str]], count_known: CountKnown) -> int:
    return max(range(len(rows)), key=lambda index: header_rank(rows[index], count_known))


def count_filled(cells: Sequence[str]) -> int:
    return sum(1 for cell in cells if cell.strip())
