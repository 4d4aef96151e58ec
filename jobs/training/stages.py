"""The stages that training jobs share, under the names that their recipes call. Importing it loads torch."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from jobs.data.encoding import Encoder
from jobs.data.splits import Splits
from jobs.data.stage import read_data
from jobs.memory.readings import free_caches
from jobs.memory.tuning import tune_memory, use_allocation
from jobs.models.loading import Model, load_frozen, load_trainable
from jobs.models.pinning import pinned_model
from jobs.models.precision import lossless_precision, settle_precision
from jobs.models.saving import save_result
from jobs.parallel import ranks
from jobs.parallel.choosing import settle_sharding
from jobs.parallel.joining import joined
from jobs.parallel.sharding import sharding_tables
from jobs.tokenizer.refit import Refit
from jobs.training.batches import MicroBatchLimit
from jobs.training.course import Course
from jobs.training.loop import Trainer
from jobs.training.samples import show_samples, stop_at_end_of_turn
from jobs.training.teacher_cache import cache_teacher
from launcher.api import Job

__all__ = [
    "Course",
    "MicroBatchLimit",
    "Refit",
    "cache_teacher",
    "in_allocation",
    "load_frozen",
    "load_trainable",
    "longest_example",
    "lossless_precision",
    "pinned_model",
    "read_data",
    "save_result",
    "settle_precision",
    "settle_sharding",
    "train_and_evaluate",
    "tune_memory",
]


@contextmanager
def in_allocation(job: Job) -> Iterator[None]:
    """On the job's own CPUs and GPU, and together with its other ranks."""
    use_allocation(job)
    with joined(job):
        yield


def longest_example(job: Job, model: Model, splits: Splits) -> int:
    """Exact where the sample is the whole training split; else the most that `data.max_length` allows."""
    if len(splits.sample) >= job.config.refit.corpus_cap:
        return job.config.data.max_length
    encoder = Encoder(model.tokenizer, model.network.family, job.config.data.max_length, model.labels)
    encoded = encoder.encode([*splits.sample, *itertools.islice(splits.valid, 1000)])
    return max(max(len(example.inputs), len(example.targets), 1) for example in encoded)


def train_and_evaluate(job: Job, course: Course) -> None:
    free_caches()
    model = course.model
    with sharding_tables(model.network) if model.shards_tables else nullcontext(lambda: None) as reshard_tables:
        trainer = Trainer(job, course, reshard_tables)
        trainer.train()
        trainer.test()
        del trainer  # and the optimizer's state with it
        model.network.model.zero_grad()
        free_caches()
    stop_at_end_of_turn(course.model, course.encoder)
    # The last steps may be in no checkpoint, so after a request to stop the model comes first.
    (is_in_haste,) = ranks.anyone(job.stop_requested)
    if not is_in_haste and (ranks.own() == 0 or course.objective.has_sharded_model):  # which needs all ranks to answer
        show_samples(job, course.splits.valid, course.encoder, course.model, course.objective.teacher)
    job.report(parameters=course.model.size())
