"""Having a job's model answer, as `generate.` says, in the memory that its node has."""

import functools
import heapq
import math
import re
import time
from collections.abc import Iterable

import torch

from launcher.api import Config, Job
from retorta_ml.data.examples import Example
from retorta_ml.data.token_ids import count_tokens
from retorta_ml.distributed import ranks
from retorta_ml.generation.answering import Answerer, Fits
from retorta_ml.generation.choosing import Decoding
from retorta_ml.generation.journal import Journal, Progress, Rows
from retorta_ml.memory.answering import AnswerMemory
from retorta_ml.memory.readings import free_caches, gpu_memory, with_mapped_weights
from retorta_ml.memory.shapes import read_shape
from retorta_ml.models.loading import Model

_OVER_LONGEST, _FEWEST_NEW_TOKENS = 1.5, 32
_MEASURED_REFERENCES = 32
_PROMPTS_OF_UNKNOWN_SIZE = 8


def journal_of(job: Job, name: str) -> Journal:
    return Journal(job.checkpoints_dir / f"answers-{name}")


def room_for_references(config: Config, model: Model, examples: Iterable[Example]) -> int:
    """`generate.max_new_tokens`. Under `auto` it is one limit for all, which tells nothing of any one answer."""
    if config.generate.max_new_tokens or model.network.family == "classifier":
        return config.generate.max_new_tokens or 1
    longest = heapq.nlargest(_MEASURED_REFERENCES, (text for e in examples for text in e.references()), key=len)
    tokens = max((count_tokens(model.tokenizer, text) for text in longest), default=0)
    return max(min(math.ceil(_OVER_LONGEST * tokens), config.data.max_length), _FEWEST_NEW_TOKENS)


def answer_rows(
    job: Job,
    model: Model,
    rows: Rows,
    journal: Journal,
    *,
    what: str,
    max_new_tokens: int,
    total: int | None = None,
    decoding: Decoding | None = None,
) -> Progress:
    """`what` names the rows in the log. Given their `total`, they are the steps that `status` shows."""
    config, started = job.config, time.monotonic()
    decoding = decoding or Decoding(max_new_tokens, config.generate.temperature, config.generate.top_p, config.seed)
    answerer = Answerer(model, max_length_of(config, model), decoding)

    def tell(progress: Progress) -> None:
        if total and progress.answered and not progress.tokens and not job.stop_requested:
            job.event("resumed", f"after {progress.answered:,} {what}", step=progress.answered)
        if total:
            job.progress(progress.answered, total, tokens_per_s=progress.tokens / (time.monotonic() - started))
        if progress.is_saved:
            job.event("checkpoint", f"{progress.answered:,} {what} answered", step=total and progress.answered)

    progress = journal.fill(answerer, rows, _batch_limit(job, model, what), job, tell)
    seconds = time.monotonic() - started
    written = (
        "" if model.labels else f", at {progress.tokens / seconds:,.0f} tokens/s and {max_new_tokens} at most each"
    )
    details = dict(what=what, rows=progress.answered, tokens=progress.tokens, max_new_tokens=max_new_tokens)
    job.event("answered", f"{progress.answered:,} {what} in {seconds:,.1f} s{written}", seconds=seconds, **details)
    free_caches()
    return progress


def warn_of_long_prompts(job: Job, model: Model, progress: Progress, what: str) -> None:
    if progress.without_room:
        job.warn(
            f"{progress.without_room:,} of the {what} fill all {model.files.max_positions:,} tokens that the model "
            "can read, so their answers are empty: shorten them, or choose a model with a longer context.",
            answers="no_room",
        )
    if progress.truncated:
        job.warn(
            f"{progress.truncated:,} of the {what} were cut to {max_length_of(job.config, model):,} tokens: "
            "shorten them, or raise data.max_length if the model can read more.",
            answers="truncated",
        )


def max_length_of(config: Config, model: Model) -> int:
    return min(config.data.max_length, model.files.max_positions or config.data.max_length)


def _batch_limit(job: Job, model: Model, what: str) -> Fits:
    """The same on every rank, and in every attempt that has room for it, since batches decide the rounding."""
    network = model.network
    if not (shape := read_shape(network.module.config.to_dict(), network.family)):
        return lambda prompts, *_: prompts <= _PROMPTS_OF_UNKNOWN_SIZE
    memory = AnswerMemory(shape, network.device.type, network.dtype.itemsize)
    free_caches()
    if job.device == "cpu":
        own = with_mapped_weights(job.memory()).free // job.config.ranks_per_node
    else:
        own = gpu_memory(torch.device(job.device)).free
    # Autocast keeps a 16-bit copy of the weights that are trained.
    own -= 2 * sum(weight.numel() for weight in network.trained_weights().values()) * (network.dtype.itemsize == 2)
    free, decision = min(ranks.gather(own)), "-".join(["room-for", *re.findall(r"\w+", what)])
    room = ranks.from_first(lambda: job.recall(decision))
    if room is None or room > free:
        usable = max(int(free * (1 - job.config.train.memory_reserve)), 1)
        room = min(1 << (usable.bit_length() - 1), memory.useful())
        job.remember(decision, room)
    return functools.partial(memory.fits, room >> job.shrinks)
