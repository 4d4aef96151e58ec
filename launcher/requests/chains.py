"""Runs that wait for others: `after=NAME`, and `run:NAME` in a `job.` or `data.` key, which stands for its result."""

import dataclasses
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from launcher.config.schema import Config
from launcher.errors import JobError, RequestError
from launcher.requests.hooks import Preflight
from launcher.runs.folder import RunFolder, find_run
from launcher.runs.sweeps import find_runs, find_sweep

DATA_KEYS = ("data.train", "data.valid", "data.test", "data.unlabeled")
_PREFIX = "run:"


def named_runs(config: Config) -> dict[str, str]:
    """By key, the NAME of each `run:NAME`. A data file may be called that, too."""
    return {
        key: value.removeprefix(_PREFIX)
        for key, value in _values(config).items()
        if isinstance(value, str) and value.startswith(_PREFIX) and not (key in DATA_KEYS and os.path.exists(value))  # noqa: PTH110
    }


def link_parents(config: Config) -> tuple[Config, dict[str, str]]:
    """The config with folders in place of the parents' names, and what stands for each `run:` in the identity."""
    runs_dir, results, pins = Path(config.runs_dir).expanduser(), {}, {}
    for key, name in named_runs(config).items():
        if not name or find_sweep(runs_dir, name):
            raise RequestError(f"{key}={_PREFIX}{name} must name one run: `retorta status` lists them.")
        parent = find_run(runs_dir, name)
        _check_result(parent, key, name)
        results[key], pins[key] = str(parent.result()), _pin(parent)
    after: list[RunFolder] = []
    for entry in config.after:
        for name in [entry] if (runs_dir / entry).exists() else filter(None, entry.split(",")):
            after += find_runs(runs_dir, name, whole=True)
    return _with(config, results, after=list(dict.fromkeys(str(run.path) for run in after))), pins


def unlink_parents(config: Config, inputs: Mapping[str, str]) -> Config:
    """A stored config as it might have been asked for."""
    named = {key: f"{_PREFIX}{parent.path}" for key, parent in _sources(config, inputs).items()}
    after = [path for path in config.after if RunFolder(Path(path)).exists()]
    return _with(config, named, after)


def parents_of(config: Config, inputs: Mapping[str, str]) -> list[RunFolder]:
    after = (run for path in config.after if (run := RunFolder(Path(path))).exists())
    return list(dict.fromkeys([*_sources(config, inputs).values(), *after]))


def unfinished_results(config: Config, inputs: Mapping[str, str]) -> dict[str, Config]:
    """The results that are yet to come, of parents and of their parents, with the configs that will make them."""
    unfinished: dict[str, Config] = {}
    for parent in _sources(config, inputs).values():
        if parent.exists() and not parent.has_completed():
            making = unfinished[str(parent.result())] = parent.config()
            unfinished |= unfinished_results(making, parent.manifest()["inputs"])
    return unfinished


def check_in_job(module: ModuleType, config: Config, settings: Any, inputs: Mapping[str, str]) -> None:
    """At submission a parent's result may have been known only by its base, and sbatch by hand waits for nobody."""
    if replaced := describe_replaced_parent(config, inputs):
        raise JobError(replaced)
    for parent in parents_of(config, inputs):
        if not parent.has_completed():
            raise JobError(f"It needs {parent.name}, which has not completed: resume that run, and then this one.")
    if _sources(config, inputs) and (check := getattr(module, "check", None)):
        check(Preflight(config, settings, may_download=False, is_frozen=True))


def describe_replaced_parent(config: Config, inputs: Mapping[str, str]) -> str | None:
    for key, parent in _sources(config, inputs).items():
        if not parent.exists() or _pin(parent).rpartition("@")[2] != inputs[key].rpartition("@")[2]:
            what = "is another run than it was at submission" if parent.exists() else "has been deleted"
            return f"{parent.name}, which {key} names, {what}: put it back, or submit a new run."
    return None


def is_of_parent(pin: object) -> bool:
    return isinstance(pin, str) and pin.startswith(_PREFIX)


def _sources(config: Config, inputs: Mapping[str, str]) -> dict[str, RunFolder]:
    """By key, the runs whose results are used."""
    results = {key: value for key, value in _values(config).items() if is_of_parent(inputs.get(key)) and value}
    return {key: RunFolder(Path(result).parent) for key, result in results.items()}


def _values(config: Config) -> dict[str, Any]:
    """Of the keys that may name a run."""
    data = {key: getattr(config.data, key.removeprefix("data.")) for key in DATA_KEYS}
    return {f"job.{key}": value for key, value in config.job.items()} | data


def _with(config: Config, values: dict[str, str], after: list[str]) -> Config:
    job = {key.removeprefix("job."): value for key, value in values.items() if key not in DATA_KEYS}
    data: dict[str, Any] = {key.removeprefix("data."): value for key, value in values.items() if key in DATA_KEYS}
    return dataclasses.replace(config, job=config.job | job, data=dataclasses.replace(config.data, **data), after=after)


def _check_result(parent: RunFolder, key: str, name: str) -> None:
    result = parent.result()
    if key in DATA_KEYS and result == parent.model_dir and (result.exists() or not parent.has_completed()):
        raise RequestError(
            f"The result of {parent.name} is a model, and {key} needs data: have it answer prompts first, "
            f"with job=generate job.model={_PREFIX}{name} data.unlabeled=FILE, and name that run."
        )
    if parent.has_completed() and not result.exists():
        lacks = result.name + "/" * (not result.suffix)
        raise RequestError(f"{parent.name} has no {lacks} for {key}: after={name} would just wait for it.")


def _pin(parent: RunFolder) -> str:
    """The same before and after the parent ends, and another for a later run of that name."""
    birth = hashlib.sha256(parent.birth().encode()).hexdigest()[:8]
    return f"{_PREFIX}{parent.name}@{birth}"
