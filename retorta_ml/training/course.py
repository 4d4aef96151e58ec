"""What a model is trained on: its data as tokens, and its objective. Both follow the tokenizer as it grows."""

import torch

from launcher.api import Job
from retorta_ml.data.encoding import IGNORED, Encoder
from retorta_ml.data.splits import Splits
from retorta_ml.data.stage import tokenize_data
from retorta_ml.data.token_cache import Tokens
from retorta_ml.distributed import ranks
from retorta_ml.distributed.sharding import is_sharded
from retorta_ml.models.embeddings import row_count
from retorta_ml.models.loading import Model
from retorta_ml.tokenizer.refit import Refit
from retorta_ml.training.batches import MicroBatchLimit, indices_of_step
from retorta_ml.training.losses import Distillation
from retorta_ml.training.objective import Objective, Share
from retorta_ml.training.teacher import Teacher


class Course:
    encoder: Encoder
    data: dict[str, Tokens]
    objective: Objective

    def __init__(
        self, job: Job, model: Model, splits: Splits, limit: MicroBatchLimit, refit: Refit, teacher: Model | None = None
    ) -> None:
        self.job, self.model, self.splits, self.refit = job, model, splits, refit
        self.objective, self._teacher = Objective(model.network, limit), teacher
        self._follow_tokenizer()
        # Grown tokens could make room for an example that was dropped, and that would shift the data's order.
        self.splits = splits.without_training_examples(self.data["train"].dropped)

    def prepare(self, step: int) -> Share:
        return self.objective.share(self.data["train"], self._indices(step))

    def resume_at(self, step: int) -> None:
        if self.refit.catch_up(step):
            self._follow_tokenizer()
        self._match_first_rank()

    def grow_after(self, step: int) -> bool:
        """Let the refit hold a round if one is due. Tell if the tokens changed."""
        if has_grown := self.refit.after_step(step, lambda: self._recent_texts(step)):
            self._follow_tokenizer()
            self._match_first_rank()
        return has_grown

    def _match_first_rank(self) -> None:
        """New rows are means, which another kind of GPU or number of threads may round differently."""
        ranks.copy_from_first([parameter for parameter in self.model.trainable().values() if not is_sharded(parameter)])
        if self.model.new_rows:
            self.model.new_rows.write_to_tables()

    def _indices(self, step: int) -> list[int]:
        config = self.job.config
        return indices_of_step(step, len(self.data["train"]), config.train.batch_size, config.seed)

    def _recent_texts(self, step: int) -> list[str]:
        config = self.job.config
        steps = -(-min(config.refit.every_samples or 0, config.refit.corpus_cap) // config.train.batch_size)
        examples = [
            self.data["train"][i] for past in range(step, max(step - steps, 0), -1) for i in self._indices(past)
        ]
        rows = [example.inputs for example in examples]
        if self.model.network.family == "seq2seq":
            rows += [example.targets[example.targets != IGNORED] for example in examples]
        return list(self.model.tokenizer.backend_tokenizer.decode_batch([row.tolist() for row in rows]))

    def _follow_tokenizer(self) -> None:
        model, teacher, alignment = self.model, self._teacher, self.refit.alignment
        room = (alignment.widths, teacher.files.max_positions) if teacher and alignment else (None, None)
        self.encoder = Encoder(
            model.tokenizer, model.network.family, self.job.config.data.max_length, model.labels, *room
        )
        with ranks.in_order(min(ranks.own(), 1), 2):  # the others find rank 0's tokens in the cache
            self.data = tokenize_data(self.job, self.splits, self.encoder)
        if teacher is None:
            return
        shared = len(model.labels or ()) or min(
            len(teacher.tokenizer), row_count(teacher.network), row_count(model.network)
        )
        first_parts = torch.tensor(alignment.first_parts, device=self.job.device) if alignment else None
        settings = self.job.settings
        distillation = Distillation(settings.loss, settings.temperature, settings.alpha, shared, first_parts)
        self.objective.teacher, self.objective.distillation = Teacher(teacher.network, alignment), distillation
