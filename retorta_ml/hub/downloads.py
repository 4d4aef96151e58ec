"""Downloads that look at the free space first, and whose failures are explained."""

import contextlib
import difflib
import errno
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import filter_repo_objects, httpx  # type: ignore[attr-defined]  # its `__all__` is computed
from huggingface_hub.utils._http import default_client_factory

from launcher.api import MissingInput, RequestError, format_bytes

Kind = Literal["model", "dataset"]

_NOUNS = {"model": "model", "dataset": "data set"}
_WORTH_A_LINE = 2**24
_MORE_ROOM = "free some, or point HF_HOME at a larger folder that the compute nodes see"


def _limit_waiting(request: httpx.Request) -> None:
    """Most of the client's calls have no timeout, and would wait for ever behind a firewall that drops them."""
    given = request.extensions.get("timeout", {})
    limit = constants.HF_HUB_DOWNLOAD_TIMEOUT
    request.extensions["timeout"] = {phase: given.get(phase) or limit for phase in ("connect", "read", "write", "pool")}


def _make_client() -> httpx.Client:
    client = default_client_factory()
    client.event_hooks["request"].append(_limit_waiting)
    return client


hub.set_client_factory(_make_client)


def download(
    repo: str, kind: Kind, revision: str | None, patterns: list[str], label: str, ignore: str | None = None
) -> Path:
    """The snapshot's folder, whose name is the commit. The hub's client shows the progress, and resumes."""
    cache = Path(constants.HF_HUB_CACHE).expanduser()
    if needed := bytes_to_download(repo, kind, revision, patterns, ignore):
        free = shutil.disk_usage(next(path for path in (cache, *cache.absolute().parents) if path.exists())).free
        if needed > free:
            raise RequestError(
                f"{label} takes {format_bytes(needed)}, but {cache} has {format_bytes(free)} free: {_MORE_ROOM}."
            )
        if needed > _WORTH_A_LINE:
            print(f"Downloading {repo} ({format_bytes(needed)}) to {cache}", file=sys.stderr)
    return Path(
        hub.snapshot_download(repo, repo_type=kind, revision=revision, allow_patterns=patterns, ignore_patterns=ignore)
    )


def bytes_to_download(repo: str, kind: Kind, revision: str | None, patterns: list[str], ignore: str | None) -> int:
    """0 where the hub does not answer: the download then uses the cache, or fails with the better error."""
    try:
        tree = hub.HfApi().list_repo_tree(repo, repo_type=kind, revision=revision, recursive=True)
        files = {file.path: file for file in tree if isinstance(file, hub.RepoFile)}
    except (OSError, httpx.HTTPError):
        return 0
    blobs = Path(constants.HF_HUB_CACHE).expanduser() / f"{kind}s--{repo.replace('/', '--')}" / "blobs"
    wanted = (files[path] for path in filter_repo_objects(files, allow_patterns=patterns, ignore_patterns=ignore))
    return sum(file.size for file in wanted if not (blobs / (file.lfs.sha256 if file.lfs else file.blob_id)).exists())


@contextlib.contextmanager
def explained(repo: str, kind: Kind, revision: str | None, label: str) -> Iterator[None]:
    noun = _NOUNS[kind]
    if re.search(r"[^!-~]", hub.get_token() or ""):  # the client's own error would quote it
        raise RequestError("Your token for the hub has a character that none has: copy it again.")
    try:
        yield
    except errors.GatedRepoError:
        page = f"huggingface.co/{'datasets/' if kind == 'dataset' else ''}{repo}"
        fix = (
            "with the account whose token you use"
            if hub.get_token()
            else "then give a token of your account to `hf auth login`"
        )
        raise RequestError(f"{label} is gated: accept its terms at {page}, {fix}.") from None
    except errors.RevisionNotFoundError:
        raise RequestError(f"{label}: the {noun} has no revision {revision}; check it.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        nearest = _nearest_repo(repo, kind)
        fix = f"did you mean {nearest}?" if nearest else "check the name, or run `hf auth login` if it is private."
        raise MissingInput(f"{label} does not exist, here or on the hub: {fix}") from None
    except (OSError, httpx.HTTPError) as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error):
            raise RequestError(f"Downloading {label} filled {constants.HF_HUB_CACHE}: {_MORE_ROOM}.") from None
        if isinstance(error, PermissionError):
            raise RequestError(
                f"Cannot write to {constants.HF_HUB_CACHE}: point HF_HOME at a folder of yours."
            ) from None
        said = re.sub(r"Bearer.*|hf_\w+|//[^/\s]*@", "...", str(error.__cause__ or error), flags=re.DOTALL)
        said = said.strip().partition("\n")[0][:120]
        raise MissingInput(
            f"{label} is not on this machine and does not download ({said}): "
            "check the name, and run `retorta fetch` where the hub can be reached."
        ) from None


def _nearest_repo(repo: str, kind: Kind) -> str | None:
    """Among those in the cache, the owner's, and those of that name: the slip is in one half or the other."""
    cached = Path(constants.HF_HUB_CACHE).glob(f"{kind}s--*/snapshots")
    names = [folder.parent.name.partition("--")[2].replace("--", "/") for folder in cached]
    owner, _, name = repo.rpartition("/")
    search = hub.HfApi().list_models if kind == "model" else hub.HfApi().list_datasets
    with contextlib.suppress(OSError, ValueError, httpx.HTTPError):
        names += [found.id for found in search(search=name, sort="downloads", limit=20)]
        names += [found.id for found in search(author=owner, sort="downloads", limit=300)] if owner else []
    by_lower = {name.lower(): name for name in names if name != repo}
    nearest = difflib.get_close_matches(repo.lower(), by_lower, n=1, cutoff=0.8)
    return by_lower[nearest[0]] if nearest else None
