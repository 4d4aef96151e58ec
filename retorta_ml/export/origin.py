"""What the run that made a result tells of it, by the files that docs/run-folder.md describes."""

import contextlib
import dataclasses
import json
from pathlib import Path
from typing import Any

import yaml

from launcher.api import Run

_MOST_OF_A_KIND = 20_000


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
    events = Run(run).events(most=_MOST_OF_A_KIND)
    metrics = {}
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError):  # a user's program may have written it
        metrics = dict(json.loads((run / "metrics.json").read_bytes()))
    config = {}
    with contextlib.suppress(OSError, ValueError, TypeError, yaml.YAMLError):  # the model is whole without it
        config = dict(yaml.safe_load((run / "config.yaml").read_bytes()))
    return Origin(config, metrics, events)
