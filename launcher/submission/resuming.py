"""Preparing a stopped run to go on: with changes that leave its result alone, and perhaps with mended code."""

import contextlib
import dataclasses
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from launcher import __version__
from launcher.config.compose import compose_site, with_overrides
from launcher.config.fields import build, flatten, rules_of, settings_in
from launcher.config.overrides import format_setting, parse_overrides
from launcher.config.schema import Config
from launcher.errors import RequestError
from launcher.requests.chains import is_of_parent, link_parents, parents_of, unlink_parents
from launcher.requests.checker import Checker, check_machine
from launcher.requests.inputs import describe_change, describe_changed_inputs, local_inputs
from launcher.requests.job_code import BUILT_IN, JobCode, build_settings, find_job, with_former_values
from launcher.requests.request import Request, make_request, settle
from launcher.runs.folder import RunFolder
from launcher.submission.queuing import Start

_FIXED = ("name", "runs_dir", "planned", "cluster.name", "cluster.scheduler")
_OF_THE_SITE = re.compile(r"cluster\.|env\.(?!image)")
_PUT_BACK = "put the old content back to continue, or repeat the run's command for a new run."


@dataclasses.dataclass
class Resumer:
    words: list[str]
    refreeze: bool
    _checker: Checker = dataclasses.field(default_factory=lambda: Checker(may_download=True))
    _answers: dict[str, Any] = dataclasses.field(default_factory=dict)

    def asks_for_changes(self, run: RunFolder) -> bool:
        return self.refreeze or bool(_read_changes(self.words, run.config()))

    def describe_asked(self, run: RunFolder) -> str:
        return " and ".join([*_read_changes(self.words, run.config()), *["the code"] * self.refreeze])

    def prepare(self, run: RunFolder) -> tuple[Start, list[str]]:
        """How to start it, and what to tell the user."""
        manifest, stored = run.manifest(), run.config()
        if stored.debug:
            raise RequestError(f"{run.name} is a debug run, which always starts afresh: repeat its command.")
        has_moved = Path(stored.runs_dir, stored.name or "") != run.path  # so its script leads elsewhere
        if not has_moved and not self.asks_for_changes(run):
            check_machine(stored)
            self._check_inputs_as_frozen(run, stored, manifest)
            return Start(run, stored, parents_of(stored, manifest["inputs"])), []

        stored = dataclasses.replace(stored, runs_dir=str(run.path.parent), name=run.name)
        request, notes = self._check_again(run, stored, manifest)
        if self.refreeze:
            notes.append(_describe_refreezing(request, manifest))
        parents = parents_of(request.config, manifest["inputs"])
        return Start(run, request.config, parents, request, "refreeze" if self.refreeze else "resume"), notes

    def _check_inputs_as_frozen(self, run: RunFolder, stored: Config, manifest: dict[str, Any]) -> None:
        """The job would tell too, but after the queue. Whatever else today's checks say is for its code to judge."""
        if changes := describe_changed_inputs(run, stored):
            raise RequestError(f"{changes[0]}: {_PUT_BACK}")
        code = _frozen_code(run, stored.job["name"])
        if not manifest["inputs"] or not code.file.is_file():
            return
        try:
            with contextlib.chdir(self._source(run, manifest)):
                asked = unlink_parents(with_former_values(stored, code.load_for_submission()), manifest["inputs"])
                request = make_request(asked, may_download=False, shared=self._answers, frozen=code)
        except RequestError:
            return
        _refuse_changed_inputs(run, request)

    def _check_again(self, run: RunFolder, stored: Config, manifest: dict[str, Any]) -> tuple[Request, list[str]]:
        source, pins = self._source(run, manifest), manifest["inputs"]
        with contextlib.chdir(source):
            code = find_job(stored.job["name"]) if self.refreeze else _frozen_code(run, stored.job["name"])
        module = code.load_for_submission()
        stored = _without_dropped_keys(with_former_values(stored, module), getattr(module, "Settings", None))
        values = with_overrides(dataclasses.asdict(unlink_parents(stored, pins)), _read_changes(self.words, stored))
        asked = build(Config, values)
        config, settings = settle(link_parents(asked)[0], module)  # new paths start where this command was typed
        changes = _list_changes((stored, build_settings(module, stored.job)), (config, settings))
        _refuse_changes(run.name, changes, harmless=pins)
        known = dict(flatten(run.stored_config()))
        if newer := [change.key for change in changes if change.key not in known and not self.refreeze]:
            raise RequestError(f"The code that {run.name} was frozen with has no key {newer[0]}: add --refreeze.")
        check_machine(config)

        asked = unlink_parents(config, pins)
        with contextlib.chdir(source):
            request = self._checker.check(asked, frozen=None if self.refreeze else code)
            # An input may have moved, as long as it is the same.
            local = local_inputs(request.preflight)
            same = [
                k for k, pin in pins.items() if (local[k].may_be(pin) if k in local else request.inputs.get(k) == pin)
            ]
            _refuse_changes(run.name, changes, harmless=same)
            _refuse_changed_inputs(run, request)
            return self._checker.plan(request, run), [f"Changed: {change}." for change in changes]

    def _source(self, run: RunFolder, manifest: dict[str, Any]) -> Path:
        """The folder where the run was submitted."""
        if (source := Path(manifest.get("source", ""))).is_dir():
            return source
        if self.refreeze and "code" in manifest["identity"]:
            raise RequestError(f"The code of {run.name} came from {source}, which is gone: put it back.")
        return Path.cwd()


def _refuse_changed_inputs(run: RunFolder, request: Request) -> None:
    manifest = run.manifest()
    pins, hashes = manifest["inputs"], manifest.get("watched", {})
    if changed := [key for key, now in request.watched.items() if hashes.get(key, now) != now]:
        raise RequestError(f"{changed[0]} has changed since the run was submitted: {_PUT_BACK}")
    for key, one in local_inputs(request.preflight).items():
        if key in pins and not is_of_parent(pins[key]) and not one.may_be(pins[key]):
            raise RequestError(f"{describe_change(key, one.path, run.path.parent)}: {_PUT_BACK}")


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


@dataclasses.dataclass(frozen=True)
class Change:
    key: str
    before: Any
    now: Any
    affects_result: bool

    def __str__(self) -> str:
        return f"{self.key} was {format_setting(self.before)}, is {format_setting(self.now)}"


def _read_changes(words: list[str], stored: Config) -> dict[str, Any]:
    """Values by dotted key. Naming the run's own cluster or job, as `--remote` needs, changes nothing."""
    overrides = parse_overrides(words)
    if "experiment" in overrides or overrides.pop("job", stored.job["name"]) != stored.job["name"]:
        raise RequestError("A run keeps its job and its experiment: resume takes single keys, as in mem=64G.")
    if (cluster := overrides.pop("cluster", stored.cluster.name)) != stored.cluster.name:
        overrides["cluster.name"] = cluster
    if env := overrides.pop("env", None):
        chosen = compose_site([f"env={env}"]).env
        overrides = {"env": dataclasses.asdict(chosen) | {"image": chosen.image or stored.env.image}} | overrides
    return overrides


def _list_changes(before: tuple[Config, Any], now: tuple[Config, Any]) -> list[Change]:
    """Each is a config, with its `job.` section as a dataclass."""
    old, new = (
        {key: (getattr(owner, field.name), field) for key, owner, field in (*settings_in(c), *settings_in(job, "job."))}
        for c, job in (before, now)
    )
    return [
        Change(key, was, value, rules_of(field).affects_result and not _OF_THE_SITE.match(key))
        for key, (value, field) in new.items()
        if key != "job" and value != (was := old[key][0] if key in old else None)
    ]


def _refuse_changes(name: str, changes: list[Change], harmless: Collection[str]) -> None:
    """`harmless` are keys that may change though they affect the result."""
    for change in changes:
        if change.key in _FIXED:
            raise RequestError(f"{name} cannot become another run ({change}): submit a new one.")
        if change.affects_result and change.key not in harmless:
            raise RequestError(
                f"That would change the result of {name} ({change}): "
                "resume it without that setting, or submit a new run."
            )
