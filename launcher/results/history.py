"""A run as `show`, `compare` and `report` see it: its settings, its inputs, and its figures, step by step."""

import dataclasses
import functools
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from launcher.config.fields import flatten
from launcher.credentials import hide_secrets
from launcher.results.evaluation import PREDICTIONS, Evaluation, read_benchmarks, read_evaluations
from launcher.results.figures import (
    GAP_CLOSED,
    USUAL_FIGURES,
    Figure,
    Interval,
    guess_direction,
    is_flaw,
    is_loss,
    is_number,
)
from launcher.results.lineup import Lineup, read_lineup
from launcher.runs.events import Event
from launcher.runs.folder import NOT_FIGURES, RunFolder
from launcher.runs.status import Status, read_statuses

_MOST_POINTS, _MOST_POINTS_IN_ALL, _FEWEST_POINTS = 20_000, 100_000, 300
_ANY = "*"
_PRELIMINARY = ("trial_", "tuning_", "baseline_")  # of the events and figures of trainings before the main one


@dataclasses.dataclass(frozen=True)
class History:
    run: RunFolder
    status: Status
    most_points: int = _MOST_POINTS
    """Of one series."""

    @property
    def name(self) -> str:
        return self.run.name

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """The first release stored secrets as they were typed."""
        config: dict[str, Any] = hide_secrets(self.run.stored_config())
        return config

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        return dict(flatten(self.config))

    @functools.cached_property
    def manifest(self) -> dict[str, Any]:
        return self.run.manifest()

    @functools.cached_property
    def events(self) -> list[Event]:
        """The latest of each kind."""
        return self.run.events()

    def all(self, kind: str, **fields: Any) -> list[Event]:
        return [e for e in self.events if e["event"] == kind and all(e.get(k) == v for k, v in fields.items())]

    def last(self, kind: str, **fields: Any) -> Event:
        """Empty if there is none."""
        return next(reversed(self.all(kind, **fields)), {})

    @functools.cached_property
    def figures(self) -> dict[str, float]:
        """What the job reported, over its last evaluation of each split."""
        evaluated = {
            f"{event.get('split', 'valid')}_{name}": value
            for event in self.all("eval")
            for name, value in event.items()
            if name not in NOT_FIGURES
        }
        return {name: value for name, value in (evaluated | self.status.metrics).items() if is_number(value)}

    @functools.cached_property
    def described(self) -> dict[str, Figure]:
        """In the job's order."""
        events = self.latest_attempt_of("figure_described")
        return {e["name"]: Figure(e["name"], e["better"], e.get("label"), bool(e.get("is_share"))) for e in events}

    @property
    def headlines(self) -> list[Figure]:
        return list(self.described.values() or USUAL_FIGURES)

    def figure(self, name: str) -> Figure:
        if described := self.described.get(name):
            return described
        if (twin := self.described.get(name.partition("_")[2])) and self.is_of_another(name):
            return dataclasses.replace(twin, name=name, label=None)
        return GAP_CLOSED if name == GAP_CLOSED.name else Figure(name, guess_direction(name), is_share=is_flaw(name))

    @functools.cached_property
    def lineup(self) -> Lineup | None:
        return read_lineup(self.run.path)

    def is_of_another(self, name: str) -> bool:
        """Whether a figure is that of a model in its lineup, or of a training that came before the main one."""
        return bool(self.lineup and name.startswith((*_PRELIMINARY, *(f"{m.role}_" for m in self.lineup.models))))

    @functools.cached_property
    def evaluations(self) -> dict[str, Evaluation]:
        """Of its answers, by split."""
        return read_evaluations(self.run)

    @functools.cached_property
    def intervals(self) -> dict[str, Interval]:
        estimates = [pair for evaluation in self.evaluations.values() for pair in evaluation.figures.items()]
        estimates += read_benchmarks(self.run).items()
        return {name: estimate.interval for name, estimate in estimates if estimate.interval}

    @functools.cached_property
    def qualities(self) -> list[str]:
        """The figures that say how good its answers are, in the job's order."""
        judged = [name for evaluation in self.evaluations.values() for name in evaluation.figures]
        ordered = dict.fromkeys([*self.described, *judged])
        return [name for name in ordered if name in judged and not is_flaw(name) and not is_loss(name)]

    @property
    def predictions(self) -> Path | None:
        return path if (path := self.run.path / PREDICTIONS).is_file() else None

    @functools.cached_property
    def only_answers(self) -> bool:
        """It ran a model and trained none, so it has no steps, and the settings of training say nothing of it."""
        has_answered = bool(self.evaluations or self.predictions)
        return has_answered and not any(event["event"] in ("train", "step") for event in self.events)

    @property
    def answer_warnings(self) -> list[str]:
        return list(dict.fromkeys(str(event.get("message")) for event in self.all("warning") if "answers" in event))

    def series(self, kind: str, figure: str, split: str | None = _ANY) -> list[tuple[float, float]]:
        """By step. Of steps that were done twice, the later counts."""
        found = (one for key, one in self._series.items() if key[:2] == (kind, figure) and split in (key[2], _ANY))
        return sorted(
            {step: value for steps, values in found for step, value in zip(steps, values, strict=True)}.items()
        )

    @functools.cached_property
    def _series(self) -> "dict[tuple[str, str, str | None], tuple[array[int], array[float]]]":
        """Steps and values, by kind, figure and split."""
        series: dict[tuple[str, str, str | None], tuple[array[int], array[float]]] = {}
        for event in self.run.spaced_events(self.most_points, ("step", "eval")):
            step, split = event.get("step"), event.get("split") and str(event["split"])
            for name, value in event.items() if is_number(step) and abs(event["step"]) < 2**53 else ():
                if is_number(value) and name not in NOT_FIGURES:
                    steps, values = series.setdefault((event["event"], name, split or None), (array("q"), array("d")))
                    steps.append(int(event["step"]))
                    values.append(value)
        return series

    def latest_attempt_of(self, *kinds: str) -> list[Event]:
        """For what each attempt tells anew, such as the refit's rounds."""
        found = [event for event in self.events if event["event"] in kinds]
        return [event for event in found if event.get("attempt") == found[-1].get("attempt")]

    @property
    def models(self) -> dict[str, str]:
        """The names of those that the job loaded, by their roles. `model`, the one that it trained, comes last."""
        loaded = {event["event"]: event["name"] for event in self.events if {"name", "parameters"} <= event.keys()}
        roles = (role for role in loaded if not role.startswith(_PRELIMINARY))
        return {role: str(loaded[role]) for role in sorted(roles, key=lambda role: role == "model")}

    @property
    def versions(self) -> dict[str, str]:
        environment = self.last("environment")
        python = {"python": environment["python"]} if "python" in environment else {}
        return {"retorta": self.manifest["retorta"], **python, **environment.get("packages", {})}

    @property
    def inputs(self) -> dict[str, str]:
        """Revisions of models and hashes of data. The job has hashed a parent's result too."""
        code = {key: value for key, value in self.manifest["identity"].items() if key == "code"}
        hashes = self.last("data").get("hashes")
        pins = {**self.manifest["inputs"], **(hashes if isinstance(hashes, dict) else {}), **code}
        return {key: str(pin) for key, pin in pins.items()}


def read_histories(runs: Sequence[RunFolder]) -> list[History]:
    runs = list(dict.fromkeys(runs))
    most = min(max(_MOST_POINTS_IN_ALL // max(len(runs), 1), _FEWEST_POINTS), _MOST_POINTS)
    return [History(run, status, most) for run, status in zip(runs, read_statuses(runs), strict=True)]
