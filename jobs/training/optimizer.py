"""From gradients to new weights: the optimizer, its schedule, clipping and loss scaling."""

import importlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from jobs.models.loading import bitsandbytes_error
from launcher.api import Train

_MOMENTUM = 0.9


def default_lr(train: Train, family: str) -> float:
    if train.optimizer.startswith("sgd"):
        return 1e-2
    if family == "seq2seq":
        return 1e-3 if train.lora_rank else 3e-4
    return 3e-4 if train.lora_rank else 5e-5


def lr_factor(step: int, total_steps: int, train: Train) -> float:
    """For steps from 1. Neither the first nor the last step is wasted at a rate of zero."""
    warmup_steps = math.ceil(train.warmup * total_steps)
    if step <= warmup_steps:
        return step / warmup_steps
    done = (step - 1 - warmup_steps) / (total_steps - warmup_steps)
    return {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[train.schedule]


class Updater:
    def __init__(
        self, parameters: list[nn.Parameter], train: Train, dtype: torch.dtype, warn: Callable[[str], None]
    ) -> None:
        self._parameters, self._max_norm = parameters, train.max_grad_norm
        self.name = train.optimizer
        if self.name.endswith("_8bit") and (error := bitsandbytes_error()):
            self.name = self.name.removesuffix("_8bit")
            warn(f"bitsandbytes does not load ({error}), so {self.name} replaces {train.optimizer}.")
        self.optimizer = _build(self.name, parameters, train.weight_decay)
        self._scaler = torch.amp.GradScaler(parameters[0].device.type, enabled=dtype == torch.float16)
        self._one = torch.ones((), device=parameters[0].device)

    def loss_scale(self) -> Tensor:
        return self._scaler.scale(self._one)

    def update(self, lr: float) -> Tensor:
        """Step, unless the gradient is not finite. Return its norm, on the device: nothing here waits for it."""
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self._scaler.unscale_(self.optimizer)
        grads = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        norm = total_norm(grads)
        shrink = (norm / self._max_norm).clamp(min=1) if self._max_norm else self._one
        if self.name.endswith("_8bit"):
            if norm.isfinite():  # bitsandbytes waits for the device anyway
                torch._foreach_div_(grads, shrink)
                self.optimizer.step()
        elif self._one.is_cuda or norm.isfinite():
            # The fused kernels divide and skip by themselves, as they do for a GradScaler.
            self.optimizer.grad_scale = shrink.float()
            self.optimizer.found_inf = (~norm.isfinite()).float()
            self.optimizer.step()
        self._scaler.update()
        # On the CPU, allocating them again would take longer than clearing them.
        self.optimizer.zero_grad(set_to_none=self._one.is_cuda)
        return norm

    def state_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "optimizer": self.optimizer.state_dict(),
            "scaler": self._scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["name"] != self.name:  # the run began with or without bitsandbytes, and must go on so
            self.name = state["name"]
            self.optimizer = _build(self.name, self._parameters, self.optimizer.param_groups[0]["weight_decay"])
        self.optimizer.load_state_dict(state["optimizer"])
        self._scaler.load_state_dict(state["scaler"])


def total_norm(grads: list[Tensor]) -> Tensor:
    if grads[0].is_cuda:
        return torch.nn.utils.get_total_norm(grads)
    # On the CPU, the fp32 norm of a whole embedding matrix can be off by 1e-3. Those of its rows are not.
    rows = [torch.linalg.vector_norm(grad, dim=-1).reshape(-1) for grad in grads]
    return torch.cat(rows).double().square().sum().sqrt()


def _build(name: str, parameters: list[nn.Parameter], weight_decay: float) -> Any:
    groups = [
        {"params": [p for p in parameters if p.ndim >= 2], "weight_decay": weight_decay},
        {"params": [p for p in parameters if p.ndim < 2], "weight_decay": 0.0},
    ]
    if name.endswith("_8bit"):
        optim = importlib.import_module("bitsandbytes.optim")
        if name == "sgd_8bit":
            return optim.SGD8bit(groups, lr=0.0, momentum=_MOMENTUM)
        return optim.AdamW8bit(groups) if name == "adamw_8bit" else optim.Adam8bit(groups)
    if name != "sgd":
        return torch.optim.AdamW(groups, fused=True) if name == "adamw" else torch.optim.Adam(groups, fused=True)
    optimizer = torch.optim.SGD(groups, momentum=_MOMENTUM, fused=True)
    for parameter in parameters:  # or a skipped first step would leave them uninitialised
        optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer
