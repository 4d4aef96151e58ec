"""`compare --over`: runs that differ only in some keys, such as the seed, as one mean and deviation."""

import dataclasses
import itertools
import json
import statistics
from collections.abc import Sequence
from typing import Any

from launcher.config.overrides import format_setting
from launcher.errors import RequestError, suggest
from launcher.results import caveats
from launcher.results.caveats import Caveat, name_runs
from launcher.results.comparison import Comparison, Row
from launcher.results.ranking import badness
from launcher.results.settings import only_differing


@dataclasses.dataclass(frozen=True)
class Mean:
    value: float
    deviation: float | None
    """The sample's standard deviation, which one run lacks."""
    count: int


@dataclasses.dataclass(frozen=True)
class Group:
    rank: int | None
    rows: list[Row]
    settings: dict[str, Any]
    means: dict[str, Mean]
    other_data: list[str]

    @property
    def name(self) -> str:
        """What the names of its runs begin with, which for a sweep's points is the sweep's."""
        names = [row.name for row in self.rows]
        agreeing = itertools.takewhile(lambda letters: len(set(letters)) == 1, zip(*names, strict=False))
        shared = "".join(letters[0] for letters in agreeing).rstrip("0123456789").rstrip("-_. ")
        return names[0] if len(names) == 1 else shared or f"{names[0]}, …"


@dataclasses.dataclass(frozen=True)
class Grouping:
    comparison: Comparison
    over: Sequence[str]
    groups: list[Group]
    """The best first."""

    def caveats(self) -> list[Caveat]:
        comparison, keys = self.comparison, ", ".join(self.over)
        histories, rows = comparison.histories, comparison.rows
        found = []
        if unfinished := [history for history in histories if history.status.state != "completed"]:
            found.append(Caveat(f"Left out, as they have not completed: {name_runs(unfinished)}.", unfinished))
        values = {frozenset(_values(row, self.over) for row in own.rows) for own in self.groups if len(own.rows) > 1}
        if not values:
            found.append(Caveat(f"No two completed runs differ in {keys} alone, so there is no deviation.", histories))
        elif len(values) > 1:
            found.append(Caveat(f"The means are not all over the same values of {keys}.", histories))
        if any(set(row.other_data) & set(self.over) for row in rows):
            found.append(Caveat(f"The held-out rows change with {keys}, which adds to the deviations.", histories))
        return [
            *found,
            *caveats.of_other_data(histories, [_other_data(row, self.over) for row in rows]),
            *caveats.of_answers(histories, comparison.by),
        ]


def group_over(comparison: Comparison, over: Sequence[str]) -> Grouping:
    known = {key for history in comparison.histories for key in history.settings}
    if unknown := next((key for key in over if key not in known), None):
        hint = suggest(unknown, known)
        hint = hint if hint.endswith("?") else suggest(unknown, comparison.settings or ["seed"])
        raise RequestError(f"No run has the setting {unknown}, which --over names: {hint}")
    members: dict[str, list[Row]] = {}
    for row in comparison.rows:
        if row.history.status.state == "completed":
            members.setdefault(json.dumps(_settings(row, over), sort_keys=True), []).append(row)
    if not members:
        raise RequestError("None of these runs has completed, so there is nothing to average: wait, or drop --over.")
    settings = only_differing([_settings(rows[0], over) for rows in members.values()])
    groups = [_group(rows, own, over) for rows, own in zip(members.values(), settings, strict=True)]
    if by := comparison.by:
        ranked = [group for group in groups if by.name in group.means]
        ranked.sort(key=lambda group: badness(by, group.means[by.name].value))
        unranked = [group for group in groups if by.name not in group.means]
        groups = [dataclasses.replace(group, rank=place) for place, group in enumerate(ranked, 1)] + unranked
    return Grouping(comparison, over, groups)


def mean_of(values: Sequence[float]) -> Mean | None:
    if not values:
        return None
    return Mean(statistics.mean(values), statistics.stdev(values) if len(values) > 1 else None, len(values))


def _group(rows: list[Row], settings: dict[str, Any], over: Sequence[str]) -> Group:
    figures = [row.history.figures for row in rows]
    names = dict.fromkeys(name for own in figures for name in own)
    means = {name: mean for name in names if (mean := mean_of([own[name] for own in figures if name in own]))}
    other_data = dict.fromkeys(key for row in rows for key in _other_data(row, over))
    return Group(None, sorted(rows, key=lambda row: row.name), settings, means, list(other_data))


def _settings(row: Row, over: Sequence[str]) -> dict[str, Any]:
    return {key: value for key, value in row.telling_settings.items() if key not in over}


def _values(row: Row, over: Sequence[str]) -> str:
    return format_setting([row.history.settings.get(key) for key in over])


def _other_data(row: Row, over: Sequence[str]) -> list[str]:
    return [key for key in row.other_data if key not in over]
