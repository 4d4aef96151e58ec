"""Data sets on the Hugging Face hub. What is in its cache is used without asking the network."""

import glob
import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

import huggingface_hub as hub
from huggingface_hub import constants, errors

from launcher.api import RequestError
from retorta_ml.data.cards import CARD, files_by_card
from retorta_ml.data.filenames import data_files, files_of_split, matches, split_named_in
from retorta_ml.hub import downloads

_ADDRESS = re.compile(r"(?P<repo>[^/@]+/[^/@]+)(@(?P<revision>refs/\w+/\w+|[^/]+))?(/(?P<path>.*))?")


def fetch_files(source: str, key: str) -> list[Path]:
    address = _ADDRESS.fullmatch(source.removeprefix("hf://datasets/"))
    if not address:
        raise RequestError(f"{key}={source} is not a data set's address: write hf://datasets/OWNER/NAME/FILE.")
    repo, revision = address["repo"], unquote(address["revision"] or "main")

    path, label = (address["path"] or "").strip("/"), f"{key}={source}"

    def from_cache(names: list[str]) -> Path:
        options: dict[str, Any] = {"allow_patterns": list(map(glob.escape, names)), "local_files_only": True}
        return Path(hub.snapshot_download(repo, repo_type="dataset", revision=revision, **options))

    def from_hub(names: list[str]) -> Path:
        return downloads.download(repo, "dataset", revision, list(map(glob.escape, names)), label)

    def fetch(names: list[str], get: Callable[[list[str]], Path]) -> list[Path]:
        has_card = CARD in names and path not in names
        chosen = has_card and files_by_card(get([CARD]) / CARD, lambda: data_files(names), path, key, source)
        folder = get(chosen := chosen or _choose(names, path, source, key))
        return [folder / name for name in chosen]

    with downloads.explained(repo, "dataset", revision, label):
        try:
            cached = hub.get_cached_repo_tree(repo, repo_type="dataset", revision=revision)
            return fetch([file.path for file in cached], from_cache)
        except (errors.CachedRepoTreeNotFoundError, errors.LocalEntryNotFoundError):
            return fetch(hub.HfApi().list_repo_files(repo, repo_type="dataset", revision=revision), from_hub)


def pinned_address(source: str, files: list[Path]) -> str:
    """The source at the commit that `fetch_files` took, which a later download of its branch cannot move."""
    address = _ADDRESS.fullmatch(source.removeprefix("hf://datasets/"))
    assert address, "its files were fetched"
    commit = files[0].relative_to(Path(constants.HF_HUB_CACHE).expanduser().resolve()).parts[2]
    return f"hf://datasets/{address['repo']}@{commit}/{address['path'] or ''}".rstrip("/")


def _choose(names: list[str], path: str, source: str, key: str) -> list[str]:
    if path in names:
        return [path]
    names = data_files(names)
    inside = [name for name in names if name.startswith(f"{path}/") or not path]
    if matching := [] if inside else [name for name in names if matches(name, path)]:
        return matching
    if not inside:
        fix = f"name one of its files, such as {names[0]}" if names else "choose a data set with plain files"
        raise RequestError(f"{key}={source} matches no data file: {fix}.")
    # Beside files that name their split, the others are metadata or raw material.
    inside = [name for name in inside if split_named_in(name)] or inside
    prefix = f"{path}/" if path else ""
    relative = [name.removeprefix(prefix) for name in inside]
    subsets = sorted({_subset(name) for name in relative})
    if len(subsets) > 1:
        root = "hf://datasets/" + source.removeprefix("hf://datasets/").rstrip("/")
        raise RequestError(
            f"{key}={source} has several subsets ({', '.join(subset or '.' for subset in subsets[:12])}): "
            f"choose one, as in {key}={root}/{subsets[-1]}."
        )
    chosen = files_of_split(relative, key, source, must_be_named=not split_named_in(path))
    return [prefix + name for name in chosen]


def _subset(name: str) -> str:
    return "/".join(part for part in PurePosixPath(name).parent.parts if not split_named_in(part))
