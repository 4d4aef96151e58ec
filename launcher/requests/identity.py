"""What makes two requests one run, and finding the folder of each."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from launcher.config.fields import former_values, rules_of, settings_in
from launcher.config.schema import Config
from launcher.errors import RequestError
from launcher.requests.chains import DATA_KEYS
from launcher.requests.inputs import LocalInput
from launcher.runs.folder import RunFolder, list_runs
from launcher.runs.sweeps import Sweep

Identity = dict[str, Any]
_SWEPT = "swept "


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


@dataclasses.dataclass(frozen=True)
class Restating:
    """What it takes to compare a stored identity with a request's."""

    given: Sequence[ChangedDefault] = ()
    """The keys with a changed default that the command or a YAML file gave a value."""
    inputs: Sequence[LocalInput] = ()


def stored_identity(run: RunFolder, restating: Restating) -> Identity:
    """It left out the defaults of its day, so the keys that a request gives are restated against today's.

    A key that the request leaves out needs no restating: it finds the runs that were left at their default too.
    """
    manifest = run.manifest()
    identity = {key: value for key, value in manifest["identity"].items() if not key.startswith(_SWEPT)}
    job = run.stored_config()["job"] if restating.given else {}
    for key in restating.given:
        identity.pop(f"job.{key.name}", None)
        if (value := key.value_in(job)) != key.default:
            identity[f"job.{key.name}"] = value
    for one in restating.inputs if manifest["format"] == 1 else ():
        if one.key in identity and one.is_same_as(identity[one.key], manifest["created"]):
            identity[one.key] = one.pin
    return identity


def variant_of(run: RunFolder) -> dict[str, str]:
    """See `Request.variant`. The first release kept it in the identity."""
    manifest = run.manifest()
    former = {key.removeprefix(_SWEPT): text for key, text in manifest["identity"].items() if key.startswith(_SWEPT)}
    return former | dict(manifest.get("variant", {}))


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
        if key in (*DATA_KEYS, "env.image") and key in before and key in now:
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
    _indexes: dict[str, dict[str, list[RunFolder]]] = dataclasses.field(default_factory=dict)

    def named(self, name: str, identity: Identity, restating: Restating) -> RunFolder:
        run = RunFolder(self.runs_dir / name)
        if not run.exists():
            if run.path.exists():
                raise RequestError(f"{run.path} exists and is not a run: choose another name= or runs_dir=.")
        elif changed := differing_keys(before := stored_identity(run, restating), identity):
            mend = ", or take the new code with `retorta resume --refreeze`" if changed == ["code"] else ""
            raise RequestError(
                f"The run {name} exists with other settings ({describe_difference(before, identity)}): "
                f"choose another name={mend}."
            )
        return run

    def earlier(self, identity: Identity, restating: Restating, sweep: Sweep | None = None) -> list[RunFolder]:
        """The runs of this identity, whatever their names, oldest first; with a `sweep`, among its points."""
        if (key := repr((restating, sweep and sweep.path))) not in self._indexes:
            index = self._indexes[key] = {}
            for run, stored in identities_of(sweep.runs() if sweep else list_runs(self.runs_dir), restating).items():
                index.setdefault(digest(stored), []).append(run)
        return self._indexes[key].get(digest(identity), [])

    def unused(self, names: Iterable[str]) -> RunFolder:
        name = next(name for name in names if name not in self._given and not (self.runs_dir / name).exists())
        self._given.add(name)
        return RunFolder(self.runs_dir / name)


def identities_of(runs: list[RunFolder], restating: Restating) -> dict[RunFolder, Identity]:
    identities = {}
    for run in runs:
        with contextlib.suppress(RequestError):  # somebody else's, or damaged: no reason to refuse a new run
            identities[run] = stored_identity(run, restating)
    return identities
