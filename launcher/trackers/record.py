"""What a tracker is told of a run."""

import dataclasses
import hashlib
import re
from collections.abc import Iterator
from typing import Any

from launcher.results.figures import is_number
from launcher.results.history import History
from launcher.runs import events
from launcher.runs.folder import NOT_FIGURES

_CURVE_EVENT = re.compile(r"(\w+_)?(step|eval)")
_LONGEST_NAME = 200


@dataclasses.dataclass(frozen=True)
class Point:
    """The figures of one event, such as `train/loss` and `train/lr`."""

    step: int
    time: float
    figures: dict[str, float]


@dataclasses.dataclass(frozen=True)
class Sent:
    name: str
    id: str
    points: int
    """That the tracker did not have."""
    where: str


def id_of(history: History) -> str:
    """The same through requeues and moves, and another for a later run of the same name."""
    return hashlib.sha256(f"{history.name} {history.run.birth()}".encode()).hexdigest()[:20]


def points_of(history: History) -> Iterator[Point]:
    """A sequence that only grows at its end, so a count says how much of it a tracker has.

    A tracker cannot take a point back. So of a step that was done again after a crash, the first figures stand.
    """
    latest: dict[str, int] = {}
    for event in events.stream(history.run.events_file):
        match, step = _CURVE_EVENT.fullmatch(event["event"]), event.get("step")
        if not (match and type(step) is int and step < 2**53 and is_number(event.get("time"))):
            continue
        curve = (match[1] or "") + ("train" if match[2] == "step" else str(event.get("split") or "valid"))
        figures = _numbers({f"{curve}/{name}": value for name, value in event.items() if name not in NOT_FIGURES})
        if figures := {name: value for name, value in figures.items() if step > latest.get(name, -1)}:
            latest |= dict.fromkeys(figures, step)
            yield Point(step, event["time"], figures)


def results_of(history: History) -> dict[str, float]:
    """The latest figures, with the ends of their intervals."""
    ends = {f"{name}_{end}": getattr(own, end) for name, own in history.intervals.items() for end in ("low", "high")}
    return _numbers(history.figures | ends)


def facts_of(history: History) -> dict[str, str]:
    """What is no setting and no figure. Secrets are already hidden."""
    status = history.status
    facts = {"state": status.state, "cause": status.cause or "", "attempts": len(status.attempts)}
    facts |= {"folder": status.path, "slurm_job_id": status.slurm_job_id or ""}
    facts |= {"verdict": history.lineup.verdict} if history.lineup else {}
    facts |= {f"input.{key}": pin for key, pin in history.inputs.items()}
    facts |= {f"version.{package}": version for package, version in history.versions.items()}
    return {plain_name(f"retorta.{key}"): str(value) for key, value in facts.items()}


def plain_name(name: str) -> str:
    """In the characters that both trackers take, and nothing that MLflow would read as a path out of its folder."""
    return re.sub(r"[^\w./ -]|^[./]+|/$|(?<=/)[./]+", "_", name[:_LONGEST_NAME])


def _numbers(figures: dict[str, Any]) -> dict[str, float]:
    return {plain_name(name): value for name, value in figures.items() if is_number(value)}
