"""Runs side by side: the settings that differ, the held-out figures, a ranking, and how far to trust it."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from launcher.results import caveats
from launcher.results.caveats import Caveat, name_runs
from launcher.results.figures import GAP_CLOSED, Figure, Interval
from launcher.results.history import History
from launcher.results.ranking import badness, choose_figure, describe_figures, is_held_out, rank
from launcher.results.settings import differing_settings, telling_settings
from launcher.results.significance import Difference, paired_test

SIGNIFICANCE_LEVEL = 0.05
_MOST_OWN_FIGURES = 8
_MOST_VERDICTS = 3


@dataclasses.dataclass(frozen=True)
class Row:
    history: History
    rank: int | None
    """None unless the run completed and has the figure."""
    settings: dict[str, Any]
    telling_settings: dict[str, Any]
    figures: dict[str, float]
    other_data: list[str]
    """The keys by which its held-out examples differ from those of most of the runs."""

    @property
    def name(self) -> str:
        return self.history.name


@dataclasses.dataclass(frozen=True)
class Comparison:
    by: Figure | None
    """If nothing tells which way it is better, no run has a rank."""
    rows: list[Row]
    """The best first."""
    figures: dict[str, Figure]
    """Of the rows, the most telling first."""

    @property
    def histories(self) -> list[History]:
        return [row.history for row in self.rows]

    @property
    def settings(self) -> list[str]:
        return list(dict.fromkeys(key for row in self.rows for key in row.settings))

    @functools.cached_property
    def leads(self) -> list[Difference | None]:
        """For each row, the best run's figure minus its own, on the examples that both answered."""
        if not self.by:
            return [None] * len(self.rows)
        name, best = self.by.name, self.rows[0].history
        return [
            paired_test(best.run, row.history.run, name)
            if (row.rank or 0) > 1 and name in best.intervals and name in row.history.intervals
            else None
            for row in self.rows
        ]

    def describe_ranking(self) -> str:
        if self.by and not self.by.better:
            name = self.by.name
            return f"Is a high {name} good, or a low one? Say so with --by {name}:max or --by {name}:min."
        if not (self.by and self.rows[0].rank):
            return "No run has completed with a figure yet."
        return f"Ranked by {self.by.name}, {'highest' if self.by.better == 'higher' else 'lowest'} first."

    def verdicts(self) -> list[str]:
        """Whether the best run's lead over each of the others is more than noise."""
        tested = [(row.history, lead) for row, lead in zip(self.rows, self.leads, strict=True) if lead]
        if not self.by:
            return []
        in_full = len(tested) if len(tested) <= _MOST_VERDICTS else 1
        best, rest = self.rows[0].history, tested[in_full:]
        verdicts = [_verdict(best, other, lead, self.by) for other, lead in tested[:in_full]]
        if close := [other for other, lead in rest if not is_significant(lead)]:
            verdicts.append(f"The difference between {best.name} and each of these may be noise: {name_runs(close)}.")
        if far := [other for other, lead in rest if is_significant(lead)]:
            verdicts.append(
                f"The difference between {best.name} and each of these is more than noise: {name_runs(far)}."
            )
        return verdicts

    def caveats(self) -> list[Caveat]:
        return [
            *caveats.of_other_data(self.histories, [row.other_data for row in self.rows]),
            *caveats.of_answers(self.histories, self.by),
        ]


def compare(histories: Sequence[History], by: str | None = None) -> Comparison:
    """`by` is a figure's name, which may end in :min or :max."""
    chosen = choose_figure(histories, by)
    ranked = rank(histories, chosen) if chosen and chosen.better else []
    ordered = list({history.run: history for history in (*ranked, *histories)}.values())
    figures = {chosen.name: chosen} if chosen else {}
    described = describe_figures(ordered)
    for name, figure in described.items():
        is_own = not any(history.is_of_another(name) for history in ordered)
        if is_held_out(name) or name in ("parameters", GAP_CLOSED.name) or (figure.label and is_own):
            figures.setdefault(name, figure)
    if chosen and not is_held_out(chosen.name) and not any(history.described for history in ordered):
        for name, figure in list(described.items())[:_MOST_OWN_FIGURES]:  # a program's own figures
            figures.setdefault(name, figure)
    settings = differing_settings(ordered)
    telling = telling_settings(ordered, settings)
    other_data = caveats.other_data(ordered, chosen.name if chosen else None)
    rows = [
        Row(
            history=history,
            rank=index + 1 if index < len(ranked) else None,
            settings=settings[index],
            telling_settings=telling[index],
            figures={name: history.figures[name] for name in figures if name in history.figures},
            other_data=other_data[index],
        )
        for index, history in enumerate(ordered)
    ]
    return Comparison(chosen, rows, figures)


def is_significant(difference: Difference) -> bool:
    return difference.p_value < SIGNIFICANCE_LEVEL


def _verdict(best: History, other: History, lead: Difference, by: Figure) -> str:
    rows = f"the {lead.rows:,} rows that both answered" if lead.rows > 1 else "the one row that both answered"
    if not lead.value:
        return f"{best.name} and {other.name} are level on {rows}."
    # On the rows in common, which may be fewer than its own, the best run need not be the better one.
    ahead, behind = (best, other) if badness(by, lead.value) < 0 else (other, best)
    interval = Interval(lead.low, lead.high) if lead.value > 0 else Interval(-lead.high, -lead.low)
    gap = by.format_spread(abs(lead.value)) + " points" * by.is_share
    p_value = "p < 0.001" if lead.p_value < 0.001 else f"p = {lead.p_value:.3f}"
    judgement = "more than noise" if is_significant(lead) else "this may be noise"
    return (
        f"{ahead.name} is ahead of {behind.name} by {gap} {by.format_interval(interval)} on {rows}: "
        f"{judgement} ({p_value}, paired test)."
    )
