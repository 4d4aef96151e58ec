"""A language model's output layer, applied by the loop itself, a chunk of target positions at a time.

Logits are a step's largest tensor: 200 kB a token for GPT-2, 600 kB for Qwen. This way only one chunk of
them exists, and none for a prompt.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**26}


@dataclasses.dataclass(frozen=True)
class Head:
    """With no `layer`, the features are already logits."""

    dtype: torch.dtype
    layer: nn.Linear | None = None
    scale: float = 1.0
    cap: float | None = None

    def finish(self, raw: Tensor) -> Tensor:
        """What the model does to its output layer's result, in at least fp32."""
        logits = raw.to(torch.promote_types(raw.dtype, torch.float32))
        if self.scale != 1:
            logits = logits * self.scale
        return torch.tanh(logits / self.cap) * self.cap if self.cap else logits

    def chunks(self, features: Tensor) -> Iterator[slice]:
        width = self.layer.out_features if self.layer else features.shape[1]
        count = math.ceil(len(features) * width / CHUNK_LOGITS[features.device.type])
        rows = math.ceil(len(features) / count)
        return (slice(start, start + rows) for start in range(0, len(features), rows))

    @torch.no_grad()
    def logits(self, features: Tensor) -> Tensor:
        return self.finish(self._project(features, self._weight()))

    def backward(self, features: Tensor, loss_of: Callable[[Tensor, slice], Tensor], factor: Tensor) -> Tensor:
        """Return the sum of `loss_of(logits, rows)` over the chunks, and backpropagate `factor` times it."""
        weight, plain = self._weight(), features.detach()
        feature_grad, losses = torch.empty_like(plain), []
        for rows in self.chunks(plain):
            raw = self._project(plain[rows], weight).requires_grad_()
            loss = loss_of(self.finish(raw), rows)
            (grad,) = torch.autograd.grad(loss * factor, raw)
            losses.append(loss.detach())
            del raw, loss
            feature_grad[rows] = grad if weight is None else grad @ weight
            self._accumulate(grad, plain[rows])
            del grad
        features.backward(feature_grad)
        return torch.stack(losses).sum()

    def _weight(self) -> Tensor | None:
        return self.layer.weight.detach().to(self.dtype) if self.layer else None

    def _project(self, features: Tensor, weight: Tensor | None) -> Tensor:
        if self.layer is None or weight is None:
            return features
        bias = None if self.layer.bias is None else self.layer.bias.detach().to(self.dtype)
        return nn.functional.linear(features.to(self.dtype), weight, bias)

    def _accumulate(self, logit_grad: Tensor, features: Tensor) -> None:
        """In place: autograd would allocate a gradient the size of the embeddings for every chunk."""
        if self.layer is None:
            return
        weight, bias, features = self.layer.weight, self.layer.bias, features.to(self.dtype)
        if weight.requires_grad:
            if weight.grad is None:
                weight.grad = (logit_grad.T @ features).to(weight.dtype)
            elif weight.dtype == self.dtype:
                weight.grad.addmm_(logit_grad.T, features)
            else:
                weight.grad.add_(logit_grad.T @ features)
        if bias is not None and bias.requires_grad:
            summed = logit_grad.sum(0, dtype=bias.dtype)
            bias.grad = summed if bias.grad is None else bias.grad.add_(summed)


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
