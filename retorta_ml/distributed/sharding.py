"""FSDP2: each rank holds some rows of every weight in a model's layers, and fetches the rest a layer at a time.

Embeddings and output layer that are trained are sharded too, once the refit has given them their size. The loop
applies the output layer itself, so they are whole from a pass's start to the end of its backward pass.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from launcher.api import JobError
from retorta_ml.distributed import ranks
from retorta_ml.memory.estimate import whole_layer_bytes
from retorta_ml.models.layers import layer_stacks
from retorta_ml.models.network import Network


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


def make_mesh(device: str) -> DeviceMesh:
    return init_device_mesh(torch.device(device).type, (ranks.count(),))


def shard(model: Any, mesh: DeviceMesh, device: str, dtype: torch.dtype) -> None:
    """Move a model from the host to `device`, of its layers only this rank's part. No other rank takes part."""
    from torch.distributed.fsdp import fully_shard

    if not (layers := [layer for stack in layer_stacks(model) for layer in stack]):
        raise JobError("This model has no stack of layers that could be sharded: use train.parallel=ddp.")
    if any(getattr(module, "layerdrop", 0) for module in model.modules()):
        raise JobError("This model skips layers at random, which ranks that share them cannot: set train.dropout=0.")
    for layer in layers:
        _shard_module(layer, mesh, dtype, reshard_after_forward=True)
    model.to(device)
    whole = {parameter for parameter in model.parameters() if not is_sharded(parameter)}
    fully_shard(model, mesh=mesh, ignored_params=whole)  # lets the layers prefetch for each other


def _shard_module(module: nn.Module, mesh: DeviceMesh, dtype: torch.dtype, *, reshard_after_forward: bool) -> Any:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    # Only CUDA's autocast lets a norm with 16-bit weights read fp32.
    policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=mesh.device_type == "cpu")
    sharded = fully_shard(module, mesh=mesh, reshard_after_forward=reshard_after_forward, mp_policy=policy)
    sharded.set_gradient_divide_factor(1)  # the loss is already divided by the whole step's targets
    sharded.set_force_sum_reduction_for_comms(True)
    return sharded


class _Tables(nn.Module):
    """The modules that hold a model's tables, as one module around its whole pass: tied ones must share a group."""

    def __init__(self, owners: list[nn.Module]) -> None:
        super().__init__()
        self.owners = nn.ModuleList(owners)

    def forward(self, run_pass: Callable[[], Tensor]) -> Tensor:
        features = run_pass()
        for table in self.parameters() if torch.is_grad_enabled() else ():
            table.grad = torch.zeros_like(table)  # a rank that runs an idle pass must send as much as the others
        return features


@contextmanager
def sharding_tables(network: Network) -> Iterator[Callable[[], None]]:
    """While the block runs. It yields what to call after passes without a backward pass, which leave them whole."""
    held = set(map(id, network.tables()))
    owners = [module for module in network.model.modules() if held & set(map(id, module.parameters(recurse=False)))]
    mesh = next(p.device_mesh for p in network.model.parameters() if isinstance(p, DTensor))
    group = _shard_module(_Tables(owners), mesh, network.dtype, reshard_after_forward=False)
    # They are fetched in 16 bits, but what flows from layer to layer stays in fp32.
    lookups = [module for module in owners if isinstance(module, nn.Embedding)]
    hooks = [module.register_forward_hook(lambda _module, _tokens, rows: rows.float()) for module in lookups]
    plain, network.with_tables = network.with_tables, group
    yield group.reshard
    ranks.wait_for_all()
    group.reshard()
    _make_whole(group, lambda whole: whole)
    network.with_tables = plain
    for hook in hooks:
        hook.remove()


def take_turns(network: Network, *, trains: bool) -> None:
    """From now on, ranks may run different numbers of passes through this sharded network."""

    def idle_pass(*, backward: bool) -> None:
        with torch.set_grad_enabled(backward):
            features = network.features_out_of_turn(network.collate([network.example(2, seed=0)]))
            if backward:
                features.backward(torch.zeros_like(features))

    reading = ranks.add_pass(lambda: idle_pass(backward=False))
    training = ranks.add_pass(lambda: idle_pass(backward=True)) if trains else reading
    network.wait_for_turn = lambda: training() if torch.is_grad_enabled() else reading()


def gather_on_first(model: nn.Module) -> None:
    """Make rank 0's weights whole again, in the host's memory, for saving. The model cannot be run after this."""
    ranks.wait_for_all()
    _make_whole(model, lambda whole: whole.cpu() if ranks.own() == 0 else whole.new_empty(0))


@torch.no_grad()
def _make_whole(model: nn.Module, keep: Callable[[Tensor], Tensor]) -> None:
    """Tied weights stay tied."""
    replacements: dict[Tensor, nn.Parameter] = {}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if isinstance(parameter, DTensor):
                if parameter not in replacements:
                    replacements[parameter] = nn.Parameter(keep(parameter.full_tensor()), parameter.requires_grad)
                setattr(module, name, replacements[parameter])


def fetched_bytes(model: nn.Module, value_bytes: int) -> int:
    """What a sharded model's largest layer takes while it is whole; 0 if the model is not sharded."""
    sizes = [0]
    for layer in (layer for stack in layer_stacks(model) for layer in stack):
        sharded = list(filter(is_sharded, layer.parameters()))
        trained = sum(parameter.numel() for parameter in sharded if parameter.requires_grad)
        sizes.append(whole_layer_bytes(sum(parameter.numel() for parameter in sharded), trained, value_bytes))
    return max(sizes)
