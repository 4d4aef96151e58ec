"""FSDP2: each rank holds some rows of every weight in a model's layers, and fetches the rest a layer at a time.

Embeddings and output layer that are trained are sharded too, once the refit has given them their size. The loop
applies the output layer itself, so they are whole from a pass's start to the end of its backward pass.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from launcher.api import JobError
from retorta_ml.distributed import ranks
from retorta_ml.distributed.shards import is_sharded, make_whole
from retorta_ml.models.layers import layer_stacks
from retorta_ml.models.network import Network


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
def sharding_tables(network: Network) -> Iterator[None]:
    held = set(map(id, network.tables()))
    owners = [module for module in network.module.modules() if held & set(map(id, module.parameters(recurse=False)))]
    mesh = next(p.device_mesh for p in network.module.parameters() if isinstance(p, DTensor))
    group = _shard_module(_Tables(owners), mesh, network.dtype, reshard_after_forward=False)
    # They are fetched in 16 bits, but what flows from layer to layer stays in fp32.
    lookups = [module for module in owners if isinstance(module, nn.Embedding)]
    hooks = [module.register_forward_hook(lambda _module, _tokens, rows: rows.float()) for module in lookups]
    plain = network.with_tables, network.reshard_tables
    network.with_tables, network.reshard_tables = group, group.reshard
    yield
    ranks.wait_for_all()
    group.reshard()
    make_whole(group, lambda whole: whole)
    network.with_tables, network.reshard_tables = plain
    for hook in hooks:
        hook.remove()


def run_in_lockstep(network: Network, *, trains: bool) -> None:
    """From now on, ranks may run different numbers of passes through this sharded network."""

    def idle_pass(*, backward: bool) -> None:
        with torch.set_grad_enabled(backward):
            features = network.unsynchronized_features(network.collate([network.example(2, seed=0)]))
            if backward:
                features.backward(torch.zeros_like(features))

    reading = ranks.add_pass(lambda: idle_pass(backward=False))
    training = ranks.add_pass(lambda: idle_pass(backward=True)) if trains else reading
    network.before_pass = lambda: training() if torch.is_grad_enabled() else reading()
