"""From gradients to new weights: the optimizer, clipping and loss scaling."""

import importlib
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from launcher.api import Train
from retorta_ml.distributed import ranks
from retorta_ml.distributed.shards import is_sharded, own_part
from retorta_ml.models.quantization import bitsandbytes_error

SGD_LR, _MOMENTUM = 1e-2, 0.9


class Updater:
    def __init__(
        self,
        parameters: list[nn.Parameter],
        train: Train,
        dtype: torch.dtype,
        warn: Callable[[str], None],
        embeddings: Collection[nn.Parameter] = (),
    ) -> None:
        """The state of `embeddings` keeps 32 bits: in 8, the rare tokens of a block would round to nothing."""
        self._embeddings = embeddings
        # Of a sharded weight the optimizer sees this rank's rows, as a plain tensor.
        self._shards = {whole: nn.Parameter(own_part(whole)) for whole in parameters if is_sharded(whole)}
        self._whole = [parameter for parameter in parameters if not is_sharded(parameter)]
        self._parameters = parameters = [self._shards.get(parameter, parameter) for parameter in parameters]
        self._max_norm = train.max_grad_norm
        self.name = train.optimizer
        if self.name.endswith("_8bit") and (error := bitsandbytes_error()):
            self.name = self.name.removesuffix("_8bit")
            warn(f"bitsandbytes does not load ({error}), so {self.name} replaces {train.optimizer}.")
        self.optimizer = _build(self.name, parameters, train.weight_decay, embeddings)
        self._scaler = torch.amp.GradScaler(parameters[0].device.type, enabled=dtype == torch.float16)
        self._one = torch.ones((), device=parameters[0].device)

    @property
    def order(self) -> list[int]:
        """For each parameter as the optimizer's state numbers them, its index among those that were given."""
        indices = {parameter: index for index, parameter in enumerate(self._parameters)}
        return [indices[parameter] for group in self.optimizer.param_groups for parameter in group["params"]]

    def loss_scale(self) -> Tensor:
        return self._scaler.scale(self._one)

    def update(self, lr: float, loss: Tensor | None = None) -> Tensor:
        """Step, unless the gradient or `loss` is not finite. Return the norm, on the device: nothing waits for it."""
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        for whole, part in self._shards.items():
            part.grad, whole.grad = None if whole.grad is None else own_part(whole.grad), None
        self._scaler.unscale_(self.optimizer)
        grads = _gradients(self._parameters)
        norm = self._norm_over_ranks() if self._shards else total_norm(grads)
        if loss is not None:
            norm = norm.where(loss.isfinite(), torch.nan)
        shrink = (norm / self._max_norm).clamp(min=1) if self._max_norm else self._one
        if self.name.endswith("_8bit"):
            if norm.isfinite():  # bitsandbytes waits for the device anyway
                for grad in grads:
                    grad.div_(shrink)
                self.optimizer.step()
        elif self._one.is_cuda or norm.isfinite():
            # The fused kernels divide and skip by themselves, as they do for a GradScaler.
            self.optimizer.grad_scale = shrink.float()
            self.optimizer.found_inf = (~norm.isfinite()).float()
            self.optimizer.step()
        self._scaler.update()
        # On the CPU, allocating them again would take longer than clearing them. DDP's lie in its buckets.
        self.optimizer.zero_grad(set_to_none=self._one.is_cuda and (ranks.count() == 1 or bool(self._shards)))
        for part in self._shards.values():
            part.grad = None
        return norm

    def _norm_over_ranks(self) -> Tensor:
        """Also lets every rank's loss scale know of an overflow in any rank's rows."""
        counted = [*self._shards.values(), *(self._whole if ranks.own() == 0 else ())]
        grads = [grad for grad in _gradients(counted) if grad.numel()]
        square = total_norm(grads or [torch.zeros(1, device=self._one.device)]).double().square()
        ranks.add_up([square])
        if self._scaler.is_enabled():  # it looks for overflows in the gradients of whatever optimizer it unscales
            witness = nn.Parameter(torch.zeros_like(self._one))
            witness.grad = square.sqrt().float()
            self._scaler.unscale_(torch.optim.SGD([witness]))
        return square.sqrt()

    def states(self) -> list[dict[str, Any]]:
        """What the optimizer holds for each parameter, in the order that they were given. Changes take effect."""
        return [self.optimizer.state[parameter] for parameter in self._parameters]

    def settings(self) -> dict[str, Any]:
        return {"name": self.name, "scaler": self._scaler.state_dict()}

    def restore_settings(self, settings: dict[str, Any]) -> None:
        if settings["name"] != self.name:  # the run began with or without bitsandbytes, and must go on so
            self.name, weight_decay = settings["name"], self.optimizer.param_groups[0]["weight_decay"]
            self.optimizer = _build(self.name, self._parameters, weight_decay, self._embeddings)
        self._scaler.load_state_dict(settings["scaler"])


def _gradients(parameters: list[nn.Parameter]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def total_norm(grads: list[Tensor]) -> Tensor:
    if grads[0].is_cuda:
        return torch.nn.utils.get_total_norm(grads)
    # On the CPU, the fp32 norm of a whole embedding matrix can be off by 1e-3. Those of its rows are not.
    rows = [torch.linalg.vector_norm(grad, dim=-1).reshape(-1) for grad in grads]
    return torch.cat(rows).double().square().sum().sqrt()


def _build(name: str, parameters: list[nn.Parameter], weight_decay: float, embeddings: Collection[nn.Parameter]) -> Any:
    groups = [
        {"params": [p for p in parameters if p.ndim >= 2], "weight_decay": weight_decay},
        {"params": [p for p in parameters if p.ndim < 2], "weight_decay": 0.0},
    ]
    if name.endswith("_8bit"):
        optim = importlib.import_module("bitsandbytes.optim")
        overrides = optim.GlobalOptimManager.get_instance()
        overrides.initialize()  # it knows weights by their address, which an earlier model's may have had
        overrides.override_config(list(embeddings), "optim_bits", 32)
        if name == "sgd_8bit":
            return optim.SGD8bit(groups, lr=0.0, momentum=_MOMENTUM)
        return optim.AdamW8bit(groups) if name == "adamw_8bit" else optim.Adam8bit(groups)
    if name != "sgd":
        return torch.optim.AdamW(groups, fused=True) if name == "adamw" else torch.optim.Adam(groups, fused=True)
    optimizer = torch.optim.SGD(groups, momentum=_MOMENTUM, fused=True)
    for parameter in parameters:  # or a skipped first step would leave them uninitialised
        optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer
