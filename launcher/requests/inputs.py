"""Pinning the files that a job reads by their content, and noticing when that has changed."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path

from launcher import contents
from launcher.config.fields import flatten
from launcher.config.schema import Config
from launcher.errors import refusing_os_errors
from launcher.requests.chains import DATA_KEYS, is_of_parent
from launcher.requests.hooks import Preflight
from launcher.runs.folder import RunFolder


@dataclasses.dataclass(frozen=True)
class LocalInput:
    """A file or folder behind a key. An earlier release pinned only samples of it, or nothing but its path."""

    key: str
    path: Path
    pin: str
    former_pin: Callable[[], str] = dataclasses.field(repr=False)

    def may_be(self, stored_pin: object) -> bool:
        return stored_pin == self.pin or stored_pin == self.former_pin()

    def is_same_as(self, stored_pin: object, stored_at: float) -> bool:
        """Samples prove it only of files that are older than the run."""
        if stored_pin == self.pin or not self.may_be(stored_pin):
            return stored_pin == self.pin
        return all(status.st_mtime <= stored_at for *_, status in contents.list_files(self.path))


def pin_watched(preflight: Preflight) -> dict[str, str]:
    """After the job's `check`. Return the hashes that the node is to verify, by key.

    A path that `check` pinned in its own way is among them, unless it gave `former_inputs`, as the library does for
    what it verifies by itself.
    """
    values, runs_dir, pins = _values(preflight.config), Path(preflight.config.runs_dir), preflight.inputs
    unpinned = [key for key in (*preflight.watched, *DATA_KEYS, "env.image") if key not in pins]
    own = [key for key, pin in pins.items() if key not in preflight.former_inputs and not is_of_parent(pin)]
    paths = {key: Path(values[key]).absolute() for key in unpinned if key in values}
    paths |= {key: Path(values[key]) for key in own if values.get(key, "").startswith("/")}
    hashes = {
        key: preflight.once(_hash, path, runs_dir) for key, path in paths.items() if preflight.once(_is_there, path)
    }
    for key in hashes.keys() - pins.keys():
        pins[key] = hashes[key]
        preflight.former_inputs.setdefault(key, functools.partial(str, values[key]))
    return hashes


def local_inputs(preflight: Preflight) -> dict[str, LocalInput]:
    values = _values(preflight.config)
    return {
        key: LocalInput(key, Path(values.get(key, "/dev/null")), pin, functools.cache(former))
        for key, former in preflight.former_inputs.items()
        if (pin := preflight.inputs.get(key)) and not is_of_parent(pin)
    }


def describe_changed_inputs(run: RunFolder, config: Config) -> list[str]:
    """The watched keys whose content is not what the run was submitted with."""
    manifest, values = run.manifest(), _values(config)
    hashes = manifest.get("watched", {})
    paths = {key: Path(manifest.get("source", ""), values[key]) for key in hashes if key in values}
    runs_dir = run.path.parent
    return [describe_change(key, path, runs_dir) for key, path in paths.items() if _hash(path, runs_dir) != hashes[key]]


def describe_change(key: str, path: Path, runs_dir: Path) -> str:
    if not (listing := contents.list_files(path, [runs_dir])):
        return f"{key}={path} has gone since the run was submitted"
    newest = max(listing, key=lambda file: file[2].st_ctime_ns)[1]
    where = f" (its newest file is {newest})" if newest != str(path) else ""
    return f"{key}={path} has changed since the run was submitted{where}"


def _is_there(path: Path) -> bool:
    try:
        return path.exists() or bool(contents.list_files(path))
    except OSError:  # a text that cannot be a path
        return False


def _hash(path: Path, runs_dir: Path) -> str:
    with refusing_os_errors(f"read all of {path}", "check its permissions"):
        return contents.content_hash(path, [runs_dir])


def _values(config: Config) -> Mapping[str, str]:
    sections = {"job": config.job, "data": vars(config.data), "env": {"image": config.env.image}}
    return {key: value for key, value in flatten(sections) if value and isinstance(value, str)}
