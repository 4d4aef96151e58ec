"""What every format gives: named columns, and numbered rows."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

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


def header_rank(cells: Sequence[str], count_known: CountKnown) -> tuple[int, bool]:
    """Higher for a likelier header. Two known names settle it, and a title has just one cell."""
    return min(count_known(cells), 2), count_filled(cells) > 1


def find_header(rows: Sequence[Sequence[str]], count_known: CountKnown) -> int:
    return max(range(len(rows)), key=lambda index: header_rank(rows[index], count_known))


def count_filled(cells: Sequence[str]) -> int:
    return sum(1 for cell in cells if cell.strip())
