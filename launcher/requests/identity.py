"""What makes two requests one run, and finding the folder of each."""

import dataclasses
import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from launcher.config.fields import former_values, rules_of, settings_in
from launcher.config.schema import Config
from launcher.errors import RequestError
from launcher.requests.chains import DATA_KEYS
from launcher.runs.folder import RunFolder, Sweep, list_runs

Identity = dict[str, Any]


def identify(config: Config, settings: Any) -> Identity:
    """Defaults are left out, so that a key added by a later release does not rename every run."""
    identity: Identity = {"cluster": config.cluster.name}
    for key, owner, field in (*settings_in(config), *settings_in(settings, "job.")):
        value = getattr(owner, field.name)
        is_default = field.default_factory is not dataclasses.MISSING and value == field.default_factory()
        is_section = key == "job" or key.startswith(("cluster.", "env."))
        if rules_of(field).affects_result and not is_section and not is_default and key not in config.planned:
            identity[key] = value
    return identity


@dataclasses.dataclass(frozen=True)
class ChangedDefault:
    """A `job.` key that affects the result, and whose default was not always today's."""

    name: str
    formerly: Any
    default: Any

    def value_in(self, stored_job: Mapping[str, Any]) -> Any:
        return stored_job.get(self.name, self.formerly)


def changed_defaults(settings: Any) -> list[ChangedDefault]:
    former = former_values(settings)
    return [
        ChangedDefault(field.name, former[field.name], field.default_factory())
        for field in dataclasses.fields(settings)
        if field.name in former and rules_of(field).affects_result and field.default_factory is not dataclasses.MISSING
    ]


def stored_identity(run: RunFolder, given: Sequence[ChangedDefault]) -> Identity:
    """It left out the defaults of its day, so the keys that a request gives are restated against today's.

    A key that the request leaves out needs no restating: it finds the runs that were left at their default too.
    """
    identity: Identity = run.manifest()["identity"]
    job = run.stored_config()["job"] if given else {}
    for key in given:
        identity.pop(f"job.{key.name}", None)
        if (value := key.value_in(job)) != key.default:
            identity[f"job.{key.name}"] = value
    return identity


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def digest_files(named: Mapping[str, Path]) -> str:
    try:
        return digest({name: hashlib.sha256(path.read_bytes()).hexdigest() for name, path in named.items()})[:16]
    except OSError as error:
        raise RequestError(f"Cannot read {error.filename} to freeze it ({error.strerror}): mend or move it.") from None


def differing_keys(before: Identity, now: Identity) -> list[str]:
    return sorted(key for key in before | now if before.get(key) != now.get(key))


def describe_difference(before: Identity, now: Identity) -> str:
    def describe(key: str) -> str:
        if key == "code":
            return "your code has changed"
        if key in DATA_KEYS and key in before and key in now:
            return f"{key} has other content"
        return f"{key} was {before.get(key, 'the default')}, is {now.get(key, 'the default')}"

    return "; ".join(map(describe, differing_keys(before, now)))


def free_names(name: str, infix: str = "-") -> Iterator[str]:
    return itertools.chain([name], (f"{name}{infix}{count}" for count in itertools.count(2)))


@dataclasses.dataclass
class Finder:
    """Gives folders to the requests of one command, and never the same new one twice."""

    runs_dir: Path
    _given: set[str] = dataclasses.field(default_factory=set)
    _indexes: dict[str, dict[str, RunFolder]] = dataclasses.field(default_factory=dict)

    def named(self, name: str, identity: Identity, given: Sequence[ChangedDefault]) -> RunFolder:
        run = RunFolder(self.runs_dir / name)
        if not run.exists():
            if run.path.exists():
                raise RequestError(f"{run.path} exists and is not a run: choose another name= or runs_dir=.")
        elif changed := differing_keys(before := stored_identity(run, given), identity):
            mend = ", or take the new code with `retorta resume --refreeze`" if changed == ["code"] else ""
            raise RequestError(
                f"The run {name} exists with other settings ({describe_difference(before, identity)}): "
                f"choose another name={mend}."
            )
        return run

    def earlier(
        self, identity: Identity, given: Sequence[ChangedDefault], sweep: Sweep | None = None
    ) -> RunFolder | None:
        """The oldest run of this identity, whatever its name; with a `sweep`, among its points."""
        if (key := repr((given, sweep and sweep.path))) not in self._indexes:
            stored = identities_of(sweep.runs() if sweep else list_runs(self.runs_dir), given)
            self._indexes[key] = {digest(stored[run]): run for run in reversed(stored)}
        return self._indexes[key].get(digest(identity))

    def unused(self, names: Iterable[str]) -> RunFolder:
        name = next(name for name in names if name not in self._given and not (self.runs_dir / name).exists())
        self._given.add(name)
        return RunFolder(self.runs_dir / name)


def identities_of(runs: list[RunFolder], given: Sequence[ChangedDefault]) -> dict[RunFolder, Identity]:
    identities = {}
    for run in runs:
        try:
            identities[run] = stored_identity(run, given)
        except (RequestError, OSError, ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError):
            continue  # somebody else's, or damaged: no reason to refuse a new run
    return identities
