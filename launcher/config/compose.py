"""Composing a config with Hydra: schema defaults, then cluster, environment, job, experiment, command line."""

import builtins
import dataclasses
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from launcher.config.fields import build
from launcher.config.overrides import parse_overrides
from launcher.config.sbatch_file import read_settings
from launcher.config.schema import TRAIN_WITH_UNLABELED, Config
from launcher.config.sources import GROUP_DEFAULTS, conf_folders, find_file, options_of, read_yaml
from launcher.errors import RequestError, first_line, suggest

Merge = Callable[..., tuple[Any, dict[str, str | None]]]
# Hydra's own, for running an application. Loading them would double the time of a merge.
_UNUSED_GROUPS = ("output", "launcher", "sweeper", "help", "hydra_help", "hydra_logging", "job_logging", "env")


class Composed(NamedTuple):
    config: Config
    cluster_was_named: bool


def compose(
    words: list[str], default_job: str | None = None, command: Sequence[str] = (), merge: Merge | None = None
) -> Composed:
    """`command` is what follows `--`, which becomes `job.command`. A sweep gives a `merge` that remembers."""
    choices, overrides = _choose_files(parse_overrides(words))
    from_files, chosen = (merge or merge_files)(**choices)
    if not chosen["job"] and default_job is None:
        raise RequestError(f"No job was named: add job=NAME, and {suggest('', options_of('job'))}")
    if not chosen["job"] and default_job:
        return compose([*words, f"job={default_job}"], default_job, command, merge)
    if command:
        if "command" not in (from_files.get("job") or {}):
            raise RequestError(f"job={chosen['job']} takes no command after --: drop it, or use job=script.")
        if any(re.search("[\ud800-\udfff]", word) for word in command):
            raise RequestError("The command is not valid UTF-8: rename its files, or set a UTF-8 locale.")
        overrides["job.command"] = list(command)

    defaults = dataclasses.asdict(Config())
    defaults["cluster"]["name"], defaults["job"]["name"] = chosen["cluster"], chosen["job"] or ""
    config = build(Config, _resolve(defaults, from_files, overrides))
    if isinstance(file := config.job.get("sbatch"), str) and "command" in config.job:
        overrides = _over_sbatch_file(file, overrides, config)
        config = build(Config, _resolve(defaults, from_files, overrides))
    if config.data.unlabeled and "teacher" in config.job:
        defaults["train"] |= TRAIN_WITH_UNLABELED
        config = build(Config, _resolve(defaults, from_files, overrides))
    has_env = chosen["env"] or config.env.image or not config.env.is_current
    if not has_env and config.cluster.default_env != "current":
        return compose([*words, f"env={config.cluster.default_env}"], default_job, command, merge)
    if not isinstance(config.job["name"], str):
        raise RequestError("job.name must name a module in jobs/: choose the job with job=NAME.")
    if config.env.conda and config.env.venv:
        raise RequestError("env.conda and env.venv are both set: choose one, as in env=NAME or env=FOLDER.")
    if (cluster := config.cluster).scheduler == "slurm":  # sites set these at login
        cluster.account = cluster.account or os.environ.get("SBATCH_ACCOUNT") or None
        cluster.qos = cluster.qos or os.environ.get("SBATCH_QOS") or None
    return Composed(config, cluster_was_named="cluster" in choices or chosen["cluster"] != "local")


def _over_sbatch_file(file: str, overrides: dict[str, Any], config: Config) -> dict[str, Any]:
    """Its #SBATCH lines lie over the YAML files, and under the command line. Lists of directives add up."""
    given = overrides | ({"job.array_task": task} if (task := config.job.get("array_task")) is not None else {})
    settings = read_settings(file, given, on_slurm=config.cluster.scheduler == "slurm")
    directives = [*settings.get("cluster.directives", ()), *config.cluster.directives]
    return settings | overrides | {"cluster.directives": directives}


def compose_site(words: list[str]) -> Config:
    """For verbs that concern a cluster or an environment, and so need no job."""
    return compose(words, default_job="").config


def _choose_files(overrides: dict[str, Any]) -> tuple[dict[str, str], dict[str, Any]]:
    """The option of each group that was named, and the other overrides."""
    choices = {group: str(overrides.pop(group)) for group in GROUP_DEFAULTS if group in overrides}
    wanted_env = choices.pop("env", None)
    for group, option in choices.items():
        if not _is_option(group, option):
            if group == "job" and option in (module.stem for module in Path("jobs").glob("*.py")):
                raise RequestError(
                    f"The job {option} needs a YAML file too: write conf/job/{option}.yaml, even if empty."
                )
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
    if isinstance(value, dict):
        return {key: _literal(item) for key, item in value.items()}
    if isinstance(value, str):
        return re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + r"\${", value)
    return value


def merge_files(**choices: str) -> tuple[Any, dict[str, str | None]]:
    """Of the files chosen by group: their values, and the option that each group ended with."""
    unused = ({f"override hydra/{group}": None} for group in _UNUSED_GROUPS)
    root = {
        "defaults": ["_self_", *({group: option} for group, option in GROUP_DEFAULTS.items()), *unused],
        "hydra": {"searchpath": [f"{_ConfFolders.scheme()}://conf"]},
    }
    ConfigStore.instance().store("retorta_root", root)
    Plugins.instance().register(_ConfFolders)
    quoted = [f"{group}='{option}'" for group, option in choices.items()]
    try:
        with hydra.initialize(version_base="1.3", config_path=None):
            composed = hydra.compose("retorta_root", quoted, return_hydra_config=True)
    except MissingConfigException as error:
        raise RequestError(
            f"A defaults list names {error.missing_cfg_file}, which is in no conf folder: mend the name."
        ) from None
    except (HydraException, ValueError) as error:
        raise RequestError(f"The files in conf/ do not compose: {first_line(error)}") from None
    without_hydra = OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])
    return OmegaConf.to_container(without_hydra) or {}, dict(composed.hydra.runtime.choices)


class _ConfFolders(ConfigSource):
    @staticmethod
    def scheme() -> str:
        return "retorta"

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return any((folder / config_path).is_dir() for folder in conf_folders())

    def is_config(self, config_path: str) -> bool:
        return find_file(config_path) is not None

    def list(self, config_path: str, results_filter: ObjectType | None) -> builtins.list[str]:
        return [] if results_filter is ObjectType.GROUP else sorted(options_of(config_path))

    def load_config(self, config_path: str) -> ConfigResult:
        path = find_file(config_path)
        assert path, "Hydra asks is_config first"
        text, values = read_yaml(path)
        try:
            config = OmegaConf.create(values)
        except OmegaConfBaseException as error:
            raise RequestError(f"{path}: the value of {error.full_key} has an unfinished ${{...}}.") from None
        # Hydra looks for `# @package` only above the first other line, even if that is `---`.
        header = self._get_header_dict(re.sub(r"^--- *$", "", text, flags=re.MULTILINE))
        if config_path.startswith("experiment/"):  # there is no `experiment` section that it could mean
            header["package"] = header["package"] or "_global_"
        return ConfigResult(self.provider, self.full_path(), config, header)
