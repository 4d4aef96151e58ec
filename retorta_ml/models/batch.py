"""Examples as the tensors that a model takes: packed in one row, or padded in several."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from retorta_ml.data.examples import Family, LabelKind
from retorta_ml.data.tokenizing import IGNORED, Encoded
from retorta_ml.models.packing import Packing, make_spans, share_beginnings

PROBLEM_TYPES: dict[LabelKind, str] = {
    "class": "single_label_classification",
    "classes": "multi_label_classification",
    "score": "regression",
}


def label_kind_of(config: Any) -> LabelKind:
    if config.problem_type == PROBLEM_TYPES["classes"]:
        return "classes"
    return "score" if config.num_labels == 1 else "class"


@dataclasses.dataclass(frozen=True)
class Batch:
    arguments: dict[str, Any]
    positions: Tensor
    """Which of the model's outputs, flattened, have a target."""
    targets: Tensor
    """Ids; or for scores and several classes, a row of floats for each example."""
    examples: Sequence[Encoded]


@dataclasses.dataclass(frozen=True)
class PackingStyle:
    """What a model's attention needs to know of a packed row, on its device."""

    flash_dtype: torch.dtype | None
    with_grid: bool


def router_weight(model: Any) -> float:
    """Of the loss that spreads tokens over a mixture's experts, as the model's config asks for it."""
    config = model.config.get_text_config()
    weights = (getattr(config, name, None) for name in ("router_aux_loss_coef", "aux_loss_coef"))
    return float(next(filter(None, weights), 0)) * bool(getattr(config, "output_router_logits", False))


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """From pinned memory, the copy does not wait for the GPU."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def collate(
    examples: Sequence[Encoded], model: Any, family: Family, packed: PackingStyle | None, shared: Sequence[int] = ()
) -> Batch:
    """In a packed row, the first `shared` tokens of each example are left to the one before it."""

    def send(array: NDArray[Any]) -> Tensor:
        return to_device(torch.from_numpy(array), model.device)

    def tensor(array: NDArray[Any]) -> Tensor:
        return send(array.astype(np.int64))

    def join(rows: list[NDArray[Any]], filler: int) -> NDArray[Any]:
        if packed:
            return np.concatenate(rows)[None]
        width = max(map(len, rows))
        return np.stack([np.pad(row, (0, width - len(row)), constant_values=filler) for row in rows])

    shared = shared or [0] * len(examples)
    inputs = [example.inputs[count:] for example, count in zip(examples, shared, strict=True)]
    lengths = [len(row) for row in inputs]
    pad_id = getattr(model.config.get_text_config(), "pad_token_id", None) or 0
    arguments: dict[str, Any] = {"input_ids": tensor(join(inputs, max(pad_id, 0)))}
    if family == "seq2seq":
        shifted = [_decoder_inputs(model, example.targets) for example in examples]
        arguments["decoder_input_ids"] = tensor(join(shifted, pad_id))
    if family != "classifier":
        arguments["use_cache"] = False

    if not packed:
        # Padding is on the right, where a causal model never looks. Its router, though, would count it.
        if family != "causal" or router_weight(model):
            arguments["attention_mask"] = tensor(join([np.ones(length) for length in lengths], 0))
    elif family == "seq2seq":
        sides = (make_spans(side, send, with_grid=packed.with_grid) for side in (lengths, list(map(len, shifted))))
        arguments["packing"] = Packing(next(sides), next(sides), packed.flash_dtype)
    else:
        arguments["packing"] = Packing(make_spans(lengths, send, with_grid=packed.with_grid), None, packed.flash_dtype)
        if any(shared):
            arguments["packing"] = share_beginnings(arguments["packing"], list(shared), send)
        # RoBERTa counts positions from just after its padding id.
        first = getattr(getattr(model.base_model, "embeddings", None), "padding_idx", None)
        offset = first + 1 if family == "classifier" and first is not None else 0
        arguments["position_ids"] = tensor(
            join([np.arange(length) + offset + count for length, count in zip(lengths, shared, strict=True)], 0)
        )

    if family == "classifier" and (kind := label_kind_of(model.config)) != "class":
        values = np.stack([example.targets for example in examples])
        values = values.view(np.float32) if kind == "score" else values.astype(np.float32)
        return Batch(arguments, tensor(np.arange(len(examples))), send(values), examples)
    targets = join([example.targets[count:] for example, count in zip(examples, shared, strict=True)], IGNORED).reshape(
        -1
    )
    positions = np.flatnonzero(targets != IGNORED)
    return Batch(arguments, tensor(positions), tensor(targets[positions]), examples)


def _decoder_inputs(model: Any, targets: NDArray[Any]) -> NDArray[Any]:
    if shift := getattr(model, "prepare_decoder_input_ids_from_labels", None):
        return np.asarray(shift(torch.tensor(targets)[None])[0])
    return np.concatenate([[model.config.decoder_start_token_id], targets[:-1]])
