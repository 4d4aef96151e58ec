"""Composing a config with Hydra: schema defaults, then cluster, environment, job, experiment, command line."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from launcher.config.fields import build
from launcher.config.merging import merge_files
from launcher.config.overrides import parse_overrides
from launcher.config.schema import Config
from launcher.config.sources import GROUP_DEFAULTS, find_file, options_of
from launcher.errors import RequestError, first_line, suggest


class Composed(NamedTuple):
    config: Config
    cluster_was_named: bool


def compose(words: list[str], default_job: str | None = None, command: Sequence[str] = ()) -> Composed:
    """`command` is what follows `--`, which becomes `job.command`."""
    return Composer(default_job, command)(words)


def compose_site(words: list[str]) -> Config:
    """For verbs that concern a cluster or an environment, and so need no job."""
    return Composer(needs_job=False)(words).config


@dataclasses.dataclass
class Composer:
    """Composes the points of a sweep, reading the files once for all that choose the same ones."""

    default_job: str | None = None
    command: Sequence[str] = ()
    needs_job: bool = True
    _files: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __call__(self, words: list[str]) -> Composed:
        choices, overrides = _choose_files(parse_overrides(words))
        if repr(choices) not in self._files:
            self._files[repr(choices)] = merge_files(choices)
        from_files, chosen = self._files[repr(choices)]
        if not chosen["job"] and self.default_job:
            return self([*words, f"job={self.default_job}"])
        if not chosen["job"] and self.needs_job:
            raise RequestError(f"No job was named: add job=NAME, and {suggest('', options_of('job'))}")
        if self.command:
            if "command" not in (from_files.get("job") or {}):
                raise RequestError(f"job={chosen['job']} takes no command after --: drop it, or use job=script.")
            if any(re.search("[\ud800-\udfff]", word) for word in self.command):
                raise RequestError("The command is not valid UTF-8: rename its files, or set a UTF-8 locale.")
            overrides["job.command"] = list(self.command)
        defaults = dataclasses.asdict(Config())
        defaults["cluster"]["name"], defaults["job"]["name"] = chosen["cluster"], chosen["job"] or ""
        config = build(Config, _resolve(defaults, from_files, overrides))
        if not chosen["env"] and config.env.is_current and config.cluster.default_env != "current":
            return self([*words, f"env={config.cluster.default_env}"])
        if not isinstance(config.job["name"], str):
            raise RequestError("job.name must name a module in jobs/: choose the job with job=NAME.")
        if config.env.conda and config.env.venv:
            raise RequestError("env.conda and env.venv are both set: choose one, as in env=NAME or env=FOLDER.")
        return Composed(config, cluster_was_named="cluster" in choices or chosen["cluster"] != "local")


def _choose_files(overrides: dict[str, Any]) -> tuple[dict[str, str], dict[str, Any]]:
    """The option of each group that was named, and the other overrides."""
    choices = {group: str(overrides.pop(group)) for group in GROUP_DEFAULTS if group in overrides}
    wanted_env = choices.pop("env", None)
    for group, option in choices.items():
        if not _is_option(group, option):
            raise RequestError(f"There is no {group} {option}: {suggest(option, options_of(group))}")
    if wanted_env and _is_option("env", wanted_env):
        choices["env"] = wanted_env
    elif wanted_env:
        choices["env"], overrides = "current", _environment_without_file(wanted_env) | overrides
    return choices, overrides


def _is_option(group: str, option: str) -> bool:
    return not option.startswith(("/", ".", "~")) and find_file(f"{group}/{option}") is not None


def _environment_without_file(option: str) -> dict[str, Any]:
    """`env=FOLDER` is a venv or a conda prefix; any other word is the name of a conda environment."""
    folder = Path(option).expanduser()
    is_venv = (folder / "pyvenv.cfg").is_file() or ("/" in option and not (folder / "conda-meta").is_dir())
    return {"env.venv" if is_venv else "env.conda": option}


def _resolve(defaults: dict[str, Any], from_files: dict[str, Any], overrides: dict[str, Any]) -> Any:
    """Plain values. Overrides go in first, so that `${train.lr}` in a file sees the command line's."""
    merged = _merge(defaults, from_files)
    if not re.search(r"\$\{|\?\?\?", repr(from_files)):  # OmegaConf would be most of the time of a sweep
        return with_overrides(merged, overrides)
    try:
        escaped = with_overrides(merged, {key: _literal(value) for key, value in overrides.items()})
        return OmegaConf.to_container(OmegaConf.create(escaped), resolve=True, throw_on_missing=True)
    except (OmegaConfBaseException, TypeError, ValueError) as error:
        key = getattr(error, "full_key", None) or "a key"
        raise RequestError(f"Cannot work out {key} ({first_line(error)}): give it a plain value.") from None


def with_overrides(values: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    for key, value in overrides.items():
        for name in reversed(key.split(".")):
            value = {name: value}
        values = _merge(values, value)
    return values


def _merge(base: Any, update: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(update, dict)):
        return update
    return base | {key: _merge(base.get(key), value) for key, value in update.items()}


def _literal(value: Any) -> Any:
    """Escape what OmegaConf would take for an interpolation."""
    if isinstance(value, list):
        return [_literal(item) for item in value]
    if isinstance(value, str):
        return re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + r"\${", value)
    return value
