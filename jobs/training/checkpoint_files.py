"""A checkpoint on disk: one file for whole weights, or a file from each rank for sharded ones.

`state.pt` has all that every rank shares, with rank 0's rows of the sharded tensors. `state-N.pt` has rank N's rows.
Any number of ranks can read either kind, each taking the rows that it now holds.
"""

import contextlib
import errno
import os
import zipfile
from pathlib import Path
from typing import Any

import torch

from jobs.parallel import ranks
from launcher.api import whole_folder

State = dict[str, Any]


def write_states(folder: Path, state: State, files: int) -> None:
    """The first `files` ranks each write theirs. The folder appears once all have."""
    with whole_folder(folder) if ranks.own() == 0 else contextlib.nullcontext(folder) as own_draft:
        draft = ranks.from_first(lambda: own_draft)
        if ranks.own() < files:
            _write(_file(draft, ranks.own()), state | {"files": files})
        ranks.wait_for_all()


def read_states(folder: Path, *, mapped: bool) -> list[State] | None:
    """By the rank that wrote them. None, on every rank, if any file is missing or damaged."""
    if not (files := ranks.from_first(lambda: _count_files(_file(folder, 0)))):
        return None
    paths = [_file(folder, number) for number in range(files)]
    if ranks.anyone(not all(map(_count_files, paths[1:][ranks.own() :: ranks.count()])))[0]:
        return None
    return [torch.load(path, map_location="cpu", weights_only=True, mmap=mapped or files > 1) for path in paths]


def _file(folder: Path, rank: int) -> Path:
    return folder / (f"state-{rank}.pt" if rank else "state.pt")


def _write(path: Path, state: State) -> None:
    # Through a file object, a full disk is an OSError and not torch's "unexpected pos".
    with path.open("wb") as file:
        try:
            torch.save(state, file)
        except RuntimeError as error:
            raise error.__context__ or error from None
        file.flush()
        os.fsync(file.fileno())  # only the node that wrote a file can do this


def _count_files(path: Path) -> int:
    """How many files this one says that its checkpoint has; 0 if it is damaged."""
    try:
        with zipfile.ZipFile(path) as archive:
            # torch writes checksums, but does not verify them. It skips a record that is marked as a folder.
            if archive.testzip() or any(record.external_attr for record in archive.infolist()):
                return 0
        return int(torch.load(path, map_location="cpu", weights_only=True, mmap=True).get("files", 1))
    except MemoryError:
        raise
    except Exception as error:  # each damaged byte of an archive's index has its own kind of error
        if getattr(error, "errno", None) not in (None, errno.ENOENT, errno.EINVAL):
            raise  # trouble with the file system is no reason to give up a checkpoint
        return 0
