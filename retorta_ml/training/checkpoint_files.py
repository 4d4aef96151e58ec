"""A checkpoint on disk: a folder of torch.distributed.checkpoint, which any number of ranks can read.

Beside its files, `record.json` has what is not a tensor, and `checksums.json` has the CRC-32 of all the others.
"""

import contextlib
import dataclasses
import json
import warnings
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor

from launcher.api import refresh_folder, whole_folder
from retorta_ml.distributed import ranks

_RECORD, _CHECKSUMS = "record.json", "checksums.json"

# The first is said of every job with one rank, and the second of torch's own code.
warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)|TypedStorage is deprecated")


@dataclasses.dataclass(frozen=True)
class Stored:
    record: dict[str, Any]
    forms: dict[str, Tensor]
    """By key, a tensor with the whole shape and the type, but no values."""
    load: Callable[[dict[str, Tensor]], None]
    """Fills these tensors. Of a sharded one it reads this rank's rows."""


def weight_key(name: str) -> str:
    return f"weights.{name}"


def state_key(name: str, part: str) -> str:
    return f"optimizer.{name}.{part}"


def write_checkpoint(folder: Path, tensors: dict[str, Tensor], record: dict[str, Any]) -> None:
    """Each rank gives its share of the tensors, in any thread. The folder appears once all have written theirs."""
    group = ranks.saving_group()
    with whole_folder(folder) if ranks.own() == 0 else contextlib.nullcontext(folder) as own_draft:
        draft = _gather(own_draft, group)[0]
        # Copying ahead would start CUDA in a job that runs on the CPU.
        writer = dcp.FileSystemWriter(draft, per_thread_copy_ahead=0)
        with _unwrapping_errors():
            dcp.save(tensors, storage_writer=writer, process_group=group, no_dist=group is None)
        written = list(draft.glob(f"__{ranks.own()}_*"))
        if ranks.own() == 0:
            (draft / _RECORD).write_text(json.dumps(record, indent=2), encoding="utf-8")
            written += [draft / _RECORD, draft / ".metadata"]
        each = _gather({file.name: _checksum(file) for file in written}, group)
        if ranks.own() == 0:
            checksums = {name: checksum for own in each for name, checksum in own.items()}
            (draft / _CHECKSUMS).write_text(json.dumps(checksums, indent=2), encoding="utf-8")


def open_checkpoint(folder: Path) -> Stored | None:
    """None, on every rank, if any file is missing or damaged."""
    if not (checksums := ranks.from_first(lambda: _read_checksums(folder))):
        return None
    refresh_folder(folder)  # this node looked for some of its files while they were being written
    own = sorted(checksums)[ranks.own() :: ranks.count()]
    if ranks.anyone(any(_checksum(folder / name) != checksums[name] for name in own))[0]:
        return None

    def load(tensors: dict[str, Tensor]) -> None:
        with _unwrapping_errors():
            dcp.load(tensors, storage_reader=dcp.FileSystemReader(folder), no_dist=True)

    entries: dict[str, Any] = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    forms = {key: torch.empty(e.size, dtype=e.properties.dtype, device="meta") for key, e in entries.items()}
    return Stored(json.loads((folder / _RECORD).read_bytes()), forms, load)


def _read_checksums(folder: Path) -> dict[str, int] | None:
    try:
        checksums = dict(json.loads((folder / _CHECKSUMS).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return None
    return checksums if checksums.keys() <= {file.name for file in folder.iterdir()} else None


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _gather(value: Any, group: Any) -> list[Any]:
    values = [value] * ranks.count()
    if group is not None:
        dist.all_gather_object(values, value, group)
    return values


@contextlib.contextmanager
def _unwrapping_errors() -> Iterator[None]:
    """torch wraps every rank's error in one that is no `Exception`, and hides a full disk behind "unexpected pos"."""
    try:
        yield
    except dcp.CheckpointException as wrapper:
        error = wrapper.failures.get(ranks.own(), next(iter(wrapper.failures.values())))[0]
        raise error.__context__ if isinstance(error.__context__, OSError) else error from None
