"""What a training job tells the launcher before the queue: its needs for each place and method. No torch."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

from launcher.api import Config, Estimate, Place, Preflight, Train
from retorta_ml.data.examples import Example
from retorta_ml.data.limits import SAMPLE_ROWS
from retorta_ml.data.preferences import sides_of_all
from retorta_ml.memory.estimate import Frozen, Lengths, Method, Workload, trained_parameters
from retorta_ml.memory.lengths import estimate_lengths
from retorta_ml.memory.scaling import advise_on_gpus
from retorta_ml.memory.shapes import shape_of
from retorta_ml.memory.sizing import Fit, fit_step
from retorta_ml.models.locate import ModelFiles
from retorta_ml.models.vocabularies import differ_in_tokens
from retorta_ml.stages.checks import check_method
from retorta_ml.stages.inputs import DataSample, Teaching, find_model, sample_data
from retorta_ml.stages.token_checks import note_lost_tokens
from retorta_ml.tasks import FOLDING_BYTES, LOSS_BYTES

CUDA_HOST_BYTES = 4 * 2**30  # CUDA's libraries and pinned buffers, on top of Python
HOST_MARGIN = 1.25
_CHECKPOINTS_ON_DISK = 3  # two that are kept, and one being written
_SHORTEST_SUGGESTED = 128
_TAKE_NO_MEMORY = ("lr", "epochs", "max_steps", "weight_decay", "max_grad_norm", "schedule", "warmup", "eval_steps")


@dataclasses.dataclass(frozen=True)
class _Variant:
    """The run as it was asked, or with `changes` that a refusal may suggest."""

    work: Workload
    train: Train
    changes: dict[str, Any]


def plan_training(
    preflight: Preflight,
    places: Sequence[Place],
    key: str = "model",
    teaching: Teaching | None = None,
    *,
    pairs: bool = False,
) -> list[Estimate]:
    """For the model that `job.KEY` names; with `pairs`, on preferences. Empty if its config is not a transformer's."""
    config = preflight.config
    check_method(config)
    if config.debug:
        config = dataclasses.replace(config, ranks=1, nodes=1)
    files = [
        find_model(preflight, name) for name in ((teaching.student_key(key), teaching.key) if teaching else (key,))
    ]
    if f"job.{teaching.student_key(key) if teaching else key}" not in preflight.inputs:  # `retorta plan` has no check
        note_lost_tokens(preflight, files[0], sample_data(preflight))
    # Without the keys that take no memory, the points of most sweeps have one plan.
    neutral = {key: getattr(Train(), key) for key in _TAKE_NO_MEMORY}
    config = dataclasses.replace(config, seed=0, job={}, train=dataclasses.replace(config.train, **neutral))
    rank = 0 if "train.lora_rank" in preflight.open_keys else config.train.lora_rank or 0
    estimates = preflight.once(_plan, config, places, files, sample_data(preflight), teaching, rank, pairs)
    if estimates is None:
        preflight.notes.append("No plan: the model's config does not give its size, so only the node can tell.")
    return estimates or []


def _plan(
    config: Config,
    places: Sequence[Place],
    files: Sequence[ModelFiles],
    sample: DataSample,
    teaching: Teaching | None,
    asked_rank: int,
    pairs: bool,
) -> list[Estimate] | None:
    if not (work := describe_work(config, files, sample.examples, teaching)):
        return None
    if pairs:  # the two answers of one pair go through the model together
        longest = estimate_lengths(
            sides_of_all(sample.examples), files[0], config.data.max_length, is_whole=len(sample.examples) < SAMPLE_ROWS
        ).longest
        work = dataclasses.replace(
            work, new_tokens=0, lengths=Lengths(2 * longest, 2 * work.lengths.mean, work.lengths.target_share)
        )
    stored = sum(stored_bytes(model) for model in files)
    is_merged, estimates = bool(files[0].base or (teaching and teaching.student_layers)), []
    for place in places:
        precision = config.train.precision
        is_half = precision in ("bf16", "fp16") or (precision == "auto" and place.device == "cuda")
        # Under `auto` the node may well stay eager, which takes more. On the CPU, attention is never compiled.
        is_compiled = bool(config.train.compile) and place.device == "cuda" and is_half
        placed = dataclasses.replace(work, device=place.device, value_bytes=4 - 2 * is_half, is_compiled=is_compiled)
        for variant in _variants(config, placed, place):
            rank = variant.changes.get("train.lora_rank") or asked_rank or _lora_rank_for(place)
            for name, method in _list_methods(config.train, rank, can_quantize=not is_merged).items():
                if fit := _fit_at(place, config, variant, method, is_quantized=files[0].is_quantized):
                    estimates.append(_estimate(fit, variant, place, config, name, method, stored, is_merged=is_merged))
    return estimates


def describe_work(
    config: Config, files: Sequence[ModelFiles], examples: Sequence[Example], teaching: Teaching | None
) -> Workload | None:
    """For one rank, on the CPU in fp32. `files` are the trained model's, then any teacher's."""
    shapes = [shape for model in files if (shape := shape_of(model, config.train.dropout))]
    if len(shapes) < len(files):
        return None
    layers = teaching and teaching.student_layers
    return Workload(
        shape=shapes[0].with_layers(layers) if layers else shapes[0],
        lengths=estimate_lengths(examples, files[0], config.data.max_length, is_whole=len(examples) < SAMPLE_ROWS),
        batch_size=math.ceil(config.train.batch_size / config.world_size),
        device="cpu",
        value_bytes=4,
        new_tokens=0 if config.refit.mode == "never" else config.refit.new_tokens,
        frozen=Frozen(shapes[1], teaching.quantize, _loss_bytes(teaching, *files)) if teaching else None,
        ranks=config.world_size,
    )


def _loss_bytes(teaching: Teaching, student: ModelFiles, teacher: ModelFiles) -> int:
    is_folded = student.family != "classifier" and differ_in_tokens(student.tokenizer_folder, teacher.tokenizer_folder)
    return LOSS_BYTES[teaching.loss] + FOLDING_BYTES * is_folded


def _lora_rank_for(place: Place) -> int:
    """In decimal gigabytes, so that a card sold as 8 GB, of which torch sees under 8 GiB, counts as one."""
    if place.device == "cpu" or place.memory_bytes is None:
        return 16
    return 4 if place.memory_bytes < 4e9 else 8 if place.memory_bytes < 8e9 else 16


def _list_methods(train: Train, rank: int, *, can_quantize: bool) -> dict[str, Method]:
    """By name, from the least lossy to the most. Those that the settings rule out are for a refusal to suggest."""
    optimizer = train.optimizer
    plain = optimizer.removesuffix("_8bit")
    methods = {
        "full training": Method(0, "none", plain),
        "full training with 8-bit state": Method(0, "none", f"{plain}_8bit"),
        "LoRA": Method(rank, "none", optimizer),
    }
    if can_quantize:
        methods |= {f"LoRA on {bits}-bit weights": Method(rank, f"{bits}bit", optimizer) for bits in (8, 4)}
    return methods


def _fit_at(place: Place, config: Config, variant: _Variant, method: Method, *, is_quantized: bool) -> Fit | None:
    """None for a method that rules out the sharding which was asked for."""
    shardable_over = config.world_size if method.can_shard and not is_quantized else 1
    if variant.train.parallel == "fsdp" and shardable_over < config.world_size:
        return None
    memory = (place.memory_bytes or math.inf) / _ranks_sharing(place, config)
    return fit_step(variant.work, method, variant.train, memory, shardable_over)


def _ranks_sharing(place: Place, config: Config) -> int:
    return config.ranks_per_node if place.device == "cpu" else 1


def _variants(config: Config, work: Workload, place: Place) -> Iterator[_Variant]:
    train, lengths = config.train, work.lengths
    yield _Variant(work, train, {})
    if train.gradient_checkpointing is False or train.micro_batch:
        tuned = dataclasses.replace(train, gradient_checkpointing=None, micro_batch=None)
        was_set = {"gradient_checkpointing": train.gradient_checkpointing is False, "micro_batch": train.micro_batch}
        yield _Variant(work, tuned, {f"train.{name}": "auto" for name in was_set if was_set[name]})
    if config.world_size > 1 and train.parallel != "auto":
        yield _Variant(work, dataclasses.replace(train, parallel="auto"), {"train.parallel": "auto"})
    if work.frozen and work.frozen.quantize != "4bit":
        for quantize in ("8bit", "4bit"):
            quantized = dataclasses.replace(work, frozen=dataclasses.replace(work.frozen, quantize=quantize))
            yield _Variant(quantized, train, {"job.teacher_quantize": quantize})
    if (train.lora_rank or 0) > _lora_rank_for(place):
        yield _Variant(work, train, {"train.lora_rank": _lora_rank_for(place)})
    sides = 2 if work.shape.family == "seq2seq" else 1
    length = config.data.max_length
    while (length := length // 2) >= _SHORTEST_SUGGESTED:
        if (most := sides * length) < lengths.longest:
            shorter = Lengths(most, min(lengths.mean, most), lengths.target_share)
            yield _Variant(dataclasses.replace(work, lengths=shorter), train, {"data.max_length": length})


def _estimate(
    fit: Fit,
    variant: _Variant,
    place: Place,
    config: Config,
    name: str,
    method: Method,
    stored: int,
    *,
    is_merged: bool,
) -> Estimate:
    work, train, step, sizing = fit.work, variant.train, fit.step, fit.sizing
    trained, local_ranks = trained_parameters(work, method), config.ranks_per_node
    checkpoint = 4 * trained + step.parts["optimizer"] * work.shards
    result = work.shape.parameters * work.value_bytes if method.lora_rank and is_merged else 4 * trained
    # One of a node's ranks at a time holds a whole model: before it is sharded, and to save it.
    loaded = work.shape.parameters * (work.value_bytes if method.lora_rank else 4)
    teacher = work.frozen and work.frozen.shape
    whole = max(loaded, teacher.parameters * work.value_bytes if teacher else 0) if work.shards > 1 else 0
    if place.device == "cuda":
        # Files of weights and checkpoints are mapped while they load, once for all ranks. The result is gathered whole.
        host: float = local_ranks * CUDA_HOST_BYTES + max(stored + whole, checkpoint, result)
    else:
        loading = local_ranks * (step.parts["weights"] + step.parts["frozen"]) + stored + whole
        host = local_ranks * fit.runtime + max(local_ranks * step.peak / (1 - train.memory_reserve), loading)
    sharing = _ranks_sharing(place, config)
    remark = f"micro-batches of {sizing.tokens:,} tokens" + ", with gradient checkpointing" * sizing.recomputes
    if config.world_size > 1:
        remark = f"{'FSDP2' if work.shards > 1 else 'DDP'} over {config.world_size} ranks, {remark}"
    settings = {f"train.{key}": value for key, value in dataclasses.asdict(method).items()}
    whole_step = dataclasses.replace(work, batch_size=train.batch_size)
    may_advise = place.device == "cuda" and work.shards == 1 and not variant.changes
    parts = step.parts | {"runtime": fit.runtime}
    was_chosen = method.optimizer != config.train.optimizer and method.optimizer.endswith("_8bit")
    return Estimate(
        place=place.name,
        method=", ".join([name, *(f"{key}={value}" for key, value in variant.changes.items())]),
        settings=variant.changes | settings,
        parts={"teacher" if part == "frozen" else part: sharing * size for part, size in parts.items()},
        peak_bytes=sharing * fit.peak,
        host_bytes=int(host * HOST_MARGIN),
        disk_bytes=int(checkpoint * (_CHECKPOINTS_ON_DISK + bool(train.patience or train.best_by)) + result),
        is_guess=not all(shape.is_known for shape in (work.shape, teacher) if shape),
        remark=remark,
        is_sharded=work.shards > 1,
        advice_on_gpus=advise_on_gpus(whole_step, method, max(config.world_size, 2)) if may_advise else "",
        packages=("bitsandbytes",) if method.quantize != "none" or was_chosen else (),
    )


def stored_bytes(files: ModelFiles) -> int:
    shape = shape_of(files, None)
    is_half = "16" in str(files.config.get("dtype") or files.config.get("torch_dtype"))
    return shape.parameters * (2 if is_half else 4) if shape else 0
