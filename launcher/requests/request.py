"""A request: a config with its job found, its paths absolute and its inputs checked."""

import copy
import dataclasses
import glob
import os
import re
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from launcher.config.fields import flatten, rules_of, settings_in
from launcher.config.schema import METHOD_KEYS, Config
from launcher.credentials import holds_secret
from launcher.errors import MissingInput, RequestError
from launcher.requests.chains import link_parents, unfinished_results
from launcher.requests.hooks import Preflight
from launcher.requests.identity import Restating, changed_defaults, digest, digest_files, identify
from launcher.requests.inputs import local_inputs, pin_watched
from launcher.requests.job_code import JobCode, build_settings, find_job
from launcher.slurm.partitions import Live

_MAX_NAME_BYTES = 200
_DEBUG_STEPS = 3


@dataclasses.dataclass(frozen=True)
class Request:
    code: JobCode
    preflight: Preflight
    identity: dict[str, Any]
    """What decides the result, as it was asked. Two requests with one identity are one run."""
    asked: Config
    """Before its resources were resolved, which the plan does anew."""
    live: Live = None
    watched: dict[str, str] = dataclasses.field(default_factory=dict)
    """By key, the hashes of the files and folders that the node verifies."""
    variant: dict[str, str] = dataclasses.field(default_factory=dict)
    """The swept values that set it apart from other points of its identity, as `partition=a,b` does."""

    @property
    def config(self) -> Config:
        return self.preflight.config

    @property
    def inputs(self) -> dict[str, str]:
        return self.preflight.inputs

    @property
    def notes(self) -> list[str]:
        return self.preflight.notes

    @property
    def restating(self) -> Restating:
        given = [key for key in changed_defaults(self.preflight.settings) if key.name in self.asked.job]
        return Restating(given, list(local_inputs(self.preflight).values()))

    @property
    def is_fresh(self) -> bool:
        return self.config.debug or bool(self.config.job["fresh"])

    @property
    def default_name(self) -> str:
        if self.is_fresh:
            return ("debug-" if self.config.debug else "") + self.code.name
        return f"{self.preflight.label or self.code.name}-{digest(self.identity)[:8]}"


def with_job_defaults(config: Config) -> Config:
    """The config with its `job.` section typed and complete, and its paths as they were written."""
    settings = build_settings(find_job(config.job["name"]).load_for_submission(), config.job)
    return dataclasses.replace(config, job=dataclasses.asdict(settings))


def settle(config: Config, module: ModuleType | None) -> tuple[Config, Any]:
    """A copy of the config with absolute paths and a complete `job.` section, and that section's dataclass."""
    config, settings = copy.deepcopy(config), build_settings(module, config.job)
    _make_paths_absolute(config)
    _make_paths_absolute(settings, "job.")
    if config.env.conda and "/" in config.env.conda:
        config.env.conda = _absolute(config.env.conda)
    if config.debug:
        config.train.max_steps = min(config.train.max_steps or _DEBUG_STEPS, _DEBUG_STEPS)
    config.job = dataclasses.asdict(settings)
    return config, settings


def make_request(
    config: Config, *, may_download: bool, shared: dict[str, Any] | None = None, frozen: JobCode | None = None
) -> Request:
    """`shared` is the memory of `Preflight.once`. `frozen` is the code of a run that exists and keeps it."""
    request = make_unchecked_request(config, may_download=may_download, code=frozen)
    pins = dict(request.inputs)
    if (image := request.config.env.image) and not Path(image).is_file():
        how = f"make one with `apptainer pull {image}`" if "://" in image else "check the path"
        raise MissingInput(f"env.image={image} is not a file: {how}.")
    preflight = dataclasses.replace(request.preflight, is_frozen=bool(frozen), _shared={} if shared is None else shared)
    if check := getattr(request.code.load_for_submission(), "check", None):
        check(preflight)
    if not re.fullmatch(r"[^/.][^/]*", preflight.result):
        raise RequestError(
            f"preflight.result={preflight.result!r} must name an entry of the run's folder, as `model` does."
        )
    check_name(preflight.label)
    preflight.inputs |= pins  # a parent is the same input before and after it ends
    watched = pin_watched(preflight)
    identity = request.identity | preflight.inputs
    if own_code := request.code.own_files() | preflight.copies:
        identity["code"] = preflight.once(digest_files, own_code)
    return Request(request.code, preflight, identity, config, watched=watched)


def make_unchecked_request(asked: Config, *, may_download: bool, code: JobCode | None = None) -> Request:
    check_name(asked.name)
    if not code:  # the run of frozen code has stored them already
        refuse_secrets(dataclasses.asdict(asked))
    code = code or find_job(asked.job["name"])
    linked, pins = link_parents(asked)
    config, settings = settle(linked, code.load_for_submission())
    open_keys = [key for key, value in method_of(config).items() if value in (None, "auto")]
    plain = with_method(config, config.train.plain_method(), open_keys)
    preflight = Preflight(plain, settings, may_download, pins, open_keys=open_keys)
    preflight.unfinished = unfinished_results(config, pins)
    return Request(code, preflight, identify(config, settings), asked)


def method_of(config: Config) -> dict[str, Any]:
    """The settings that change the result, and that the plan may choose when they are left at `auto`."""
    return {key: getattr(config.train, key.removeprefix("train.")) for key in METHOD_KEYS}


def with_method(config: Config, values: dict[str, Any], keys: list[str]) -> Config:
    """The config with these of the `values`, each recorded as the plan's choice."""
    chosen = {key.removeprefix("train."): values[key] for key in keys if key in values}
    planned = [key for key in METHOD_KEYS if key in keys or key in config.planned]
    return dataclasses.replace(config, train=dataclasses.replace(config.train, **chosen), planned=planned)


def check_name(name: str | None) -> None:
    if name is None:
        return
    if re.search(r"[/\\\x00-\x1f\x7f]", name) or name.startswith((".", "-")) or not name.strip():
        raise RequestError(
            f"name={name!r} cannot name a folder and a Slurm job: use no slash, backslash or line break, "
            "and do not begin with a dot or a dash."
        )
    if len(name.encode()) > _MAX_NAME_BYTES:
        raise RequestError(f"The name is too long for a folder: keep it within {_MAX_NAME_BYTES} bytes.")


def refuse_secrets(values: Mapping[str, Any]) -> None:
    """Others may be able to read the config, the script and the log, and a report is made to be sent."""
    for key, value in flatten(values):
        words = map(str, value) if isinstance(value, list) else [f"{key.rpartition('.')[2]}={value}"]
        if value and isinstance(value, str | list) and holds_secret(" ".join(words)):
            raise RequestError(
                f"{key} holds what looks like an access token or a password, which would be written to the run's "
                "folder: remove it, and export it in your shell, as HF_TOKEN or WANDB_API_KEY, for the job to get."
            )


def _make_paths_absolute(section: Any, prefix: str = "") -> None:
    """The job runs in its run folder, perhaps days later."""
    for key, owner, field in settings_in(section, prefix):
        kind, value = rules_of(field).path, getattr(owner, field.name)
        if not kind or not value or "://" in value:
            continue
        if re.search(r"[\x00-\x1f\x7f]", value):
            raise RequestError(f"{key}={value!r} has a line break or another control character: rename it.")
        if kind == "always" or value.startswith(("~", "./", "../")) or _is_here(value):
            setattr(owner, field.name, _absolute(value))


def _is_here(pattern: str) -> bool:
    return os.path.exists(pattern) or any(glob.iglob(pattern, recursive=True))  # noqa: PTH110, PTH207


def _absolute(path: str) -> str:
    try:
        return str(Path(path).expanduser().resolve())
    except (OSError, RuntimeError) as error:
        raise RequestError(f"Cannot work out the path {path} ({error}): write it in full.") from None
