"""Preparing a stopped run to go on: with changes that leave its result alone, and perhaps with mended code."""

import contextlib
import dataclasses
import functools
from pathlib import Path
from typing import Any

from launcher import __version__
from launcher.catalog import BUILT_IN, JobCode, build_settings, find_job
from launcher.config.compose import Composed, compose, with_overrides
from launcher.config.fields import build, rules_of, settings_in
from launcher.config.overrides import parse_overrides, split_override
from launcher.config.schema import Config
from launcher.errors import RequestError
from launcher.runs.folder import RunFolder
from launcher.submission import freeze
from launcher.submission.chains import link_parents, parents_of, unlink_parents
from launcher.submission.checking import Checker, check_place
from launcher.submission.request import settle
from launcher.submission.starting import Start

_FIXED = ("name", "runs_dir", "planned", "cluster.name", "cluster.scheduler")


@dataclasses.dataclass
class Resumer:
    words: list[str]
    refreeze: bool
    _checker: Checker = dataclasses.field(default_factory=lambda: Checker(may_download=True))
    _freezer: freeze.Freezer = dataclasses.field(default_factory=freeze.Freezer)

    def prepare(self, run: RunFolder) -> tuple[Start, list[str]]:
        """How to start it, and what to tell the user."""
        manifest, stored = run.manifest(), run.config()
        if stored.debug:
            raise RequestError(f"{run.name} is a debug run, which always starts afresh: repeat its command.")
        check_place(Composed(stored, cluster_was_named=True))
        has_moved = Path(stored.runs_dir, stored.name or "") != run.path  # so its script leads elsewhere
        stored = dataclasses.replace(stored, runs_dir=str(run.path.parent), name=run.name)
        if not self.words and not self.refreeze and not has_moved:
            return Start(run, stored, parents_of(stored, manifest["inputs"]), lambda: None), []

        source = Path(manifest.get("source", ""))
        if not source.is_dir():
            if self.refreeze and "code" in manifest["identity"]:
                raise RequestError(f"The code of {run.name} came from {source}, which is gone: put it back.")
            source = Path.cwd()
        with contextlib.chdir(source):
            code = find_job(stored.job["name"]) if self.refreeze else _frozen_code(run, stored)
        if self.refreeze:
            stored = _without_dropped_keys(stored, code)
        asked, notes = self._changed(run, unlink_parents(stored, manifest["inputs"]), stored, code)
        with contextlib.chdir(source):
            request = self._checker.request(asked, frozen=None if self.refreeze else code)
            request = self._checker.plan(request, asked, run)
        if self.refreeze:
            same = request.identity.get("code") == manifest["identity"].get("code")
            own = "your code is unchanged" if same else f"your code as it is now in {source}"
            notes.append(f"Freezing anew: Retorta {__version__}" + (f"; {own}." if "code" in request.identity else "."))
            write = functools.partial(self._freezer.refreeze, request, run)
        else:
            write = functools.partial(freeze.update, request.config, run)
        return Start(run, request.config, parents_of(request.config, manifest["inputs"]), write), notes

    def _changed(self, run: RunFolder, config: Config, stored: Config, code: JobCode) -> tuple[Config, list[str]]:
        """The config with the user's changes, and a line for each."""
        values, module = with_overrides(dataclasses.asdict(config), self._overrides(stored)), code.load_for_submission()
        asked = build(Config, values)
        linked, settings = settle(link_parents(asked)[0], module)
        before = _values(stored, build_settings(module, stored.job))
        notes = []
        for key, owner, field in (*settings_in(linked), *settings_in(settings, "job.")):
            value, is_site = getattr(owner, field.name), key.startswith(("cluster.", "env."))
            if key == "job" or value == before.get(key):
                continue
            change = f"{key} was {_show(before.get(key))}, is {_show(value)}"
            if key in _FIXED:
                raise RequestError(f"{run.name} cannot become another run ({change}): submit a new one.")
            if rules_of(field).affects_result and not is_site:
                raise RequestError(
                    f"That would change the result of {run.name} ({change}): resume it without, or submit a new run."
                )
            notes.append(f"Changed: {change}.")
        return dataclasses.replace(linked, job=asked.job), notes

    def _overrides(self, stored: Config) -> dict[str, Any]:
        """`cluster=` and `env=` read their files again, so that a mended module or environment is taken."""
        overrides = parse_overrides(self.words)
        if "experiment" in overrides or overrides.pop("job", stored.job["name"]) != stored.job["name"]:
            raise RequestError("A run keeps its job and its experiment: resume takes single keys, as in mem=64G.")
        groups = [word for word in self.words if split_override(word)[0] in ("cluster", "env")]
        composed = dataclasses.asdict(compose(groups, default_job="gpucheck").config) if groups else {}
        sections = {group: composed[group] for group in ("cluster", "env") if overrides.pop(group, None)}
        return sections | overrides


def _frozen_code(run: RunFolder, stored: Config) -> JobCode:
    """A built-in job is checked by the installed code, which a sweep's points then import only once."""
    name = stored.job["name"]
    is_own = not (run.code_dir / "jobs/gpucheck.py").is_file() or not (BUILT_IN / f"{name}.py").is_file()
    return JobCode(name, run.code_dir / "jobs" if is_own else BUILT_IN)


def _without_dropped_keys(stored: Config, mended: JobCode) -> Config:
    schema = getattr(mended.load_for_submission(), "Settings", None)
    if not dataclasses.is_dataclass(schema) or getattr(schema, "takes_other_keys", False):
        return stored
    declared = {field.name for field in dataclasses.fields(schema)}
    return dataclasses.replace(stored, job={key: value for key, value in stored.job.items() if key in declared})


def _values(config: Config, settings: Any) -> dict[str, Any]:
    fields = (*settings_in(config), *settings_in(settings, "job."))
    return {key: getattr(owner, field.name) for key, owner, field in fields}


def _show(value: Any) -> str:
    return "auto" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
