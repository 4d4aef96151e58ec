"""The refit stage: rounds of growth, each decided once, by rank 0, and replayed by every rank and later attempt."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable

from launcher.api import Job
from retorta_ml.data.splits import Splits
from retorta_ml.distributed import ranks
from retorta_ml.models import embeddings
from retorta_ml.models.loading import Model
from retorta_ml.tokenizer.adoption import adopt, parts_in
from retorta_ml.tokenizer.alignment import Alignment
from retorta_ml.tokenizer.decision import Decider, Decision, texts_of
from retorta_ml.training.batches import MicroBatchLimit
from retorta_ml.training.cadence import plan_cadence
from retorta_ml.vocabulary import Growth, bounded_corpus, count_unknown, install

_UNTRAINED_FROM = "first_untrained_token"
_LEAST_TOKENS_IN_A_ROUND = 100  # each round tokenises the data again, so there are not to be hundreds


class Refit:
    """Made before training, which is the first round. Later ones come every `refit.every_samples` examples."""

    def __init__(
        self, job: Job, model: Model, splits: Splits, limit: MicroBatchLimit, teacher: Model | None = None
    ) -> None:
        self._job, self._model, self._settings = job, model, job.config.refit
        self._decider = Decider(job, model, splits, limit, has_teacher=teacher is not None)
        self._obstacle = _obstacle(job, model, teacher)
        self._parts: list[list[int]] = []
        own_size = len(model.tokenizer)
        if teacher and (count := adopt(model, teacher)):
            job.event("tokenizer_adopted", f"the student takes the teacher's {count:,} added tokens", tokens=count)
        self._start_size = len(model.tokenizer)
        self._base_size = min(len(teacher.tokenizer), self._start_size) if teacher else self._start_size
        if teacher:  # the student may have grown in an earlier run
            self._parts = parts_in(teacher.tokenizer, model.tokenizer)

        train, every = job.config.train, self._settings.every_samples
        total_steps = plan_cadence(train, splits.train_count).total_steps
        self._steps: list[int] = []
        if every and not self._obstacle:
            marks = range(every, (total_steps - 1) * train.batch_size + 1, every)
            self._steps = sorted({-(-mark // train.batch_size) for mark in marks})
            del self._steps[max(self._settings.new_tokens // _LEAST_TOKENS_IN_A_ROUND - 1, 1) :]

        first = self._round(0, lambda: texts_of(splits.sample))
        if first.harms:
            self._obstacle = "growth made this model worse before training"
        elif self._steps:  # now, so that the optimizer's state never has to change shape
            embeddings.reserve(model.network, len(model.tokenizer), self._start_size + self._settings.new_tokens)
        self._untrained_from = untrained_from = vars(model.network.model.config).pop(_UNTRAINED_FROM, own_size)
        if len(model.tokenizer) > untrained_from or self.has_later_rounds:
            model.base_is_altered = True
            model.new_rows = embeddings.NewRows(model.network, untrained_from, alone=model.adapter is not None)
        self._warn_of_unknown(splits)

    @property
    def alignment(self) -> Alignment | None:
        return Alignment(self._base_size, self._parts) if self._parts else None

    @property
    def has_later_rounds(self) -> bool:
        return bool(self._steps) and not self._obstacle

    def note_untrained_rows(self) -> None:
        """In the config of a model that is saved untrained, for the job that will train it."""
        if self._model.new_rows:
            setattr(self._model.network.model.config, _UNTRAINED_FROM, self._untrained_from)

    def catch_up(self, step: int) -> bool:
        """Take on the tokens of the rounds before a checkpoint, which has their rows. Tell if there were any."""
        decisions = ranks.from_first(lambda: [self._recall(at) for at in self._steps if at < step])
        growths = [decision.growth for decision in decisions if decision]
        for growth in filter(None, growths):
            self._install(growth)
        return any(growths)

    def after_step(self, step: int, recent_texts: Callable[[], Iterable[str]]) -> bool:
        """Hold a round if one is due. Tell if the tokenizer changed."""
        return step in self._steps and self._round(step, recent_texts).growth is not None

    def _decide(self, step: int, texts: Callable[[], Iterable[str]]) -> Decision:
        if not (decision := self._recall(step)):
            left = self._start_size + self._settings.new_tokens - len(self._model.tokenizer)
            share = left // (1 + sum(at > step for at in self._steps))
            if self._obstacle or not share:
                reason = self._obstacle or "refit.new_tokens are all in use"
                decision = Decision(reason, details={"memory": dataclasses.asdict(self._job.memory())})
            else:
                decision = self._decider.decide(texts(), share, is_first=step == 0)
            self._job.remember(f"refit-{step}", dataclasses.asdict(decision))
        return decision

    def _round(self, step: int, texts: Callable[[], Iterable[str]]) -> Decision:
        decision = ranks.from_first(lambda: self._decide(step, texts))
        size, network = len(self._model.tokenizer), self._model.network
        if growth := decision.growth:
            self._install(growth)
            embeddings.reserve(network, size, size + len(growth.parts))
            embeddings.start_as_mean_of_parts(network, size, growth.parts)
            if self._model.new_rows:
                self._model.new_rows.read_from_tables(size)
        self._job.event(
            "refit_done" if growth else "refit_skipped",
            f"after step {step}: {decision.reason}" if step else decision.reason,
            step=step,
            reason=decision.reason,
            vocabulary_before=size,
            vocabulary_after=len(self._model.tokenizer),
            mended=growth.mended if growth else 0,
            **{"tokens_saved": 0.0} | decision.details,
        )
        return decision

    def _recall(self, step: int) -> Decision | None:
        if not (stored := self._job.recall(f"refit-{step}")):
            return None
        return Decision(**stored | {"growth": stored["growth"] and Growth(**stored["growth"])})

    def _install(self, growth: Growth) -> None:
        def in_base_tokens(token: int) -> list[int]:
            return [token] if token < self._base_size else self._parts[token - self._base_size]

        self._parts += [[part for token in run for part in in_base_tokens(token)] for run in growth.parts]
        self._model.tokenizer = install(self._model.tokenizer, growth)

    def _warn_of_unknown(self, splits: Splits) -> None:
        texts = bounded_corpus(itertools.chain(texts_of(splits.sample), texts_of(splits.valid)), 500)
        if count := count_unknown(self._model.tokenizer.backend_tokenizer, texts):
            message = (
                f"The tokenizer cannot write {count:,} pieces of {len(texts):,} sampled texts, so the model will "
                "neither read nor produce them: the refit mends those of the training split, or of a teacher's."
            )
            self._job.warn(message, unknown=count)


def _obstacle(job: Job, model: Model, teacher: Model | None) -> str | None:
    if job.config.refit.mode == "never":
        return "refit.mode=never"
    if teacher and model.network.family != "causal":
        return "only a causal student's new tokens align with the teacher's old ones"
    if teacher and job.settings.loss == "mse":
        return "job.loss=mse compares logits, which new tokens do not have in the teacher"
    return None
