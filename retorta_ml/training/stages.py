"""The stages that training jobs share, under the names that their recipes call. Importing it loads torch."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from launcher.api import Job
from retorta_ml.data.encoding import Encoder
from retorta_ml.data.splits import Splits
from retorta_ml.data.stage import read_data
from retorta_ml.distributed import ranks
from retorta_ml.distributed.choosing import settle_sharding
from retorta_ml.distributed.joining import joined
from retorta_ml.distributed.sharding import sharding_tables
from retorta_ml.memory.readings import free_caches
from retorta_ml.memory.tuning import tune_memory, use_allocation
from retorta_ml.models.loading import Model, load_frozen, load_trainable
from retorta_ml.models.pinning import pinned_model
from retorta_ml.models.precision import lossless_precision, settle_precision
from retorta_ml.models.saving import save_result
from retorta_ml.tokenizer.refit import Refit
from retorta_ml.training.batches import MicroBatchLimit
from retorta_ml.training.course import Course
from retorta_ml.training.loop import Trainer
from retorta_ml.training.samples import show_samples, stop_at_end_of_turn
from retorta_ml.training.teacher_cache import cache_teacher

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
