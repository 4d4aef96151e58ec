"""A comparison for programs, with nothing left out or rounded: as objects for JSON, and as a spreadsheet."""

from collections.abc import Iterator, Sequence
from typing import Any

from launcher.config.overrides import format_setting
from launcher.results.caveats import Caveat
from launcher.results.comparison import Comparison, Row, is_significant
from launcher.results.figures import is_number
from launcher.results.groups import Grouping
from launcher.results.tables import Cell

_OF_A_LEAD = ("value", "low", "high", "p_value", "rows")


def of_runs(comparison: Comparison) -> Iterator[dict[str, Any]]:
    caveats, best = comparison.caveats(), comparison.rows[0].name
    for row, lead in zip(comparison.rows, comparison.leads, strict=True):
        yield {
            "rank": row.rank,
            "name": row.name,
            "path": row.history.status.path,
            "state": row.history.status.state,
            "settings": row.settings,
            "figures": row.figures,
            "intervals": row.history.intervals,
            "other_data": row.other_data,
            **_ranking(comparison),
            "lead_of_best": lead
            and {"best": best, **{key: getattr(lead, key) for key in _OF_A_LEAD}, "significant": is_significant(lead)},
            "warnings": _concerning(caveats, [row]),
        }


def of_groups(grouping: Grouping) -> Iterator[dict[str, Any]]:
    caveats = grouping.caveats()
    for group in grouping.groups:
        yield {
            "rank": group.rank,
            "name": group.name,
            "runs": [row.name for row in group.rows],
            "over": {key: [row.history.settings.get(key) for row in group.rows] for key in grouping.over},
            "settings": group.settings,
            "figures": {name: mean.value for name, mean in group.means.items()},
            "deviations": {name: mean.deviation for name, mean in group.means.items()},
            "counts": {name: mean.count for name, mean in group.means.items()},
            "other_data": group.other_data,
            **_ranking(grouping.comparison),
            "warnings": _concerning(caveats, group.rows),
        }


def runs_sheet(comparison: Comparison) -> list[list[Cell]]:
    rows, leads = comparison.rows, comparison.leads
    columns: list[list[Cell]] = [
        ["rank", *(row.rank for row in rows)],
        ["name", *(row.name for row in rows)],
        ["state", *(row.history.status.state for row in rows)],
        *_settings([row.settings for row in rows]),
        *([name, *(row.figures.get(name) for row in rows)] for name in comparison.figures),
        ["other_data", *(", ".join(row.other_data) for row in rows)],
    ]
    for name in comparison.figures:
        if any(intervals := [row.history.intervals.get(name) for row in rows]):
            columns += ([f"{name}_{end}", *(getattr(own, end, None) for own in intervals)] for end in ("low", "high"))
    if any(leads):
        columns += ([f"lead_of_best_{key}", *(getattr(lead, key, None) for lead in leads)] for key in _OF_A_LEAD)
    return _transpose(columns)


def groups_sheet(grouping: Grouping) -> list[list[Cell]]:
    groups = grouping.groups
    columns: list[list[Cell]] = [
        ["rank", *(group.rank for group in groups)],
        ["name", *(group.name for group in groups)],
        *_settings([group.settings for group in groups]),
        ["runs", *(len(group.rows) for group in groups)],
    ]
    for name in grouping.comparison.figures:
        means = [group.means.get(name) for group in groups]
        for suffix, field in (("mean", "value"), ("deviation", "deviation"), ("count", "count")):
            columns.append([f"{name}_{suffix}", *(getattr(mean, field, None) for mean in means)])
    return _transpose([*columns, ["other_data", *(", ".join(group.other_data) for group in groups)]])


def _ranking(comparison: Comparison) -> dict[str, str | None]:
    by = comparison.by
    return {"by": by.name if by else None, "better": by.better if by else None}


def _concerning(caveats: Sequence[Caveat], rows: Sequence[Row]) -> list[str]:
    runs = {row.history.run for row in rows}
    return [caveat.text for caveat in caveats if any(history.run in runs for history in caveat.runs)]


def _settings(settings: Sequence[dict[str, Any]]) -> Iterator[list[Cell]]:
    for key in dict.fromkeys(key for own in settings for key in own):
        values = (own.get(key) for own in settings)
        yield [key, *(value if value is None or is_number(value) else format_setting(value) for value in values)]


def _transpose(columns: list[list[Cell]]) -> list[list[Cell]]:
    return list(map(list, zip(*columns, strict=True)))
