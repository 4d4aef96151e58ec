"""What a step minimises: the loss on the labels, mixed with a teacher's if there is one."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from retorta_ml.data.token_cache import Tokens
from retorta_ml.distributed import ranks
from retorta_ml.models.batch import Batch
from retorta_ml.models.head import Head
from retorta_ml.models.network import Network
from retorta_ml.training.batches import MicroBatchLimit, cut, deal, size_of
from retorta_ml.training.losses import Distillation, label_loss
from retorta_ml.training.teacher import Teacher, TeacherInput


@dataclasses.dataclass(frozen=True)
class MicroBatch:
    batch: Batch
    teacher_input: TeacherInput | None
    tokens: int
    indices: Sequence[int] = ()


@dataclasses.dataclass
class Share:
    """This rank's part of some examples, which may be none of them."""

    tokens: Tokens
    indices: Sequence[int]
    micro_batches: list[MicroBatch]
    all_tokens: int
    all_targets: int


@dataclasses.dataclass
class Objective:
    network: Network
    limit: MicroBatchLimit
    teacher: Teacher | None = None
    distillation: Distillation | None = None
    changes: list[str] = dataclasses.field(default_factory=list)
    """What running out of memory has changed on this rank, until it is reported."""
    compiles: bool = False
    """Whether `backward` runs the layers and the loss compiled."""

    @property
    def has_sharded_model(self) -> bool:
        return self.network.is_sharded or bool(self.teacher and self.teacher.network.is_sharded)

    def share(self, tokens: Tokens, indices: Sequence[int], *, alone: bool = False) -> Share:
        """Every rank deals the examples in the same way, so they need not talk. `alone`, this one takes all."""
        examples = [tokens[index] for index in indices]
        sizes = [size_of(example, self.network.family) for example in examples]
        own = indices if alone else [indices[member] for member in deal(sizes, ranks.count())[ranks.own()]]
        targets = sum(example.target_count for example in examples)
        return Share(tokens, own, self.prepare(tokens, own), sum(sizes), targets)

    def prepare(self, tokens: Tokens, indices: Sequence[int]) -> list[MicroBatch]:
        """All of a step's work on the host, so that it can be done while the device is busy."""
        sizes = [size_of(tokens[index], self.network.family) for index in indices]
        cached = self.teacher.cached_count(tokens) if self.teacher else 0
        micro_batches = []
        for group in cut(sizes, self.limit, packed=self.network.packs):
            chosen = sorted((indices[member] for member in group), key=lambda index: index >= cached)
            batch = self.network.collate([tokens[index] for index in chosen])
            teacher_input = self.teacher.prepare(tokens, chosen) if self.teacher else None
            micro_batches.append(MicroBatch(batch, teacher_input, sum(sizes[member] for member in group), chosen))
        return micro_batches

    def backward(
        self,
        micro_batches: Sequence[MicroBatch],
        loss_scale: Tensor,
        targets: int | None = None,
        last_roots: Callable[[], list[Tensor]] = list,
    ) -> Tensor:
        """Add the gradient of the step's loss, times `loss_scale`, and return the loss.

        The loss is the mean over all the step's targets, so it is the same however the step is cut. Where
        other ranks have some of its `targets`, their losses and gradients add up to the step's. `last_roots`
        is called just before the last backward pass, which then also starts from what it returns.
        """
        targets = targets or sum(len(micro.batch.targets) for micro in micro_batches)
        factor = loss_scale.to(torch.promote_types(self.network.dtype, torch.float32)) / targets
        networks = [self.network, self.teacher.network] if self.teacher else [self.network]
        with contextlib.ExitStack() as stack:
            for network in networks if self.compiles else ():
                stack.enter_context(network.compiled())
            sums = [
                self._backward_sum(micro, factor, last_roots if number == len(micro_batches) else list)
                for number, micro in enumerate(micro_batches, 1)
            ]
        return torch.stack(sums).sum() / targets if sums else torch.zeros((), device=self.network.device)

    def _backward_sum(self, micro: MicroBatch, factor: Tensor, more_roots: Callable[[], list[Tensor]]) -> Tensor:
        # The teacher goes first, so that its activations are gone before the student's are kept.
        taught = self.teacher.features(micro.teacher_input) if self.teacher and micro.teacher_input else None
        features = self.network.features(micro.batch)
        loss, feature_grad = self._through_head(features, micro.batch.targets, taught, factor)
        roots = more_roots()
        torch.autograd.backward([features, *roots], [feature_grad, *map(torch.ones_like, roots)])
        return loss

    def _through_head(
        self, features: Tensor, targets: Tensor, taught: Tensor | None, factor: Tensor
    ) -> tuple[Tensor, Tensor]:
        head = self.network.head
        if self.teacher is None or self.distillation is None or taught is None:
            return head.backward(features, label_loss, lambda rows: (targets[rows],), factor, compiles=self.compiles)
        teachers_head = self.teacher.network.head
        project, loss = teachers_head.projection(), functools.partial(_mixed_loss, self.distillation, teachers_head)
        return head.backward(
            features, loss, lambda rows: (project(taught[rows]), targets[rows]), factor, compiles=self.compiles
        )


def _mixed_loss(distillation: Distillation, teacher: Head, logits: Tensor, taught: Tensor, targets: Tensor) -> Tensor:
    return distillation.mixed_loss(logits, teacher.finish(taught), targets)
