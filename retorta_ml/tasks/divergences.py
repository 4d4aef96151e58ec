"""How far a student is from its teacher, summed over a chunk of positions: only the step knows what to divide by."""

import dataclasses
import math

import torch
from torch import Tensor

from launcher.api import JobError, suggest
from retorta_ml.models.head import Loss, label_loss
from retorta_ml.tasks import LOSS_BYTES


@dataclasses.dataclass(frozen=True)
class DistillationLoss:
    name: str
    temperature: float
    alpha: float
    shared: int
    """How many outputs both models have. Beyond the tokenizer's size, each pads in its own way."""
    first_parts: Tensor | None = None
    """For each token that the student grew, the teacher's token that it begins with."""
    of_labels: Loss = label_loss

    def __post_init__(self) -> None:
        if self.name not in LOSS_BYTES:
            raise JobError(f"There is no distillation loss {self.name!r}: {suggest(self.name, LOSS_BYTES)}")

    def student_log_probs(self, logits: Tensor, temperature: float) -> Tensor:
        """Over the teacher's vocabulary: to predict a grown token is to predict its first part next."""
        if self.first_parts is None:
            return _log_probs(logits[:, : self.shared], temperature)
        probs = _log_probs(logits[:, : self.shared + len(self.first_parts)], temperature).exp()
        folded = probs[:, : self.shared].index_add(1, self.first_parts, probs[:, self.shared :])
        return folded.clamp_min(torch.finfo(folded.dtype).tiny).log()

    def teacher_log_probs(self, logits: Tensor, temperature: float) -> Tensor:
        return _log_probs(logits[:, : self.shared], temperature)

    def mixed(self, logits: Tensor, teacher_logits: Tensor, targets: Tensor) -> Tensor:
        imitation = self.alpha * self._imitation(logits, teacher_logits)
        return imitation if self.alpha == 1 else imitation + (1 - self.alpha) * self.of_labels(logits, targets)

    def _imitation(self, logits: Tensor, teacher_logits: Tensor) -> Tensor:
        if self.name == "mse":
            return (logits[:, : self.shared] - teacher_logits[:, : self.shared]).square().sum() / self.shared
        student = self.student_log_probs(logits, self.temperature)
        teacher = self.teacher_log_probs(teacher_logits, self.temperature)
        if self.name == "jsd":
            mixture = torch.logaddexp(student, teacher) - math.log(2)
            divergence = (kl(teacher, mixture) + kl(student, mixture)) / 2
        else:
            divergence = kl(teacher, student) if self.name == "kl" else kl(student, teacher)
        return divergence * self.temperature**2  # keeps the gradient's size as the temperature changes


def kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum()


def _log_probs(logits: Tensor, temperature: float) -> Tensor:
    return (logits if temperature == 1 else logits / temperature).log_softmax(-1)
