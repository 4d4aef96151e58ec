"""The attempts of one run or of many, on a common clock."""

import dataclasses
import time
from collections.abc import Sequence

from launcher.results.charts import Axis, make_axis
from launcher.results.history import History
from launcher.results.usage import end_of, format_seconds

_UNITS = ((86400, " d"), (3600, " h"), (60, " min"), (1, " s"))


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
    origin: float
    unit: int

    def at(self, moment: float) -> float:
        return self.axis.at((moment - self.origin) / self.unit)


def make_timeline(histories: Sequence[History]) -> Timeline | None:
    lanes = [Lane(h.name, h.manifest["created"], _spans(h)) for h in histories if h.status.attempts]
    if not lanes:
        return None
    origin = min(min(lane.start, lane.spans[0].start) for lane in lanes)
    length = max(1.0, *(span.end - origin for lane in lanes for span in lane.spans))
    unit, suffix = next((pair for pair in _UNITS if length >= 3 * pair[0]), _UNITS[-1])
    return Timeline(make_axis(0, length / unit, least_step=1, widen=False, unit=suffix), lanes, origin, unit)


def _spans(history: History) -> list[Span]:
    spans, status = [], history.status
    for attempt in status.attempts:
        is_running = attempt is status.attempts[-1] and status.state == "running" and not attempt.outcome
        end = time.time() if is_running else end_of(attempt, history.events)
        summary = f"Attempt {attempt.number} on {attempt.node}, {format_seconds(end - attempt.started)}"
        if attempt.last_step:
            summary += f", from step {attempt.first_step or 0:,} to {attempt.last_step:,}"
        cause = (attempt.cause or "") + (f" Retorta {attempt.change}." if attempt.change else "")
        outcome = "running" if is_running else attempt.outcome or "failed"
        spans.append(Span(attempt.started, end, outcome, summary, cause))
    return spans
