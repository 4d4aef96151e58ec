"""Tables for a terminal and for a spreadsheet, in which users' text stays text."""

import csv
import io
import re
import unicodedata
from collections.abc import Collection, Sequence

from launcher.text import printable

Cell = str | float | None

# A spreadsheet set to Portuguese splits lines at semicolons, quoted or not, so what follows one may begin a cell too.
_FORMULA = re.compile(r"""(^|[;\t\r\n])(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])""")


def format_table(rows: Sequence[Sequence[str]], right_aligned: Collection[int] = ()) -> str:
    cells = [[unicodedata.normalize("NFC", printable(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = (
        "  ".join((cell.rjust if i in right_aligned else cell.ljust)(widths[i]) for i, cell in enumerate(row))
        for row in cells
    )
    return "\n".join(line.rstrip() for line in lines)


def format_csv(rows: Sequence[Sequence[Cell]]) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it. Numbers stay numbers."""
    text = io.StringIO()
    csv.writer(text).writerows([_FORMULA.sub(r"\1'", c) if isinstance(c, str) else c for c in row] for row in rows)
    return text.getvalue()
