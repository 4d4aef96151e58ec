"""What a training job tells the launcher before the queue: its needs for each place and method. No torch."""

import dataclasses
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from launcher.api import Config, Estimate, Place, Preflight, Train
from retorta_ml.data.examples import Example
from retorta_ml.data.limits import SAMPLE_ROWS
from retorta_ml.distributed.scaling import advise_on_gpus
from retorta_ml.memory.estimate import (
    Lengths,
    Method,
    StepMemory,
    Workload,
    heap_hole_bytes,
    step_memory,
    trained_parameters,
)
from retorta_ml.memory.lengths import estimate_lengths
from retorta_ml.memory.methods import list_methods, lora_rank_for
from retorta_ml.memory.shapes import Shape, read_shape
from retorta_ml.memory.sizing import USEFUL_TOKENS, Sizing, choose_sizing
from retorta_ml.models.locate import ModelFiles
from retorta_ml.training.checks import DataSample, find_model, sample_data
from retorta_ml.training.method_checks import can_shard, check_method

# Beside the tensors. On the CPU: Python, torch, transformers and the supervisor. On a GPU: CUDA's context.
RUNTIME_BYTES = {"cpu": 600 * 2**20, "cuda": 600 * 2**20}
_CUDA_HOST_BYTES = 4 * 2**30  # CUDA's libraries and pinned buffers, on top of Python
_HOST_MARGIN = 1.25
_CHECKPOINTS_ON_DISK = 3  # two that are kept, and one being written
_SHORTEST_SUGGESTED = 128
_TAKE_NO_MEMORY = ("lr", "epochs", "max_steps", "weight_decay", "max_grad_norm", "schedule", "warmup", "eval_steps")


@dataclasses.dataclass(frozen=True)
class Teaching:
    """The settings of a distillation that take memory."""

    quantize: str = "none"
    loss: str = "kl"

    @classmethod
    def of(cls, settings: Any) -> "Teaching":
        return cls(settings.teacher_quantize, settings.loss)


@dataclasses.dataclass(frozen=True)
class _Variant:
    """The run as it was asked, or with `changes` that a refusal may suggest."""

    work: Workload
    train: Train
    changes: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Fit:
    """One rank's step, as the node is expected to arrange it."""

    work: Workload
    sizing: Sizing
    step: StepMemory
    runtime: int

    @property
    def peak(self) -> int:
        return self.step.peak + self.runtime


def plan_training(
    preflight: Preflight,
    places: Sequence[Place],
    key: str,
    *,
    teacher_key: str | None = None,
    layers: int | None = None,
) -> list[Estimate]:
    """For the model of the setting `job.KEY`, cut to `layers`. Empty if its config is not a transformer's."""
    config = preflight.config
    check_method(config)
    if config.debug:
        config = dataclasses.replace(config, ranks=1, nodes=1)
    files = [find_model(preflight, name) for name in (key, teacher_key) if name]
    teaching = Teaching.of(preflight.settings) if teacher_key else Teaching()
    # Without the keys that take no memory, the points of most sweeps have one plan.
    neutral = {key: getattr(Train(), key) for key in _TAKE_NO_MEMORY}
    config = dataclasses.replace(config, seed=0, job={}, train=dataclasses.replace(config.train, **neutral))
    rank = 0 if "train.lora_rank" in preflight.open_keys else config.train.lora_rank or 0
    estimates = preflight.once(_plan, config, places, files, sample_data(preflight), layers, teaching, rank)
    if estimates is None:
        preflight.notes.append("No plan: the model's config does not give its size, so only the node can tell.")
    return estimates or []


def _plan(
    config: Config,
    places: Sequence[Place],
    files: Sequence[ModelFiles],
    sample: DataSample,
    layers: int | None,
    teaching: Teaching,
    asked_rank: int,
) -> list[Estimate] | None:
    if not (work := describe_work(config, files, sample.examples, layers, teaching)):
        return None
    stored = sum(_stored_bytes(model) for model in files)
    is_merged, estimates = bool(files[0].base or layers), []
    for place in places:
        precision = config.train.precision
        is_half = precision in ("bf16", "fp16") or (precision == "auto" and place.device == "cuda")
        # Under `auto` the node may well stay eager, which takes more. On the CPU, attention is never compiled.
        is_compiled = bool(config.train.compile) and place.device == "cuda" and is_half
        placed = dataclasses.replace(work, device=place.device, value_bytes=4 - 2 * is_half, is_compiled=is_compiled)
        for variant in _variants(config, placed, place):
            rank = variant.changes.get("train.lora_rank") or asked_rank or lora_rank_for(place)
            for name, method in list_methods(config.train, rank, can_quantize=not is_merged).items():
                if fit := _fit_at(place, config, variant, method, is_quantized=files[0].is_quantized):
                    estimates.append(_estimate(fit, variant, place, config, name, method, stored, is_merged=is_merged))
    return estimates


def describe_work(
    config: Config, files: Sequence[ModelFiles], examples: Sequence[Example], layers: int | None, teaching: Teaching
) -> Workload | None:
    """For one rank, on the CPU in fp32. `files` are the trained model's, then any teacher's."""
    shapes = [shape for model in files if (shape := _shape_of(model, config.train.dropout))]
    if len(shapes) < len(files):
        return None
    return Workload(
        shape=shapes[0].with_layers(layers) if layers else shapes[0],
        lengths=estimate_lengths(examples, files[0], config.data.max_length, is_whole=len(examples) < SAMPLE_ROWS),
        batch_size=math.ceil(config.train.batch_size / config.world_size),
        device="cpu",
        value_bytes=4,
        new_tokens=0 if config.refit.mode == "never" else config.refit.new_tokens,
        teacher=shapes[1] if len(shapes) > 1 else None,
        teacher_quantize=teaching.quantize,
        loss=teaching.loss,
        ranks=config.world_size,
    )


def fit_step(work: Workload, method: Method, train: Train, memory: float, shardable_over: int) -> Fit:
    """In one rank's `memory`. Under `train.parallel=auto`, sharded only if whole weights do not leave the reserve."""
    room = memory * (1 - train.memory_reserve)
    whole = _fit(work, method, train, room)
    if shardable_over == 1 or train.parallel == "ddp" or (train.parallel == "auto" and whole.peak <= room):
        return whole
    sharded = _fit(dataclasses.replace(work, shards=shardable_over), method, train, room)
    return sharded if train.parallel == "fsdp" or sharded.peak < whole.peak else whole


def _fit_at(place: Place, config: Config, variant: _Variant, method: Method, *, is_quantized: bool) -> Fit | None:
    """None for a method that rules out the sharding which was asked for."""
    shardable_over = config.world_size if can_shard(method.quantize, method.optimizer) and not is_quantized else 1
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
    if work.teacher and work.teacher_quantize != "4bit":
        for quantize in ("8bit", "4bit"):
            quantized = dataclasses.replace(work, teacher_quantize=quantize)
            yield _Variant(quantized, train, {"job.teacher_quantize": quantize})
    if (train.lora_rank or 0) > lora_rank_for(place):
        yield _Variant(work, train, {"train.lora_rank": lora_rank_for(place)})
    sides = 2 if work.shape.family == "seq2seq" else 1
    length = config.data.max_length
    while (length := length // 2) >= _SHORTEST_SUGGESTED:
        if (most := sides * length) < lengths.longest:
            shorter = Lengths(most, min(lengths.mean, most), lengths.target_share)
            yield _Variant(dataclasses.replace(work, lengths=shorter), train, {"data.max_length": length})


def _fit(work: Workload, method: Method, train: Train, room: float) -> Fit:
    runtime, longest = RUNTIME_BYTES[work.device], work.lengths.longest
    if method.quantize != "none":
        runtime += heap_hole_bytes(map(math.prod, work.shape.matrices), work.value_bytes, work.device)
    least, most = longest, min(USEFUL_TOKENS[work.device], work.step_tokens)
    if train.micro_batch:
        least = most = min(dataclasses.replace(work, batch_size=train.micro_batch).step_tokens, work.step_tokens)
    sizing = choose_sizing(
        lambda tokens, recomputes: step_memory(work, method, tokens, recomputes=recomputes).peak + runtime,
        room=room,
        least=least,
        most=most,
        recomputes=train.gradient_checkpointing,
    )
    return Fit(work, sizing, step_memory(work, method, sizing.tokens, recomputes=sizing.recomputes), runtime)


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
    whole = max(loaded, work.teacher.parameters * work.value_bytes if work.teacher else 0) if work.shards > 1 else 0
    if place.device == "cuda":
        # Files of weights and checkpoints are mapped while they load, once for all ranks. The result is gathered whole.
        host: float = local_ranks * _CUDA_HOST_BYTES + max(stored + whole, checkpoint, result)
    else:
        loading = local_ranks * (step.parts["weights"] + step.parts["teacher"]) + stored + whole
        host = local_ranks * fit.runtime + max(local_ranks * step.peak / (1 - train.memory_reserve), loading)
    sharing = _ranks_sharing(place, config)
    remark = f"micro-batches of {sizing.tokens:,} tokens" + ", with gradient checkpointing" * sizing.recomputes
    if config.world_size > 1:
        remark = f"{'FSDP2' if work.shards > 1 else 'DDP'} over {config.world_size} ranks, {remark}"
    settings = {f"train.{key}": value for key, value in dataclasses.asdict(method).items()}
    whole_step = dataclasses.replace(work, batch_size=train.batch_size)
    may_advise = place.device == "cuda" and work.shards == 1 and not variant.changes
    return Estimate(
        place=place.name,
        method=", ".join([name, *(f"{key}={value}" for key, value in variant.changes.items())]),
        settings=variant.changes | settings,
        parts={part: sharing * size for part, size in (step.parts | {"runtime": fit.runtime}).items()},
        peak_bytes=sharing * fit.peak,
        host_bytes=int(host * _HOST_MARGIN),
        disk_bytes=int(checkpoint * (_CHECKPOINTS_ON_DISK + bool(train.patience)) + result),
        is_guess=not all(shape.is_known for shape in (work.shape, work.teacher) if shape),
        remark=remark,
        is_sharded=work.shards > 1,
        advice_on_gpus=advise_on_gpus(whole_step, method, max(config.world_size, 2)) if may_advise else "",
    )


def _shape_of(files: ModelFiles, dropout: float | None) -> Shape | None:
    shape = read_shape(files.config, files.family)
    if shape and not shape.is_known:
        shape = read_shape(files.config, files.family, sum(map(_count_parameters, _weight_files(files))))
    if shape and dropout is not None:
        return dataclasses.replace(shape, drops=dropout > 0, drops_attention=dropout > 0)
    return shape


def _weight_files(files: ModelFiles) -> list[Path]:
    return _weight_files(files.base) if files.base else list(files.folder.glob("model*.safetensors"))


def _count_parameters(path: Path) -> int:
    """From the header of a safetensors file. A damaged one counts as none: loading it will say what is wrong."""
    try:
        with path.open("rb") as file:
            header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), 2**26)))
        return sum(math.prod(tensor["shape"]) for name, tensor in header.items() if name != "__metadata__")
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return 0


def _stored_bytes(files: ModelFiles) -> int:
    shape = _shape_of(files, None)
    is_half = "16" in str(files.config.get("dtype") or files.config.get("torch_dtype"))
    return shape.parameters * (2 if is_half else 4) if shape else 0
