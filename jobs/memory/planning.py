"""What a training job tells the launcher before the queue: its needs for each place and method. No torch."""

import dataclasses
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jobs.data.limits import SAMPLE_ROWS
from jobs.memory.estimate import (
    STATE_BYTES,
    Lengths,
    Method,
    Workload,
    heap_hole_bytes,
    step_memory,
    trained_parameters,
)
from jobs.memory.lengths import estimate_lengths
from jobs.memory.methods import list_methods, lora_rank_for
from jobs.memory.shapes import Shape, read_shape
from jobs.memory.sizing import USEFUL_TOKENS, choose_sizing
from jobs.models.locate import ModelFiles
from jobs.training.checks import find_model, sample_data
from jobs.training.method_checks import check_method
from launcher.api import Config, Estimate, Place, Preflight, Train

# Beside the tensors. On the CPU: Python, torch, transformers and the supervisor. On a GPU: CUDA's context.
RUNTIME_BYTES = {"cpu": 600 * 2**20, "cuda": 600 * 2**20}
_CUDA_HOST_BYTES = 4 * 2**30  # CUDA's libraries and pinned buffers, on top of Python
_HOST_MARGIN = 1.25
_CHECKPOINTS_ON_DISK = 3  # two that are kept, and one being written
_SHORTEST_SUGGESTED = 128


@dataclasses.dataclass(frozen=True)
class _Variant:
    """The run as it was asked, or with `changes` that a refusal may suggest."""

    work: Workload
    train: Train
    changes: dict[str, Any]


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
    files = [find_model(preflight, name) for name in (key, teacher_key) if name]
    shapes = [shape for model in files if (shape := _shape_of(model, config.train.dropout))]
    if len(shapes) < len(files):
        preflight.notes.append("No plan: the model's config does not give its size, so only the node can tell.")
        return []
    examples = sample_data(preflight).examples
    lengths = estimate_lengths(examples, files[0], config.data.max_length, is_whole=len(examples) < SAMPLE_ROWS)
    is_half = config.train.precision in ("bf16", "fp16")
    estimates = []
    for place in places:
        work = Workload(
            shape=shapes[0].with_layers(layers) if layers else shapes[0],
            lengths=lengths,
            batch_size=config.train.batch_size,
            device=place.device,
            value_bytes=2 if is_half or (config.train.precision == "auto" and place.device == "cuda") else 4,
            new_tokens=0 if config.refit.mode == "never" else config.refit.new_tokens,
            teacher=shapes[1] if teacher_key else None,
            teacher_quantize=preflight.settings.teacher_quantize if teacher_key else "none",
        )
        stored = sum(_stored_bytes(model, shape) for model, shape in zip(files, shapes, strict=True))
        is_merged = bool(files[0].base or layers)
        for variant in _variants(config, work, place):
            rank = variant.changes.get("train.lora_rank") or _rank(preflight, place)
            for name, method in list_methods(config.train, rank, can_quantize=not is_merged).items():
                estimates.append(_estimate(variant, place, name, method, stored, is_merged=is_merged))
    return estimates


def _rank(preflight: Preflight, place: Place) -> int:
    is_open = "train.lora_rank" in preflight.open_keys
    return (not is_open and preflight.config.train.lora_rank) or lora_rank_for(place)


def _variants(config: Config, work: Workload, place: Place) -> Iterator[_Variant]:
    train, lengths = config.train, work.lengths
    yield _Variant(work, train, {})
    if train.gradient_checkpointing is False or train.micro_batch:
        tuned = dataclasses.replace(train, gradient_checkpointing=None, micro_batch=None)
        was_set = {"gradient_checkpointing": train.gradient_checkpointing is False, "micro_batch": train.micro_batch}
        yield _Variant(work, tuned, {f"train.{name}": "auto" for name in was_set if was_set[name]})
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


def _estimate(variant: _Variant, place: Place, name: str, method: Method, stored: int, *, is_merged: bool) -> Estimate:
    """With the micro-batch and the checkpointing that the node is expected to choose."""
    work, train, runtime = variant.work, variant.train, RUNTIME_BYTES[place.device]
    if method.quantize != "none":
        runtime += heap_hole_bytes(map(math.prod, work.shape.matrices), work.value_bytes, place.device)
    longest, share = work.lengths.longest, 1 - train.memory_reserve
    least, most = longest, min(USEFUL_TOKENS[place.device], work.step_tokens)
    if train.micro_batch:
        least = most = min(dataclasses.replace(work, batch_size=train.micro_batch).step_tokens, work.step_tokens)
    sizing = choose_sizing(
        lambda tokens, recomputes: step_memory(work, method, tokens, recomputes=recomputes).peak + runtime,
        room=(place.memory_bytes or math.inf) * share,
        least=least,
        most=most,
        recomputes=train.gradient_checkpointing,
    )
    step = step_memory(work, method, sizing.tokens, recomputes=sizing.recomputes)

    trained = trained_parameters(work, method)
    checkpoint = trained * (4 + STATE_BYTES[method.optimizer])
    result = work.shape.parameters * work.value_bytes if method.lora_rank and is_merged else 4 * trained
    if place.device == "cuda":
        # Weight files are mapped while they load; a checkpoint is read whole, and the result is gathered whole.
        host = (_CUDA_HOST_BYTES + max(stored, checkpoint, result)) * _HOST_MARGIN
    else:
        loading = step.parts["weights"] + step.parts["teacher"] + stored
        host = (runtime + max(step.peak / share, loading)) * _HOST_MARGIN
    settings = {f"train.{key}": value for key, value in dataclasses.asdict(method).items()}
    return Estimate(
        place=place.name,
        method=", ".join([name, *(f"{key}={value}" for key, value in variant.changes.items())]),
        settings=variant.changes | settings,
        parts=step.parts | {"runtime": runtime},
        peak_bytes=step.peak + runtime,
        host_bytes=int(host),
        disk_bytes=int(checkpoint * (_CHECKPOINTS_ON_DISK + bool(train.patience)) + result),
        is_guess=not all(shape.is_known for shape in (work.shape, work.teacher) if shape),
        remark=f"micro-batches of {sizing.tokens:,} tokens" + ", with gradient checkpointing" * sizing.recomputes,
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


def _stored_bytes(files: ModelFiles, shape: Shape) -> int:
    is_half = "16" in str(files.config.get("dtype") or files.config.get("torch_dtype"))
    return shape.parameters * (2 if is_half else 4)
