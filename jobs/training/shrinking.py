"""Going on after the GPU runs out of memory, with the same examples in smaller micro-batches."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from jobs.memory.readings import free_caches
from jobs.parallel import ranks
from jobs.training.objective import MicroBatch, Objective, Share
from launcher.api import Job

T = TypeVar("T")


def in_smaller_pieces(objective: Objective, share: Share, work: Callable[[Sequence[MicroBatch]], T]) -> T:
    """Do `work`, from its start again whenever memory runs out. The objective keeps the limit that did it.

    Ranks with whole models do not talk during a pass, so the others only notice that this one is late.
    """
    while True:
        try:
            return work(share.micro_batches)
        except torch.OutOfMemoryError:
            # The others are inside this pass too, waiting for this rank's weights.
            if objective.has_sharded_model or not (change := _shrink(objective, share.micro_batches)):
                raise
        # Only here are the error's frames gone, and with them the activations.
        objective.network.model.zero_grad()
        free_caches()
        objective.changes.append(change)
        share.micro_batches = objective.prepare(share.tokens, share.indices)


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
