"""Which of the user's files a command needs on the cluster, and what they are called there."""

import contextlib
import dataclasses
import fnmatch
import functools
import glob
import hashlib
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from launcher.config.compose import compose
from launcher.config.fields import rules_of, settings_in
from launcher.config.overrides import expand, values_of
from launcher.config.schema import Config
from launcher.config.sources import default_job
from launcher.config.units import format_bytes
from launcher.errors import RequestError
from launcher.locations import IMPORT_ROOT
from launcher.requests.job_code import build_settings, find_job

_OWN_FOLDERS = ("conf", "envs", "jobs", "slurm_templates")
_PATHS_ON_THE_CLUSTER = ("runs_dir", "env.venv", "job.to")
_MARKS_OF_OTHER_FOLDERS = {"pyvenv.cfg", "conda-meta", "run.json", "sweep.json"}
_CODE_SUFFIXES = (".py", ".sh", ".yaml", ".yml", ".toml", ".cfg", ".ini", ".r", ".jl")
_MOST_UNNAMED_BYTES = 100 * 2**20
_MOST_UNNAMED_FILES = 5000


@dataclasses.dataclass
class Uploads:
    files: dict[str, Path] = dataclasses.field(default_factory=dict)
    """By their names there."""
    _mirrored: list[str] = dataclasses.field(default_factory=list)

    def mirrors(self, source: Path) -> bool:
        """Whether the cluster's copy should go once this file has gone. Other data there may be the last copy."""
        is_code = source.suffix.lower() in _CODE_SUFFIXES and source.is_relative_to(Path.cwd())
        return is_code or any(fnmatch.fnmatchcase(str(source), pattern) for pattern in self._mirrored)

    def add_own_folders(self) -> None:
        found = (file for folder in _OWN_FOLDERS for file in _walk(Path(folder)))
        # Data and results often lie beside the code in jobs/, and go only if the command names them.
        self._add_unnamed(file for file in found if file.parts[0] != "jobs" or file.suffix == ".py")

    def add_named(self, text: str) -> str:
        """What to call a file, folder or pattern there. Text that names nothing here is left for the cluster."""
        pattern = os.path.expanduser(text)  # noqa: PTH111 (it must not fail on `~nobody-at-all`)
        is_literal = os.path.exists(pattern)  # noqa: PTH110 (a word may be too long for a path)
        matches = [pattern] if is_literal else glob.glob(pattern, recursive=True)  # noqa: PTH207
        if "://" in text or not matches:
            return text
        whole = Path(os.path.abspath(pattern))  # noqa: PTH100 (links keep their names)
        self._mirrored.append(f"{glob.escape(str(whole))}/*" if is_literal else str(whole))
        root, prefix = Path.cwd(), Path()
        if not whole.is_relative_to(root):
            root = next(parent for parent in whole.parents if parent.is_dir())
            prefix = Path(".sent", hashlib.sha256(os.fsencode(root)).hexdigest()[:8])
        for match in matches:
            for file in _walk(Path(os.path.abspath(match)), is_named=True):  # noqa: PTH100
                self.files[str(prefix / file.relative_to(root))] = file
        is_same_there = not prefix.parts and not Path(pattern).is_absolute() and ".." not in Path(pattern).parts
        return text if is_same_there else f"./{prefix / whole.relative_to(root)}"

    def add_settings(self, words: list[str], command: list[str], *, is_sweep: bool) -> tuple[list[str], list[str]]:
        """A submission's words and its own command, with each path as it is called there."""
        shared, points = expand(words) if is_sweep else (words, [{}])
        renamed: dict[str, dict[str, str]] = {}
        for point in points:
            config = compose([*shared, *map("=".join, point.items())], default_job(), command=command).config
            for key, value in _paths_in(config):
                renamed.setdefault(key, {})[value] = self.add_named(value)
        given = {word.lstrip("+").partition("=")[0] for word in words}
        words = [_rename(word, renamed, is_sweep=is_sweep) for word in words]
        for key, names in renamed.items():
            if key not in given and any(here != there for here, there in names.items()):
                if len(names) > 1:
                    raise RequestError(f"The sweep's files set {key} outside this folder: move that data into it.")
                words.append(f"{key}={names.popitem()[1]}")
        if "command" in config.job or command:
            self._add_project(config)
            command = [self._add_argument(word) for word in command or config.job["command"]]
        return words, command

    def _add_argument(self, word: str) -> str:
        """`/usr/bin/python` and `/scratch` mean the cluster's, even if this machine has them too."""
        option, text = re.fullmatch(r"([-+\w.]+=)?(.*)", word, re.DOTALL).groups("")  # type: ignore[union-attr]
        path = Path(os.path.abspath(text))  # noqa: PTH100
        is_inside = path.is_relative_to(Path.cwd()) and path != Path.cwd()
        is_own_file = path.is_relative_to(Path.home()) or not Path(text).is_absolute()
        is_sent = is_inside or (is_own_file and os.path.isfile(path))  # noqa: PTH113
        return option + self.add_named(text) if is_sent else word

    def _add_project(self, config: Config) -> None:
        """A program may open any file of its folder. Of the large ones, it gets those that are named."""
        include, exclude = (_as_list(config.job.get(key)) for key in ("include", "exclude"))
        for pattern in include:
            self.add_named(pattern)
        for entry in sorted(Path().iterdir()):
            if entry.name.startswith(".") or entry in (Path(config.runs_dir), Path("exports")):
                continue
            if any(fnmatch.fnmatchcase(entry.name, pattern.rstrip("/")) for pattern in exclude):
                continue
            found = list(_walk(entry))
            size = sum(file.stat().st_size for file in found)
            if size > _MOST_UNNAMED_BYTES or len(found) > _MOST_UNNAMED_FILES:
                note = (
                    f"{entry} ({len(found):,} files, {format_bytes(size)}) is sent only as far as the command names it."
                )
                print(note, file=sys.stderr)
                found = [file for file in found if file.suffix.lower() in _CODE_SUFFIXES]
            self._add_unnamed(iter(found))

    def _add_unnamed(self, found: Iterator[Path]) -> None:
        shipped = _files_of_clone()
        self.files |= {str(file): file for file in found if str(file) not in shipped}
        if len(self.files) > 4 * _MOST_UNNAMED_FILES:
            raise RequestError(f"{Path.cwd()} has too many files to send: work in your project's own folder.")


def _as_list(value: object) -> list[str]:
    return [str(item) for item in value] if isinstance(value, list) else [str(value)] if value else []


def _paths_in(config: Config) -> Iterator[tuple[str, str]]:
    settings = list(settings_in(config))
    with contextlib.suppress(RequestError):  # its imports may be only there, and there is where it is judged
        module = find_job(config.job["name"]).load_for_submission()
        settings += settings_in(build_settings(module, config.job), "job.")
    for key, owner, field in settings:
        if rules_of(field).path and key not in _PATHS_ON_THE_CLUSTER and (value := getattr(owner, field.name)):
            yield key, value


def _rename(word: str, renamed: dict[str, dict[str, str]], *, is_sweep: bool) -> str:
    key, _, text = word.lstrip("+").partition("=")
    names = renamed.get(key, {})
    if all(here == there for here, there in names.items()):
        return word
    if not is_sweep:
        return f"{key}={names.popitem()[1]}" if len(names) == 1 else word
    theres = (names.get(value.strip("'\""), value) for value in values_of(key, text))
    return f"{key}=" + ",".join(there.replace(",", "\\,") for there in theres)


def _walk(path: Path, *, is_named: bool = False) -> Iterator[Path]:
    if path.is_file():
        yield path
    for folder, subfolders, names in os.walk(path, followlinks=is_named):
        if _MARKS_OF_OTHER_FOLDERS & {*subfolders, *names} and not (is_named and Path(folder) == path):
            subfolders.clear()
            continue
        subfolders[:] = sorted(name for name in subfolders if not name.startswith(".") and name != "__pycache__")
        files = (Path(folder, name) for name in sorted(names) if not name.startswith("."))
        yield from filter(Path.is_file, files)


@functools.cache
def _files_of_clone() -> set[str]:
    """In a clone of Retorta, what came with it: the cluster has its own, perhaps with mended module names."""
    if Path.cwd().resolve() != IMPORT_ROOT:
        return set()
    for commit in ("@{upstream}", "HEAD"):
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            names = subprocess.check_output(["git", "ls-tree", "-rz", "--name-only", commit], stderr=subprocess.DEVNULL)
            edited = subprocess.check_output(["git", "diff", "-z", "--name-only", commit, "--", "conf/cluster", "envs"])
            return set(os.fsdecode(names).split("\0")) - set(os.fsdecode(edited).split("\0"))
    return {str(file) for folder in ("conf/job", "jobs", "launcher", "retorta_ml") for file in _walk(Path(folder))}
