"""What the run that made a result tells of it, by the files that docs/run-folder.md describes."""

import contextlib
import dataclasses
import json
from pathlib import Path
from typing import Any

import yaml


@dataclasses.dataclass(frozen=True)
class Origin:
    """All empty for a model that no run made."""

    config: dict[str, Any] = dataclasses.field(default_factory=dict)
    metrics: dict[str, Any] = dataclasses.field(default_factory=dict)
    events: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    def all(self, kind: str) -> list[dict[str, Any]]:
        return [event for event in self.events if event.get("event") == kind]

    def last(self, kind: str) -> dict[str, Any]:
        return next(reversed(self.all(kind)), {})

    def setting(self, key: str) -> Any:
        section, _, name = key.rpartition(".")
        return (self.config.get(section, {}) if section else self.config).get(name)

    @property
    def precision(self) -> str:
        asked = self.setting("train.precision")
        return str(self.last("precision").get("precision", "fp32") if asked in (None, "auto") else asked)


def read_origin(run: Path) -> Origin:
    if not (run / "run.json").is_file():
        return Origin()
    events = []
    for line in (run / "events.jsonl").read_bytes().splitlines():
        with contextlib.suppress(ValueError):  # a line that a crash cut short
            events.append(json.loads(line))
    metrics = {}
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError):  # a user's program may have written it
        metrics = dict(json.loads((run / "metrics.json").read_bytes()))
    config = yaml.safe_load((run / "config.yaml").read_bytes())
    return Origin(config, metrics, events)
