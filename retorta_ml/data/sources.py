"""From a source (a file, a folder, a pattern or a data set on the hub) to files on this machine."""

import difflib
import glob
import os
import re
from pathlib import Path

from launcher.api import MissingInput, RequestError
from retorta_ml.data.cards import CARD, files_by_card
from retorta_ml.data.filenames import data_files, files_of_split, is_clutter
from retorta_ml.data.formats import SUFFIXES, suffix_of

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w.-]+)?", re.ASCII)
_WILDCARD = re.compile(r"[*?[]")


def find_files(source: str, key: str) -> list[Path]:
    path = Path(source)
    if path.is_file():
        return [path]
    if declared := _by_card(path, key):
        return declared
    if path.is_dir():
        return _in_folder(path, key)
    if path.exists():
        raise RequestError(f"{key}={source} is a pipe or a device, which is read only once: save it to a file.")
    if source.startswith("hf://") or _is_hub_name(source):
        from retorta_ml.data.hub import fetch_files  # its library is slow to import

        return fetch_files(source, key)
    if "://" in source:
        raise RequestError(f"{key}={source} is a URL other than hf://datasets/...: download the file first.")
    if _WILDCARD.search(source) and (matches := _matching(path)):
        return matches
    raise MissingInput(f"{key}={source} does not exist: {_nearest(path)}")


def _by_card(path: Path, key: str) -> list[Path]:
    """The path may go on from a data set's folder with the name of a subset, of a split, or both."""
    for folder in (path, *path.parents[:2]):
        if (folder / CARD).is_file():
            rest = "/".join(path.relative_to(folder).parts)
            if names := files_by_card(folder / CARD, lambda: _data_in(folder), rest, key, str(path)):  # noqa: B023
                return [folder / name for name in names]
    return []


def _data_in(folder: Path) -> list[str]:
    names = data_files(glob.iglob("**", root_dir=folder, recursive=True))  # noqa: PTH207 (follows links)
    return [name for name in names if not (folder / name).is_dir()]


def _in_folder(folder: Path, key: str) -> list[Path]:
    if not (names := _data_in(folder)):
        raise RequestError(f"{key}={folder} holds no data files: they end in {', '.join(SUFFIXES)}.")
    return [folder / name for name in files_of_split(names, key, str(folder))]


def _is_hub_name(source: str) -> bool:
    """`data/train.csv` is a mistyped path, and so is `data/train` where there is a folder `data`."""
    path = Path(source)
    is_file_name = suffix_of(path) in (*SUFFIXES, ".xls", ".md", ".zip") or path.suffix == ".gz"
    return bool(_HUB_NAME.fullmatch(source)) and not is_file_name and not path.parent.is_dir()


def _matching(pattern: Path) -> list[Path]:
    # Folders that exist are taken literally, as they may have brackets in their names.
    root = _existing_parent(pattern)
    names = glob.iglob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    return [root / name for name in sorted(set(names)) if not is_clutter(name) and (root / name).is_file()]


def _existing_parent(path: Path) -> Path:
    return next((parent for parent in path.parents if parent.is_dir()), Path())


def _nearest(path: Path) -> str:
    folder = _existing_parent(path)
    missing, *rest = path.relative_to(folder).parts or ("",)
    entries = folder.iterdir() if os.access(folder, os.R_OK) else ()
    names = {entry.name.lower(): entry.name for entry in entries if entry.exists()}
    if nearest := difflib.get_close_matches(missing.lower(), names, n=1, cutoff=0.6):
        return f"did you mean {folder.joinpath(names[nearest[0]], *rest)}?"
    return f"nothing in {folder.absolute()} matches {missing}; check the path."
