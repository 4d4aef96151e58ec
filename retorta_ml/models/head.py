"""A language model's output layer, applied by the loop itself, a chunk of target positions at a time.

Logits are a step's largest tensor: 200 kB a token for GPT-2, 600 kB for Qwen. This way only one chunk of
them exists, and none for a prompt.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from retorta_ml.models.chunks import chunk_logits, padded_vocabulary
from retorta_ml.models.compiler import compiled

Loss = Callable[..., Tensor]
"""From a chunk's logits and further tensors, its losses or their sum. It may be compiled, so it only computes."""


def label_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits, targets, reduction="sum")


def _squared_error(outputs: Tensor, scores: Tensor) -> Tensor:
    return (outputs - scores).square().sum()


def _binary_loss(logits: Tensor, flags: Tensor) -> Tensor:
    """The mean over the classes, as transformers takes it."""
    return (
        nn.functional.binary_cross_entropy_with_logits(logits, flags.to(logits.dtype), reduction="none").mean(1).sum()
    )


LABEL_LOSSES: dict[str, Loss] = {"class": label_loss, "classes": _binary_loss, "score": _squared_error}


@dataclasses.dataclass(frozen=True)
class Head:
    """With no `layer`, the features are already logits."""

    dtype: torch.dtype
    layer: nn.Linear | None = None
    scale: float = 1.0
    cap: float | None = None

    def projection(self) -> "Projection":
        """To be made once for all chunks, as it may copy the weights."""
        if self.layer is None:
            return Projection()
        width = padded_vocabulary(len(self.layer.weight), self.layer.weight.device.type, self.dtype.itemsize)
        bias = None if self.layer.bias is None else _cast_and_pad(self.layer.bias, self.dtype, width)
        return Projection(_cast_and_pad(self.layer.weight, self.dtype, width), bias)

    def finish(self, raw: Tensor) -> Tensor:
        """From a projection's result to logits: what the model does after its output layer, in at least fp32."""
        if self.layer and raw.shape[-1] > self.layer.out_features:
            raw = raw[..., : self.layer.out_features]
        logits = raw.to(torch.promote_types(raw.dtype, torch.float32))
        if self.scale != 1:
            logits = logits * self.scale
        return torch.tanh(logits / self.cap) * self.cap if self.cap else logits

    def chunks(self, features: Tensor, *, is_fused: bool = False) -> Iterator[slice]:
        width = self.layer.out_features if self.layer else features.shape[1]
        count = math.ceil(len(features) * width / chunk_logits(features.device.type, is_fused=is_fused))
        rows = math.ceil(len(features) / count)
        return (slice(start, start + rows) for start in range(0, len(features), rows))

    def add_to_gradient(self, logit_grad: Tensor, features: Tensor) -> None:
        """In place: autograd would allocate a gradient the size of the embeddings for every chunk."""
        if self.layer is None:
            return
        weight, bias, count = self.layer.weight, self.layer.bias, self.layer.out_features
        if weight.requires_grad:
            is_first = weight.grad is None
            weight.grad = torch.empty_like(weight) if weight.grad is None else weight.grad
            # Of a padded vocabulary, only the last few rows then take the slow kernel.
            aligned = count if logit_grad.shape[1] == count else count - count % 8
            for rows in (slice(0, aligned), slice(aligned, count))[: 1 + (aligned < count)]:
                _add_product(weight.grad[rows], logit_grad.T[rows], features.to(self.dtype), overwrites=is_first)
        if bias is not None and bias.requires_grad:
            summed = logit_grad.sum(0, dtype=bias.dtype)[:count]
            bias.grad = summed if bias.grad is None else bias.grad.add_(summed)


@dataclasses.dataclass(frozen=True)
class ChunkedLoss:
    """The sum of `loss(logits, *arguments_for(rows))` over the chunks, which is computed as it is differentiated."""

    head: Head
    features: Tensor
    loss: Loss
    arguments_for: Callable[[slice], tuple[Tensor, ...]]

    def differentiate(self, factor: Tensor, *, compiles: bool = False) -> tuple[Tensor, Tensor]:
        """Return the sum, and the features' gradient of `factor` times it. The head's own gradient is added to."""
        head, features = self.head, self.features.detach()
        project, is_fused = head.projection(), compiles and head.layer is not None
        differentiate = compiled(_differentiate_as_one_graph, fullgraph=True) if is_fused else _differentiate
        feature_grad, sums = torch.empty_like(features), []
        for rows in head.chunks(features, is_fused=is_fused):
            grad, chunk_sum = differentiate(head, self.loss, factor, project(features[rows]), *self.arguments_for(rows))
            sums.append(chunk_sum)
            feature_grad[rows] = grad if project.weight is None else grad @ project.weight
            head.add_to_gradient(grad, features[rows])
            del grad
        return torch.stack(sums).sum(), feature_grad


@dataclasses.dataclass(frozen=True)
class Projection:
    """The output layer in the precision of the run. On a GPU it has rows of zeros, up to a size that is fast."""

    weight: Tensor | None = None
    bias: Tensor | None = None

    def __call__(self, features: Tensor) -> Tensor:
        if self.weight is None:
            return features
        return nn.functional.linear(features.to(self.weight.dtype), self.weight, self.bias)


def _cast_and_pad(table: Tensor, dtype: torch.dtype, rows: int) -> Tensor:
    if rows == len(table):
        return table.detach().to(dtype)
    padded = table.new_empty((rows, *table.shape[1:]), dtype=dtype)
    padded[: len(table)], padded[len(table) :] = table.detach(), 0
    return padded


def _add_product(total: Tensor, left: Tensor, right: Tensor, *, overwrites: bool) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right, beta=not overwrites)
    elif total.is_cuda:  # which alone multiplies 16-bit matrices straight into fp32
        torch.addmm(total, left, right, total.dtype, beta=not overwrites, out=total)
    else:
        (total.copy_ if overwrites else total.add_)(left @ right)


def _scaled_loss(head: Head, loss: Loss, factor: Tensor, raw: Tensor, *arguments: Tensor) -> tuple[Tensor, Tensor]:
    value = loss(head.finish(raw), *arguments).sum()
    return value * factor, value.detach()


def _differentiate(head: Head, loss: Loss, factor: Tensor, raw: Tensor, *arguments: Tensor) -> tuple[Tensor, Tensor]:
    scaled, value = _scaled_loss(head, loss, factor, raw.requires_grad_(), *arguments)
    return torch.autograd.grad(scaled, raw)[0], value


def _differentiate_as_one_graph(head: Head, loss: Loss, factor: Tensor, *tensors: Tensor) -> Any:
    """The compiler then sees the loss and its gradient together, and writes no fp32 logits between them."""
    return torch.func.grad(functools.partial(_scaled_loss, head, loss, factor), has_aux=True)(*tensors)


def find_head(model: Any, dtype: torch.dtype, run_model: Callable[[], Tensor]) -> Head:
    """The model's output layer, if the loop can do exactly what the model does after it.

    The config tells of known scalings and caps. To catch any other, the layer's result is replaced by a
    wide range of values, and what the model then returns is compared with what the loop would.
    """
    layer, config = model.get_output_embeddings(), model.config.get_text_config()
    if type(layer) is not nn.Linear:
        return Head(dtype)
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    head = Head(dtype, layer, scale, getattr(config, "final_logit_softcapping", None))
    planted = torch.linspace(-200, 200, layer.out_features, device=layer.weight.device)
    with layer.register_forward_hook(lambda _layer, _inputs, output: planted.expand(output.shape).clone()):
        returned = run_model().flatten(0, 1)[0].float()
    matches = returned.shape == planted.shape and torch.allclose(returned, head.finish(planted), 1e-5, 1e-5)
    return head if matches else Head(dtype)
