"""Merging the chosen YAML files, and those that their defaults lists name, with Hydra."""

import builtins
import re
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from launcher.config.sources import GROUP_DEFAULTS, conf_folders, find_file, options_of, read_yaml
from launcher.errors import RequestError, first_line

# Hydra's own, for running an application. Loading them would double the time of a merge.
_UNUSED_GROUPS = ("output", "launcher", "sweeper", "help", "hydra_help", "hydra_logging", "job_logging", "env")


def merge_files(choices: dict[str, str]) -> tuple[Any, dict[str, str | None]]:
    """Their values, and the option that each group ended with."""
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
