"""What a step minimises: the loss on the labels, mixed with a teacher's if there is one."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from jobs.data.token_cache import Tokens
from jobs.models.batch import Batch
from jobs.models.network import Network
from jobs.parallel import ranks
from jobs.training.batches import MicroBatchLimit, cut, deal, size_of
from jobs.training.losses import Distillation, label_loss
from jobs.training.teacher import Teacher, TeacherInput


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

    def backward(self, micro_batches: Sequence[MicroBatch], loss_scale: Tensor, targets: int | None = None) -> Tensor:
        """Add the gradient of the step's loss, times `loss_scale`, and return the loss.

        The loss is the mean over all the step's targets, so it is the same however the step is cut. Where
        other ranks have some of its `targets`, their losses and gradients add up to the step's.
        """
        self.network.expect_gradients()
        targets = targets or sum(len(micro.batch.targets) for micro in micro_batches)
        sums = [self._backward_sum(micro, loss_scale.double() / targets) for micro in micro_batches]
        return torch.stack(sums).sum() / targets if sums else torch.zeros((), device=self.network.device)

    def _backward_sum(self, micro: MicroBatch, factor: Tensor) -> Tensor:
        teacher, distillation, targets = self.teacher, self.distillation, micro.batch.targets
        # The teacher goes first, so that its activations are gone before the student's are kept.
        taught = teacher.features(micro.teacher_input) if teacher and micro.teacher_input else None

        def loss_of(logits: Tensor, rows: slice) -> Tensor:
            if teacher and distillation and taught is not None:
                return distillation.mixed_loss(logits, teacher.network.head.logits(taught[rows]), targets[rows])
            return label_loss(logits, targets[rows])

        return self.network.head.backward(self.network.features(micro.batch), loss_of, factor)
