"""Training a task, with all that comes before and after the loop."""

import contextlib
import dataclasses
import functools
import itertools
from typing import Any

import torch

from launcher.api import Config, Job
from retorta_ml.context import Reporter
from retorta_ml.data.preferences import sides_of_all
from retorta_ml.data.splits import Splits
from retorta_ml.data.tokenizing import Encoder
from retorta_ml.distributed import ranks
from retorta_ml.generation.answering import stop_at_end_of_turn
from retorta_ml.memory.micro_batches import MicroBatchLimit
from retorta_ml.memory.readings import free_caches
from retorta_ml.memory.tuning import Needs, tune_memory
from retorta_ml.models.loading import UNTRAINED_FROM, Model
from retorta_ml.models.new_rows import never_learned
from retorta_ml.models.sharding import sharding_tables
from retorta_ml.stages.allocation import allocation_of, note_training
from retorta_ml.stages.checks import check_best_by, check_plain_settings
from retorta_ml.stages.class_weights import weigh_classes
from retorta_ml.stages.inputs import began_in_earlier_release, pin_of, pinned_model
from retorta_ml.stages.models import load_frozen, settle_precision
from retorta_ml.stages.reporting import Preliminary, describe_figures, report_preferences, show_samples
from retorta_ml.stages.task_checks import check_task, try_loss
from retorta_ml.stages.trainer_files import write_trainer_files
from retorta_ml.stages.training_answers import TrainingAnswers
from retorta_ml.tasks.distillation import Distillation
from retorta_ml.tasks.preference import Preference
from retorta_ml.tasks.supervised import Supervised, TokenTask
from retorta_ml.tasks.task import Task
from retorta_ml.training.loop import Answers, Trainer, seed_torch
from retorta_ml.training.micro_batching import MicroBatcher
from retorta_ml.training.reference_scores import score_reference
from retorta_ml.training.refit import Refit
from retorta_ml.training.schedule import auto_epochs, plan_schedule
from retorta_ml.training.teacher_cache import cache_teacher


def train(job: Job, task: Task[Any], *, name: str = "", epochs: int | None = None) -> None:
    """Train, validate and test as `train.` says, going on from the last checkpoint. Raises `Stopped` when asked to.

    A training that comes before the job's main one has a `name`, which its figures and events begin with.
    """
    note_training(job, name)
    config, reporter = job.config, Preliminary(job, name) if name else job
    if epochs is not None and not config.debug:
        config = dataclasses.replace(config, train=dataclasses.replace(config.train, epochs=epochs, max_steps=None))
    elif config.train.epochs is None and isinstance(task, TokenTask):
        epochs = auto_epochs(task.splits.train_count, classifies=bool(task.model.labels))
        config = dataclasses.replace(config, train=dataclasses.replace(config.train, epochs=epochs))
    check_task(task, config)
    answers = TrainingAnswers(job, task) if isinstance(task, TokenTask) and not name else None
    if not name:
        check_best_by(config, [*task.figures, *(answers.figures if answers else ())])
        describe_figures(job, task.figures, answers.figures if answers else {})

    if isinstance(task, TokenTask):
        batcher = _train_transformer(job, task, name, config, reporter, answers, saves_last_step=bool(name))
        # The last steps may be in no checkpoint, so after a request to stop the model comes first.
        (is_in_haste,) = ranks.anyone(job.stop_requested)
        if not is_in_haste and (ranks.own() == 0 or batcher.has_sharded_model):  # which needs all ranks to answer
            show_samples(task, config, reporter, answers.untrained() if answers else {})
    else:
        _run_loop(job, name, _prepare_module(job, task), config, reporter, saves_last_step=bool(name))
    if isinstance(task, Preference) and not name:
        report_preferences(job, task)
    reporter.report(parameters=task.network.size())
    if not name:
        write_trainer_files(job)


def train_aside(job: Job, task: TokenTask, name: str, config: Config, answers: Answers | None = None) -> None:
    """As `train` with a `name`, under another config. The caller keeps what it needs of the result."""
    _train_transformer(job, task, name, config, Preliminary(job, name), answers, saves_last_step=False)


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


def _train_transformer(
    job: Job,
    task: TokenTask,
    name: str,
    config: Config,
    reporter: Reporter,
    answers: Answers | None,
    *,
    saves_last_step: bool,
) -> MicroBatcher:
    batcher, refit = _prepare_transformer(job, task, config, reporter, answers)
    with sharding_tables(task.network) if task.model.shards_tables else contextlib.nullcontext():
        _run_loop(job, name, batcher, config, reporter, refit, answers, saves_last_step=saves_last_step)
    stop_at_end_of_turn(task.network, task.encoder)
    return batcher


def _prepare_transformer(
    job: Job, task: TokenTask, config: Config, reporter: Reporter, answers: Answers | None
) -> tuple[MicroBatcher, Refit]:
    """Tune the memory, let the untouched model answer, refit the vocabulary, tokenise, and run any teacher once."""
    allocation = allocation_of(job)
    try_loss(task, config)
    weigh_classes(task, config, reporter)
    new_tokens = 0 if config.refit.mode == "never" else config.refit.new_tokens
    unlearned = _unlearned_tokens(job, task, reporter)
    longest = task.sequences * _longest_example(task, config)
    needs = Needs(longest, max(new_tokens, len(unlearned)), task.loss_bytes, job.shrinks)
    limit, can_shrink = tune_memory(task.model, config.train, needs, allocation, reporter)
    if can_shrink:
        job.offer_to_shrink()
    batcher = MicroBatcher(task, limit)

    if isinstance(answers, TrainingAnswers):
        answers.before_training()
    task.before_refit(reporter)
    refit = Refit(task, limit, config, allocation, reporter)
    refit.before_training(unlearned)
    task.tokenize(config.data.max_length, job.cache_dir, reporter)

    if isinstance(task, Preference):
        score_reference(task, batcher, job.cache_dir / "references", reporter)
    if isinstance(task, Distillation):
        task.total_steps = plan_schedule(config.train, len(task.data["train"])).total_steps
        if task.divergence.alpha < 1 and began_in_earlier_release(job):  # its labels' own share made that choice
            task.divergence = dataclasses.replace(task.divergence, chooses_among_alike=False)
    if isinstance(task, Distillation) and task.cache_bytes and not config.debug:
        if refit.has_later_rounds:
            job.log("teacher_cache", "not used, as each round of the refit moves the positions that it would hold")
        else:
            cache_teacher(task, batcher, config.train, job.cache_dir / "teachers", reporter)
    return batcher, refit


def _unlearned_tokens(job: Job, task: TokenTask, reporter: Reporter) -> list[int]:
    """Of the chat template's, those whose rows LoRA must train too, or the model could not end its turn."""
    model, network = task.model, task.network
    if not model.adapter or not network.head.layer or task.splits.shape == "text" or began_in_earlier_release(job):
        return []
    tokens = Encoder(model.tokenizer, network.family, 0).template_tokens()
    if unlearned := ranks.from_first(functools.partial(never_learned, network.head.layer.weight, tokens)):
        names = ", ".join(model.tokenizer.convert_ids_to_tokens(unlearned))
        reporter.event(
            "template_rows", f"the model has never learned {names}, whose rows are trained too", ids=unlearned
        )
    return unlearned


def _prepare_module(job: Job, task: Task[Any]) -> MicroBatcher:
    """Nothing is known of its memory, so a step begins as one micro-batch, which is halved if memory runs out."""
    check_plain_settings(job.config.train)
    if job.config.data.train:
        pin_of(job, "data.train")
    task.network.module.to(job.device)
    task.network.dtype = settle_precision(job)
    try_loss(task, job.config)
    most = max((job.config.train.micro_batch or job.config.train.batch_size) >> job.shrinks, 1)
    if most > 1:
        job.offer_to_shrink()
    return MicroBatcher(task, MicroBatchLimit(examples=most))


def _run_loop(
    job: Job,
    name: str,
    batcher: MicroBatcher,
    config: Config,
    reporter: Reporter,
    refit: Refit | None = None,
    answers: Answers | None = None,
    *,
    saves_last_step: bool,
) -> None:
    """`saves_last_step`, so that a later attempt does not train it again."""
    free_caches()
    trainer = Trainer(batcher, config, job.checkpoints_dir / name, allocation_of(job), reporter, refit, answers)
    trainer.train(saves_last_step=saves_last_step)
    del trainer  # and the optimizer's state with it
    # What follows must not depend on whether this attempt took the steps, or only loaded their end.
    batcher.task.network.module.eval().zero_grad()
    seed_torch(config.seed, *name.encode())
    free_caches()


def _longest_example(task: TokenTask, config: Config) -> int:
    """Exact where the sample is the whole training split; else the most that `data.max_length` allows."""
    model, splits = task.model, task.splits
    if len(splits.sample) >= config.refit.corpus_cap:
        return config.data.max_length
    encoder = Encoder(model.tokenizer, model.network.family, config.data.max_length, model.labels)
    examples = [*splits.sample, *itertools.islice(splits.valid, 1000)]
    encoded = encoder.encode(sides_of_all(examples) if task.sequences > 1 else examples)
    return max(max(len(example.inputs), len(example.targets), 1) for example in encoded)
