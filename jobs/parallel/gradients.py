"""Turning the ranks' gradients into the step's.

torch's DistributedDataParallel does this during the backward pass, so it needs every rank to run and finish one.
Done afterwards, a rank may have no examples, or redo its share after running out of memory, and no other rank is
left waiting.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from jobs.parallel import ranks
from jobs.parallel.sharding import is_sharded


def add_up_gradients(parameters: Sequence[nn.Parameter], loss: Tensor) -> None:
    """And the loss. A weight that no rank used keeps no gradient, so the optimizer leaves it, as with one rank."""
    if ranks.count() == 1:
        return
    whole = [parameter for parameter in parameters if not is_sharded(parameter)]  # FSDP has added up the others'
    used = ranks.anyone(True, *(parameter.grad is not None for parameter in whole))[1:]
    gradients = []
    for parameter, is_used in zip(whole, used, strict=True):
        if is_used:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            gradients.append(parameter.grad)
    ranks.add_up([*gradients, loss])
