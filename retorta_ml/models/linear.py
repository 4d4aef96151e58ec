"""Linear layers with fp32 weights, on a GPU in 16 bits, with less casting than autocast does.

Autocast rounds a weight's gradient to 16 bits and then widens it. It also holds every weight's 16-bit copy until
the forward pass ends, even under gradient checkpointing.
"""

from typing import Any

import torch
from torch import Tensor, nn


def multiply_into_fp32(layers: list[nn.Module]) -> None:
    for module in (module for layer in layers for module in layer.modules()):
        if type(module) is nn.Linear and module.weight.is_cuda and module.weight.requires_grad:
            module.__class__ = _Linear  # a `forward` of each one's own would be compiled for each layer


class _Linear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        if self.weight.dtype != torch.float32 or not torch.is_autocast_enabled("cuda"):
            return super().forward(inputs)
        inputs = inputs.to(torch.get_autocast_dtype("cuda"))
        output: Tensor = _Product.apply(inputs, self.weight, self.bias)  # type: ignore[no-untyped-call]
        return output


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        weight, context.has_bias = weight.to(inputs.dtype), bias is not None
        context.save_for_backward(inputs, weight)
        return nn.functional.linear(inputs, weight, None if bias is None else bias.to(inputs.dtype))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, Tensor | None]:
        inputs, weight = context.saved_tensors
        rows = gradient.flatten(0, -2)
        return (
            gradient @ weight if context.needs_input_grad[0] else None,
            torch.mm(rows.T, inputs.flatten(0, -2), torch.float32),
            rows.sum(0, dtype=torch.float32) if context.has_bias else None,
        )
