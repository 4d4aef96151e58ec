"""Deciding one round of the refit: what could be added, and whether it should be."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from tokenizers import Tokenizer

from launcher.api import Config, Memory, format_bytes
from retorta_ml import vocabulary as growing
from retorta_ml.context import Allocation, Reporter
from retorta_ml.data.examples import SHAPES, Example
from retorta_ml.data.token_cache import tokenize
from retorta_ml.data.tokenizing import Encoder
from retorta_ml.memory.micro_batches import MicroBatchLimit
from retorta_ml.memory.readings import free_caches
from retorta_ml.tasks.supervised import Supervised, TokenTask
from retorta_ml.training.micro_batching import MicroBatcher
from retorta_ml.training.validation import evaluate
from retorta_ml.vocabulary import Growth

# Shares of the memory limit. Going over the limit is a kill, not an error.
_COLLECT_ABOVE, _SKIP_ABOVE, _ABORT_ABOVE = 0.70, 0.85, 0.92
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
    task: TokenTask
    limit: MicroBatchLimit
    config: Config
    allocation: Allocation
    reporter: Reporter

    def decide(self, texts: Iterable[str], new_tokens: int, *, is_first: bool) -> Decision:
        """Only the first round mends `<unk>`, and is judged by the model, which is then still untrained."""
        settings, backend = self.config.refit, self.task.model.tokenizer.backend_tokenizer
        corpus = growing.bounded_corpus(texts, settings.corpus_cap)
        need = growing.estimate_bytes(backend, corpus)
        if is_first:  # resizing holds the old and the new table at once
            need += sum(table.nbytes for table in self.task.network.tables() if not table.is_cuda)
        if (memory := self.allocation.memory()).used > _COLLECT_ABOVE * memory.limit:
            free_caches()
            memory = self.allocation.memory()
        if reason := reason_to_skip(memory, need):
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
        always = self.config.refit.mode == "always"
        # A mended character has no spelling in the old tokens.
        mends = is_first and not self.task.keeps_old_tokens
        # Mending takes from the whole budget, since it is not optional.
        mending = self._grow(corpus, self.config.refit.new_tokens, mends=True, mend_only=True) if mends else None
        mending = mending if mending and mending.parts else None
        family = self.task.network.family
        if not always and (family == "classifier" or self.task.splits.shape not in SHAPES[family]):
            return self._without_growth("this model has no loss per byte to show whether growth helps", mending)
        growth = self._grow(corpus, max(new_tokens, mending.mended if mending else 0), mends=mending is not None)
        if len(growth.parts) == growth.mended:
            return self._without_growth("nothing recurs often enough to earn a token", mending)
        if self.task.keeps_old_tokens and not growth.exact:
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
            memory = dataclasses.asdict(self.allocation.memory())
            self.reporter.event("refit_fallback", f"counting in this process: {reason}", reason=reason, memory=memory)

        return growing.grow(
            self.task.model.tokenizer.backend_tokenizer,
            corpus,
            new_tokens=new_tokens,
            min_frequency=self.config.refit.min_frequency,
            workers=min(self.config.refit.workers, self.allocation.cpus),
            mend_only=mend_only,
            mend_texts=texts_of(self.task.splits.train) if mends else [],
            memory_is_short=self._is_short_of_memory,
            on_fallback=fall_back,
        )

    def _is_short_of_memory(self) -> bool:
        self.reporter.alive()
        memory = self.allocation.memory()
        return memory.used > _ABORT_ABOVE * memory.limit

    def _held_out_tokens(self, growth: Growth | None) -> int:
        spec = growth.tokenizer_json if growth else self.task.model.tokenizer.backend_tokenizer.to_str()
        tokenizer = Tokenizer.from_str(spec)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        texts = growing.bounded_corpus(texts_of(self.task.splits.valid), _COUNTED_EXAMPLES)
        return max(sum(len(tokenizer.encode(text, add_special_tokens=False)) for text in texts), 1)

    @torch.no_grad()
    def _bits_per_byte(self, growth: Growth | None) -> float:
        """On validation examples, were the model grown so. It is left as it was."""
        network, tokenizer = self.task.network, self.task.model.tokenizer
        size, rows = len(tokenizer), network.rows
        spare_rows = [table[size:].clone() for table in network.tables()]
        if growth:
            tokenizer = growing.install(tokenizer, growth)
            network.add_tokens(size, growth.parts)
        encoder = Encoder(tokenizer, network.family, self.config.data.max_length)
        tokens = tokenize(self.task.splits.valid, encoder, self.allocation.cache_dir)
        grown = Supervised(dataclasses.replace(self.task.model, tokenizer=tokenizer), self.task.splits)
        figures = evaluate(MicroBatcher(grown, self.limit), tokens, _JUDGED_EXAMPLES, alone=True) if len(tokens) else {}
        network.resize(rows)
        for table, spare in zip(network.tables(), spare_rows, strict=True):
            table[size:] = spare
        return figures.get("bits_per_byte", 0.0)


def reason_to_skip(memory: Memory, need: int) -> str | None:
    in_use = f"{format_bytes(memory.used)} of {format_bytes(memory.limit)} ({memory.source}) is in use"
    if memory.used > _SKIP_ABOVE * memory.limit:
        return f"memory is short: {in_use}, which is over {_SKIP_ABOVE:.0%}"
    if memory.used + need > _ABORT_ABOVE * memory.limit:
        return f"memory is short: {in_use}, and the refit needs about {format_bytes(need)}"
    return None


def texts_of(examples: Iterable[Example]) -> Iterable[str]:
    return itertools.chain.from_iterable(example.texts() for example in examples)
