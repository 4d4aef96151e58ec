"""The subsets and splits that a data set's card, its README.md, declares under `configs:`."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from launcher.api import RequestError
from retorta_ml.data.filenames import files_of_split, matches, split_named_in

CARD = "README.md"
_HEADER = re.compile(r"\s*---[ \t]*\n(.*?)\n---", re.DOTALL)
_MOST_CHARACTERS = 2**22

Subset = dict[str, list[str]]
"""The patterns of each split. Under the empty name, files tell their split themselves."""


def files_by_card(
    card: Path, list_files: Callable[[], list[str]], path: str, key: str, source: str
) -> list[str] | None:
    """For a source that ends in `path`: nothing, SUBSET, SPLIT or SUBSET/SPLIT.

    None if the card declares no subsets, or none that the path names.
    """
    subsets, default = _read(card)
    if not subsets:
        return None
    first, _, rest = path.partition("/")
    name, split = (first, rest) if first in subsets else (default, path)
    if name is None and not path:
        raise RequestError(
            f"{key}={source} has several subsets ({_listed(subsets)}), and none is the default: "
            f"choose one, as in {key}={source.rstrip('/')}/{next(iter(subsets))}."
        )
    if name is None or (split and split not in subsets[name]):
        return None
    patterns = subsets[name][split or _choose_split(subsets[name], key, source)]
    if not (found := [file for file in list_files() if any(matches(file, pattern) for pattern in patterns)]):
        raise RequestError(f"{key}={source} has no data file that matches {patterns[0]}, which its {CARD} names.")
    return files_of_split(found, key, source, must_be_named=True) if "" in subsets[name] else found


def _choose_split(subset: Subset, key: str, source: str) -> str:
    if "" in subset:
        return ""
    wanted = key if key in ("data.valid", "data.test") else "data.train"
    found = [split for split in subset if split_named_in(split) == wanted]
    found = [split for split in found if split in ("train", "validation", "test")] or found
    if not found and wanted == "data.train" and len(subset) == 1 and not split_named_in(next(iter(subset))):
        found = list(subset)
    if len(found) != 1:
        cause = "several splits that could be meant" if found else "no file of that split"
        raise RequestError(
            f"{key}={source} has {cause} (it has {_listed(subset)}): choose one, as in "
            f"{key}={source.rstrip('/')}/{(found or list(subset))[0]}."
        )
    return found[0]


def _read(card: Path) -> tuple[dict[str, Subset], str | None]:
    """The subsets by name, and the default."""
    if not card.is_file():
        return {}, None
    with card.open(encoding="utf-8-sig", errors="replace") as file:
        header = _HEADER.match(file.read(_MOST_CHARACTERS))
    if not header or not re.search(r"^configs:", header[1], re.MULTILINE):
        return {}, None
    try:
        # As texts, so that the subset `no` is Norwegian.
        configs = yaml.load(header[1], getattr(yaml, "CBaseLoader", yaml.BaseLoader))["configs"]
        described = {each.get("config_name", "default"): each for each in configs or () if isinstance(each, dict)}
        subsets = {name: _patterns(each) for name, each in described.items()}
    except (yaml.YAMLError, LookupError, TypeError, AttributeError, RecursionError):
        raise RequestError(f"The `configs:` of {card} cannot be read: mend them, or name the data's files.") from None
    marked = [name for name, each in described.items() if str(each.get("default")).lower() in ("true", "yes")]
    defaults = marked or [name for name in subsets if name == "default" or len(subsets) == 1]
    return subsets, next(iter(defaults), None)


def _patterns(config: dict[str, Any]) -> Subset:
    files, folder = config.get("data_files"), config.get("data_dir", "").strip("/")
    if isinstance(files, list) and files and isinstance(files[0], dict):
        files = {entry["split"]: entry["path"] for entry in files}
    elif not isinstance(files, dict):
        files = {"train": files} if files else {"": "**"}
    prefix = f"{folder}/" if folder not in ("", ".") else ""
    listed = {split: [paths] if isinstance(paths, str) else paths for split, paths in files.items()}
    return {split: [prefix + path.removeprefix("./") for path in paths] for split, paths in listed.items()}


def _listed(names: dict[str, Any]) -> str:
    return ", ".join(list(names)[:12]) + (f" and {len(names) - 12} more" if len(names) > 12 else "")
