"""Figures of answers as dots with their intervals: those of one run, or one figure across runs."""

import dataclasses
from collections.abc import Iterator

from launcher.results.charts import Axis, colour_of, make_axis
from launcher.results.comparison import Comparison
from launcher.results.evaluation import Estimate
from launcher.results.figures import SPLITS, Figure, Interval, split_of
from launcher.results.history import History

_MOST_RUNS = 30
_LARGEST = 1e15  # that an axis is drawn for
_ROLE_COLOURS = {"student": 0, "teacher": 1}  # as in the sample answers


@dataclasses.dataclass(frozen=True)
class Dot:
    label: str
    colour: int | None
    figure: Figure
    estimate: Estimate
    before: float | None = None
    """Of the untrained model."""

    @property
    def extent(self) -> Interval:
        return self.estimate.interval or Interval(self.estimate.value, self.estimate.value)


@dataclasses.dataclass(frozen=True)
class IntervalChart:
    name: str
    title: str
    remark: str
    dots: list[Dot]
    """All are shares, or none is."""

    @property
    def split(self) -> str:
        return split_of(self.name)

    @property
    def scale(self) -> int:
        return 100 if self.dots[0].figure.is_share else 1

    @property
    def axis(self) -> Axis:
        ends = [end for dot in self.dots for end in (dot.extent.low, dot.extent.high, dot.before) if end is not None]
        low, high = self.scale * min(ends), self.scale * max(ends)
        return make_axis(low, high) if low < high else make_axis(min(low, 0), max(high, 0) or self.scale)

    def at(self, value: float) -> float:
        return self.axis.at(self.scale * value)


def make_interval_charts(comparison: Comparison) -> list[IntervalChart]:
    return list(_of_one(comparison.histories[0]) if len(comparison.rows) == 1 else _of_many(comparison))


def make_lineup_chart(history: History) -> IntervalChart | None:
    """The main figure of each model in the run's lineup, from the last to the first: baseline, student, teacher."""
    if not (lineup := history.lineup) or not (figure := lineup.figures(history.events).get(lineup.main_figure)):
        return None
    dots = [
        Dot(model.role, _ROLE_COLOURS.get(model.role, 2), figure, model.figures[lineup.main_figure])
        for model in reversed(lineup.models)
        if lineup.main_figure in model.figures
    ]
    if any(abs(end) > _LARGEST for dot in dots for end in (dot.extent.low, dot.extent.high)):
        return None
    remark = f"{figure.better} is better" if figure.better else ""
    return IntervalChart(f"{figure.name}_by_model", figure.full_title, remark, dots)


def _of_one(history: History) -> Iterator[IntervalChart]:
    for split, evaluation in history.evaluations.items():
        dots = [
            Dot(
                figure.short_title,
                0,
                figure,
                evaluation.figures[figure.name],
                history.figures.get(f"{figure.name}_before"),
            )
            for figure in map(history.figure, history.qualities)
            if figure.name in evaluation.figures
        ]
        rows = f"on {evaluation.describe_rows(with_split=False)}"
        if shares := [dot for dot in dots if dot.figure.is_share]:
            yield IntervalChart(f"{split}_figures", SPLITS[split].capitalize(), rows, shares)
        yield from (IntervalChart(d.figure.name, d.figure.full_title, rows, [d]) for d in dots if not d.figure.is_share)


def _of_many(comparison: Comparison) -> Iterator[IntervalChart]:
    rows = comparison.rows[:_MOST_RUNS]
    for name, figure in comparison.figures.items():
        dots = [
            Dot(f"{row.name}{' *' * bool(row.other_data)}", colour_of(index), figure, own.figures[name])
            for index, row in enumerate(rows)
            if name in row.history.qualities and (own := row.history.evaluations.get(split_of(name)))
        ]
        if dots:
            yield IntervalChart(name, figure.full_title, f"{figure.better} is better" if figure.better else "", dots)
