"""Telling code from data in the folder where a program is submitted. Code is copied, and data is linked to."""

import collections
import contextlib
import dataclasses
import fnmatch
import itertools
import os
import re
from pathlib import Path

from launcher.api import RequestError, format_bytes

_SOURCE = re.compile(
    r".*\.(py|pyi|pyx|sh|bash|r|jl|m|lua|pl|rb|js|ts|go|rs|java|scala|c|cc|cpp|h|hpp|cu|cuh|f|f90|sql)|makefile",
    re.IGNORECASE,
)
# Programs also write such files among their results, so they are code only in certain places.
_SETTINGS = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".gin", ".j2", ".jinja")
_IN_SETTINGS_FOLDER = re.compile(r"(.*/)?(conf|configs?|cfgs?|settings|recipes|templates)/.*")
_OF_THE_SITE = re.compile(r"conf/(cluster|env)/.*")  # mending a module's name makes no other run
_CODE_IF_NAMED = (".json", ".ipynb")
_LARGEST_NAMED_BYTES = 2**20
_MARKS_OF_OTHER_FOLDERS = {"pyvenv.cfg", "conda-meta", "run.json", "sweep.json"}
_NEVER_CODE = {"node_modules", "site-packages", "wandb", "lightning_logs", "mlruns", "outputs", "multirun"}
_MOST_ENTRIES = 5000  # of a tree without code, before it is taken for data; and of what is copied or linked
_OUTSIDE = ".outside"


@dataclasses.dataclass
class Folder:
    root: Path
    copies: dict[str, Path] = dataclasses.field(default_factory=dict)
    links: dict[str, Path] = dataclasses.field(default_factory=dict)
    warnings: list[str] = dataclasses.field(default_factory=list)


def split_option(word: str) -> tuple[str, str]:
    """`--config=` and `a.yaml`, or nothing and the whole word."""
    match = re.fullmatch(r"([-+\w.]+=)?(.*)", word, re.DOTALL)
    assert match
    return match[1] or "", match[2]


def survey(
    root: Path, command: list[str], include: list[str], exclude: list[str], runs_dir: Path, limit: int
) -> Folder:
    paths = (Path(os.path.normpath(root / split_option(word)[1])) for word in command)
    named = [path for path in paths if os.path.isfile(path)]  # noqa: PTH113 (a word may be too long for a path)
    walker = _Walker(Folder(root), set(named), include, exclude, runs_dir)
    folder = walker.folder
    try:
        walker.walk(root, "")
    except _TooMany:
        raise RequestError(
            f"{root} has over {_MOST_ENTRIES:,} files of code or beside code{_largest(folder, by_count=True)}: "
            "submit from your project's own folder, or leave folders out with job.exclude=[NAME,...]."
        ) from None
    for path in named:
        if _is_script(path) and path not in folder.copies.values() and not walker.is_excluded(path.name, path.name):
            walker.take_outsider(path)
    if (size := sum(path.stat().st_size for path in folder.copies.values())) > limit:
        raise RequestError(
            f"The code in {root} takes {format_bytes(size)}, over job.max_code={limit // 2**20}M"
            f"{_largest(folder, by_count=False)}: raise that, or link to data with job.exclude=[NAME,...]."
        )
    return folder


def link_new_data(root: Path, work: Path) -> None:
    """Data may have appeared since submission: made by a parent, or put there before the run is resumed."""
    for entry in _list(root):
        mirrored = work / entry.name
        is_loop = entry.is_dir() and work.is_relative_to(Path(entry.path).resolve())
        if _is_clutter(entry.name) or _SOURCE.fullmatch(entry.name) or mirrored.is_symlink() or is_loop:
            continue
        if not mirrored.exists():
            with contextlib.suppress(FileExistsError):  # another rank was first
                mirrored.symlink_to(entry.path)
        elif entry.is_dir() and any(_SOURCE.fullmatch(frozen.name) for frozen in _list(mirrored)):
            link_new_data(Path(entry.path), mirrored)


class _TooMany(Exception):
    pass


@dataclasses.dataclass
class _Walker:
    folder: Folder
    named: set[Path]
    include: list[str]
    exclude: list[str]
    runs_dir: Path
    _patience: int = _MOST_ENTRIES

    def walk(self, path: Path, prefix: str, *, descend: bool = True) -> bool:
        """Record what is under `path`, unless it is a subfolder without code. True if it was recorded."""
        entries, is_top = _list(path), path == self.folder.root
        if not is_top and _MARKS_OF_OTHER_FOLDERS & {entry.name for entry in entries}:
            return False
        self._patience -= len(entries)
        copied_before, links = len(self.folder.copies), {}
        holds_code = is_top or any(_SOURCE.fullmatch(entry.name) for entry in entries)
        for entry in sorted(entries, key=lambda entry: (entry.is_dir(), entry.name)):
            name = prefix + entry.name
            if _is_clutter(entry.name) or (entry.is_dir() and Path(entry.path).resolve() == self.runs_dir):
                continue  # a link to the runs would be a loop
            if is_top:
                self._patience = _MOST_ENTRIES
            if entry.is_file() and self._is_code(entry, name, is_beside_code=holds_code):
                self.folder.copies[name], self._patience = Path(entry.path), _MOST_ENTRIES
            elif not (descend and self._may_hold_code(entry, name) and self.walk(Path(entry.path), f"{name}/")):
                links[name] = Path(entry.path)
        if not is_top and len(self.folder.copies) == copied_before:
            return False
        self.folder.links |= links
        if len(entries) > _MOST_ENTRIES or len(self.folder.copies) + len(self.folder.links) > _MOST_ENTRIES:
            raise _TooMany
        return True

    def take_outsider(self, script: Path) -> None:
        """A script that the walk did not reach is frozen with the code beside it, which it may import."""
        if script.is_relative_to(self.folder.root):
            self.folder.warnings.append(f"{script} is in a folder that is only linked to, so it is not frozen.")
            return
        prefix = f"{_OUTSIDE}/{len({name.split('/')[1] for name in self.folder.copies if name.startswith(_OUTSIDE)})}/"
        beside = dataclasses.replace(self, folder=Folder(script.parent))
        try:
            beside.walk(script.parent, prefix, descend=False)
        except _TooMany:
            self.folder.warnings.append(f"{script} lies among too many files, so it is not frozen.")
        else:
            self.folder.copies |= beside.folder.copies
            self.folder.links |= beside.folder.links

    def is_excluded(self, name: str, last_part: str) -> bool:
        return _matches(self.exclude, name, last_part)

    def _is_code(self, entry: os.DirEntry[str], name: str, *, is_beside_code: bool) -> bool:
        if self.is_excluded(name, entry.name):
            return False
        if _matches(self.include, name, entry.name):
            return True
        if entry.name.startswith(".") or _OF_THE_SITE.fullmatch(name):
            return False
        path = Path(entry.path)
        if path in self.named and path.suffix in _CODE_IF_NAMED:
            return entry.stat().st_size <= _LARGEST_NAMED_BYTES
        if path.suffix in (*_SETTINGS, ".json") and _IN_SETTINGS_FOLDER.fullmatch(name):
            return True
        if path.suffix in _SETTINGS:
            return is_beside_code or path in self.named
        is_program = (path in self.named or not path.suffix) and os.access(path, os.X_OK) and _is_program(path)
        return bool(_SOURCE.fullmatch(entry.name)) or is_program

    def _may_hold_code(self, entry: os.DirEntry[str], name: str) -> bool:
        if not entry.is_dir(follow_symlinks=False) or self.is_excluded(name, entry.name):
            return False
        is_other = entry.name.startswith(".") or entry.name in _NEVER_CODE
        is_wanted = any(pattern.startswith(f"{name}/") for pattern in self.include)
        return is_wanted or (not is_other and self._patience > 0)


def _list(path: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(path) as entries:
            return list(itertools.islice(entries, _MOST_ENTRIES + 1))
    except OSError:
        return []


def _is_clutter(name: str) -> bool:
    return bool(re.fullmatch(r"__pycache__|(slurm|retorta)-[\d_]+\.(out|log)", name))


def _matches(patterns: list[str], name: str, last_part: str) -> bool:
    plain = (pattern.removeprefix("./").rstrip("/") for pattern in patterns)
    return any(fnmatch.fnmatchcase(text, pattern) for pattern in plain for text in (name, last_part))


def _is_program(path: Path) -> bool:
    """By its first bytes, since on some file systems every file is executable."""
    try:
        with path.open("rb") as file:
            return file.read(4).startswith((b"#!", b"\x7fELF"))
    except OSError:
        return False


def _is_script(path: Path) -> bool:
    return path.suffix.lower() in (".py", ".sh", ".r", ".jl")


def _largest(folder: Folder, *, by_count: bool) -> str:
    weights: collections.Counter[str] = collections.Counter()
    for name, path in (folder.copies | folder.links if by_count else folder.copies).items():
        weights[name.partition("/")[0]] += 1 if by_count else path.stat().st_size
    return "".join(f", most of it in {name}" for name, weight in weights.most_common(1) if weight > 1)
