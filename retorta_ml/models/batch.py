"""Examples as the tensors that a model takes: packed in one row, or padded in several."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from retorta_ml.data.examples import Family
from retorta_ml.data.tokenizing import IGNORED, Encoded
from retorta_ml.models.packing import Packing, make_spans


@dataclasses.dataclass(frozen=True)
class Batch:
    arguments: dict[str, Any]
    positions: Tensor
    """Which of the model's outputs, flattened, have a target."""
    targets: Tensor
    examples: Sequence[Encoded]


@dataclasses.dataclass(frozen=True)
class PackingStyle:
    """What a model's attention needs to know of a packed row, on its device."""

    flash_dtype: torch.dtype | None
    with_grid: bool


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """From pinned memory, the copy does not wait for the GPU."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def collate(examples: Sequence[Encoded], model: Any, family: Family, packed: PackingStyle | None) -> Batch:
    def send(array: NDArray[Any]) -> Tensor:
        return to_device(torch.from_numpy(array), model.device)

    def tensor(array: NDArray[Any]) -> Tensor:
        return send(array.astype(np.int64))

    def join(rows: list[NDArray[Any]], filler: int) -> NDArray[Any]:
        if packed:
            return np.concatenate(rows)[None]
        width = max(map(len, rows))
        return np.stack([np.pad(row, (0, width - len(row)), constant_values=filler) for row in rows])

    inputs = [example.inputs for example in examples]
    lengths = [len(row) for row in inputs]
    pad_id = getattr(model.config, "pad_token_id", None) or 0
    arguments: dict[str, Any] = {"input_ids": tensor(join(inputs, max(pad_id, 0)))}
    if family == "seq2seq":
        shifted = [_decoder_inputs(model, example.targets) for example in examples]
        arguments["decoder_input_ids"] = tensor(join(shifted, pad_id))
    if family != "classifier":
        arguments["use_cache"] = False

    if not packed:
        # Padding is on the right, where a causal model never looks.
        if family != "causal":
            arguments["attention_mask"] = tensor(join([np.ones(length) for length in lengths], 0))
    elif family == "seq2seq":
        sides = (make_spans(side, send, with_grid=packed.with_grid) for side in (lengths, list(map(len, shifted))))
        arguments["packing"] = Packing(next(sides), next(sides), packed.flash_dtype)
    else:
        arguments["packing"] = Packing(make_spans(lengths, send, with_grid=packed.with_grid), None, packed.flash_dtype)
        # RoBERTa counts positions from just after its padding id.
        first = getattr(getattr(model.base_model, "embeddings", None), "padding_idx", None)
        offset = first + 1 if family == "classifier" and first is not None else 0
        arguments["position_ids"] = tensor(join([np.arange(length) + offset for length in lengths], 0))

    targets = join([example.targets for example in examples], IGNORED).reshape(-1)
    positions = np.flatnonzero(targets != IGNORED)
    return Batch(arguments, tensor(positions), tensor(targets[positions]), examples)


def _decoder_inputs(model: Any, targets: NDArray[Any]) -> NDArray[Any]:
    if shift := getattr(model, "prepare_decoder_input_ids_from_labels", None):
        return np.asarray(shift(torch.tensor(targets)[None])[0])
    return np.concatenate([[model.config.decoder_start_token_id], targets[:-1]])
