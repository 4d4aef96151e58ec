"""FSDP2: each rank holds some rows of every weight in a model's layers, and fetches the rest a layer at a time.

What lies outside the layers stays whole on every rank. The loop applies the output layer itself, and the refit
adds rows to the embeddings, so those have to be plain tensors.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from jobs.memory.estimate import whole_layer_bytes
from jobs.models.layers import layer_stacks
from jobs.models.network import Network
from jobs.parallel import ranks
from launcher.api import JobError


def is_sharded(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor)


def own_part(tensor: Tensor) -> Tensor:
    """It shares the tensor's memory."""
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]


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
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    if not (layers := [layer for stack in layer_stacks(model) for layer in stack]):
        raise JobError("This model has no stack of layers that could be sharded: use train.parallel=ddp.")
    if any(getattr(module, "layerdrop", 0) for module in model.modules()):
        raise JobError("This model skips layers at random, which ranks that share them cannot: set train.dropout=0.")
    # Only CUDA's autocast lets a norm with 16-bit weights read fp32.
    policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=device == "cpu")
    for layer in layers:
        sharded = fully_shard(layer, mesh=mesh, reshard_after_forward=True, mp_policy=policy)
        sharded.set_gradient_divide_factor(1)  # the loss is already divided by the whole step's targets
        sharded.set_force_sum_reduction_for_comms(True)
    model.to(device)
    whole = {parameter for parameter in model.parameters() if not is_sharded(parameter)}
    fully_shard(model, mesh=mesh, ignored_params=whole)  # lets the layers prefetch for each other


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


@torch.no_grad()
def gather_on_first(model: nn.Module) -> None:
    """Make rank 0's weights whole again, in the host's memory, for saving. The model cannot be run after this."""
    ranks.wait_for_all()
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if isinstance(parameter, DTensor):
                whole = parameter.full_tensor()
                if ranks.own() == 0:
                    setattr(module, name, nn.Parameter(whole.cpu(), parameter.requires_grad))


def fetched_bytes(model: nn.Module, value_bytes: int) -> int:
    """What a sharded model's largest layer takes while it is whole; 0 if the model is not sharded."""
    sizes = [0]
    for layer in (layer for stack in layer_stacks(model) for layer in stack):
        sharded = list(filter(is_sharded, layer.parameters()))
        trained = sum(parameter.numel() for parameter in sharded if parameter.requires_grad)
        sizes.append(whole_layer_bytes(sum(parameter.numel() for parameter in sharded), trained, value_bytes))
    return max(sizes)
