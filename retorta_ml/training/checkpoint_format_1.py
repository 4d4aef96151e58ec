"""Reading the checkpoints of run folders in format 1.

`state.pt` has all that every rank shares, with rank 0's rows of the sharded tensors. `state-N.pt` has rank N's rows.
"""

import errno
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from retorta_ml.distributed import ranks
from retorta_ml.distributed.shards import is_sharded, own_part, own_rows
from retorta_ml.training.checkpoint_files import Stored, state_key, weight_key


def is_format_1(folder: Path) -> bool:
    return ranks.from_first((folder / "state.pt").exists)


def open_format_1(folder: Path, names: list[str]) -> Stored | None:
    """None, on every rank, if any file is missing or damaged. `names` are the weights' in the optimizer's order."""
    if not (count := ranks.from_first(lambda: _count_files(folder / "state.pt"))):
        return None
    others = [folder / f"state-{rank}.pt" for rank in range(1, count)]
    if ranks.anyone(not all(map(_count_files, others[ranks.own() :: ranks.count()])))[0]:
        return None
    files = [_load(path) for path in (folder / "state.pt", *others)]
    first, pieces, numbers = files[0], {}, {}
    for index, name in enumerate(names):
        holders = files if name in first.get("sharded", ()) else files[:1]
        pieces[weight_key(name)] = [file["weights"][name] for file in holders]
        for part, value in _state_of(first, index).items():
            if not torch.is_tensor(value):
                numbers[state_key(name, part)] = value
            else:
                pieces[state_key(name, part)] = [_state_of(file, index)[part] for file in holders]

    def load(tensors: dict[str, Tensor]) -> None:
        for key, tensor in tensors.items():
            rows = own_rows(pieces[key], is_sharded=is_sharded(tensor)) if tensor.ndim else pieces[key][0]
            own_part(tensor).copy_(rows)

    updater = {key: first["updater"][key] for key in ("name", "scaler")}
    record = {"position": first["position"], "updater": updater, "numbers": numbers}
    return Stored(record, {key: _joined_form(parts) for key, parts in pieces.items()}, load)


def _state_of(file: dict[str, Any], index: int) -> dict[str, Any]:
    """bitsandbytes puts part of it in a dictionary of its own."""
    state: dict[str, Any] = {}
    for part, value in file["updater"]["optimizer"]["state"].get(index, {}).items():
        state |= value if isinstance(value, dict) else {part: value}
    return state


def _joined_form(pieces: list[Tensor]) -> Tensor:
    forms = [piece.to("meta") for piece in pieces]
    return forms[0].new_empty((sum(map(len, forms)), *forms[0].shape[1:])) if forms[0].ndim else forms[0]


def _load(path: Path) -> dict[str, Any]:
    return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=True))


def _count_files(path: Path) -> int:
    """How many files this one says that its checkpoint has; 0 if it is damaged."""
    try:
        with zipfile.ZipFile(path) as archive:
            # torch writes checksums, but does not verify them. It skips a record that is marked as a folder.
            if archive.testzip() or any(record.external_attr for record in archive.infolist()):
                return 0
        return int(_load(path).get("files", 1))
    except MemoryError:
        raise
    except Exception as error:  # each damaged byte of an archive's index has its own kind of error
        if getattr(error, "errno", None) not in (None, errno.ENOENT, errno.EINVAL):
            raise  # trouble with the file system is no reason to give up a checkpoint
        return 0
