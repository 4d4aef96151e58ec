"""Training a student to predict as a frozen teacher does."""

import copy
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from retorta_ml.context import Reporter
from retorta_ml.data.examples import Example
from retorta_ml.data.splits import Splits
from retorta_ml.data.tokenizing import IGNORED, Encoded, Encoder
from retorta_ml.distributed import ranks
from retorta_ml.generation.answering import Answerer
from retorta_ml.generation.choosing import Decoding
from retorta_ml.models.batch import Batch, to_device
from retorta_ml.models.head import ChunkedLoss, Head, label_loss
from retorta_ml.models.loading import UNTRAINED_FROM, Model
from retorta_ml.tasks import DISTILLATION_FIGURES, FOLDING_BYTES, LOSS_BYTES
from retorta_ml.tasks.byte_alignment import UNMATCHED
from retorta_ml.tasks.divergences import DistillationLoss, FoldedLoss, kl
from retorta_ml.tasks.on_policy import Unlabelled, is_on_policy, sample_answers
from retorta_ml.tasks.own_reading import OwnReading
from retorta_ml.tasks.supervised import TokenTask
from retorta_ml.tasks.teacher import Alignment, Teacher, TeacherInput
from retorta_ml.tasks.weighting import weighted

_EXAMPLES_FOR_SHARE, _WORRYING_SHARE = 200, 0.3
_LR_OF_SMALL, _SMALL_PARAMETERS = 1e-4, 200e6


@dataclasses.dataclass(frozen=True)
class TaughtBatch:
    student: Batch
    teacher: TeacherInput
    labels: Tensor
    """The student's targets, but IGNORED where an example is unlabelled."""


class Distillation(TokenTask):
    """`alpha` is the teacher's share of the loss, and `on_policy` that of the steps in which the student answers.

    `cache_bytes` bounds the caches of all teachers together.
    """

    total_steps = 0
    """Set by `train`."""

    def __init__(
        self,
        student: Model,
        teacher: Model,
        splits: Splits,
        *,
        loss: str = "kl",
        temperature: float = 1.0,
        alpha: float = 1.0,
        on_policy: float = 0.0,
        cache_bytes: int = 0,
    ) -> None:
        super().__init__(student, splits)
        self.figures = {**self.figures, **DISTILLATION_FIGURES}
        self.teacher_model, self.teacher, self.cache_bytes = teacher, Teacher(teacher.network), cache_bytes
        self.frozen, self.on_policy = [teacher.network], 0.0 if student.labels else on_policy
        self.divergence = DistillationLoss(loss, temperature, alpha, shared=len(student.labels or ()))
        self.shares_tokens = _reads_alike(student, teacher, splits) or (loss == "mse" and not student.labels)
        """Whether the teacher reads the student's tokens, and not a rendering of its own."""
        self.keeps_old_tokens = self.shares_tokens
        self.loss_bytes = LOSS_BYTES[loss] + FOLDING_BYTES * (not self.shares_tokens)
        self.default_lr = default_lr(student, splits) or self.default_lr
        self._parts: list[list[int]] = []
        if self.shares_tokens:  # the student may have more, from an earlier run's refit
            self.note_growth(_spell_further_tokens(teacher.tokenizer, student.tokenizer))

    def tokenize(self, max_length: int, cache_dir: Path, reporter: Reporter) -> None:
        super().tokenize(max_length, cache_dir, reporter)
        if self.shares_tokens:
            return
        with ranks.in_order(min(ranks.own(), 1), 2):  # the others find rank 0's tokens in the cache
            reading = OwnReading(self.teacher_model, self.model, self.splits, self.data, self.encoder, cache_dir)
        self.teacher.reading = reading
        if shared := reading.vocabulary:
            plain, device = self.divergence, self.network.device
            self.divergence = FoldedLoss(
                *(plain.name, plain.temperature, plain.alpha, shared.size),
                student_units=torch.tensor(shared.student_units, device=device),
                teacher_units=torch.tensor(shared.teacher_units, device=device),
            )
            self._report_alignment(reading, reporter)

    def batch(self, step: int, examples: list[Encoded]) -> Sequence[Encoded]:
        if is_on_policy(step, self.total_steps, self.on_policy):
            return sample_answers(self.model, examples, self.data["train"].counts.longest)
        return list(map(self._without_guessed_class, examples)) if self.model.labels else examples

    def answers(self, examples: Sequence[Example], decoding: Decoding) -> dict[str, list[str | None]]:
        answerer = Answerer(self.teacher_model, self.encoder.max_length, decoding)
        prompts = [answerer.prompt(row, example) for row, example in enumerate(examples)]
        return super().answers(examples, decoding) | {"teacher_answer": answerer.texts(prompts)}

    def weigh_classes(self, weights: Sequence[float]) -> None:
        """In the labels' share of the loss."""
        of_labels = weighted(label_loss, weights, self.network.device)
        self.divergence = dataclasses.replace(self.divergence, of_labels=of_labels)

    def before_refit(self, reporter: Reporter) -> None:
        """Give the student the tokens that an earlier refit has added to the teacher."""
        student, old = self.model, self.model.tokenizer
        if self.shares_tokens and (parts := _spell_further_tokens(old, self.teacher_model.tokenizer)):
            vars(self.network.module.config).setdefault(UNTRAINED_FROM, len(old))
            self.network.add_tokens(len(old), parts)
            student.tokenizer = copy.deepcopy(self.teacher_model.tokenizer)
            student.tokenizer.chat_template, student.tokenizer.eos_token = old.chat_template, old.eos_token
            self.note_growth([])
            message = f"the student takes the teacher's {len(parts):,} added tokens"
            reporter.event("tokenizer_adopted", message, tokens=len(parts))

    def obstacle_to_growth(self) -> str | None:
        if not self.shares_tokens:
            return None
        if self.network.family != "causal":
            return "only a causal student's new tokens align with the teacher's old ones"
        if self.divergence.name == "mse":
            return "job.loss=mse compares logits, which new tokens do not have in the teacher"
        return None

    def note_growth(self, parts: list[list[int]]) -> None:
        if not self.shares_tokens:
            return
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
        labels = [[IGNORED] * e.target_count if isinstance(e, Unlabelled) else e.answer() for e in examples]
        joined = to_device(torch.from_numpy(np.concatenate(labels, dtype=np.int64)), self.network.device)
        return TaughtBatch(self.network.collate(examples), self.teacher.collate(examples), joined)

    def loss(self, batch: TaughtBatch) -> ChunkedLoss:
        head, labels, is_compared = self.network.head, batch.labels, batch.teacher.is_compared
        if not self.divergence.alpha and not any(isinstance(e, Unlabelled) for e in batch.student.examples):
            features = self.network.features(batch.student)
            return ChunkedLoss(head, features, self.divergence.of_labels, lambda rows: (labels[rows],))
        # The teacher goes first, so that its activations are gone before the student's are kept.
        taught, features = self.teacher.features(batch.teacher), self.network.features(batch.student)
        teachers_head = self.teacher.network.head
        project, loss = teachers_head.projection(), functools.partial(_mixed_loss, self.divergence, teachers_head)
        return ChunkedLoss(head, features, loss, lambda rows: (project(taught[rows]), labels[rows], is_compared[rows]))

    def measure(self, batch: TaughtBatch) -> dict[str, Any]:
        taught, features = self.teacher.features(batch.teacher), self.network.features(batch.student)
        teachers_head = self.teacher.network.head
        project = teachers_head.projection()

        def compare(logits: Tensor, rows: slice) -> dict[str, Tensor]:
            own, is_compared = self.divergence.student_log_probs(logits, 1), batch.teacher.is_compared[rows]
            theirs = self.divergence.teacher_log_probs(teachers_head.finish(project(taught[rows])), 1)
            each = {"kl": kl(theirs, own), "agreement": own.argmax(-1) == theirs.argmax(-1), "compared": is_compared}
            return {name: (values * is_compared).sum() for name, values in each.items()}

        return self._measure(batch.student, features, compare)

    def summarize(self, sums: Mapping[str, Tensor], count: int) -> dict[str, float]:
        compared = max(float(sums["compared"]), 1)
        return super().summarize(sums, count) | {name: float(sums[name]) / compared for name in DISTILLATION_FIGURES}

    def _without_guessed_class(self, example: Encoded) -> Encoded:
        if not example.address or example.address[1] < self.splits.train_count - self.splits.taught_count:
            return example
        unlabelled = Unlabelled(example.inputs, example.targets)
        unlabelled.address = example.address
        return unlabelled

    def _report_alignment(self, reading: OwnReading, reporter: Reporter) -> None:
        tokens = self.data["train"]
        indices = range(0, len(tokens), max(len(tokens) // _EXAMPLES_FOR_SHARE, 1))
        share = float(np.mean(np.concatenate([reading.read(tokens[index])[1] for index in indices]) != UNMATCHED))
        message = f"the teacher reads its own tokens, which agree with the student's at {share:.0%} of the targets"
        reporter.event("alignment", message, share=share)
        if share < _WORRYING_SHARE:
            reporter.warn(
                f"The two tokenizers agree at only {share:.0%} of the targets, and the rest learns from the text "
                "alone: choose a student of the teacher's family, or give the teacher prompts with data.unlabeled."
            )

    def _make_encoder(self, max_length: int) -> Encoder:
        if not (alignment := self.teacher.alignment):
            return super()._make_encoder(max_length)
        room = alignment.widths, self.teacher_model.files.max_positions
        return Encoder(
            self.model.tokenizer, self.network.family, max_length, self.model.labels, *room, long=self.splits.long
        )


def default_lr(student: Model, splits: Splits) -> float | None:
    """Where a teacher's answers call for another than fine-tuning's. It was measured only on small models."""
    is_small = not student.adapter and student.network.size() < _SMALL_PARAMETERS
    return _LR_OF_SMALL if is_small and student.network.family != "seq2seq" and splits and splits.taught_count else None


def _mixed_loss(loss: DistillationLoss, teacher: Head, logits: Tensor, taught: Tensor, *more: Tensor) -> Tensor:
    return loss.mixed(logits, teacher.finish(taught), *more)


def _reads_alike(student: Model, teacher: Model, splits: Splits) -> bool:
    """Whether the student's tokens of an example are the teacher's too, but for those that a refit has added."""
    ours, theirs, family = student.tokenizer.get_vocab(), teacher.tokenizer.get_vocab(), student.network.family
    is_known = ours.items() <= theirs.items() or (family == "causal" and theirs.items() <= ours.items())
    has_other_template = family == "causal" and student.tokenizer.chat_template != teacher.tokenizer.chat_template
    is_known = is_known and (ours == theirs or hasattr(student.tokenizer, "backend_tokenizer"))
    return family == teacher.network.family and is_known and not (has_other_template and splits.shape != "text")


def _spell_further_tokens(smaller: Any, larger: Any) -> list[list[int]]:
    """For each token that only the larger tokenizer has, how the smaller one spells it."""
    tokens = (larger.convert_ids_to_tokens(token) for token in range(len(smaller), len(larger)))
    return [[piece.id for piece in smaller.backend_tokenizer.model.tokenize(token)] or [0] for token in tokens]
