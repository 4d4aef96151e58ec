"""The changes that `resume` is given, and refusing those that would alter the run's result."""

import dataclasses
from collections.abc import Collection
from typing import Any

from launcher.config.compose import compose_site, with_overrides
from launcher.config.fields import build, rules_of, settings_in
from launcher.config.overrides import parse_overrides
from launcher.config.schema import Config
from launcher.errors import RequestError

_FIXED = ("name", "runs_dir", "planned", "cluster.name", "cluster.scheduler")


@dataclasses.dataclass(frozen=True)
class Change:
    key: str
    before: Any
    now: Any
    affects_result: bool

    def __str__(self) -> str:
        return f"{self.key} was {_show(self.before)}, is {_show(self.now)}"


def read_changes(words: list[str], stored: Config) -> dict[str, Any]:
    """Values by dotted key. Naming the run's own cluster or job, as `--remote` needs, changes nothing."""
    overrides = parse_overrides(words)
    if "experiment" in overrides or overrides.pop("job", stored.job["name"]) != stored.job["name"]:
        raise RequestError("A run keeps its job and its experiment: resume takes single keys, as in mem=64G.")
    if (cluster := overrides.pop("cluster", stored.cluster.name)) != stored.cluster.name:
        overrides["cluster.name"] = cluster
    if env := overrides.pop("env", None):
        overrides = {"env": dataclasses.asdict(compose_site([f"env={env}"]).env)} | overrides
    return overrides


def apply_changes(config: Config, overrides: dict[str, Any]) -> Config:
    return build(Config, with_overrides(dataclasses.asdict(config), overrides))


def list_changes(before: tuple[Config, Any], now: tuple[Config, Any]) -> list[Change]:
    """Each is a config, with its `job.` section as a dataclass."""
    old, new = (
        {key: (getattr(owner, field.name), field) for key, owner, field in (*settings_in(c), *settings_in(job, "job."))}
        for c, job in (before, now)
    )
    return [
        Change(key, was, value, rules_of(field).affects_result and not key.startswith(("cluster.", "env.")))
        for key, (value, field) in new.items()
        if key != "job" and value != (was := old[key][0] if key in old else None)
    ]


def refuse_changes(name: str, changes: list[Change], harmless: Collection[str]) -> None:
    """`harmless` are keys that may change though they affect the result."""
    for change in changes:
        if change.key in _FIXED:
            raise RequestError(f"{name} cannot become another run ({change}): submit a new one.")
        if change.affects_result and change.key not in harmless:
            raise RequestError(
                f"That would change the result of {name} ({change}): resume it without, or submit a new run."
            )


def _show(value: Any) -> str:
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
