"""The work of jobs that train nothing: answering a file of prompts, and judging a model on a test file."""

import hashlib
import itertools
from collections.abc import Iterator

from launcher.api import Job
from retorta_ml.data.examples import Example
from retorta_ml.data.limits import SAMPLE_ROWS
from retorta_ml.data.reading import Reader, describe_skipped
from retorta_ml.data.splits import Split, Splits
from retorta_ml.data.token_cache import tokenize
from retorta_ml.data.tokenizing import Encoder
from retorta_ml.distributed import ranks
from retorta_ml.evaluation.faults import warn_of_answers
from retorta_ml.evaluation.files import write_predictions
from retorta_ml.generation.journal import Journal
from retorta_ml.memory.micro_batches import MicroBatchLimit
from retorta_ml.models.loading import Model
from retorta_ml.stages.answering import (
    answer_rows,
    journal_of,
    max_length_of,
    room_for_references,
    warn_of_long_prompts,
)
from retorta_ml.stages.inference_checks import NEW_TOKENS
from retorta_ml.stages.inputs import read_source, seen_by_model
from retorta_ml.stages.judging import Judge
from retorta_ml.stages.reporting import describe_figures
from retorta_ml.stages.trainer_files import write_trainer_files
from retorta_ml.tasks.supervised import Supervised, report_tokens
from retorta_ml.training import validation
from retorta_ml.training.micro_batching import MicroBatcher

_DEBUG_ROWS = 8
_LOSS_TOKENS = {"cpu": 1024, "cuda": 8192}


class _Source:
    """The examples of a config key, which can be read again and again."""

    def __init__(self, job: Job, key: str) -> None:
        self._reader: Reader = read_source(job, key)
        self._most = _DEBUG_ROWS if job.config.debug else None
        self.count, self.shape = sum(1 for _ in self), self._reader.columns.shape
        self.hashes: dict[str, str] = ranks.from_first(lambda: job.recall("data"))
        job.event("data", f"{key}: {self.count:,} examples{describe_skipped(self._reader)}", hashes=self.hashes)

    def __iter__(self) -> Iterator[Example]:
        return itertools.islice(self._reader, self._most)


def generate(job: Job, model: Model) -> None:
    """Answer `data.unlabeled` in the run's predictions.jsonl, going on from where an attempt stopped."""
    if ranks.from_first(lambda: job.recall("generated")):
        return
    prompts, journal = _Source(job, "data.unlabeled"), journal_of(job, "unlabeled")
    _answer(job, model, prompts, journal, "prompts", job.config.generate.max_new_tokens or NEW_TOKENS)
    if ranks.own() == 0:
        shares = write_predictions(file := job.path / "predictions.jsonl", journal.predictions(enumerate(prompts)))
        job.report(predictions=prompts.count, **shares)
        warn_of_answers(job, shares, "the answers")
        job.event("predictions_saved", str(file))
    job.remember("generated", True)
    journal.discard()


def evaluate(job: Job, model: Model) -> None:
    """Judge `job.model` on `data.test`, by its loss and its answers, as a training run does at its end."""
    if ranks.from_first(lambda: job.recall("evaluated")):
        return
    test, journal = _Source(job, "data.test"), journal_of(job, "test")
    task = Supervised(model, _as_test_split(job, test))
    judge = Judge(job, model.network.family, list(itertools.islice(test, SAMPLE_ROWS)), model.labels)
    describe_figures(job, task.figures, judge.figures, splits=["test"])
    job.report(parameters=model.network.size())
    if not ranks.from_first(lambda: job.recall("measured")):
        _record_loss(job, task)
        job.remember("measured", True)
    if judge.figures:
        _answer(job, model, test, journal, "test prompts", room_for_references(job.config, model, test))
    if judge.figures and ranks.own() == 0:
        if seen := seen_by_model(job, "model", test):
            job.warn(
                f"{seen:,} of the {test.count:,} test examples are also in the model's training data, "
                "so its figures will look better than it is: remove the repeated rows."
            )
        predictions = journal.predictions(enumerate(test))
        judge.record("test", predictions, file="predictions.jsonl", available=test.count, seen_in_training=seen)
    write_trainer_files(job)
    job.remember("evaluated", True)
    journal.discard()


def _answer(job: Job, model: Model, source: _Source, journal: Journal, what: str, max_new_tokens: int) -> None:
    job.offer_to_shrink()
    progress = answer_rows(
        job, model, enumerate(source), journal, what=what, max_new_tokens=max_new_tokens, total=source.count
    )
    job.progress(source.count, source.count)
    warn_of_long_prompts(job, model, progress, what)


def _as_test_split(job: Job, test: _Source) -> Splits:
    key = hashlib.sha256(repr((test.hashes, job.config.data, job.config.debug)).encode()).hexdigest()
    train, valid = (Split(name, "", []) for name in ("train", "valid"))
    return Splits(
        train, valid, Split("test", key, test), 0, test.shape, None, [], test.hashes, [], [], long=job.config.data.long
    )


def measure_loss(job: Job, model: Model, split: Split, splits: Splits, *, tells: bool = False) -> dict[str, float]:
    """The figures of a model that is not being trained. There are none if no answer lies within its tokens."""
    max_length = max_length_of(job.config, model)
    encoder = Encoder(model.tokenizer, model.network.family, max_length, model.labels, long=splits.long)
    with ranks.in_order(min(ranks.own(), 1), 2):  # the others find rank 0's tokens in the cache
        tokens = tokenize(split, encoder, job.cache_dir)
    if tells:
        report_tokens(job, split.name, tokens.counts, max_length)
    if not len(tokens):
        return {}
    batcher = MicroBatcher(
        Supervised(model, splits), MicroBatchLimit(_LOSS_TOKENS[model.network.device.type] >> job.shrinks)
    )
    figures = validation.evaluate(
        batcher, tokens, _DEBUG_ROWS if job.config.debug else None, lambda: job.stop_requested
    )
    model.network.reshard_tables()
    return figures


def _record_loss(job: Job, task: Supervised) -> None:
    assert task.splits.test
    if not (figures := measure_loss(job, task.model, task.splits.test, task.splits, tells=True)):
        max_length = max_length_of(job.config, task.model)
        return job.warn(f"No answer lies within data.max_length={max_length} tokens, so there is no loss: raise it.")
    described = "  ".join(f"{name} {value:.4g}" for name, value in figures.items())
    job.event("eval", f"test: {described}", split="test", step=0, **figures)
    return job.report(**{f"test_{name}": value for name, value in figures.items()})
