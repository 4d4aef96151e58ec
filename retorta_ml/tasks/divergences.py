"""How far a student is from its teacher, summed over a chunk of positions: only the step knows what to divide by."""

import dataclasses
import math

import torch
from torch import Tensor

from launcher.api import JobError, suggest
from retorta_ml.data.tokenizing import IGNORED
from retorta_ml.models.head import Loss, label_loss
from retorta_ml.tasks import LOSS_BYTES


@dataclasses.dataclass(frozen=True)
class DistillationLoss:
    """A position whose target is IGNORED has no label, and learns from the teacher alone."""

    name: str
    temperature: float
    alpha: float
    shared: int
    """How many outputs both models have. Beyond the tokenizer's size, each pads in its own way."""
    first_parts: Tensor | None = None
    """For each token that the student grew, the teacher's token that it begins with."""
    of_labels: Loss = label_loss
    chooses_among_alike: bool = True
    """Whether the teacher's term has the label choose among the grown tokens that begin alike."""

    def __post_init__(self) -> None:
        if self.name not in LOSS_BYTES:
            raise JobError(f"There is no distillation loss {self.name!r}: {suggest(self.name, LOSS_BYTES)}")

    def student_log_probs(self, logits: Tensor, temperature: float) -> Tensor:
        """Over the teacher's vocabulary: to predict a grown token is to predict its first part next."""
        if self.first_parts is None:
            return _log_probs(logits[:, : self.shared], temperature)
        return self._by_first_part(logits, self.first_parts, temperature)[1]

    def teacher_log_probs(self, logits: Tensor, temperature: float) -> Tensor:
        return _log_probs(logits[:, : self.shared], temperature)

    def mixed(self, logits: Tensor, teacher_logits: Tensor, targets: Tensor, is_compared: Tensor) -> Tensor:
        """`is_compared` is for `FoldedLoss`: here every position is."""
        if self.name == "mse":
            imitation = (logits[:, : self.shared] - teacher_logits[:, : self.shared]).square().mean(-1)
        elif self.first_parts is None or not self.chooses_among_alike:
            imitation = self._divergence(self.student_log_probs(logits, self.temperature), teacher_logits)
        else:
            imitation = self._grown_imitation(logits, teacher_logits, targets, self.first_parts)
        if self.alpha == 1:
            return imitation.sum()
        labels = self.of_labels(logits, targets).sum() + (imitation * (targets == IGNORED)).sum()
        return self.alpha * imitation.sum() + (1 - self.alpha) * labels

    def _grown_imitation(self, logits: Tensor, teacher_logits: Tensor, targets: Tensor, first_parts: Tensor) -> Tensor:
        """The teacher cannot choose among the tokens that begin alike, so the label does, whatever `alpha` is.

        Otherwise the student would write a word's first part, and go on as if it had written all of it.
        """
        of_tokens, of_firsts = self._by_first_part(logits, first_parts, self.temperature)
        labels = targets.clamp_min(0)[:, None]
        firsts = torch.where(labels < self.shared, labels, first_parts[(labels - self.shared).clamp_min(0)])
        among_alike = (of_firsts.gather(1, firsts) - of_tokens.gather(1, labels))[:, 0] * (targets != IGNORED)
        return self._divergence(of_firsts, teacher_logits) + self.temperature**2 * among_alike

    def _by_first_part(self, logits: Tensor, first_parts: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        """The log-probabilities of the student's tokens, and of the teacher's that they begin with."""
        of_tokens = _log_probs(logits[:, : self.shared + len(first_parts)], temperature)
        probs = of_tokens.exp()
        return of_tokens, _log(probs[:, : self.shared].index_add(1, first_parts, probs[:, self.shared :]))

    def _divergence(self, student: Tensor, teacher_logits: Tensor) -> Tensor:
        teacher = self.teacher_log_probs(teacher_logits, self.temperature)
        if self.name == "jsd":
            mixture = torch.logaddexp(student, teacher) - math.log(2)
            divergence = (kl(teacher, mixture) + kl(student, mixture)) / 2
        else:
            divergence = kl(teacher, student) if self.name == "kl" else kl(student, teacher)
        return divergence * self.temperature**2  # keeps the gradient's size as the temperature changes


@dataclasses.dataclass(frozen=True, kw_only=True)
class FoldedLoss(DistillationLoss):
    """Across tokenizers: each model's probabilities are added up by the `shared` units of a `SharedVocabulary`.

    A token's probability is that of its unit, times its own within the unit. The teacher teaches the first. The label
    teaches the second, and all of a position that is not compared.
    """

    student_units: Tensor
    teacher_units: Tensor

    def student_log_probs(self, logits: Tensor, temperature: float) -> Tensor:
        return self._fold(_log_probs(logits, temperature), self.student_units)

    def teacher_log_probs(self, logits: Tensor, temperature: float) -> Tensor:
        return self._fold(_log_probs(logits, temperature), self.teacher_units)

    def mixed(self, logits: Tensor, teacher_logits: Tensor, targets: Tensor, is_compared: Tensor) -> Tensor:
        has_label, labels = targets != IGNORED, targets.clamp_min(0)[:, None]
        of_tokens = _log_probs(logits, self.temperature)
        of_units = self._fold(of_tokens, self.student_units)
        within_unit = (of_units.gather(1, self.student_units[labels]) - of_tokens.gather(1, labels))[:, 0]
        imitation = self._divergence(of_units, teacher_logits)
        surprise = -(of_tokens if self.temperature == 1 else logits.log_softmax(-1)).gather(1, labels)[:, 0]
        mixed = self.alpha * (imitation + self.temperature**2 * within_unit) + (1 - self.alpha) * surprise
        return torch.where(has_label, torch.where(is_compared, mixed, surprise), imitation * is_compared).sum()

    def _fold(self, log_probs: Tensor, units: Tensor) -> Tensor:
        folded = log_probs.new_zeros((len(log_probs), self.shared))
        return _log(folded.scatter_add(1, units.expand(log_probs.shape), log_probs.exp()))


def kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    """Of each row."""
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def _log_probs(logits: Tensor, temperature: float) -> Tensor:
    return (logits if temperature == 1 else logits / temperature).log_softmax(-1)


def _log(probs: Tensor) -> Tensor:
    return probs.clamp_min(torch.finfo(probs.dtype).tiny).log()
