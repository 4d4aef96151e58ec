"""Deciding one round of the refit: what could be added, and whether it should be."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from tokenizers import Tokenizer

from launcher.api import Job
from retorta_ml import vocabulary as growing
from retorta_ml.data.encoding import Encoder
from retorta_ml.data.examples import Example
from retorta_ml.data.splits import Splits
from retorta_ml.data.token_cache import tokenize
from retorta_ml.models import embeddings
from retorta_ml.models.loading import Model
from retorta_ml.models.locate import SHAPES
from retorta_ml.tokenizer import memory_guard
from retorta_ml.training.batches import MicroBatchLimit
from retorta_ml.training.evaluation import evaluate
from retorta_ml.training.objective import Objective
from retorta_ml.vocabulary import Growth

_WORTHWHILE_SAVING = 0.05
_WORTHWHILE_SAVING_IN_A_ROUND = 0.005
_COUNTED_EXAMPLES, _JUDGED_EXAMPLES = 500, 32


@dataclasses.dataclass
class Decision:
    reason: str
    growth: Growth | None = None
    harms: bool = False
    details: dict[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Decider:
    job: Job
    model: Model
    splits: Splits
    limit: MicroBatchLimit
    has_teacher: bool

    def decide(self, texts: Iterable[str], new_tokens: int, *, is_first: bool) -> Decision:
        """Only the first round mends `<unk>`, and is judged by the model, which is then still untrained."""
        settings, backend = self.job.config.refit, self.model.tokenizer.backend_tokenizer
        corpus = growing.bounded_corpus(texts, settings.corpus_cap)
        need = growing.estimate_bytes(backend, corpus)
        if is_first:  # resizing holds the old and the new table at once
            need += sum(table.nbytes for table in self.model.network.tables() if not table.is_cuda)
        memory = memory_guard.read_after_collecting(self.job)
        if reason := memory_guard.reason_to_skip(memory, need):
            decision = Decision(reason)
        else:
            try:
                decision = self._weigh(corpus, new_tokens, is_first=is_first)
            except growing.CannotGrow as error:
                decision = Decision(str(error))
            except growing.OutOfBudget:
                decision = Decision("memory ran short while the refit ran")
        decision.details |= {"memory": dataclasses.asdict(memory), "estimated_bytes": need}
        return decision

    def _weigh(self, corpus: list[str], new_tokens: int, *, is_first: bool) -> Decision:
        always = self.job.config.refit.mode == "always"
        # A teacher could not read a mended character, so with one nothing is mended.
        mends = is_first and not self.has_teacher
        # Mending takes from the whole budget, since it is not optional.
        mending = self._grow(corpus, self.job.config.refit.new_tokens, mends=True, mend_only=True) if mends else None
        mending = mending if mending and mending.parts else None
        family = self.model.network.family
        if not always and (family == "classifier" or self.splits.shape not in SHAPES[family]):
            return self._without_growth("this model has no loss per byte to show whether growth helps", mending)
        growth = self._grow(corpus, max(new_tokens, mending.mended if mending else 0), mends=mending is not None)
        if len(growth.parts) == growth.mended:
            return self._without_growth("nothing recurs often enough to earn a token", mending)
        if self.has_teacher and not growth.exact:
            return Decision("this kind of tokenizer's new tokens do not align with the teacher's old ones")

        saved = 1 - self._held_out_tokens(growth) / self._held_out_tokens(mending)
        summary = f"{len(growth.parts):,} new tokens save {saved:.1%} on held-out text"
        decision = Decision(summary, growth, details={"tokens_saved": saved})
        if not always and saved < (_WORTHWHILE_SAVING if is_first else _WORTHWHILE_SAVING_IN_A_ROUND):
            return self._without_growth(f"{summary}, which is not worth it", mending, tokens_saved_if_grown=saved)
        if not always and is_first:
            old, new = self._bits_per_byte(mending), self._bits_per_byte(growth)
            decision.reason += f", and take its bits per byte from {old:.3f} to {new:.3f}"
            if new > old:
                decision = self._without_growth(
                    f"{decision.reason}, which is worse", mending, tokens_saved_if_grown=saved
                )
            decision.harms = new > old
            decision.details["bits_per_byte"] = [old, new]
        return decision

    def _without_growth(self, reason: str, mending: Growth | None, **details: float) -> Decision:
        if mending:
            reason = f"{mending.mended} missing characters were added, and no more: {reason}"
        return Decision(reason, mending, details=details)

    def _grow(self, corpus: Sequence[str], new_tokens: int, *, mends: bool, mend_only: bool = False) -> Growth:
        def fall_back(reason: str) -> None:
            memory = dataclasses.asdict(self.job.memory())
            self.job.event("refit_fallback", f"counting in this process: {reason}", reason=reason, memory=memory)

        return growing.grow(
            self.model.tokenizer.backend_tokenizer,
            corpus,
            new_tokens=new_tokens,
            min_frequency=self.job.config.refit.min_frequency,
            workers=min(self.job.config.refit.workers, self.job.cpus),
            mend_only=mend_only,
            mend_texts=texts_of(self.splits.train) if mends else [],
            memory_is_short=lambda: memory_guard.is_short(self.job),
            on_fallback=fall_back,
        )

    def _held_out_tokens(self, growth: Growth | None) -> int:
        spec = growth.tokenizer_json if growth else self.model.tokenizer.backend_tokenizer.to_str()
        tokenizer = Tokenizer.from_str(spec)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        texts = growing.bounded_corpus(texts_of(self.splits.valid), _COUNTED_EXAMPLES)
        return max(sum(len(tokenizer.encode(text, add_special_tokens=False)) for text in texts), 1)

    @torch.no_grad()
    def _bits_per_byte(self, growth: Growth | None) -> float:
        """On validation examples, were the model grown so. It is left as it was."""
        network, tokenizer = self.model.network, self.model.tokenizer
        size, rows = len(tokenizer), embeddings.row_count(network)
        spare_rows = [table[size:].clone() for table in network.tables()]
        if growth:
            tokenizer = growing.install(tokenizer, growth)
            embeddings.reserve(network, size, len(tokenizer))
            embeddings.start_as_mean_of_parts(network, size, growth.parts)
        encoder = Encoder(tokenizer, network.family, self.job.config.data.max_length)
        tokens = tokenize(self.splits.valid, encoder, self.job.cache_dir)
        indices = range(min(len(tokens), _JUDGED_EXAMPLES))
        figures = evaluate(Objective(network, self.limit), tokens, tokenizer, indices, alone=True) if indices else {}
        embeddings.resize(network, rows)
        for table, spare in zip(network.tables(), spare_rows, strict=True):
            table[size:] = spare
        return figures.get("bits_per_byte", 0.0)


def texts_of(examples: Iterable[Example]) -> Iterable[str]:
    return itertools.chain.from_iterable(example.texts() for example in examples)
