"""A distillation's memory: its steps, and also answering and the teacher's tuning. Nothing here imports torch."""

import dataclasses
import functools
import math
from collections.abc import Sequence

from launcher.api import Config, Estimate, Place, Preflight, Train
from retorta_ml.data.examples import Example
from retorta_ml.data.limits import SAMPLE_ROWS
from retorta_ml.memory.answering import USEFUL_PROMPTS, AnswerMemory
from retorta_ml.memory.estimate import Method, Workload, trained_parameters
from retorta_ml.memory.sizing import Fit, fit_step
from retorta_ml.models.locate import ModelFiles
from retorta_ml.stages.inputs import Teaching, find_model, sample_data
from retorta_ml.stages.planning import CUDA_HOST_BYTES, HOST_MARGIN, describe_work, plan_training, stored_bytes

TUNING_METHODS = {
    "in full": Method(),
    "with LoRA": Method(16),
    "with LoRA on 4-bit weights": Method(16, "4bit"),
}
_CHECKPOINTS_ON_DISK = 3


def plan_distillation(preflight: Preflight, places: Sequence[Place], key: str, teaching: Teaching) -> list[Estimate]:
    """As `plan_training`. A run's parts come one after the other, so its peak is that of the largest."""
    if not (estimates := plan_training(preflight, places, key, teaching)):
        return []
    config = dataclasses.replace(preflight.config, ranks=1, nodes=1) if preflight.config.debug else preflight.config
    student, teacher = find_model(preflight, teaching.student_key(key)), find_model(preflight, teaching.key)
    examples = sample_data(preflight).examples[:SAMPLE_ROWS]
    work, alone = describe_work(config, [student, teacher], examples, teaching), tuning_work(config, teacher, examples)
    assert work
    assert alone
    may_tune = teaching.tune != "never" and bool(config.data.train or not config.data.unlabeled)
    planned = []
    for place in places:
        precision = config.train.precision
        is_half = precision in ("bf16", "fp16") or (precision, place.device) == ("auto", "cuda")
        placed = functools.partial(dataclasses.replace, device=place.device, value_bytes=4 - 2 * is_half)
        sharing = config.ranks_per_node if place.device == "cpu" else 1
        memory = (place.memory_bytes or math.inf) / sharing
        tuning = choose_tuning(placed(alone), config.train, memory, teacher, teaching.quantize)
        for estimate in (estimate for estimate in estimates if estimate.place == place.name):
            covered = _with_answering(estimate, placed(work), config, teaching, memory)
            planned.append(_with_tuning(covered, tuning, config, teacher) if may_tune else covered)
    return planned


def tuning_work(config: Config, teacher: ModelFiles, examples: Sequence[Example]) -> Workload | None:
    work = describe_work(config, [teacher], examples, None)
    return work and dataclasses.replace(work, new_tokens=0)


def choose_tuning(
    work: Workload, train: Train, memory: float, teacher: ModelFiles, quantize: str, *, can_quantize: bool = True
) -> tuple[str, Fit] | None:
    """The first of `TUNING_METHODS` that fits in one rank's `memory`. The plan and the node both ask."""
    train = dataclasses.replace(train, micro_batch=None, gradient_checkpointing=None, parallel="auto")
    for name, method in TUNING_METHODS.items():
        if method.quantize != "none":
            is_possible = can_quantize and not teacher.base
        else:  # a user who stores the teacher in few bits has said that it is too large for more
            is_possible = quantize == "none" and not teacher.is_quantized
        if is_possible:
            fit = fit_step(work, method, train, memory, work.ranks if method.can_shard else 1)
            if fit.peak <= memory * (1 - train.memory_reserve):
                return name, fit
    return None


def _with_answering(estimate: Estimate, work: Workload, config: Config, teaching: Teaching, memory: float) -> Estimate:
    """The teacher answers while it is alone, in as large batches as fit. The student answers beside all of a step."""
    assert work.frozen
    parts, longest, sharing = estimate.parts, work.lengths.longest, _sharing(work, config)
    teacher, student = (AnswerMemory(shape, work.device, work.value_bytes) for shape in (work.frozen.shape, work.shape))
    loaded, each = parts["teacher"] + parts["runtime"], teacher.batch(1, longest, 0)
    room = min(memory * (1 - config.train.memory_reserve) - loaded / sharing, teacher.useful())
    prompts = max(min(int(room // each), USEFUL_PROMPTS[work.device]), 1) if config.data.unlabeled else 1
    peaks = [loaded + sharing * prompts * each]
    if teaching.on_policy:
        batch = max(
            min(student.batch(work.batch_size, longest, 0), student.within_step()), student.batch(1, longest, 0)
        )
        # Autocast keeps a 16-bit copy of the trained weights while they answer.
        copy = parts["gradients"] // 2 * (work.value_bytes == 2)
        parts = parts | {"answering": sharing * batch + copy}
        peaks.append(loaded + sum(parts[name] for name in ("weights", "gradients", "optimizer", "answering")))
    return _raised(dataclasses.replace(estimate, parts=parts), max(peaks), work.device)


def _with_tuning(estimate: Estimate, tuning: tuple[str, Fit] | None, config: Config, teacher: ModelFiles) -> Estimate:
    if not tuning:
        return dataclasses.replace(estimate, remark=f"{estimate.remark}; no room to tune the teacher")
    name, fit = tuning
    trained = 4 * trained_parameters(fit.work, TUNING_METHODS[name])
    checkpoint = trained + fit.step.parts["optimizer"] * fit.work.shards
    loading = config.ranks_per_node * CUDA_HOST_BYTES + max(stored_bytes(teacher) + trained, checkpoint)
    estimate = dataclasses.replace(
        estimate,
        remark=f"{estimate.remark}; the teacher can be tuned {name}",
        host_bytes=max(estimate.host_bytes, int(HOST_MARGIN * loading) * (fit.work.device == "cuda")),
        # The tuning's checkpoints are gone before the student's come.
        disk_bytes=max(estimate.disk_bytes, _CHECKPOINTS_ON_DISK * checkpoint) + trained,
    )
    return _raised(estimate, _sharing(fit.work, config) * fit.peak, fit.work.device, config.train.memory_reserve)


def _sharing(work: Workload, config: Config) -> int:
    return config.ranks_per_node if work.device == "cpu" else 1


def _raised(estimate: Estimate, peak: int, device: str, reserve: float = 0) -> Estimate:
    host = int(HOST_MARGIN * peak / (1 - reserve)) if device == "cpu" else 0
    return dataclasses.replace(
        estimate, peak_bytes=max(estimate.peak_bytes, peak), host_bytes=max(estimate.host_bytes, host)
    )
