"""Telling code from data in the folder where a program is submitted. Code is copied, and data is linked to."""

import collections
import dataclasses
import fnmatch
import functools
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
_MOST_ENTRIES = 5000  # of what is copied or linked
_MOST_SEARCHED = 100_000  # entries without code in one folder's subfolders, before the rest is taken for data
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


def is_source(name: str) -> bool:
    return bool(_SOURCE.fullmatch(name))


class _TooMany(Exception):
    pass


@dataclasses.dataclass
class _Walker:
    folder: Folder
    named: set[Path]
    include: list[str]
    exclude: list[str]
    runs_dir: Path
    _searched: int = 0

    def walk(self, path: Path, prefix: str, *, descend: bool = True) -> bool:
        """Record what is under `path`, unless it is a subfolder without code. True if it was recorded."""
        entries, is_top = list_folder(path, _MOST_SEARCHED), path == self.folder.root
        if not is_top and is_foreign(entries):
            return False
        self._searched += len(entries)
        copied_before, taken = len(self.folder.copies), set()
        # Most of a data set's files are passed over by their suffix alone, which keeps this quick.
        telling = entries if self.include else [entry for entry in entries if _may_matter(entry, self._named_names)]
        holds_code = is_top or any(is_source(entry.name) for entry in telling)
        barren, is_cut_short = 0, len(entries) > _MOST_SEARCHED
        for entry in sorted(telling, key=lambda entry: (entry.is_dir(), entry.name)):
            name, searched_before = prefix + entry.name, self._searched
            if is_clutter(entry.name) or (entry.is_dir() and Path(entry.path).resolve() == self.runs_dir):
                taken.add(entry.name)  # a link to the runs would be a loop
            elif entry.is_file() and self._is_code(entry, name, is_beside_code=holds_code):
                self.folder.copies[name] = Path(entry.path)
                taken.add(entry.name)
            elif descend and self._may_hold_code(entry, name):
                if barren > _MOST_SEARCHED and not is_top and not self._is_wanted(name):
                    is_cut_short = True
                elif self.walk(Path(entry.path), f"{name}/"):
                    taken.add(entry.name)
                else:  # one large folder of data does not hide its neighbours
                    barren += min(self._searched - searched_before, _MOST_ENTRIES)
        if is_cut_short:
            self.folder.warnings.append(
                f"{prefix or path} is too large to be searched for code to the end, and what was not is not frozen: "
                "name code there with job.include=[PATH], or say that it is data with job.exclude=[NAME]."
            )
        if not is_top and len(self.folder.copies) == copied_before:
            return False
        self.folder.links |= {
            prefix + entry.name: Path(entry.path)
            for entry in entries
            if entry.name not in taken and not is_clutter(entry.name)
        }
        if len(self.folder.copies) + len(self.folder.links) > _MOST_ENTRIES:
            raise _TooMany
        return True

    @functools.cached_property
    def _named_names(self) -> set[str]:
        return {path.name for path in self.named}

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
        return matches(self.exclude, name, last_part)

    def _is_code(self, entry: os.DirEntry[str], name: str, *, is_beside_code: bool) -> bool:
        if self.is_excluded(name, entry.name):
            return False
        if matches(self.include, name, entry.name):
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
        return self._is_wanted(name) or not is_other

    def _is_wanted(self, folder: str) -> bool:
        return any(pattern.startswith(f"{folder}/") for pattern in self.include)


def _may_matter(entry: os.DirEntry[str], named: set[str]) -> bool:
    _, dot, suffix = entry.name.rpartition(".")
    return not dot or entry.is_dir() or entry.name in named or _may_be_code(suffix)


@functools.cache
def _may_be_code(suffix: str) -> bool:
    return f".{suffix}" in (*_SETTINGS, *_CODE_IF_NAMED) or is_source(f".{suffix}")


def list_folder(path: Path, most: int) -> list[os.DirEntry[str]]:
    """Of a larger one, one entry more than `most`."""
    try:
        with os.scandir(path) as entries:
            return list(itertools.islice(entries, most + 1))
    except OSError:
        return []


def is_foreign(entries: list[os.DirEntry[str]]) -> bool:
    """Whether they are those of an environment, a run or a sweep."""
    return not _MARKS_OF_OTHER_FOLDERS.isdisjoint(entry.name for entry in entries)


def is_clutter(name: str) -> bool:
    return bool(re.fullmatch(r"__pycache__|(slurm|retorta)-[\d_]+\.(out|log)", name))


def matches(patterns: list[str], name: str, last_part: str) -> bool:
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
