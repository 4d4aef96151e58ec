"""Training a student to predict as a frozen teacher does."""

import copy
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from retorta_ml.context import Reporter
from retorta_ml.data.examples import Example
from retorta_ml.data.splits import Splits
from retorta_ml.data.tokenizing import Encoded, Encoder
from retorta_ml.generation.answering import Answerer
from retorta_ml.generation.choosing import Decoding
from retorta_ml.models.batch import Batch
from retorta_ml.models.head import ChunkedLoss, Head, label_loss
from retorta_ml.models.loading import UNTRAINED_FROM, Model
from retorta_ml.tasks import DISTILLATION_FIGURES, LOSS_BYTES
from retorta_ml.tasks.divergences import DistillationLoss, kl
from retorta_ml.tasks.supervised import TokenTask
from retorta_ml.tasks.teacher import Alignment, Teacher, TeacherInput
from retorta_ml.tasks.weighting import weighted


@dataclasses.dataclass(frozen=True)
class TaughtBatch:
    student: Batch
    teacher: TeacherInput


class Distillation(TokenTask):
    """`alpha` is the teacher's share of the loss. `cache_bytes` bounds the caches of all teachers together."""

    keeps_old_tokens = True

    def __init__(
        self,
        student: Model,
        teacher: Model,
        splits: Splits,
        *,
        loss: str = "kl",
        temperature: float = 2.0,
        alpha: float = 0.5,
        cache_bytes: int = 0,
    ) -> None:
        super().__init__(student, splits)
        self.figures = {**self.figures, **DISTILLATION_FIGURES}
        self.teacher_model, self.teacher, self.cache_bytes = teacher, Teacher(teacher.network), cache_bytes
        self.frozen = [teacher.network]
        self.divergence = DistillationLoss(loss, temperature, alpha, shared=0)
        self.loss_bytes = LOSS_BYTES[loss]
        self._parts: list[list[int]] = []
        self.note_growth(_spell_further_tokens(teacher.tokenizer, student.tokenizer))  # from an earlier run's refit

    def answers(self, examples: Sequence[Example], decoding: Decoding) -> dict[str, list[str | None]]:
        """The teacher reads the student's prompts, as it did in training."""
        speaker = dataclasses.replace(self.model, files=self.teacher_model.files, network=self.teacher.network)
        answerer, prompts = Answerer(speaker, self.encoder.max_length, decoding), []
        for row, example in enumerate(examples):
            tokens = np.array(self.encoder.encode_prompt(example)[0], np.int32)
            prompts.append(answerer.prompt_of_tokens(row, self.teacher.view(Encoded(tokens, tokens)).inputs.tolist()))
        return super().answers(examples, decoding) | {"teacher_answer": answerer.texts(prompts)}

    def weigh_classes(self, weights: Sequence[float]) -> None:
        """In the labels' share of the loss."""
        of_labels = weighted(label_loss, weights, self.network.device)
        self.divergence = dataclasses.replace(self.divergence, of_labels=of_labels)

    def before_refit(self, reporter: Reporter) -> None:
        """Give the student the tokens that an earlier refit has added to the teacher."""
        student, old = self.model, self.model.tokenizer
        if parts := _spell_further_tokens(old, self.teacher_model.tokenizer):
            vars(self.network.module.config).setdefault(UNTRAINED_FROM, len(old))
            self.network.add_tokens(len(old), parts)
            student.tokenizer = copy.deepcopy(self.teacher_model.tokenizer)
            student.tokenizer.chat_template, student.tokenizer.eos_token = old.chat_template, old.eos_token
            self.note_growth([])
            message = f"the student takes the teacher's {len(parts):,} added tokens"
            reporter.event("tokenizer_adopted", message, tokens=len(parts))

    def obstacle_to_growth(self) -> str | None:
        if self.network.family != "causal":
            return "only a causal student's new tokens align with the teacher's old ones"
        if self.divergence.name == "mse":
            return "job.loss=mse compares logits, which new tokens do not have in the teacher"
        return None

    def note_growth(self, parts: list[list[int]]) -> None:
        known = len(self.teacher_model.tokenizer)
        self._parts += [
            [p for old in run for p in ([old] if old < known else self._parts[old - known])] for run in parts
        ]
        alignment = self.teacher.alignment = Alignment(known, self._parts) if self._parts else None
        self.divergence = dataclasses.replace(
            self.divergence,
            shared=len(self.model.labels or ()) or min(known, self.teacher.network.rows, self.network.rows),
            first_parts=torch.tensor(alignment.first_parts, device=self.network.device) if alignment else None,
        )

    def collate(self, examples: Sequence[Encoded]) -> TaughtBatch:
        examples = sorted(examples, key=lambda example: not self.teacher.has_cached(example))
        return TaughtBatch(self.network.collate(examples), self.teacher.collate(examples))

    def loss(self, batch: TaughtBatch) -> ChunkedLoss:
        # The teacher goes first, so that its activations are gone before the student's are kept.
        taught, features = self.teacher.features(batch.teacher), self.network.features(batch.student)
        teachers_head, targets = self.teacher.network.head, batch.student.targets
        project, loss = teachers_head.projection(), functools.partial(_mixed_loss, self.divergence, teachers_head)
        return ChunkedLoss(self.network.head, features, loss, lambda rows: (project(taught[rows]), targets[rows]))

    def measure(self, batch: TaughtBatch) -> dict[str, Any]:
        taught, features = self.teacher.features(batch.teacher), self.network.features(batch.student)
        teachers_head = self.teacher.network.head
        project = teachers_head.projection()

        def compare(logits: Tensor, rows: slice) -> dict[str, Tensor]:
            own = self.divergence.student_log_probs(logits, 1)
            theirs = self.divergence.teacher_log_probs(teachers_head.finish(project(taught[rows])), 1)
            return {"kl": kl(theirs, own), "agreement": (own.argmax(-1) == theirs.argmax(-1)).sum()}

        return self._measure(batch.student, features, compare)

    def _make_encoder(self, max_length: int) -> Encoder:
        if not (alignment := self.teacher.alignment):
            return super()._make_encoder(max_length)
        room = alignment.widths, self.teacher_model.files.max_positions
        return Encoder(self.model.tokenizer, self.network.family, max_length, self.model.labels, *room)


def _mixed_loss(loss: DistillationLoss, teacher: Head, logits: Tensor, taught: Tensor, targets: Tensor) -> Tensor:
    return loss.mixed(logits, teacher.finish(taught), targets)


def _spell_further_tokens(smaller: Any, larger: Any) -> list[list[int]]:
    """For each token that only the larger tokenizer has, how the smaller one spells it."""
    tokens = (larger.convert_ids_to_tokens(token) for token in range(len(smaller), len(larger)))
    return [[piece.id for piece in smaller.backend_tokenizer.model.tokenize(token)] or [0] for token in tokens]
