"""Preparing a stopped run to go on: with changes that leave its result alone, and perhaps with mended code."""

import contextlib
import dataclasses
import functools
from pathlib import Path
from typing import Any

from launcher import __version__
from launcher.config.compose import Composed
from launcher.config.schema import Config
from launcher.errors import RequestError
from launcher.requests.chains import link_parents, parents_of, unlink_parents
from launcher.requests.checker import Checker, check_place
from launcher.requests.job_code import BUILT_IN, JobCode, build_settings, find_job
from launcher.requests.request import Request, settle
from launcher.runs.folder import RunFolder
from launcher.submission import freeze
from launcher.submission.changes import apply_changes, list_changes, read_changes, refuse_changes
from launcher.submission.starting import Start


@dataclasses.dataclass
class Resumer:
    words: list[str]
    refreeze: bool
    _checker: Checker = dataclasses.field(default_factory=lambda: Checker(may_download=True))
    _freezer: freeze.Freezer = dataclasses.field(default_factory=freeze.Freezer)

    def asks_for_changes(self, run: RunFolder) -> bool:
        return self.refreeze or bool(read_changes(self.words, run.config()))

    def prepare(self, run: RunFolder) -> tuple[Start, list[str]]:
        """How to start it, and what to tell the user."""
        manifest, stored = run.manifest(), run.config()
        if stored.debug:
            raise RequestError(f"{run.name} is a debug run, which always starts afresh: repeat its command.")
        has_moved = Path(stored.runs_dir, stored.name or "") != run.path  # so its script leads elsewhere
        if not has_moved and not self.asks_for_changes(run):
            check_place(Composed(stored, cluster_was_named=True))
            return Start(run, stored, parents_of(stored, manifest["inputs"]), lambda: None), []

        stored = dataclasses.replace(stored, runs_dir=str(run.path.parent), name=run.name)
        request, notes = self._check_again(run, stored, manifest)
        if self.refreeze:
            notes.append(_describe_refreezing(request, manifest))
            write = functools.partial(self._freezer.refreeze, request, run)
        else:
            write = functools.partial(freeze.update, request.config, run)
        return Start(run, request.config, parents_of(request.config, manifest["inputs"]), write), notes

    def _check_again(self, run: RunFolder, stored: Config, manifest: dict[str, Any]) -> tuple[Request, list[str]]:
        source, pins = self._source(run, manifest), manifest["inputs"]
        with contextlib.chdir(source):
            code = find_job(stored.job["name"]) if self.refreeze else _frozen_code(run, stored.job["name"])
        module = code.load_for_submission()
        stored = _without_dropped_keys(stored, getattr(module, "Settings", None))
        asked = apply_changes(unlink_parents(stored, pins), read_changes(self.words, stored))
        config, settings = settle(link_parents(asked)[0], module)  # new paths start where this command was typed
        changes = list_changes((stored, build_settings(module, stored.job)), (config, settings))
        refuse_changes(run.name, changes, harmless=pins)
        check_place(Composed(config, cluster_was_named=True))

        asked = unlink_parents(config, pins)
        with contextlib.chdir(source):
            request = self._checker.request(asked, frozen=None if self.refreeze else code)
            # An input may have moved, as long as it is the same.
            refuse_changes(run.name, changes, harmless=[key for key in pins if request.inputs.get(key) == pins[key]])
            return self._checker.plan(request, asked, run), [f"Changed: {change}." for change in changes]

    def _source(self, run: RunFolder, manifest: dict[str, Any]) -> Path:
        """The folder where the run was submitted."""
        if (source := Path(manifest.get("source", ""))).is_dir():
            return source
        if self.refreeze and "code" in manifest["identity"]:
            raise RequestError(f"The code of {run.name} came from {source}, which is gone: put it back.")
        return Path.cwd()


def _frozen_code(run: RunFolder, name: str) -> JobCode:
    """A built-in job is checked by the installed code, which a sweep's points then import only once."""
    manifest, installed = run.manifest(), JobCode(name, BUILT_IN)
    is_own = manifest.get("own_job", "code" in manifest["identity"])  # the first release did not record it
    return JobCode(name, run.code_dir / "jobs") if is_own or not installed.file.is_file() else installed


def _without_dropped_keys(stored: Config, schema: Any) -> Config:
    """Mended code may no longer have a key."""
    if not dataclasses.is_dataclass(schema) or getattr(schema, "takes_other_keys", False):
        return stored
    declared = {field.name for field in dataclasses.fields(schema)}
    return dataclasses.replace(stored, job={key: value for key, value in stored.job.items() if key in declared})


def _describe_refreezing(request: Request, manifest: dict[str, Any]) -> str:
    if not (code := request.identity.get("code")):
        return f"Freezing Retorta {__version__} anew."
    how = "has not changed" if code == manifest["identity"].get("code") else "has changed"
    return f"Freezing Retorta {__version__} anew, and your code, which {how}."
