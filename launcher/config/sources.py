"""The YAML files that Hydra composes: the user's `./conf` first, then the shipped ones.

They are read here, not by Hydra, to keep values as written: YAML 1.1 makes 43200 of `12:00:00`, 7 of
`007` and false of `no`.
"""

import builtins
import re
from pathlib import Path
from typing import Any, ClassVar

import yaml
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from launcher.errors import RequestError
from launcher.locations import shipped
from launcher.text import detect_encoding

_SUFFIXES = (".yaml", ".yml")
_KEPT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")


def conf_folders() -> list[Path]:
    return [Path.cwd() / "conf", shipped("conf")]


def find_file(config_path: str) -> Path | None:
    """The file for a Hydra path such as `cluster/carbono`."""
    stem = config_path.removesuffix(".yaml")
    candidates = (folder / (stem + suffix) for folder in conf_folders() for suffix in _SUFFIXES)
    return next((path for path in candidates if path.is_file()), None)


def options_of(group: str) -> set[str]:
    files = (path for folder in conf_folders() for path in (folder / group).glob("*"))
    return {path.stem for path in files if path.suffix in _SUFFIXES}


class _TextLoader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[str, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag in _KEPT_TAGS]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"the key {key.value} stands twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> tuple[str, dict[str, Any]]:
    """The file's text, and its keys with every value as text."""
    try:
        raw = path.read_bytes()
        text = raw.decode(detect_encoding(raw))
        values = yaml.load(text, _TextLoader)
    except OSError as error:
        raise RequestError(f"Cannot read {path} ({error.strerror}): check its permissions.") from None
    except (UnicodeDecodeError, yaml.reader.ReaderError):
        raise RequestError(f"{path} is not plain text: save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        fix = "indent with spaces, not tabs" if "\\t" in str(error.problem) else "mend that line"
        raise RequestError(f"{path}, line {line}: {error.problem}; {fix}.") from None
    if not isinstance(values, dict | None):
        raise RequestError(f"{path} does not hold keys: write lines of the form `key: value`.")
    if indented := re.search(r"^ *[\u00a0\u2000-\u200b]", text, re.MULTILINE):
        line = text.count("\n", 0, indented.start()) + 1
        raise RequestError(f"{path}, line {line}: it is indented with a special space; type plain spaces.")
    return text, values or {}


class ConfFolders(ConfigSource):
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
        return ConfigResult(self.provider, self.full_path(), config, self._get_header_dict(text))
