"""Data sets on the Hugging Face hub. What is in its cache is used without asking the network."""

import fnmatch
import glob
import re
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]  # its `__all__` is computed

from jobs.data.filenames import data_files, files_of_split, split_named_in
from launcher.api import MissingInput, RequestError

_ADDRESS = re.compile(r"(?P<repo>[^/@]+/[^/@]+)(@(?P<revision>refs/\w+/\w+|[^/]+))?(/(?P<path>.*))?")


def fetch_files(source: str, key: str) -> list[Path]:
    address = _ADDRESS.fullmatch(source.removeprefix("hf://datasets/"))
    if not address:
        raise RequestError(f"{key}={source} is not a data set's address: write hf://datasets/OWNER/NAME/FILE.")
    repo, revision = address["repo"], unquote(address["revision"] or "main")

    def download(names: list[str], *, cached_only: bool) -> list[Path]:
        chosen = _choose(names, (address["path"] or "").strip("/"), source, key)
        folder = hub.snapshot_download(
            repo,
            repo_type="dataset",
            revision=revision,
            allow_patterns=[glob.escape(name) for name in chosen],
            local_files_only=cached_only,
        )
        return [Path(folder, name) for name in chosen]

    try:
        try:
            cached = hub.get_cached_repo_tree(repo, repo_type="dataset", revision=revision)
            return download([file.path for file in cached], cached_only=True)
        except (errors.CachedRepoTreeNotFoundError, errors.LocalEntryNotFoundError):
            names = hub.HfApi().list_repo_files(repo, repo_type="dataset", revision=revision)
            return download(names, cached_only=False)
    except errors.GatedRepoError:
        raise RequestError(f"{key}={source} is gated: accept its terms on the hub, then run `hf auth login`.") from None
    except errors.RevisionNotFoundError:
        raise RequestError(f"{key}={source}: the data set has no revision {revision}; check it.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise MissingInput(
            f"{key}={source} does not exist, here or on the hub: check the name, "
            "or run `hf auth login` if the data set is private."
        ) from None
    except (OSError, httpx.HTTPError) as error:
        raise MissingInput(
            f"{key}={source} is not on this machine, and downloading it failed ({type(error).__name__}): "
            "check the name, and try where the hub can be reached."
        ) from None


def _choose(names: list[str], path: str, source: str, key: str) -> list[str]:
    if path in names:
        return [path]
    names = data_files(names)
    inside = [name for name in names if name.startswith(f"{path}/") or not path]
    if matches := [] if inside else [name for name in names if _matches(name, path)]:
        return matches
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


def _matches(name: str, pattern: str) -> bool:
    if "**" in pattern:
        return fnmatch.fnmatchcase(name, pattern.replace("**/", "*"))
    return name.count("/") == pattern.count("/") and fnmatch.fnmatchcase(name, pattern)


def _subset(name: str) -> str:
    return "/".join(part for part in PurePosixPath(name).parent.parts if not split_named_in(part))
