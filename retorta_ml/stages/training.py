"""Training a task, with all that comes before and after the loop."""

import contextlib
import dataclasses
import itertools
import re
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from launcher.api import Config, Job, JobError
from retorta_ml.context import Reporter
from retorta_ml.data.splits import Splits
from retorta_ml.data.tokenizing import Encoder
from retorta_ml.distributed import ranks
from retorta_ml.generation import stop_at_end_of_turn
from retorta_ml.memory.micro_batches import MicroBatchLimit
from retorta_ml.memory.readings import free_caches
from retorta_ml.memory.tuning import Needs, tune_memory
from retorta_ml.models.head import label_loss
from retorta_ml.models.loading import UNTRAINED_FROM, Model
from retorta_ml.models.sharding import sharding_tables
from retorta_ml.stages.allocation import allocation_of
from retorta_ml.stages.inputs import pinned_model
from retorta_ml.stages.models import load_frozen, settle_precision
from retorta_ml.stages.planning import LOSS_BYTES
from retorta_ml.stages.reporting import Preliminary, describe_figures, show_samples
from retorta_ml.tasks.distillation import Distillation
from retorta_ml.tasks.supervised import Supervised, TokenTask
from retorta_ml.tasks.task import Task
from retorta_ml.training.loop import Trainer
from retorta_ml.training.micro_batching import MicroBatcher
from retorta_ml.training.refit import Refit
from retorta_ml.training.teacher_cache import cache_teacher

_names_used: weakref.WeakKeyDictionary[Job, set[str]] = weakref.WeakKeyDictionary()


def train(job: Job, task: Task[Any], *, name: str = "", epochs: int | None = None) -> None:
    """Train, validate and test as `train.` says, going on from the last checkpoint. Raises `Stopped` when asked to.

    A training that comes before the job's main one has a `name`, which its figures and events begin with.
    """
    _check_call(job, task, name)
    config, reporter = job.config, Preliminary(job, name) if name else job
    if epochs is not None and not config.debug:
        config = dataclasses.replace(config, train=dataclasses.replace(config.train, epochs=epochs, max_steps=None))
    if not name:
        describe_figures(job, task)

    def run_loop(batcher: MicroBatcher, refit: Refit | None = None) -> None:
        free_caches()
        trainer = Trainer(batcher, config, job.checkpoints_dir / name, allocation_of(job), reporter, refit)
        trainer.train(saves_last_step=bool(name))  # so that a later attempt does not train it again
        del trainer  # and the optimizer's state with it
        task.network.module.zero_grad()
        free_caches()

    if isinstance(task, TokenTask):
        batcher, refit = _prepare_transformer(job, task, config, reporter)
        with sharding_tables(task.network) if task.model.shards_tables else contextlib.nullcontext():
            run_loop(batcher, refit)
        stop_at_end_of_turn(task.network, task.encoder)
        # The last steps may be in no checkpoint, so after a request to stop the model comes first.
        (is_in_haste,) = ranks.anyone(job.stop_requested)
        if not is_in_haste and (ranks.own() == 0 or batcher.has_sharded_model):  # which needs all ranks to answer
            show_samples(task, config, reporter)
    else:
        run_loop(_prepare_module(job, task))
    reporter.report(parameters=task.network.size())


def refit_vocabulary(job: Job, splits: Splits, key: str = "model") -> Model:
    """The model that the setting `job.KEY` names, with the tokens that the refit adds, and nothing trained."""
    files, config = pinned_model(job, key), job.config
    # The weights must be saved as they were. Only a GPU needs, and is quick with, 16 bits.
    stored = getattr(torch, files.config.get("dtype") or files.config.get("torch_dtype") or "float32")
    dtype = stored if job.device != "cpu" and not files.base else torch.float32
    model = load_frozen(job, files, dtype, shards=job.world_size > 1 and config.train.parallel == "fsdp")
    refit = Refit(Supervised(model, splits), MicroBatchLimit(config.data.max_length), config, allocation_of(job), job)
    if (untrained_from := refit.before_training()) < len(model.tokenizer):
        setattr(model.network.module.config, UNTRAINED_FROM, untrained_from)
    return model


def _prepare_transformer(job: Job, task: TokenTask, config: Config, reporter: Reporter) -> tuple[MicroBatcher, Refit]:
    """Tune the memory, refit the vocabulary, tokenise the data, and run any teacher once."""
    allocation, network = allocation_of(job), task.network
    if isinstance(task, Supervised) and (loss := task.loss_of_logits) is not label_loss:
        logits = torch.linspace(1, -1, network.logits_width, device=network.device)
        target = torch.ones(1, dtype=torch.int64, device=network.device)
        _refuse_a_mean(lambda copies: loss(logits.repeat(copies, 1), target.repeat(copies)))

    new_tokens = 0 if config.refit.mode == "never" else config.refit.new_tokens
    loss_bytes = LOSS_BYTES[task.divergence.name] if isinstance(task, Distillation) else None
    needs = Needs(_longest_example(task, config), new_tokens, loss_bytes, job.shrinks)
    limit, can_shrink = tune_memory(task.model, config.train, needs, allocation, reporter)
    if can_shrink:
        job.offer_to_shrink()
    batcher = MicroBatcher(task, limit)

    if isinstance(task, Distillation) and (count := task.take_teachers_tokens()):
        reporter.event("tokenizer_adopted", f"the student takes the teacher's {count:,} added tokens", tokens=count)
    refit = Refit(task, limit, config, allocation, reporter)
    refit.before_training()
    task.tokenize(config.data.max_length, job.cache_dir, reporter)

    if isinstance(task, Distillation) and task.cache_bytes and not config.debug:
        if refit.has_later_rounds:
            job.log("teacher_cache", "not used, as each round of the refit moves the positions that it would hold")
        else:
            cache_teacher(task, batcher, config.train, job.cache_dir / "teachers", reporter)
    return batcher, refit


def _prepare_module(job: Job, task: Task[Any]) -> MicroBatcher:
    """Nothing is known of its memory, so a step begins as one micro-batch, which is halved if memory runs out."""
    network, examples = task.network, task.data["train"]
    network.module.to(job.device).eval()
    network.dtype = settle_precision(job)
    first = list(task.batch(1, [examples[0]]))[:1]
    with network.autocast():
        _refuse_a_mean(lambda copies: task.loss(task.collate(first * copies)))
    most = max((job.config.train.micro_batch or job.config.train.batch_size) >> job.shrinks, 1)
    if most > 1:
        job.offer_to_shrink()
    return MicroBatcher(task, MicroBatchLimit(examples=most))


def _longest_example(task: TokenTask, config: Config) -> int:
    """Exact where the sample is the whole training split; else the most that `data.max_length` allows."""
    model, splits = task.model, task.splits
    if len(splits.sample) >= config.refit.corpus_cap:
        return config.data.max_length
    encoder = Encoder(model.tokenizer, model.network.family, config.data.max_length, model.labels)
    encoded = encoder.encode([*splits.sample, *itertools.islice(splits.valid, 1000)])
    return max(max(len(example.inputs), len(example.targets), 1) for example in encoded)


def _check_call(job: Job, task: Task[Any], name: str) -> None:
    if ranks.count() != job.world_size:
        raise JobError("The ranks have not met: call `train` inside `with in_allocation(job):`.")
    used = _names_used.setdefault(job, set())
    if name in used or not re.fullmatch(r"\w*", name):
        raise JobError('Each training but the last of a job needs a name of its own, one word as in `name="teacher"`.')
    used.add(name)
    if not task.network.trained_weights():
        raise JobError(f"{type(task).__name__} has nothing to train: all weights of its module are frozen.")
    if isinstance(task, TokenTask):
        return
    needed = ["train", *(["valid"] if job.config.train.patience else []), *task.data]
    if empty := [split for split in needed if not len(task.data.get(split, ()))]:
        raise JobError(f"{type(task).__name__} has no examples in the split {empty[0]!r} of its data: give it some.")


@torch.no_grad()
def _refuse_a_mean(loss_of: Callable[[int], Any]) -> None:
    """`loss_of` takes so many copies of one example. A mean would weigh examples by how a step happens to be cut."""
    few, many = loss_of(2), loss_of(8)
    if isinstance(few, Tensor) and (many.sum() - few.sum()).abs() < few.sum().abs() / 100:
        raise JobError('The loss is a mean, but the loop needs a sum, which it divides itself: use reduction="sum".')
