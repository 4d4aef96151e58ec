"""The files that a user's own tasks are made of: YAML, the modules of their functions, and local data."""

import glob
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml

from launcher.api import MissingInput, RequestError
from retorta_ml.context import first_line

_FORMATS = {"json", "csv", "parquet", "text", "arrow"}


class _Function(str):
    """As in `!function utils.process_docs`."""


class _Loader(yaml.SafeLoader):
    pass


_Loader.add_constructor("!function", lambda _, node: _Function(node.value))


def is_own(task: str) -> bool:
    """A folder that only shares a task's name, and has no YAML, does not hide that task."""
    return task.endswith((".yaml", ".yml")) or "/" in task or any(Path(task).glob("*.yaml"))


def task_files(path: Path) -> list[Path]:
    """The file itself, or those of a folder that define a task or a group."""
    if not path.exists():
        raise MissingInput(f"job.lm_eval has {path}, which does not exist: check its path.")
    found = sorted(path.rglob("*.yaml")) if path.is_dir() else [path]
    visible = (file for file in found if not any(part.startswith(".") for part in file.relative_to(path).parts))
    if not (defining := [file for file in visible if {"task", "group"} & _read(file).keys()]):
        raise RequestError(f"job.lm_eval has {path}, which defines no task: a task's YAML file has `task: NAME`.")
    if path.is_file() and is_group(path):
        raise RequestError(f"job.lm_eval has {path}, which is a group: name the folder that holds it and its tasks.")
    return defining


def name_in(file: Path) -> str:
    """Of its task or group."""
    config = _read(file)
    return str(config.get("group") or config["task"])


def is_group(file: Path) -> bool:
    return "group" in _read(file)


def members(config: dict[str, Any]) -> list[str]:
    """Of a group, by name. A task has none."""
    listed = config.get("task") if "group" in config else None
    return [name for key, name in _entries(listed, "task") if key in ("task", "group")]


def members_in(files: Iterable[Path]) -> list[str]:
    return [name for file in files for name in members(_read(file))]


def files_of_tasks(tasks: Iterable[str]) -> set[Path]:
    """Each path is relative or absolute as the harness would open it."""
    files = (file for task in filter(is_own, tasks) for file in task_files(Path(task)))
    return {needed for file in files for needed in _needed_files(file)}


def _needed_files(file: Path) -> list[Path]:
    configs, modules, entries = [file], [], []
    for config in configs:
        for key, value in _entries(_read(config)):
            if key == "include" and (included := Path(os.path.normpath(config.parent / value))) not in configs:
                configs.append(included)
            elif isinstance(value, _Function):
                modules.append(config.parent / f"{value.rpartition('.')[0].replace('.', '/')}.py")
            else:
                entries.append((key, value))
    sources = [value for key, value in entries if key == "dataset_path"]
    patterns = [f"{glob.escape(source)}/**" for source in sources if Path(source).is_dir()]
    if set(sources) <= _FORMATS:  # otherwise these are within a data set
        patterns += [value for key, value in entries if key == "data_files" and "://" not in value]
        patterns += [f"{glob.escape(value)}/**" for key, value in entries if key == "data_dir"]
    data = [path for pattern in patterns for path in _data_files(pattern, file)]
    return [*configs, *filter(Path.is_file, modules), *data]  # any other module is an installed one


def _data_files(pattern: str, config: Path) -> list[Path]:
    files = [path for name in sorted(glob.glob(pattern, recursive=True)) if (path := Path(name)).is_file()]  # noqa: PTH207
    if not files:
        raise MissingInput(
            f"{config} reads {pattern}, which does not exist: write its path as from the working folder."
        )
    return files


def _entries(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Every text, with its nearest key. Under `data_files`, the names of the splits do not count as keys."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _entries(item, key if key == "data_files" else name)
    elif isinstance(value, list):
        for item in value:
            yield from _entries(item, key)
    elif isinstance(value, str):
        yield key, value


def _read(file: Path) -> dict[str, Any]:
    try:
        settings = yaml.load(file.read_bytes(), _Loader)
    except OSError as error:
        raise MissingInput(f"Cannot read {file} for job.lm_eval ({error.strerror}): check its path.") from None
    except yaml.YAMLError as error:
        place = f", line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        cause = getattr(error, "problem", None) or first_line(error)
        raise RequestError(f"{file}{place}: {cause}; mend that line.") from None
    return settings if isinstance(settings, dict) else {}
