"""A step's batch, dealt to the ranks and run in micro-batches, which get smaller if the GPU runs out of memory."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from launcher.api import is_out_of_gpu_memory
from retorta_ml.context import Reporter
from retorta_ml.distributed import ranks
from retorta_ml.memory.micro_batches import MicroBatchLimit, cut
from retorta_ml.memory.readings import free_caches
from retorta_ml.models.head import ChunkedLoss
from retorta_ml.tasks.task import Task

T = TypeVar("T")


@dataclasses.dataclass
class LocalBatch:
    """This rank's part of the global batch, which may be none of it."""

    examples: Sequence[Any]
    global_size: int
    global_count: int
    micro_batches: list[Any] = dataclasses.field(default_factory=list)
    """As the task has collated them."""
    counts: list[int] = dataclasses.field(default_factory=list)
    largest_divisible: int = 0
    """The size of the largest micro-batch that has more than one example."""


@dataclasses.dataclass
class MicroBatcher:
    task: Task[Any]
    limit: MicroBatchLimit
    compiles: bool = False
    """Whether `backward` runs the layers and the loss compiled."""
    _changes: list[str] = dataclasses.field(default_factory=list)

    @property
    def has_sharded_model(self) -> bool:
        return any(network.is_sharded for network in (self.task.network, *self.task.frozen))

    def local_batch(self, batch: Sequence[Any], *, alone: bool = False) -> LocalBatch:
        """All of a step's work on the host, so that it can be done while the device is busy.

        Every rank deals the examples in the same way, so they need not talk. `alone`, this one takes all.
        """
        sizes = list(map(self.task.size, batch))
        own = batch if alone else [batch[index] for index in ranks.balance(sizes, ranks.count())[ranks.own()]]
        local = LocalBatch(own, sum(sizes), sum(map(self.task.count, batch)))
        self._cut(local)
        return local

    def backward(self, local: LocalBatch, loss_scale: Tensor, last_roots: Callable[[], list[Tensor]] = list) -> Tensor:
        """Add the gradient of the step's loss, times `loss_scale`, and return this rank's part of the loss.

        The loss is the mean over the whole batch, so it is the same however that is dealt and cut. `last_roots`
        is called just before the last backward pass, which then also starts from what it returns.
        """
        network, count = self.task.network, max(local.global_count, 1)
        factor = loss_scale.to(torch.promote_types(network.dtype, torch.float32)) / count
        with contextlib.ExitStack() as stack:
            for each in (network, *self.task.frozen) if self.compiles else ():
                stack.enter_context(each.compiled())
            sums = [
                self._backward(batch, terms, factor, last_roots if number == len(local.micro_batches) else list)
                for number, (batch, terms) in enumerate(zip(local.micro_batches, local.counts, strict=True), 1)
            ]
        return torch.stack(sums).sum() / count if sums else torch.zeros((), device=network.device)

    def run(self, local: LocalBatch, work: Callable[[], T], must_redo: Callable[[bool], bool] = bool) -> T:
        """Do `work` on the local batch, from its start again whenever memory runs out, and keep the limit that did it.

        `must_redo` is told after each try whether this rank ran out. Ranks that exchange gradients all redo the work.
        """
        while True:
            change = None
            try:
                result = work()
            except RuntimeError as error:
                # With a sharded model the others are inside this pass too, waiting for this rank's weights.
                can_go_on = is_out_of_gpu_memory(error) and not self.has_sharded_model
                if not (can_go_on and (change := self._shrink(local))):
                    raise
            if change:  # only here are the error's frames gone, and with them the activations
                free_caches()
                self._changes.append(change)
                self._cut(local)
            if not must_redo(change is not None):
                return result
            self.task.network.module.zero_grad(set_to_none=False)

    def report_changes(self, step: int, reporter: Reporter) -> None:
        """What running out of memory has changed on any rank. Rank 0 alone writes events."""
        if not ranks.anyone(bool(self._changes))[0]:
            return
        for rank, changes in enumerate(ranks.gather(self._changes)):
            where = f" on rank {rank}" if ranks.count() > 1 else ""
            for change in changes:
                message = f"at step {step}{where}: redone with {change}"
                reporter.event("out_of_memory", message, step=step, rank=rank, change=change)
        self._changes.clear()

    def _cut(self, local: LocalBatch) -> None:
        sizes = list(map(self.task.size, local.examples))
        groups = cut(sizes, self.limit, packed=self.task.network.packs)
        local.micro_batches = [self.task.collate([local.examples[index] for index in group]) for group in groups]
        local.counts = [sum(self.task.count(local.examples[index]) for index in group) for group in groups]
        local.largest_divisible = max((sum(sizes[i] for i in group) for group in groups if len(group) > 1), default=0)

    def _backward(self, batch: Any, terms: int, factor: Tensor, more_roots: Callable[[], list[Tensor]]) -> Tensor:
        total, output, gradient = self._forward(batch, factor)
        roots = more_roots()
        if (router_loss := self.task.network.take_router_loss()) is not None:
            total = total + terms * router_loss.detach()
            roots = [terms * factor * router_loss, *roots] if router_loss.requires_grad else roots
        torch.autograd.backward([output, *roots], [gradient, *map(torch.ones_like, roots)])
        return total

    def _forward(self, batch: Any, factor: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The summed loss, and a tensor with its gradient, from which the backward pass starts."""
        with self.task.network.autocast():
            loss = self.task.loss(batch)
        if isinstance(loss, ChunkedLoss):
            total, gradient = loss.differentiate(factor, compiles=self.compiles)
            return total, loss.features, gradient
        total = loss.sum().to(factor.dtype)
        return total.detach(), total, factor

    def _shrink(self, local: LocalBatch) -> str | None:
        """Say what was changed, if anything is left to change."""
        network = self.task.network
        if local.largest_divisible:
            self.limit = dataclasses.replace(self.limit, tokens=local.largest_divisible // 2)
            return f"micro-batches of up to {self.limit.tokens:,} {self.task.unit}"
        may_recompute = self.limit.may_recompute and torch.is_grad_enabled() and not network.recomputes
        return "gradient checkpointing" if may_recompute and network.recompute_activations() else None
