"""The refit stage: decide once whether the vocabulary grows, and apply that decision in every attempt."""

import copy
import dataclasses
import gc
import json
from typing import Any

import torch
from tokenizers import Tokenizer

from jobs.data.encoding import Encoder
from jobs.data.splits import Splits
from jobs.data.token_cache import tokenize
from jobs.models.loading import Model
from jobs.tokenizer.alignment import Alignment
from jobs.tokenizer.bpe import Growth, grow, is_byte_level_bpe
from jobs.training.batches import MicroBatchLimit
from jobs.training.evaluation import evaluate
from jobs.training.objective import Objective
from launcher.api import Job, format_bytes

_COLLECT_ABOVE, _SKIP_ABOVE = 0.70, 0.85
_BYTES_PER_CHARACTER, _FIXED_BYTES = 30, 64 * 2**20
_WORTHWHILE_SAVING = 0.05
_JUDGED_EXAMPLES = 32


def refit(
    job: Job, model: Model, splits: Splits, limit: MicroBatchLimit, obstacle: str | None = None
) -> Alignment | None:
    """Grow the model's tokenizer and embeddings, or record why not. `obstacle` is the caller's own reason."""
    size = len(model.tokenizer)
    if not (decision := job.recall("refit")):
        growth, reason, details = _decide(job, model, splits, limit, obstacle)
        decision = {"growth": growth and dataclasses.asdict(growth), "reason": reason, "details": details}
        job.remember("refit", decision)
    parts = decision["growth"]["parts"] if decision["growth"] else []
    job.event(
        "refit_done" if parts else "refit_skipped",
        decision["reason"],
        reason=decision["reason"],
        vocabulary_before=size,
        vocabulary_after=size + len(parts),
        **decision["details"],
    )
    if not parts:
        return None
    _apply(model, Growth(**decision["growth"]))
    return Alignment(size, parts)


def _decide(
    job: Job, model: Model, splits: Splits, limit: MicroBatchLimit, obstacle: str | None
) -> tuple[Growth | None, str, dict[str, Any]]:
    settings, backend = job.config.refit, model.tokenizer.backend_tokenizer
    texts = [text for example in splits.sample for text in example.texts()][: settings.corpus_cap]
    if (memory := job.memory()).used > _COLLECT_ABOVE * memory.limit:
        gc.collect()
        memory = job.memory()
    details: dict[str, Any] = {"memory": dataclasses.asdict(memory)}
    embeddings = model.network.model.get_input_embeddings().weight
    copies = 0 if embeddings.is_cuda else 2 * embeddings.nbytes
    need = _FIXED_BYTES + _BYTES_PER_CHARACTER * sum(map(len, texts)) + copies

    if settings.mode == "never":
        return None, "refit.mode=never", details
    if memory.used > _SKIP_ABOVE * memory.limit or need > memory.free:
        in_use = f"{format_bytes(memory.used)} of {format_bytes(memory.limit)} ({memory.source}) is in use"
        return None, f"memory is short: {in_use}, and the refit needs about {format_bytes(need)}", details
    if model.network.family != "causal" or not is_byte_level_bpe(json.loads(backend.to_str())):
        obstacle = "only causal models with byte-level BPE can grow"
    if model.adapter is not None:
        obstacle = "under LoRA the embeddings are frozen"
    if obstacle:
        return None, obstacle, details

    growth = grow(backend, texts, settings.new_tokens, settings.min_frequency)
    held_out = [text for example, _ in zip(splits.valid, range(500), strict=False) for text in example.texts()]
    before, after = (_count_tokens(t, held_out) for t in (backend, Tokenizer.from_str(growth.tokenizer_json)))
    saved = details["tokens_saved"] = 1 - after / before
    summary = f"{len(growth.parts):,} new tokens save {saved:.1%} on held-out text"
    if not growth.parts or (settings.mode == "auto" and saved < _WORTHWHILE_SAVING):
        return None, f"{summary}, which is not worth it", details
    if settings.mode == "auto":
        old, new = details["bits_per_byte"] = _compare(job, model, growth, splits, limit)
        if new > old:
            return None, f"{summary}, but worsen its bits per byte from {old:.3f} to {new:.3f}", details
        summary += f", and take its bits per byte from {old:.3f} to {new:.3f}"
    return growth, summary, details


def _count_tokens(tokenizer: Tokenizer, texts: list[str]) -> int:
    return sum(len(encoding) for encoding in tokenizer.encode_batch_fast(texts, add_special_tokens=False))


def _compare(job: Job, model: Model, growth: Growth, splits: Splits, limit: MicroBatchLimit) -> list[float]:
    """Validation bits per byte without and with the growth. The model is left as it was."""

    def bits_per_byte() -> float:
        tokens = tokenize(splits.valid, Encoder(model.tokenizer, "causal", job.config.data.max_length), job.cache_dir)
        indices = range(min(len(tokens), _JUDGED_EXAMPLES))
        return (
            evaluate(Objective(model.network, limit), tokens, model.tokenizer, indices)["bits_per_byte"]
            if indices
            else 0
        )

    tokenizer, weights = model.tokenizer, model.network.model
    rows = len(weights.get_input_embeddings().weight)
    spare_rows = [table[len(tokenizer) :].clone() for table in _tables(model)]
    before = bits_per_byte()
    _apply(model, growth)
    after = bits_per_byte()
    model.tokenizer = tokenizer
    _resize(model, rows)
    for table, spare in zip(_tables(model), spare_rows, strict=True):
        table[len(tokenizer) :] = spare
    return [before, after]


def _apply(model: Model, growth: Growth) -> None:
    size = len(model.tokenizer)
    model.tokenizer = copy.deepcopy(model.tokenizer)
    model.tokenizer.backend_tokenizer.model = Tokenizer.from_str(growth.tokenizer_json).model
    _resize(model, max(size + len(growth.parts), len(model.network.model.get_input_embeddings().weight)))
    for table in _tables(model):
        table[size : size + len(growth.parts)] = torch.stack([table[run].mean(0) for run in growth.parts])


def _resize(model: Model, rows: int) -> None:
    model.network.model.resize_token_embeddings(rows, mean_resizing=False)
    model.network.find_head()


def _tables(model: Model) -> list[torch.Tensor]:
    """Whatever has a row for each token."""
    inputs, outputs = model.network.model.get_input_embeddings(), model.network.model.get_output_embeddings()
    return [table.data for table in (inputs.weight, outputs.weight, outputs.bias) if table is not None]
