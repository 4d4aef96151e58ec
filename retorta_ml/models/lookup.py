"""Embeddings whose backward pass adds to the rows that were read. torch's would build a whole new table first."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


def add_gradients_in_place(model: Any) -> None:
    table = model.get_input_embeddings().weight
    for module in model.modules():
        if isinstance(module, nn.Embedding) and module.weight is table:
            module.forward = functools.partial(_forward, module)  # type: ignore[method-assign]


def _forward(module: nn.Embedding, *args: Any, **kwargs: Any) -> Tensor:
    """Some models scale what they look up, so it is the lookup that is replaced, and not their `forward`."""
    with _ReplacingLookups():
        return type(module).forward(module, *args, **kwargs)


class _ReplacingLookups(TorchFunctionMode):
    def __torch_function__(self, function: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # In 16 bits, a row would be rounded after each time that its token occurs. torch's own adds those up in fp32.
        if function is nn.functional.embedding and args[1].is_leaf and args[1].itemsize >= 4:
            return _Lookup.apply(args[1], args[0], kwargs["padding_idx"])  # type: ignore[no-untyped-call]
        return function(*args, **kwargs or {})


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, table: Tensor, tokens: Tensor, padding_id: int | None) -> Tensor:
        context.table, context.tokens, context.padding_id = table, tokens.flatten(), padding_id
        return torch.embedding(table, tokens)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, None, None]:
        table, tokens, rows = context.table, context.tokens, gradient.flatten(0, -2)
        if context.padding_id is not None:
            rows = rows.masked_fill((tokens == context.padding_id)[:, None], 0)
        if table.grad is None:
            table.grad = torch.zeros_like(table)
        table.grad.index_add_(0, tokens, rows)
        return None, None, None
