"""Which files of a folder, here or on the hub, hold a split's data."""

import fnmatch
import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from launcher.api import RequestError
from retorta_ml.data.formats import SUFFIXES, suffix_of

_SPLIT_WORDS = {
    "data.train": "train|training|treino|treinamento",
    "data.valid": "valid|validation|val|dev|eval|validacao|validação",
    "data.test": "test|testing|teste",
}
_NOT_DATA = re.compile(
    r"(readme|leia-?me|licen[sc]e|requirements)(\.\w+)?|(dataset_infos?|dataset_dict|state)\.json",
    re.IGNORECASE,
)


def is_clutter(name: str) -> bool:
    """Hidden files, and what Excel and macOS leave beside a file."""
    return any(part.startswith((".", "~$", "__MACOSX")) for part in PurePosixPath(name).parts)


def data_files(names: Iterable[str]) -> list[str]:
    paths = (PurePosixPath(name) for name in names if not is_clutter(name))
    return sorted(str(p) for p in paths if suffix_of(p) in SUFFIXES and not _NOT_DATA.fullmatch(p.name))


def matches(name: str, pattern: str) -> bool:
    """Only `**` crosses folders."""
    if "**" in pattern:
        return fnmatch.fnmatchcase(name, pattern.replace("**/", "*"))
    return name.count("/") == pattern.count("/") and fnmatch.fnmatchcase(name, pattern)


def split_named_in(name: str) -> str | None:
    """The key whose split a path names, as in `test.csv`, `dev/a.txt` or `train-00000-of-00002.parquet`."""
    for part in reversed(name.lower().split("/")):
        for key, words in _SPLIT_WORDS.items():
            if re.search(rf"(^|[-_.\d])({words})($|[-_.\d])", part):
                return key
    return None


def files_of_split(names: list[str], key: str, source: str, *, must_be_named: bool = False) -> list[str]:
    """All of `names`, unless they are of several splits. A file that names no split is for training."""
    wanted = key if key in _SPLIT_WORDS else "data.train"
    splits = {name: split_named_in(name) or "data.train" for name in names}
    if must_be_named or len(set(splits.values())) > 1:
        names = [name for name in names if splits[name] == wanted]
    if not names:
        raise RequestError(
            f"{key}={source} has no file of that split, only such as {next(iter(splits))}: "
            f"name a file in it, or leave {key} out."
        )
    stems: dict[str, str] = {}
    for name in names:
        stem = name.lower().removesuffix(".gz").rpartition(".")[0]
        if stems.setdefault(stem, name) != name:
            raise RequestError(
                f"{key}={source} has both {stems[stem]} and {name}, which may be the same data: "
                "name one file, or use a pattern such as *.csv."
            )
    return names
