"""Tuning a teacher on the labelled examples, once for all runs that ask the same."""

import dataclasses
import importlib.util
import math
from pathlib import Path

import torch

from launcher.api import Config, Job, JobError, Refit, Train, refresh_folder, whole_folder
from retorta_ml.data.limits import SAMPLE_ROWS
from retorta_ml.data.splits import Splits
from retorta_ml.distributed import ranks
from retorta_ml.distributed.shards import gather_on_first
from retorta_ml.models.locate import ModelFiles, locate
from retorta_ml.models.saving import write_model
from retorta_ml.stages.distillation.examining import remove_checkpoints
from retorta_ml.stages.distillation.kept import cache_folder, share_folder
from retorta_ml.stages.distillation.planning import TUNING_METHODS, choose_tuning, tuning_work
from retorta_ml.stages.inputs import Teaching
from retorta_ml.stages.models import Placement, for_a_while, load_for_tuning, memory_of_rank
from retorta_ml.stages.training import train_aside
from retorta_ml.tasks.supervised import Supervised
from retorta_ml.training.schedule import steps_per_epoch

_AMPLE_STEPS, _MOST_EPOCHS = 200, 5
_NAME = "tuning"


def tuned_teacher(
    job: Job, splits: Splits, placement: Placement, teaching: Teaching, files: ModelFiles
) -> ModelFiles | None:
    """The run's `teacher/`, or None if there is no room to make it."""
    config, own = _tuning_config(job.config, splits.train_count), job.path / "teacher"
    recipe = config.train.max_steps, config.train.batch_size, config.train.class_weights, config.data.max_length
    loading = placement.dtype, teaching.quantize, placement.student.has_chat_template
    cached = cache_folder(job, "tuned-teachers", files.pin, splits.train.key, recipe, loading)
    is_own, is_cached = ranks.from_first(lambda: (own.is_dir(), cached.is_dir()))
    # Another run may have tuned it since this one began to train without.
    is_cached &= ranks.from_first(lambda: job.recall("tuning-method")) != {"name": None}
    if not is_own and is_cached:
        ranks.from_first(lambda: share_folder(cached, own))
        job.event("teacher_tuned", "by an earlier run, on the same examples", cached=True)
    elif not is_own:
        if not (way := _settle_method(job, config, splits, placement, teaching, files)):
            if files.family == "classifier" and not files.labels:
                raise JobError("The teacher cannot classify, and there is no room to tune it: ask for more memory.")
            return None
        name, shards = way
        train = dataclasses.replace(config.train, **dataclasses.asdict(TUNING_METHODS[name]))
        with for_a_while():
            _tune(job, dataclasses.replace(config, train=train), splits, placement, files, own, shards=shards)
        ranks.from_first(lambda: share_folder(own, cached))
        job.event("teacher_tuned", f"{name}, and kept in {own}", method=name, cached=False)
    remove_checkpoints(job, _NAME)
    refresh_folder(job.path)
    return locate(str(own), "the tuned teacher")


def _tuning_config(config: Config, examples: int) -> Config:
    """Few of the student's settings suit another model. Nor does it take the seed, so a sweep can share one teacher."""
    per_epoch, asked = steps_per_epoch(examples, config.train.batch_size), config.train
    steps = min(math.ceil(_AMPLE_STEPS / per_epoch), _MOST_EPOCHS) * per_epoch
    steps = min(steps, asked.max_steps or steps)
    taken = ("batch_size", "precision", "class_weights", "memory_reserve", "compile")
    train = Train(max_steps=steps, eval_steps=steps, **{name: getattr(asked, name) for name in taken})
    return dataclasses.replace(config, seed=0, train=train, refit=Refit(mode="never"))


def _settle_method(
    job: Job, config: Config, splits: Splits, placement: Placement, teaching: Teaching, files: ModelFiles
) -> tuple[str, bool] | None:
    """Its name, and whether to shard. Later attempts keep the name: checkpoints and the student's steps rest on it."""
    memory, device = memory_of_rank(job), torch.device(job.device).type

    def decide() -> tuple[str | None, bool]:
        earlier = job.recall("tuning-method")
        if not (work := tuning_work(config, files, splits.sample[:SAMPLE_ROWS])):
            return "with LoRA", False
        work = dataclasses.replace(work, device=device, value_bytes=placement.dtype.itemsize)
        can_quantize = importlib.util.find_spec("bitsandbytes") is not None
        chosen = choose_tuning(work, config.train, memory, files, teaching.quantize, can_quantize=can_quantize)
        name = earlier["name"] if earlier else chosen and chosen[0]
        if name or files.family != "classifier" or files.labels:  # else the run ends, and may come back with more room
            job.remember("tuning-method", {"name": name})
        return name, bool(name and TUNING_METHODS[name].can_shard and chosen and chosen[1].work.shards > 1)

    name, shards = ranks.from_first(decide)
    return (name, shards) if name else None


def _tune(
    job: Job, config: Config, splits: Splits, placement: Placement, files: ModelFiles, folder: Path, *, shards: bool
) -> None:
    model = load_for_tuning(job, config, splits, placement, files, shards=shards)
    train_aside(job, Supervised(model, dataclasses.replace(splits, test=None)), _NAME, config)
    gather_on_first(model.network.module)
    if ranks.own() == 0:
        if not model.adapter:  # quotas are small, and a teacher is judged as it is stored
            model.network.module.to(placement.dtype if placement.dtype.itemsize == 2 else torch.bfloat16)
        with whole_folder(folder) as draft:
            write_model(model, draft)
    ranks.wait_for_all()
