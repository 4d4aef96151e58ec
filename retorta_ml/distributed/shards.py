"""Tensors of which each rank holds only some rows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from retorta_ml.distributed import ranks


def is_sharded(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor)


def own_part(tensor: Tensor) -> Tensor:
    """It shares the tensor's memory."""
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]


def sharded_like(whole: Tensor, part: Tensor) -> Tensor:
    """The tensor of which `part` is this rank's rows, if `whole` is sharded."""
    if not isinstance(whole, DTensor):
        return part
    return DTensor.from_local(part, whole.device_mesh, whole.placements, shape=whole.shape, stride=whole.stride())


def own_rows_from(table: Tensor, first: int) -> Tensor:
    """Those of the rows from `first` on that this rank holds, in the table's own memory."""
    before = -(-len(table) // ranks.count()) * ranks.own() if is_sharded(table) else 0
    return own_part(table).detach()[max(first - before, 0) :]


@contextmanager
def editing(table: Tensor) -> Iterator[Tensor]:
    """The whole table, on every rank. Of a sharded one, each then keeps its rows."""
    whole = table.full_tensor() if isinstance(table, DTensor) else table
    yield whole
    if is_sharded(table):
        own_part(table).copy_(own_rows([whole], is_sharded=True))


def own_rows(pieces: Sequence[Tensor], *, is_sharded: bool) -> Tensor:
    """This rank's part of the tensor that `pieces` make end to end, however many ranks they came from."""
    rows = sum(map(len, pieces))
    each = -(-rows // ranks.count()) if is_sharded else rows  # as torch.chunk cuts
    start = each * ranks.own() * is_sharded
    taken = []
    for piece in pieces:
        taken.append(piece[max(start, 0) : max(start + each, 0)])
        start -= len(piece)
    return torch.cat(taken)


def gather_on_first(model: nn.Module) -> None:
    """Make rank 0's weights whole again, in the host's memory, for saving. The model cannot be run after this."""
    ranks.wait_for_all()
    make_whole(model, lambda whole: whole.cpu() if ranks.own() == 0 else whole.new_empty(0))


@torch.no_grad()
def make_whole(model: nn.Module, keep: Callable[[Tensor], Tensor]) -> None:
    """Tied weights stay tied."""
    replacements: dict[Tensor, nn.Parameter] = {}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if isinstance(parameter, DTensor):
                if parameter not in replacements:
                    replacements[parameter] = nn.Parameter(keep(parameter.full_tensor()), parameter.requires_grad)
                setattr(module, name, replacements[parameter])
