"""A comparison's table for a terminal, in Markdown and in LaTeX. In each, users' text stays text."""

import dataclasses
import re
import textwrap
import unicodedata
from collections.abc import Iterable, Sequence

from launcher.results.figures import split_of
from launcher.results.layout import Column, Entry, Table
from launcher.results.ranking import is_held_out
from launcher.results.tables import format_table
from launcher.text import printable

_LONGEST_SETTING = 24
_FIGURES_BEFORE_SETTINGS = 2

_MARKDOWN_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
# An underscore within a word is no emphasis. A colon may begin an emoji, or make a link.
_MARKDOWN_SPECIAL = re.compile(r"[&<>\\`*|~$@\[\]]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.")
_MARKDOWN_BLOCK = re.compile(r"^(\d*)((?<!\d)[-+#]|(?<=\d)[.)])")

_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "'": r"\textquotesingle{}",
    '"': r"\texttt{\char34}",  # babel makes it a command in Portuguese, and the default encoding lacks it
    "±": r"$\pm$",
    "«": r"$\ll$",
    "»": r"$\gg$",
    "…": r"\dots{}",
}
# What pdfLaTeX sets without a package. It stops at any other character.
_PDFLATEX = re.compile(r"(?![ÐðĐđŊŋÞþĄąĘęĮįŲųĦħĸĿŀŉŦŧ])[ -\u017e\u2013\u2014\u2018\u2019\u201c\u201d€]")
_LATEX_LIGATURE = re.compile(r"([-,])(?=\1)")
_LATEX_OPENING = r"""{% The table uses booktabs and graphicx if they are loaded, and needs neither.
\providecommand{\toprule}{\hline}\providecommand{\midrule}{\hline}\providecommand{\bottomrule}{\hline}%
\providecommand{\resizebox}[3]{#3}%
\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"""


def format_for_terminal(table: Table, width: int) -> str:
    """Only the ranking's figure keeps its interval, and columns are left out, if that is what it takes to fit."""
    columns, left_out = list(table.columns), []
    for simplify in (_shorten, _without_interval):
        if _width(columns) > width:
            columns = [simplify(column) if column.is_optional else column for column in columns]
    while _width(columns) > width and (spare := _least_telling(columns)):
        columns.remove(spare)
        left_out.append(spare.name)
    notes = [*table.notes, *table.warnings]
    if left_out:
        notes.append(f"No room for {', '.join(reversed(left_out))}: --columns chooses, and --csv has all.")
    wrapper = textwrap.TextWrapper(width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
    return "\n".join([_aligned(columns), "", *(wrapper.fill(printable(note)) for note in notes)])


def format_markdown(table: Table) -> str:
    def cell(entry: Entry) -> str:
        text = escape_markdown(entry.text)
        return f"{f'**{text}**' if entry.is_best else text} {entry.spread}".rstrip()

    arrows = {"higher": " ↑", "lower": " ↓"}
    rows = [
        [escape_markdown(title) + arrows.get(better, "") for title, better in headings(table.columns)],
        ["--:" if column.is_number else "---" for column in table.columns],
        *([cell(entry) for entry in row] for row in _rows(table.columns)),
    ]
    notes = (_MARKDOWN_BLOCK.sub(r"\1\\\2", escape_markdown(note)) for note in (*table.notes, *table.warnings))
    return "\n\n".join(["\n".join(f"| {' | '.join(row)} |" for row in rows), *notes])


def format_latex(table: Table) -> str:
    """A tabular, to be `\\input` in a table of the user's own, with the notes as comments."""

    def cell(entry: Entry, column: Column) -> str:
        if not column.figure:
            return escape_latex(entry.text)
        text, spread = (re.sub(r"(?<!e)-(?=\d)", "$-$", escape_latex(part)) for part in (entry.text, entry.spread))
        text = rf"\textbf{{{text}}}" if entry.is_best else text
        return rf"{text} {{\scriptsize {spread}}}" if entry.spread.startswith("[") else f"{text} {spread}".rstrip()

    columns, arrows = table.columns, {"higher": r" $\uparrow$", "lower": r" $\downarrow$"}
    head = [escape_latex(title) + arrows.get(better, "") for title, better in headings(columns)]
    lines = [
        _LATEX_OPENING,
        rf"\begin{{tabular}}{{{''.join('r' if column.is_number else 'l' for column in columns)}}}",
        r"\toprule",
        _latex_row(head),
        r"\midrule",
        *(_latex_row(map(cell, row, columns)) for row in _rows(columns)),
        r"\bottomrule",
        r"\end{tabular}}}",
        *(f"% {_one_line(note)}" for note in (*table.notes, *table.warnings)),
    ]
    return "\n".join(lines)


def escape_markdown(text: str) -> str:
    return _MARKDOWN_SPECIAL.sub(lambda match: _MARKDOWN_ENTITIES.get(match[0], f"\\{match[0]}"), _one_line(text))


def escape_latex(text: str) -> str:
    return _LATEX_LIGATURE.sub(r"\1{}", "".join(map(_latex_character, _one_line(text))))


def headings(columns: Sequence[Column]) -> list[tuple[str, str]]:
    """For a document: each column's title, and which way it is better. The split is named if there are two."""
    has_both = len({split_of(column.name) for column in columns if is_held_out(column.name)}) > 1

    def heading(column: Column) -> tuple[str, str]:
        if not (figure := column.figure):
            return column.name, ""
        title = figure.full_title if has_both else figure.short_title if figure.label else figure.name
        return title, (figure.name != "parameters" and figure.better) or ""

    return list(map(heading, columns))


def _latex_row(cells: Iterable[str]) -> str:
    """The line break before it would take a first * or [ for an option."""
    return re.sub(r"^(?=[*\[])", "{}", " & ".join(cells)) + r" \\"


def _latex_character(character: str) -> str:
    """Where the engine cannot set a character, its code stands for it."""
    if character in _LATEX or _PDFLATEX.match(character):
        return _LATEX.get(character, character)
    return rf"\ifdefined\Umathcode {character}\else(U+{ord(character):04X})\fi{{}}"


def _one_line(text: str) -> str:
    return unicodedata.normalize("NFC", printable(" ".join(text.split())))


def _rows(columns: Sequence[Column]) -> list[tuple[Entry, ...]]:
    return list(zip(*(column.entries for column in columns), strict=True))


def _aligned(columns: Sequence[Column]) -> str:
    """Values stand under each other, whether or not each has a spread."""
    cells = []
    for column in columns:
        widest = max(len(entry.spread) for entry in column.entries)
        texts = [f"{entry.text} {entry.spread:<{widest}}" if widest else entry.text for entry in column.entries]
        cells.append([column.name, *texts])
    right_aligned = {index for index, column in enumerate(columns) if column.is_number}
    return format_table(list(zip(*cells, strict=True)), right_aligned)


def _width(columns: Sequence[Column]) -> int:
    return max(map(len, _aligned(columns).split("\n")))


def _shorten(column: Column) -> Column:
    """The end of a path or of a model's name says the most. Values that differ must still look different."""
    texts = [entry.text for entry in column.entries]
    short = [text if len(text) <= _LONGEST_SETTING else f"…{text[1 - _LONGEST_SETTING :]}" for text in texts]
    if column.figure or len(set(short)) < len(set(texts)):
        return column
    return dataclasses.replace(column, entries=list(map(Entry, short)))


def _without_interval(column: Column) -> Column:
    """A mean keeps its deviation."""
    entries = [Entry(entry.text) if entry.spread.startswith("[") else entry for entry in column.entries]
    return dataclasses.replace(column, entries=entries)


def _least_telling(columns: Sequence[Column]) -> Column | None:
    figures = [column for column in columns if column.is_optional and column.figure]
    settings = [column for column in columns if column.is_optional and not column.figure]
    by_worth = [*settings[:2], *figures[:_FIGURES_BEFORE_SETTINGS], *settings[2:], *figures[_FIGURES_BEFORE_SETTINGS:]]
    return by_worth[-1] if by_worth else None
