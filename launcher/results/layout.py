"""A comparison as a table for people: which of its many columns are shown, and what each cell says."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from launcher.errors import RequestError, suggest
from launcher.results.comparison import Comparison
from launcher.results.figures import GAP_CLOSED, SPLITS, Figure, format_count, is_flaw, is_loss, split_of
from launcher.results.groups import Grouping, Mean, mean_of
from launcher.results.ranking import badness
from launcher.results.settings import brief_setting


@dataclasses.dataclass(frozen=True)
class Entry:
    text: str
    spread: str = ""
    """An interval or a deviation."""
    is_best: bool = False


@dataclasses.dataclass(frozen=True)
class Column:
    name: str
    entries: list[Entry]
    figure: Figure | None = None
    is_number: bool = False
    is_optional: bool = False
    """It may be left out where there is no room."""


@dataclasses.dataclass(frozen=True)
class Table:
    columns: list[Column]
    notes: list[str]
    warnings: list[str]


def lay_out_runs(comparison: Comparison, asked: Sequence[str] = (), *, is_brief: bool = False) -> Table:
    """`asked` are the settings and figures to show. A brief table has only the figures of answers, if there are any."""
    rows, histories = comparison.rows, comparison.histories
    columns = [_ranks([(row.rank, row.other_data) for row in rows]), _texts("name", [row.name for row in rows])]
    if any(history.status.state != "completed" for history in histories):
        columns.append(_texts("state", [history.status.state for history in histories]))
    settings = [row.telling_settings for row in rows]
    settings = settings if any(settings) else [row.settings for row in rows]
    every_setting = [row.history.settings | row.settings for row in rows]
    for name in _choose(comparison, asked, settings, is_brief=is_brief):
        if figure := _figure(comparison, name):
            values = [history.figures.get(name) for history in histories]
            spreads = [figure.format_interval(history.intervals.get(name)) for history in histories]
            competing = [bool(row.rank) and not row.other_data for row in rows]
            columns.append(_figures(figure, values, spreads, competing))
        else:
            columns.append(_settings(name, every_setting if asked else settings))
    notes = [comparison.describe_ranking()]
    if any(entry.spread for column in columns for entry in column.entries):
        notes[0] += " In brackets are 95% intervals."
    warnings = [caveat.text for caveat in comparison.caveats()]
    return Table(_mark_optional(columns, comparison, asked), notes + comparison.verdicts(), warnings)


def lay_out_groups(grouping: Grouping, asked: Sequence[str] = (), *, is_brief: bool = False) -> Table:
    comparison, groups = grouping.comparison, grouping.groups
    if len(groups) == 1 and not asked and (table := _lay_out_models(grouping)):
        return table
    columns = [_ranks([(group.rank, group.other_data) for group in groups])]
    settings = [group.settings for group in groups]
    if len({group.name for group in groups}) > 1 or not any(settings):
        columns.append(_texts("name", [group.name for group in groups]))
    if averaged := next((name for name in asked if name in grouping.over), None):
        raise RequestError(f"--over averages over {averaged}, so it cannot be one of --columns: drop it there.")
    every_setting = [group.rows[0].history.settings | group.settings for group in groups]
    chosen = _choose(comparison, asked, settings, is_brief=is_brief)
    for name in dict.fromkeys([*chosen, *(() if asked else _of_other_models(comparison))]):
        if figure := _figure(comparison, name):
            means = [group.means.get(name) for group in groups]
            spreads = [_deviation(figure, group.means.get(name), len(group.rows)) for group in groups]
            competing = [not group.other_data for group in groups]
            columns.append(_figures(figure, [mean.value if mean else None for mean in means], spreads, competing))
        else:
            columns.append(_settings(name, every_setting if asked else settings))
    place = next((index for index, column in enumerate(columns) if column.figure), len(columns))
    columns.insert(place, Column("runs", [Entry(str(len(group.rows))) for group in groups], is_number=True))
    note = (
        f"{comparison.describe_ranking()} Each figure is a mean ± standard deviation over {', '.join(grouping.over)}."
    )
    return Table(_mark_optional(columns, comparison, asked), [note], [caveat.text for caveat in grouping.caveats()])


def _lay_out_models(grouping: Grouping) -> Table | None:
    """With one setting there is nothing to rank, so runs that set models side by side get a row for each model."""
    (group,) = grouping.groups
    lineups = [row.history.lineup for row in group.rows if row.history.lineup]
    kinds = {(lineup.split, *(model.role for model in lineup.models)) for lineup in lineups}
    if len(lineups) < len(group.rows) or len(kinds) > 1:
        return None
    first, runs = lineups[0], len(lineups)
    by_role = list(zip(*(lineup.models for lineup in lineups), strict=True))
    columns = [
        _texts("role", [models[0].role for models in by_role]),
        _texts("model", [", ".join(dict.fromkeys(model.name for model in models)) for models in by_role]),
    ]
    figures = {
        name: figure for name, figure in first.figures(group.rows[0].history.events).items() if not is_flaw(name)
    }
    for name, figure in figures.items():
        means = [mean_of([m.figures[name].value for m in models if name in m.figures]) for models in by_role]
        spreads = [_deviation(figure, mean, runs) for mean in means]
        column = _figures(figure, [mean.value if mean else None for mean in means], spreads, [True] * len(means))
        columns.append(dataclasses.replace(column, is_optional=name != first.main_figure))
    sizes = [mean_of([model.parameters for model in models if model.parameters]) for models in by_role]
    if any(sizes):
        entries = [Entry(format_count(size.value) if size else "-") for size in sizes]
        columns.append(Column("Parameters", entries, is_number=True, is_optional=True))
    over, counted = ", ".join(grouping.over), f"{runs} run{'s' * (runs != 1)}"
    notes = [
        f"On the {SPLITS[first.split]} rows. Each figure is a mean ± standard deviation over {over}, with {counted}."
    ]
    if (gap := group.means.get(GAP_CLOSED.name)) and gap.count == runs:
        notes.append(
            f"{GAP_CLOSED.title}: {GAP_CLOSED.format(gap.value)} {_deviation(GAP_CLOSED, gap, runs)}".strip() + "."
        )
    return Table(columns, notes, [caveat.text for caveat in grouping.caveats()])


def _of_other_models(comparison: Comparison) -> list[str]:
    """The main figure of the models that the runs set side by side, such as a teacher and a baseline."""
    names = []
    for history in comparison.histories:
        if lineup := history.lineup:
            own = f"{lineup.split}_{lineup.main_figure}"
            twins = [own, *(f"{model.role}_{own}" for model in lineup.models)]
            names += [name for name in twins if name in history.figures]
    return names


def _choose(
    comparison: Comparison, asked: Sequence[str], settings: Sequence[dict[str, Any]], *, is_brief: bool
) -> Sequence[str]:
    known = {name for history in comparison.histories for name in (*history.figures, *history.settings)}
    if unknown := next((name for name in asked if name not in known), None):
        hint = suggest(unknown, known)
        hint = hint if hint.endswith("?") else suggest(unknown, [*comparison.settings, *comparison.figures])
        raise RequestError(f"No run has the figure or setting {unknown}, which --columns names: {hint}")
    keys = dict.fromkeys(key for own in settings for key in own)
    return asked or [*sorted(keys, key=lambda key: not key.startswith("job.")), *_main_figures(comparison, is_brief)]


def _main_figures(comparison: Comparison, is_brief: bool) -> list[str]:
    """The ranking's figure, on each split; the gap closed; the others of the same answers; one loss; the size."""
    names = list(comparison.figures)
    qualities = {name for history in comparison.histories for name in history.qualities}
    if not (qualities and comparison.by):
        return sorted(names, key=lambda name: (name != names[0], split_of(name) == "test"))
    by, split = comparison.by.name, split_of(comparison.by.name)
    names = [name for name in names if any(name in row.figures and by in row.figures for row in comparison.rows)]
    own = [name for name in names if split_of(name) == split]
    answers = [name for name in own if name in qualities]
    gap = [name for name in names if name == GAP_CLOSED.name]
    if is_brief:
        return list(dict.fromkeys([by, *gap, *answers]))
    twin = [name for name in names if name.partition("_")[2] == by.partition("_")[2]]
    losses = [name for name in own if is_loss(name)][:1]
    others = [name for name in own if not (name in qualities or is_loss(name) or is_flaw(name))]
    return list(dict.fromkeys([by, *twin, *gap, *answers, *losses, *others, *(n for n in names if n == "parameters")]))


def _figure(comparison: Comparison, name: str) -> Figure | None:
    if name in comparison.figures:
        return comparison.figures[name]
    having = next((history for history in comparison.histories if name in history.figures), None)
    return dataclasses.replace(having.figure(name.removesuffix("_before")), name=name, label=None) if having else None


def _mark_optional(columns: list[Column], comparison: Comparison, asked: Sequence[str]) -> list[Column]:
    by = comparison.by.name if comparison.by else None
    optional = set() if asked else {*comparison.settings, *comparison.figures} - {by}
    return [dataclasses.replace(column, is_optional=column.name in optional) for column in columns]


def _ranks(places: Sequence[tuple[int | None, list[str]]]) -> Column:
    return Column("#", [Entry(f"{'*' if other else ''}{rank or '-'}") for rank, other in places], is_number=True)


def _texts(name: str, texts: Sequence[str]) -> Column:
    return Column(name, list(map(Entry, texts)))


def _settings(key: str, settings: Sequence[dict[str, Any]]) -> Column:
    return _texts(key, [brief_setting(own[key]) if key in own else "-" for own in settings])


def _figures(figure: Figure, values: Sequence[float | None], spreads: Sequence[str], competing: list[bool]) -> Column:
    rivals = [value for value, competes in zip(values, competing, strict=True) if competes and value is not None]
    has_best = figure.better and len(set(rivals)) > 1 and figure.name != "parameters"
    best = min(rivals, key=lambda value: badness(figure, value)) if has_best else None
    entries = [
        Entry("-") if value is None else Entry(figure.format(value), spread, competes and value == best)
        for value, spread, competes in zip(values, spreads, competing, strict=True)
    ]
    return Column(figure.name, entries, figure, is_number=True)


def _deviation(figure: Figure, mean: Mean | None, runs: int) -> str:
    """With the number of runs behind it, where some lack the figure."""
    if not mean or (figure.name == "parameters" and not mean.deviation):
        return ""
    deviation = "" if mean.deviation is None else f"± {figure.format_spread(mean.deviation)}"
    return f"{deviation} (of {mean.count})".lstrip() if mean.count < runs else deviation
