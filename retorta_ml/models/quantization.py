"""Frozen weights in 8 or 4 bits, through bitsandbytes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from launcher.api import JobError
from retorta_ml.context import first_line

# A checkpoint may lack these, and fresh weights would never be quantized as their layers expect.
_CLASSIFIER_HEADS = [".*pooler", "pre_classifier", "classifier", "score"]


def bitsandbytes_error() -> str | None:
    try:
        import bitsandbytes  # noqa: F401
    except Exception as error:  # a missing library surfaces as many kinds of error
        return first_line(error)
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


def prepare_quantized_layers(model: Any) -> None:
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            # On such CPUs, bitsandbytes repacks 4-bit weights at the first evaluation, for a kernel with no backward.
            layer.support_avx512bf16_for_cpu = False
            layer.__class__ = _with_forward(layer.__class__, _forward_in_4_bits)
        if getattr(getattr(layer, "weight", None), "SCB", None) is not None:
            layer.__class__ = _with_forward(layer.__class__, _forward_in_8_bits)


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
    output: Tensor = _unpacked_product(_autocast(inputs), layer.weight.data, layer.weight.SCB, True)
    return output if layer.bias is None else output + layer.bias.to(output.dtype)


def _autocast(inputs: Tensor) -> Tensor:
    device = inputs.device.type
    return inputs.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else inputs


@torch.library.custom_op("retorta::unpacked_product", mutates_args=())
def _unpacked_product(inputs: Tensor, weight: Tensor, row_maxima: Tensor, transposes: bool) -> Tensor:
    """The weights are unpacked for each product. As an operator, or the compiler would keep them unpacked."""
    unpacked = weight.to(inputs.dtype).mul_(row_maxima[:, None] * (1 / 127))
    return inputs @ (unpacked.T if transposes else unpacked)


@_unpacked_product.register_fake
def _empty_product(inputs: Tensor, weight: Tensor, _row_maxima: Tensor, transposes: bool) -> Tensor:
    return inputs.new_empty((*inputs.shape[:-1], weight.shape[0 if transposes else 1]))


def _keep_weights(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor, bool], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])
    ctx.transposes = inputs[3]


def _differentiate(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
    return _unpacked_product(gradient, *context.saved_tensors, not context.transposes), None, None, None


_unpacked_product.register_autograd(_differentiate, setup_context=_keep_weights)
