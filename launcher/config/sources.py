"""The files of `conf/` and `envs/`: the user's first, then the shipped ones.

Those of `conf/` are read here, not by Hydra, to keep values as written: YAML 1.1 makes 43200 of `12:00:00`,
7 of `007` and false of `no`.
"""

import functools
import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from launcher.config.site import Environment
from launcher.errors import RequestError
from launcher.locations import shipped
from launcher.text import detect_encoding

GROUP_DEFAULTS = {"cluster": "local", "env": None, "job": None, "experiment": None}

_KEPT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")
_MAX_BYTES = 2**20
_MAX_VALUES = 10_000
_MAX_NESTING = 20

_SPECIAL_SPACE = r"[\u00a0\u2000-\u200b\u202f\u3000]"
# Typos that YAML would take for part of a key or a value.
_MISLEADING = {
    rf"^ *(-|[\w.]+:? *)?{_SPECIAL_SPACE}": "it has a special space, as web pages do; type a plain one",
    r"^ *(-|[\w.]+:) +[\u201c\u2018].*[\u201d\u2019] *(#.*)?$": "it has curly quotes; type straight ones",
}
# Typos that explain a file which does not parse.
_BREAKING = {
    r"^```": "it is a code fence (```); remove it, and the one at the end",
    r"^ *\t|^ *[\w.]+:\t": "it has a tab; indent with spaces, not tabs",
    r"^ *[\w.]+ *=": "it has = after the key; write `key: value`",
    r"^ *[\w.]+:[^\s/]": "a space is missing after the colon; write `key: value`",
}
_SUFFIXES = (".yaml", ".yml")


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


def default_job() -> str:
    return str(_built_in()["default_job"])


def chat_job() -> str:
    return str(_built_in()["chat_job"])


def trial_settings() -> list[str]:
    return list(_built_in()["trial"])


def usual_packages() -> list[str]:
    return list(_built_in()["packages"])


@functools.cache
def _built_in() -> Any:
    return yaml.safe_load((shipped("conf") / "built_in.yaml").read_bytes())


def environment_files() -> dict[str, Path]:
    folders = (shipped("envs"), Path.cwd() / "envs")
    return {path.stem: path for folder in folders for path in sorted(folder.glob("*")) if path.suffix in _SUFFIXES}


def file_of(env: Environment) -> Path | None:
    """The file that `env.file` names, else the one that is called as the conda environment is."""
    return environment_files().get(Path(env.file).stem if env.file else env.conda or "")


def conda_names(env: Environment) -> list[str]:
    """What to activate, in order of preference. Where a name was taken, build.sh has used the first."""
    if not env.conda:
        return []
    return [f"retorta-{env.conda}", env.conda] if "/" not in env.conda and file_of(env) else [env.conda]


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
    text = _read_text(path)
    try:
        _check_size(text, path)
        values = yaml.load(text, _TextLoader)
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise RequestError(f"{path}, line {line}: it holds a control character; type it again.") from None
    except yaml.MarkedYAMLError as error:
        raise RequestError(_explain(error, text, path)) from None
    except (KeyError, ValueError) as error:
        raise RequestError(f"{path}: a value does not fit its !! tag ({error}); remove the tag.") from None
    if not isinstance(values, dict | None):
        general = f"{path} does not hold keys: write lines of the form `key: value`."
        raise RequestError(_find_typo(text, path) or general)
    return text, values or {}


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
        if len(raw) > _MAX_BYTES:
            raise RequestError(f"{path} is over the limit of 1 MB for a config: keep data in a file of its own.")
        text = re.sub(r"\r\n?", "\n", raw.decode(detect_encoding(raw)))
    except OSError as error:
        raise RequestError(f"Cannot read {path} ({error.strerror}): check its permissions.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise RequestError(f"{path}, line {line}: it is not valid {error.encoding}; save it as UTF-8.") from None
    if typo := _find_typo(text, path, _MISLEADING):
        raise RequestError(typo)
    return text


def _check_size(text: str, path: Path) -> None:
    """Before anything is built: a few lines of aliases can stand for millions of values, or for a loop."""
    count = 0
    sizes: dict[str | None, int] = {}
    unfinished: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _TextLoader):
        if isinstance(event, yaml.AliasEvent):
            is_loop = any(anchor == event.anchor for anchor, _ in unfinished)
            count += _MAX_VALUES if is_loop else sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            unfinished.append((event.anchor, count))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = unfinished.pop()
            sizes[anchor] = count - start
        count += 1
        if count > _MAX_VALUES or len(unfinished) > _MAX_NESTING:
            line = event.start_mark.line + 1 if event.start_mark else 1
            raise RequestError(
                f"{path}, line {line}: it is over the limit of {_MAX_VALUES:,} values "
                f"or {_MAX_NESTING} levels; simplify it."
            )


def _explain(error: yaml.MarkedYAMLError, text: str, path: Path) -> str:
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    if error.context_mark and error.context == "while scanning a quoted scalar":
        return f"{path}, line {error.context_mark.line + 1}: a quote is not closed; add the closing one."
    if error.context == "expected a single document in the stream":
        return f"{path}, line {line}: a second document begins; remove the --- line."
    # The parser often stumbles a line after the typo.
    up_to_there = "\n".join(text.split("\n")[:line])
    return _find_typo(up_to_there, path) or f"{path}, line {line}: {error.problem}; mend that line."


def _find_typo(text: str, path: Path, typos: dict[str, str] = _BREAKING) -> str | None:
    for pattern, advice in typos.items():
        if found := re.search(pattern, text, re.MULTILINE):
            line = text.count("\n", 0, found.start()) + 1
            return f"{path}, line {line}: {advice}."
    return None
