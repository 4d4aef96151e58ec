"""Frozen weights in 8 or 4 bits, through bitsandbytes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from launcher.api import JobError

# A checkpoint may lack these, and fresh weights would never be quantized as their layers expect.
_CLASSIFIER_HEADS = [".*pooler", "pre_classifier", "classifier", "score"]


def bitsandbytes_error() -> str | None:
    try:
        import bitsandbytes  # noqa: F401
    except Exception as error:  # a missing library surfaces as many kinds of error
        return str(error).strip().partition("\n")[0]
    return None


def quantization_config(quantize: str, dtype: torch.dtype, family: str) -> Any:
    if quantize == "none":
        return None
    if error := bitsandbytes_error():
        raise JobError(f"Quantized weights need bitsandbytes, which does not load ({error}): install it.")
    spared = _CLASSIFIER_HEADS if family == "classifier" else None
    if quantize == "8bit":
        return transformers.BitsAndBytesConfig(load_in_8bit=True, llm_int8_skip_modules=spared)
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype, llm_int8_skip_modules=spared
    )


def prepare_quantized_layers(model: nn.Module) -> None:
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            # On such CPUs, bitsandbytes repacks 4-bit weights at the first evaluation, for a kernel with no backward.
            layer.support_avx512bf16_for_cpu = False  # type: ignore[assignment]
            layer.__class__ = _with_forward(type(layer), _forward_in_4_bits)
        if getattr(getattr(layer, "weight", None), "SCB", None) is not None:
            layer.__class__ = _with_forward(type(layer), _forward_in_8_bits)


@functools.cache
def _with_forward(kind: type, forward: Callable[[Any, Tensor], Tensor]) -> type:
    """A class, since a `forward` of each layer's own would be compiled for each layer."""
    return type(kind.__name__, (kind,), {"forward": forward, "forward_as_it_was": kind.forward})  # type: ignore[attr-defined]


def _forward_in_4_bits(layer: Any, inputs: Tensor) -> Tensor:
    """bitsandbytes answers in the type of the inputs, which after a LayerNorm is fp32."""
    output: Tensor = layer.forward_as_it_was(_autocast(inputs))
    return output


def _forward_in_8_bits(layer: Any, inputs: Tensor) -> Tensor:
    """In place of LLM.int8(), which rounds the inputs too, in a way that depends on the rest of the micro-batch.

    That also waits for the GPU and warns at every product, and keeps its inputs despite gradient checkpointing.
    """
    output: Tensor = _UnpackedProduct.apply(_autocast(inputs), layer.weight.data, layer.weight.SCB)
    return output if layer.bias is None else output + layer.bias.to(output.dtype)


def _autocast(inputs: Tensor) -> Tensor:
    device = inputs.device.type
    return inputs.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else inputs


class _UnpackedProduct(torch.autograd.Function):
    """The weights are unpacked for each product, forward and backward, so that only their bytes are kept."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, row_maxima: Tensor) -> Tensor:
        context.save_for_backward(weight, row_maxima)
        return inputs @ _unpack(weight, row_maxima, inputs.dtype).T

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        weight, row_maxima = context.saved_tensors
        return gradient @ _unpack(weight, row_maxima, gradient.dtype), None, None


def _unpack(weight: Tensor, row_maxima: Tensor, dtype: torch.dtype) -> Tensor:
    return weight.to(dtype).mul_(row_maxima[:, None] * (1 / 127))
