"""Any torch module, as the loop trains it."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from retorta_ml.models.compiler import compiled
from retorta_ml.models.new_rows import NewRows


class Trainable:
    """`Network` adds what only a transformer allows."""

    is_sharded = False
    packs = True
    """Whether a micro-batch costs no more than its examples do, which is not so with padding."""
    new_rows: NewRows | None = None

    def __init__(self, module: Any, dtype: torch.dtype = torch.float32) -> None:
        """`dtype` is that of the arithmetic."""
        self.module, self.dtype = module, dtype
        self.reshard_tables: Callable[[], None] = lambda: None
        """To be called after passes without a backward pass, which leave sharded tables whole."""
        self._layers: list[Any] = [module]

    @property
    def device(self) -> torch.device:
        device: torch.device = next(self.module.parameters()).device
        return device

    def size(self) -> int:
        return sum(parameter.numel() for parameter in self.module.parameters())

    def trained_weights(self) -> dict[str, nn.Parameter]:
        rows, named = self.new_rows, self.module.named_parameters()
        whole = {name: p for name, p in named if p.requires_grad and not (rows and rows.stands_for(p))}
        return whole | (rows.parameters if rows else {})

    def buffers(self) -> dict[str, Tensor]:
        """What training changes beside the weights, such as batch normalisation's statistics."""
        stored = self.module.state_dict()
        return {name: buffer for name, buffer in self.module.named_buffers() if name in stored}

    def embeddings(self) -> list[nn.Parameter]:
        """The trained weights of which a step reads only some rows."""
        tables = (module.weight for module in self.module.modules() if isinstance(module, nn.Embedding))
        return [*tables, *(self.new_rows.parameters.values() if self.new_rows else ())]  # type: ignore[list-item]

    def take_router_loss(self) -> Tensor | None:
        """Of the last pass in training: a mean that is to be added to the task's."""
        return None

    def tables(self) -> list[nn.Parameter]:
        """The weights whose gradients are added to in place, outside autograd."""
        return []

    @property
    def recomputes(self) -> bool:
        return False

    def recompute_activations(self) -> bool:
        """Turn on gradient checkpointing, and tell if the module has it."""
        return False

    def autocast(self) -> AbstractContextManager[Any]:
        is_16_bit = self.dtype.itemsize == 2
        return torch.autocast(self.device.type, self.dtype if is_16_bit else None, enabled=is_16_bit)

    @contextmanager
    def compiled(self) -> Iterator[None]:
        """Only a layer's `forward`, so that its hooks, which are FSDP's among others, stay outside the graph.

        So does gradient checkpointing. Inside, it would be only a hint, and the compiler may keep everything.
        """
        recomputing = [layer for layer in self._layers if getattr(layer, "gradient_checkpointing", False)]
        for layer in self._layers:
            layer.forward = functools.partial(compiled(type(layer).forward), layer)
        for layer in recomputing:
            layer.forward, layer.gradient_checkpointing = functools.partial(_checkpoint, layer.forward), False
        try:
            yield
        finally:
            for layer in self._layers:
                del layer.forward
            for layer in recomputing:
                layer.gradient_checkpointing = True


def _checkpoint(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)
