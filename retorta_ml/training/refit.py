"""The refit: rounds of growth, each decided once, by rank 0, and replayed by every rank and later attempt."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence

from launcher.api import Config
from retorta_ml.context import Allocation, Reporter
from retorta_ml.data.token_cache import tokenize
from retorta_ml.data.tokenizing import Encoder
from retorta_ml.distributed import ranks
from retorta_ml.memory.micro_batches import MicroBatchLimit
from retorta_ml.models.loading import UNTRAINED_FROM
from retorta_ml.models.new_rows import NewRows
from retorta_ml.tasks.supervised import TokenTask
from retorta_ml.training.refit_decision import Decider, Decision, texts_of
from retorta_ml.training.schedule import indices_of_step, plan_schedule
from retorta_ml.vocabulary import Growth, bounded_corpus, count_unknown, install

_LEAST_TOKENS_IN_A_ROUND = 100  # each round tokenises the data again, so there are not to be hundreds


class Refit:
    """The first round comes before training, and later ones every `refit.every_samples` examples."""

    def __init__(
        self, task: TokenTask, limit: MicroBatchLimit, config: Config, allocation: Allocation, reporter: Reporter
    ) -> None:
        self._task, self._model, self._config, self._settings = task, task.model, config, config.refit
        self._allocation, self._reporter = allocation, reporter
        self._decider = Decider(task, limit, config, allocation, reporter)
        self._obstacle = "refit.mode=never" if config.refit.mode == "never" else task.obstacle_to_growth()
        if not hasattr(task.model.tokenizer, "backend_tokenizer"):
            self._obstacle = self._obstacle or "this tokenizer has no tokenizer.json, which is what grows"
        self._start_size = len(task.model.tokenizer)
        self._steps: list[int] = []
        if (every := config.refit.every_samples) and not self._obstacle:
            batch_size, schedule = config.train.batch_size, plan_schedule(config.train, self._count_examples())
            marks = range(every, (schedule.total_steps - 1) * batch_size + 1, every)
            self._steps = sorted({-(-mark // batch_size) for mark in marks})
            del self._steps[max(config.refit.new_tokens // _LEAST_TOKENS_IN_A_ROUND - 1, 1) :]

    @property
    def has_later_rounds(self) -> bool:
        return bool(self._steps) and not self._obstacle

    def before_training(self, unlearned: Sequence[int] = ()) -> int:
        """Hold the first round. Return the first token that the model has not been trained on.

        The rows of the `unlearned` tokens are trained with the new ones.
        """
        model, network = self._model, self._task.network
        if self._round(0).harms:
            self._obstacle = "growth made this model worse before training"
        elif self._steps:  # now, so that the optimizer's state never has to change shape
            network.reserve_rows(len(model.tokenizer), self._start_size + self._settings.new_tokens)
        untrained_from: int = vars(network.module.config).pop(UNTRAINED_FROM, self._start_size)
        if (is_grown := len(model.tokenizer) > untrained_from or self.has_later_rounds) or unlearned:
            model.base_is_altered |= is_grown
            first = untrained_from if is_grown else network.rows
            earlier = [token for token in unlearned if token < first]
            network.new_rows = NewRows(network.tables, first, alone=model.adapter is not None, earlier=earlier)
        self._warn_of_unknown()
        return untrained_from

    def after_step(self, step: int) -> bool:
        """Hold a round if one is due. Tell if the task's tokens changed."""
        if has_grown := step in self._steps and self._round(step).growth is not None:
            self._tokenize()
        return has_grown

    def catch_up(self, step: int) -> None:
        """Take on the tokens of the rounds before a checkpoint, which has their rows."""
        decisions = ranks.from_first(lambda: [self._recall(at) for at in self._steps if at < step])
        growths = [decision.growth for decision in decisions if decision and decision.growth]
        for growth in growths:
            self._install(growth)
        if growths:
            self._tokenize()

    def _count_examples(self) -> int:
        """Long text has more than it has rows."""
        splits, family = self._task.splits, self._task.network.family
        if splits.shape not in ("text", "messages"):
            return splits.train_count
        encoder = Encoder(self._model.tokenizer, family, self._config.data.max_length, long=splits.long)
        with ranks.in_order(min(ranks.own(), 1), 2):  # the others find rank 0's tokens in the cache
            return max(len(tokenize(splits.train, encoder, self._allocation.cache_dir)), splits.train_count)

    def _decide(self, step: int) -> Decision:
        if not (decision := self._recall(step)):
            left = self._start_size + self._settings.new_tokens - len(self._model.tokenizer)
            share = left // (1 + sum(at > step for at in self._steps))
            if self._obstacle or not share:
                reason = self._obstacle or "refit.new_tokens are all in use"
                decision = Decision(reason, details={"memory": dataclasses.asdict(self._allocation.memory())})
            else:
                decision = self._decider.decide(self._texts_before(step), share, is_first=step == 0)
            self._reporter.remember(f"refit-{step}", dataclasses.asdict(decision))
        return decision

    def _round(self, step: int) -> Decision:
        decision = ranks.from_first(lambda: self._decide(step))
        size, network = len(self._model.tokenizer), self._model.network
        if growth := decision.growth:
            self._install(growth)
            network.add_tokens(size, growth.parts)
            if network.new_rows:
                network.new_rows.read_from_tables(size)
        self._reporter.event(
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
        if not (stored := self._reporter.recall(f"refit-{step}")):
            return None
        return Decision(**stored | {"growth": stored["growth"] and Growth(**stored["growth"])})

    def _install(self, growth: Growth) -> None:
        self._model.tokenizer = install(self._model.tokenizer, growth)
        self._task.note_growth(growth.parts)

    def _tokenize(self) -> None:
        self._task.tokenize(self._config.data.max_length, self._allocation.cache_dir, self._reporter)

    def _texts_before(self, step: int) -> Iterable[str]:
        """A sample of the data before training, and then what the last steps have read."""
        if not step:
            return texts_of(self._task.splits.sample)
        tokens, batch_size = self._task.data["train"], self._config.train.batch_size
        count = -(-min(self._settings.every_samples or 0, self._settings.corpus_cap) // batch_size)
        steps = range(step, max(step - count, 0), -1)
        examples = [
            tokens[i] for past in steps for i in indices_of_step(past, len(tokens), batch_size, self._config.seed)
        ]
        rows = [example.inputs.tolist() for example in examples]
        if self._task.network.family == "seq2seq":
            rows += [example.answer() for example in examples]
        return list(self._model.tokenizer.backend_tokenizer.decode_batch(rows))

    def _warn_of_unknown(self) -> None:
        splits = self._task.splits
        texts = bounded_corpus(itertools.chain(texts_of(splits.sample), texts_of(splits.valid)), 500)
        backend = getattr(self._model.tokenizer, "backend_tokenizer", None)
        if backend and (count := count_unknown(backend, texts)):
            message = (
                f"The tokenizer cannot write {count:,} pieces of {len(texts):,} sampled texts, so the model will "
                "neither read nor produce them: the refit mends those of the training split, or of a teacher's."
            )
            self._reporter.warn(message, unknown=count)
