"""Composing a config with Hydra: schema defaults, then cluster, environment, job, experiment, command line."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from launcher.config.fields import build
from launcher.config.overrides import parse_overrides
from launcher.config.schema import Config
from launcher.config.sources import ConfFolders, find_file, options_of
from launcher.errors import RequestError, suggest

_GROUP_DEFAULTS = {"cluster": "local", "env": None, "job": None, "experiment": None}


@dataclasses.dataclass(frozen=True)
class Composed:
    config: Config
    cluster_was_named: bool


def compose(words: list[str], default_job: str | None = None) -> Composed:
    overrides = parse_overrides(words)
    choices = {group: str(overrides.pop(group)) for group in _GROUP_DEFAULTS if group in overrides}
    wanted_env = choices.pop("env", None)
    for group, option in choices.items():
        if not _is_option(group, option):
            raise RequestError(f"There is no {group} {option}: {suggest(option, options_of(group))}")
    if wanted_env and _is_option("env", wanted_env):
        choices["env"] = wanted_env
    elif wanted_env:
        choices["env"], overrides = "current", _environment_without_file(wanted_env) | overrides

    from_files, chosen = _compose_files(choices)
    if not chosen["job"] and default_job:
        return compose([*words, f"job={default_job}"])
    if not chosen["job"]:
        raise RequestError(f"No job was named: add job=NAME, and {suggest('', options_of('job'))}")
    defaults = dataclasses.asdict(Config())
    defaults["cluster"]["name"], defaults["job"]["name"] = chosen["cluster"], chosen["job"]
    config = build(Config, _resolve(defaults, from_files, overrides))
    if not chosen["env"] and config.env.is_current and config.cluster.default_env != "current":
        return compose([*words, f"env={config.cluster.default_env}"])
    if not isinstance(config.job["name"], str):
        raise RequestError("job.name must name a module in jobs/: choose the job with job=NAME.")
    if config.env.conda and config.env.venv:
        raise RequestError("env.conda and env.venv are both set: choose one, as in env=NAME or env=FOLDER.")
    return Composed(config, cluster_was_named="cluster" in choices or chosen["cluster"] != "local")


def _is_option(group: str, option: str) -> bool:
    return not option.startswith(("/", ".", "~")) and find_file(f"{group}/{option}") is not None


def _environment_without_file(option: str) -> dict[str, Any]:
    """`env=FOLDER` is a venv or a conda prefix; any other word is the name of a conda environment."""
    folder = Path(option).expanduser()
    is_venv = (folder / "pyvenv.cfg").is_file() or ("/" in option and not (folder / "conda-meta").is_dir())
    return {"env.venv" if is_venv else "env.conda": option}


def _compose_files(choices: dict[str, str]) -> tuple[Any, dict[str, str | None]]:
    """The merged YAML files, and the option that each group ended with."""
    root = {
        "defaults": ["_self_", *({group: option} for group, option in _GROUP_DEFAULTS.items())],
        "hydra": {"searchpath": [f"{ConfFolders.scheme()}://conf"]},
    }
    ConfigStore.instance().store("retorta_root", root)
    Plugins.instance().register(ConfFolders)
    quoted = [f"{group}='{option}'" for group, option in choices.items()]
    try:
        with hydra.initialize(version_base="1.3", config_path=None):
            composed = hydra.compose("retorta_root", quoted, return_hydra_config=True)
    except MissingConfigException as error:
        raise RequestError(
            f"A defaults list names {error.missing_cfg_file}, which is in no conf folder: mend the name."
        ) from None
    except (HydraException, ValueError) as error:
        raise RequestError(f"The files in conf/ do not compose: {_first_line(error)}") from None
    chosen = {group: composed.hydra.runtime.choices[group] for group in _GROUP_DEFAULTS}
    return OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"]), chosen


def _resolve(defaults: dict[str, Any], from_files: DictConfig, overrides: dict[str, Any]) -> Any:
    """Plain values. Overrides go in first, so that `${train.lr}` in a file sees the command line's."""
    try:
        merged = OmegaConf.merge(defaults, OmegaConf.to_container(from_files) or {})
        for key, value in overrides.items():
            OmegaConf.update(merged, key, _literal(value), merge=isinstance(value, dict))
        return OmegaConf.to_container(merged, resolve=True, throw_on_missing=True)
    except (OmegaConfBaseException, TypeError, ValueError) as error:
        key = getattr(error, "full_key", None) or "a key"
        raise RequestError(f"Cannot work out {key} ({_first_line(error)}): give it a plain value.") from None


def _literal(value: Any) -> Any:
    """Escape what OmegaConf would take for an interpolation."""
    if isinstance(value, list):
        return [_literal(item) for item in value]
    if isinstance(value, str):
        return re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + r"\${", value)
    return value


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
