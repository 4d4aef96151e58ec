"""Turning the ranks' gradients into the step's."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from retorta_ml.distributed import ranks
from retorta_ml.distributed.shards import is_sharded


class Replicas:
    """DistributedDataParallel sums the gradients of whole weights, in buckets, during a step's last backward pass.

    It wraps the weights and not the model, and sees only that one pass. So a rank may run any number of passes
    or none, leave weights unused, or run out of memory halfway, and `finish` still completes the exchange.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], tables: Collection[nn.Parameter] = ()) -> None:
        """The gradients of `tables` are added to in place, where no hook sees it."""
        self._parameters, self._used = list(parameters), set(tables)
        self._unsent: set[nn.Parameter] | None = None
        # DDP ends the exchange with the last weight that it hears of. That is always this one, in `finish`.
        self._closer = nn.Parameter(parameters[0].new_zeros(1))
        weights = _Weights([self._closer, *parameters])
        self._ddp = DistributedDataParallel(weights, gradient_as_bucket_view=True, init_sync=False)
        self._ddp.register_comm_hook(None, _sum_bucket)
        for parameter in parameters:  # the node is DDP's too: torch keeps one for a weight while anything holds it
            get_gradient_edge(parameter).node.register_hook(functools.partial(self._note, parameter))
        # DDP fills its buckets in the order of its first exchange. Made up here, that order is the same in every
        # attempt, and so is the rounding of the sums. After the second, each gradient lies in its bucket.
        self._ddp()
        for parameter in reversed(weights.parameters_in_order):
            _Reach.apply(parameter).backward()  # type: ignore[no-untyped-call]
        weights.zero_grad()
        self._send_the_rest()

    def begin(self) -> list[Tensor]:
        """The next backward pass sends each gradient as soon as it is whole, if it also starts from these roots."""
        self._ddp()
        self._unsent = set(self._parameters)
        return [_Reach.apply(*self._parameters)]  # type: ignore[no-untyped-call]

    def finish(self, has_failed: bool) -> bool:
        """Send what no backward pass has, and wait for the sums. Tell if any rank has failed."""
        self._send_the_rest()
        has_failed, *used = ranks.anyone(has_failed, *(parameter in self._used for parameter in self._parameters))
        for parameter, is_used in zip(self._parameters, used, strict=True):
            if not is_used:  # so that the optimizer leaves it, as with one rank
                parameter.grad = None
        return has_failed

    def _send_the_rest(self) -> None:
        if self._unsent is None:
            self.begin()
        unsent, self._unsent = self._unsent or (), None
        _Reach.apply(self._closer, *unsent).backward()  # type: ignore[no-untyped-call]

    def _note(self, parameter: nn.Parameter, _results: Any, gradients: tuple[Tensor | None]) -> None:
        if gradients[0] is not None:
            self._used.add(parameter)
        if self._unsent:
            self._unsent.discard(parameter)


class _Weights(nn.Module):
    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__()
        self.parameters_in_order = nn.ParameterList(parameters)

    def forward(self) -> None:
        """DDP's own `forward` is what makes it expect a backward pass."""


class _Reach(torch.autograd.Function):
    """A root from which a backward pass reaches these weights, and adds nothing to their gradients."""

    @staticmethod
    def forward(_context: Any, *weights: Tensor) -> Tensor:
        return weights[0].new_zeros(())

    @staticmethod
    def backward(context: Any, _gradient: Tensor) -> tuple[None, ...]:
        return (None,) * len(context.needs_input_grad)


def _sum_bucket(_state: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """DDP would take the mean, but each rank's loss is already divided by the whole step's targets."""
    summed = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
    return summed.then(lambda done: done.value()[0])  # type: ignore[no-any-return]


def add_up_gradients(parameters: Sequence[nn.Parameter], loss: Tensor) -> None:
    """And the loss, after the backward pass: for the few small weights that neither DDP nor FSDP2 has."""
    if ranks.count() == 1:
        return
    whole = [parameter for parameter in parameters if not is_sharded(parameter)]  # FSDP2 has added up the others'
    used = ranks.anyone(True, *(parameter.grad is not None for parameter in whole))[1:]
    gradients = []
    for parameter, is_used in zip(whole, used, strict=True):
        if is_used:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            gradients.append(parameter.grad)
    ranks.add_up([*gradients, loss])
