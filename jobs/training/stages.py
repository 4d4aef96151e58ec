"""The stages that training jobs share, under the names that their recipes call. Importing it loads torch."""

import itertools

import torch

from jobs.data.encoding import Encoder
from jobs.data.splits import Splits
from jobs.data.stage import read_data, tokenize_data
from jobs.data.token_cache import Tokens
from jobs.memory.readings import free_caches
from jobs.memory.tuning import tune_memory, use_allocation
from jobs.models.loading import Model, load_frozen, load_trainable, save
from jobs.models.locate import ModelFiles, locate
from jobs.models.precision import settle_precision
from jobs.tokenizer.alignment import Alignment
from jobs.tokenizer.refit import refit
from jobs.training.loop import Trainer
from jobs.training.losses import Distillation
from jobs.training.objective import Objective
from jobs.training.samples import show_samples
from jobs.training.teacher import Teacher
from jobs.training.teacher_cache import cache_teacher
from launcher.api import Job, JobError

__all__ = [
    "Objective",
    "Teacher",
    "cache_teacher",
    "distillation_between",
    "encoder_for",
    "load_frozen",
    "load_trainable",
    "longest_example",
    "pinned_model",
    "read_data",
    "refit",
    "settle_precision",
    "tokenize_data",
    "train_and_save",
    "tune_memory",
    "use_allocation",
]


def pinned_model(job: Job, key: str) -> ModelFiles:
    """The model that `job.KEY` named at submission."""
    label = f"job.{key}"
    files = locate(getattr(job.settings, key), label, pin=job.inputs[label])
    if files.pin != (job.recall(key) or files.pin):
        raise JobError(f"The files of {label} changed after this run began: repeat the command to start anew.")
    job.remember(key, files.pin)
    return files


def encoder_for(job: Job, model: Model, alignment: Alignment | None = None, max_width: int | None = None) -> Encoder:
    limits = (alignment.widths, max_width) if alignment else (None, None)
    return Encoder(model.tokenizer, model.network.family, job.config.data.max_length, model.labels, *limits)


def longest_example(job: Job, model: Model, splits: Splits) -> int:
    """Exact where the sample is the whole training split; else the most that `data.max_length` allows."""
    if len(splits.sample) >= job.config.refit.corpus_cap:
        return job.config.data.max_length
    encoded = encoder_for(job, model).encode([*splits.sample, *itertools.islice(splits.valid, 1000)])
    return max(max(len(example.inputs), len(example.targets), 1) for example in encoded)


def distillation_between(job: Job, student: Model, teacher: Model, alignment: Alignment | None) -> Distillation:
    settings = job.settings
    shared = len(student.labels) if student.labels else alignment.old_size if alignment else len(student.tokenizer)
    if not student.labels:
        shared = min(shared, *(len(m.network.model.get_input_embeddings().weight) for m in (student, teacher)))
    first_parts = torch.tensor(alignment.first_parts, device=job.device) if alignment else None
    return Distillation(settings.loss, settings.temperature, settings.alpha, shared, first_parts)


def train_and_save(
    job: Job, model: Model, objective: Objective, splits: Splits, encoder: Encoder, data: dict[str, Tokens]
) -> None:
    free_caches()
    trainer = Trainer(job, model, objective, data)
    trainer.train()
    trainer.test()
    del trainer  # and the optimizer's state with it
    free_caches()
    show_samples(job, splits.valid, encoder, model)
    job.report(parameters=model.size())
    with job.saving_model() as folder:
        save(model, folder)
