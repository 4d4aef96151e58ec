"""Runs that wait for others: `after=NAME`, and `job.KEY=run:NAME`, which also stands for that run's result."""

import dataclasses
import hashlib
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from launcher.config.schema import Config
from launcher.errors import JobError, RequestError
from launcher.requests.hooks import Preflight
from launcher.runs.folder import RunFolder, find_run, find_runs, find_sweep

_PREFIX = "run:"


def link_parents(config: Config) -> tuple[Config, dict[str, str]]:
    """The config with folders in place of the parents' names, and what stands for each `run:` in the identity."""
    runs_dir, job, pins = Path(config.runs_dir).expanduser(), dict(config.job), {}
    for key, value in config.job.items():
        if isinstance(value, str) and value.startswith(_PREFIX):
            if not (name := value.removeprefix(_PREFIX)) or find_sweep(runs_dir, name):
                raise RequestError(f"job.{key}={value} must name one run: `retorta status` lists them.")
            parent = find_run(runs_dir, name)
            if parent.has_completed() and not parent.result().exists():
                lacks = parent.result().name + "/" * (not parent.result().suffix)
                raise RequestError(f"{parent.name} has no {lacks} for job.{key}: after={name} would just wait for it.")
            job[key], pins[f"job.{key}"] = str(parent.result()), _pin(parent)
    after: list[RunFolder] = []
    for entry in config.after:
        for name in [entry] if (runs_dir / entry).exists() else filter(None, entry.split(",")):
            after += find_runs(runs_dir, name)
    return dataclasses.replace(config, job=job, after=list(dict.fromkeys(str(run.path) for run in after))), pins


def unlink_parents(config: Config, inputs: Mapping[str, str]) -> Config:
    """A stored config as it might have been asked for."""
    named = {key: f"{_PREFIX}{parent.path}" for key, parent in _sources(config, inputs).items()}
    after = [path for path in config.after if RunFolder(Path(path)).exists()]
    return dataclasses.replace(config, job=config.job | named, after=after)


def parents_of(config: Config, inputs: Mapping[str, str]) -> list[RunFolder]:
    after = (run for path in config.after if (run := RunFolder(Path(path))).exists())
    return list(dict.fromkeys([*_sources(config, inputs).values(), *after]))


def unfinished_results(config: Config, inputs: Mapping[str, str]) -> dict[str, Config]:
    """The results that are yet to come, of parents and of their parents, with the configs that will make them."""
    unfinished: dict[str, Config] = {}
    for parent in _sources(config, inputs).values():
        if not parent.has_completed():
            making = unfinished[str(parent.result())] = parent.config()
            unfinished |= unfinished_results(making, parent.manifest()["inputs"])
    return unfinished


def check_in_job(module: ModuleType, config: Config, settings: Any, inputs: Mapping[str, str]) -> None:
    """At submission a parent's result may have been known only by its base, and sbatch by hand waits for nobody."""
    for parent in parents_of(config, inputs):
        if not parent.has_completed():
            raise JobError(f"It needs {parent.name}, which has not completed: resume that run, and then this one.")
    if _sources(config, inputs) and (check := getattr(module, "check", None)):
        check(Preflight(config, settings, may_download=False, is_frozen=True))


def _sources(config: Config, inputs: Mapping[str, str]) -> dict[str, RunFolder]:
    """By `job.` key, the runs whose results are used."""
    keys = (key for key in config.job if inputs.get(f"job.{key}", "").startswith(_PREFIX))
    return {key: RunFolder(Path(config.job[key]).parent) for key in keys}


def _pin(parent: RunFolder) -> str:
    """The same before and after the parent ends, and another for a later run of that name."""
    birth = hashlib.sha256(str(parent.manifest()["created"]).encode()).hexdigest()[:8]
    return f"{_PREFIX}{parent.name}@{birth}"
