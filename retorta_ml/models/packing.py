"""Running several examples as one row, with no padding.

Every layer but attention treats tokens one by one, so it can take the row whole. Attention is told where the
examples lie.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedModel

from retorta_ml.models.layers import layer_stacks

_GRID_ALIGNMENT = 16  # or the kernel would copy the bias in every layer, to align its rows

Send = Callable[[NDArray[Any]], Tensor]
"""Puts an array on the model's device."""


@dataclasses.dataclass(frozen=True)
class Grid:
    """The examples of a row, laid out again in several rows that are each as wide as the longest one."""

    examples: Tensor
    """By row and column, the number of the example in that cell, or -1."""
    tokens: Tensor
    """For each cell, its token in the packed row."""
    cells: Tensor
    """For each token, its cell."""


@dataclasses.dataclass(frozen=True)
class Spans:
    lengths: list[int]
    edges: Tensor
    """Where each example begins, and where the last one ends."""
    longest: int
    """At least 2, since 1 has kernels and compilations of its own."""
    grid: Grid | None = None


@dataclasses.dataclass(frozen=True)
class Packing:
    """Passed to the model as the keyword `packing`, which transformers hands down to its layers."""

    inputs: Spans
    answers: Spans | None
    """What the decoder of an encoder-decoder reads."""
    flash_dtype: torch.dtype | None
    """None where FlashAttention cannot run."""
    seen: Spans | None = None
    """Where an example shares its beginning with the one before: all that each one attends to."""
    seen_tokens: Tensor | None = None
    """Which tokens of the row those are."""

    def spans_for(self, attention: nn.Module) -> tuple[Spans, Spans]:
        """Of the queries and of the keys."""
        if self.answers is None or not attention.is_decoder:
            return self.inputs, self.seen or self.inputs
        return self.answers, self.answers if attention.is_causal else self.inputs


def make_spans(lengths: list[int], send: Send, *, with_grid: bool) -> Spans:
    edges = np.cumsum([0, *lengths], dtype=np.int32)
    return Spans(lengths, send(edges), max(*lengths, 2), _make_grid(lengths, send) if with_grid else None)


def share_beginnings(packing: Packing, shared: list[int], send: Send) -> Packing:
    """The row lacks the first `shared` tokens of each example, which are those of the example before it."""
    lengths = packing.inputs.lengths
    starts = np.cumsum([0, *lengths])
    seen = [
        np.r_[starts[index - 1] : starts[index - 1] + count, starts[index] : starts[index + 1]]
        for index, count in enumerate(shared)
    ]
    spans = make_spans(list(map(len, seen)), send, with_grid=False)
    return dataclasses.replace(packing, seen=spans, seen_tokens=send(np.concatenate(seen)))


def _make_grid(lengths: list[int], send: Send) -> Grid:
    """Longest first, each example goes in the first row that has room. So no two rows are half empty."""
    width = -(-max(lengths) // _GRID_ALIGNMENT) * _GRID_ALIGNMENT
    filled = [0, 0]  # a single row would be compiled apart
    starts = [0] * len(lengths)
    for example in sorted(range(len(lengths)), key=lambda example: -lengths[example]):
        row = next((row for row, used in enumerate(filled) if used + lengths[example] <= width), len(filled))
        if row == len(filled):
            filled.append(0)
        starts[example] = row * width + filled[row]
        filled[row] += lengths[example]
    cells = np.concatenate([np.arange(start, start + length) for start, length in zip(starts, lengths, strict=True)])
    examples, tokens = np.full(len(filled) * width, -1), np.zeros(len(filled) * width, np.int64)
    examples[cells], tokens[cells] = np.repeat(np.arange(len(lengths)), lengths), np.arange(len(cells))
    return Grid(send(examples.reshape(-1, width)), send(tokens), send(cells))


def add_packing_hooks(model: PreTrainedModel, *, is_classifier: bool) -> bool:
    """Tell if the model has a position bias. The hooks do nothing in a call without `packing`."""
    biased = [m for m in model.modules() if hasattr(m, "has_relative_attention_bias") and hasattr(m, "compute_bias")]
    for module in biased:
        module.register_forward_pre_hook(_bias_within_examples, with_kwargs=True)
    if is_classifier and (stacks := layer_stacks(model)):
        stacks[-1][-1].register_forward_hook(_keep_first_tokens, with_kwargs=True)
    return bool(biased)


def _bias_within_examples(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """T5's bias depends only on distance, so one small table serves every example. The first layer hands it on."""
    if "packing" not in kwargs or kwargs.get("position_bias") is not None:
        return None
    spans, _ = kwargs["packing"].spans_for(module)
    if not module.has_relative_attention_bias:
        bias = args[0].new_empty(0)  # left at None, it would be made for all pairs of the row's tokens
    elif spans.grid is None:
        bias = module.compute_bias(spans.longest, spans.longest)
    else:
        examples = spans.grid.examples
        is_seen = examples[:, None, :, None] == examples[:, None, None, :]
        bias = module.compute_bias(examples.shape[1], examples.shape[1])
        bias = bias.to(torch.get_autocast_dtype("cuda")) if torch.is_autocast_enabled("cuda") else bias
        bias = torch.where(is_seen.tril() if module.is_causal else is_seen, bias.contiguous(), -torch.inf)
    return args, kwargs | {"position_bias": bias}


def _keep_first_tokens(_module: nn.Module, _args: Any, kwargs: dict[str, Any], output: Tensor) -> Any:
    """A classifier's head reads the first token of each row, so each example becomes a row of one token."""
    return (
        output.squeeze(0).index_select(0, kwargs["packing"].inputs.edges[:-1])[:, None] if "packing" in kwargs else None
    )
