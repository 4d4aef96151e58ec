"""The geometry of a report's plots and of its timeline of attempts.

Positions are percentages, so that a plot stretches and its text does not.
"""

import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from statistics import fmean

from launcher.results.history import History
from launcher.results.usage import end_of, format_seconds

Point = tuple[float, float]
COLOURS = 8
_MOST_POINTS, _MOST_DOTS = 300, 30
_UNITS = ((86400, " d"), (3600, " h"), (60, " min"), (1, " s"))


@dataclasses.dataclass(frozen=True)
class Line:
    label: str
    colour: int | None
    """A place in the palette; None is grey, and is left out of the legend."""
    points: Sequence[Point]
    is_dashed: bool = False


@dataclasses.dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: list[tuple[float, str]]

    def at(self, value: float) -> float:
        return round((value - self.low) / (self.high - self.low) * 100, 2)


@dataclasses.dataclass(frozen=True)
class Chart:
    title: str
    unit: str
    lines: list[Line]
    x: Axis
    y: Axis
    marks: list[tuple[float, str]]
    """Steps at which something happened."""
    data: Sequence[Line]
    """The lines with all their points."""

    def path(self, line: Line) -> str:
        return " ".join(f"{self.x.at(x):g},{100 - self.y.at(y):.2f}" for x, y in line.points)

    def dots(self, line: Line) -> Sequence[Point]:
        is_sparse = len(line.points) <= _MOST_DOTS and line.colour is not None and not line.is_dashed
        return line.points if is_sparse or len(line.points) == 1 else ()


@dataclasses.dataclass(frozen=True)
class Span:
    start: float
    end: float
    outcome: str
    summary: str
    cause: str


@dataclasses.dataclass(frozen=True)
class Lane:
    name: str
    start: float
    spans: list[Span]


@dataclasses.dataclass(frozen=True)
class Timeline:
    axis: Axis
    lanes: list[Lane]


def make_chart(
    title: str,
    unit: str,
    lines: Sequence[Line],
    marks: Sequence[tuple[float, str]] = (),
    *,
    from_zero: bool = False,
    merge: Callable[[list[float]], float] = fmean,
) -> Chart | None:
    """None if there is nothing to draw. `merge` makes one value of neighbours in a long run."""
    drawn = [
        dataclasses.replace(line, points=thin(line.points, _MOST_POINTS // (5 if line.colour is None else 1), merge))
        for line in lines
        if line.points
    ]
    if not drawn:
        return None
    xs, ys = zip(*(point for line in drawn for point in line.points), strict=True)
    x = make_axis(min(0, *xs), max(1, *xs), least_step=1, widen=False)
    y = make_axis(min(0, *ys) if from_zero else min(ys), max(ys))
    return Chart(title, unit, drawn, x, y, [mark for mark in marks if x.low <= mark[0] <= x.high], lines)


def colour_of(place: int) -> int | None:
    return place if place < COLOURS else None


def thin(points: Sequence[Point], most: int, merge: Callable[[list[float]], float]) -> list[Point]:
    size = math.ceil(len(points) / most)
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(group[-1][0], merge([y for _, y in group])) for group in groups]


def make_axis(low: float, high: float, *, least_step: float = 0, widen: bool = True, unit: str = "") -> Axis:
    """With round ticks, out to which `widen` extends it."""
    if high - low <= 1e-6 * max(abs(low), abs(high), 1e-6):
        spread = abs(low) / 10 if abs(low) > 1e-9 else 1
        low, high = low - spread if abs(low) > 1e-9 else min(low, 0), high + spread
    rough = max((high - low) / 5, least_step)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    if widen:
        low, high = math.floor(low / step) * step, math.ceil(high / step) * step
    values = [index * step for index in range(math.ceil(low / step - 1e-6), math.floor(high / step + 1e-6) + 1)]
    return Axis(low, high, [(value, _label(value, step) + unit) for value in values])


def _label(value: float, step: float) -> str:
    if not value:
        return "0"
    if not 1e-5 <= step < 1e12:
        return f"{value:.7g}"
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if step >= size / 2:
            return f"{value / size:.10g}{suffix}"
    return f"{value:,.{max(0, -math.floor(math.log10(step) + 1e-9))}f}"


def make_timeline(histories: Sequence[History]) -> Timeline | None:
    """The attempts of one run or of many, on a common clock."""
    lanes = [Lane(h.name, h.manifest["created"], _spans(h)) for h in histories if h.status.attempts]
    if not lanes:
        return None
    origin = min(min(lane.start, lane.spans[0].start) for lane in lanes)
    length = max(1.0, *(span.end - origin for lane in lanes for span in lane.spans))
    unit, suffix = next((pair for pair in _UNITS if length >= 3 * pair[0]), _UNITS[-1])
    ticks = make_axis(0, length / unit, least_step=1, widen=False, unit=suffix).ticks
    return Timeline(Axis(origin, origin + length, [(origin + count * unit, label) for count, label in ticks]), lanes)


def _spans(history: History) -> list[Span]:
    spans, status = [], history.status
    for attempt in status.attempts:
        is_running = attempt is status.attempts[-1] and status.state == "running" and not attempt.outcome
        end = time.time() if is_running else end_of(attempt, history.events)
        summary = f"Attempt {attempt.number} on {attempt.node}, {format_seconds(end - attempt.started)}"
        if attempt.last_step and not history.only_answers:
            summary += f", from step {attempt.first_step or 0:,} to {attempt.last_step:,}"
        cause = (attempt.cause or "") + (f" Retorta {attempt.change}." if attempt.change else "")
        outcome = "running" if is_running else attempt.outcome or "failed"
        spans.append(Span(attempt.started, end, outcome, summary, cause))
    return spans
