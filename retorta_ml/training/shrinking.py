"""Going on after the GPU runs out of memory, with the same examples in smaller micro-batches."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from launcher.api import Job, is_out_of_gpu_memory
from retorta_ml.distributed import ranks
from retorta_ml.memory.readings import free_caches
from retorta_ml.training.objective import MicroBatch, Objective, Share

T = TypeVar("T")


def in_smaller_pieces(
    objective: Objective,
    share: Share,
    work: Callable[[Sequence[MicroBatch]], T],
    must_redo: Callable[[bool], bool] = bool,
) -> T:
    """Do `work`, from its start again whenever memory runs out. The objective keeps the limit that did it.

    `must_redo` is told after each try whether this rank ran out. Ranks that exchange gradients all redo the work.
    """
    while True:
        change = None
        try:
            result = work(share.micro_batches)
        except RuntimeError as error:
            # With a sharded model the others are inside this pass too, waiting for this rank's weights.
            can_go_on = is_out_of_gpu_memory(error) and not objective.has_sharded_model
            if not (can_go_on and (change := _shrink(objective, share.micro_batches))):
                raise
        if change:  # only here are the error's frames gone, and with them the activations
            free_caches()
            objective.changes.append(change)
            share.micro_batches = objective.prepare(share.tokens, share.indices)
        if not must_redo(change is not None):
            return result
        objective.network.model.zero_grad(set_to_none=False)


def report_changes(job: Job, objective: Objective, step: int) -> None:
    """Through rank 0, which alone writes events."""
    if not ranks.anyone(bool(objective.changes))[0]:
        return
    for rank, changes in enumerate(ranks.gather(objective.changes)):
        where = f" on rank {rank}" if ranks.count() > 1 else ""
        for change in changes:
            message = f"at step {step}{where}: redone with {change}"
            job.event("out_of_memory", message, step=step, rank=rank, change=change)
    objective.changes.clear()


def _shrink(objective: Objective, micro_batches: Sequence[MicroBatch]) -> str | None:
    """Say what was changed, if anything is left to change."""
    if divisible := [micro.tokens for micro in micro_batches if len(micro.indices) > 1]:
        objective.limit = dataclasses.replace(objective.limit, tokens=max(divisible) // 2)
        return f"micro-batches of up to {objective.limit.tokens:,} tokens"
    model = objective.network.model
    can_recompute = objective.limit.may_recompute and model.supports_gradient_checkpointing
    if can_recompute and torch.is_grad_enabled() and not model.is_activation_checkpointing:
        objective.network.recompute_activations()
        return "gradient checkpointing"
    return None
