"""Attention over a packed row, in which a token sees only its own example.

| Kernel | For | Launches a layer |
| FlashAttention over the whole row | 16 bits, on a card of capability 8.0 or more | one |
| One masked product over a grid of examples | T5's position bias, on any card | one |
| A product for each example, with no mask | the CPU, fp32 and older cards | one an example |
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import create_position_bias_mask, repeat_kv

from retorta_ml.models.packing import Grid, Packing, Spans

PACKED_ATTENTION = "retorta_packed"


def has_flash_attention(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cuda" or dtype.itemsize != 2:
        return False
    return torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability(device) >= (8, 0)


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    packing: Packing,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """As transformers calls it: from (1, heads, tokens, size) to (1, tokens, heads, size)."""
    if softcap is not None or s_aux is not None:
        raise NotImplementedError("No kernel here caps its scores, or has sinks.")
    queries, keys = packing.spans_for(module)
    if packing.seen_tokens is not None:  # under a causal mask, the queries are then the last of their keys
        key, value = key.index_select(2, packing.seen_tokens), value.index_select(2, packing.seen_tokens)
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    bias = position_bias if position_bias is not None and position_bias.ndim == 4 else None
    if bias is not None and queries.grid:
        return _attend_in_grid(query, key, value, bias, queries.grid, dropout, scaling), None
    if bias is None and packing.flash_dtype and _suits_flash(query.shape[-1], value.shape[-1], dropout):
        query, key, value = (
            tensor.squeeze(0).transpose(0, 1).to(packing.flash_dtype) for tensor in (query, key, value)
        )
        # The public `varlen_attn` has no dropout, and another signature in each release. This one keeps its own.
        spans = queries.edges, keys.edges, queries.longest, keys.longest
        flash = torch.ops.aten._flash_attention_forward
        return flash(query, key, value, *spans, dropout, is_causal, False, scale=scaling)[0][None], None
    return _attend_to_each(query, key, value, bias, queries, keys, dropout, scaling, is_causal), None


AttentionInterface.register(PACKED_ATTENTION, attend)


def _suits_flash(head_size: int, value_size: int, dropout: float) -> bool:
    """Above 192, the backward kernel of most sizes needs more shared memory than an A40 has."""
    return head_size == value_size and head_size % 8 == 0 and (head_size <= 192 or (head_size == 256 and not dropout))


def _attend_in_grid(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, grid: Grid, dropout: float, scaling: float | None
) -> Tensor:
    """The bias already hides from each token what it may not see."""
    query, key, value = (
        tensor.squeeze(0).transpose(0, 1).index_select(0, grid.tokens).unflatten(0, grid.examples.shape).transpose(1, 2)
        for tensor in (query, key, value)
    )
    output = scaled_dot_product_attention(query, key, value, bias, dropout, scale=scaling)
    return output.transpose(1, 2).flatten(0, 1).index_select(0, grid.cells)[None]


@torch.compiler.disable  # type: ignore[untyped-decorator]  # or each new set of lengths would compile anew
def _attend_to_each(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    queries: Spans,
    keys: Spans,
    dropout: float,
    scaling: float | None,
    is_causal: bool,
) -> Tensor:
    if query.is_cuda:  # where only FlashAttention shares keys among heads, and the next choice keeps every score
        key, value = (repeat_kv(tensor, query.shape[1] // tensor.shape[1]) for tensor in (key, value))
    dtype = query.dtype
    # On a CPU, the 16-bit kernel's backward pass is many times slower for short examples, and took half of a step.
    is_widened = query.is_cpu and (dtype.itemsize == 2 or torch.is_autocast_enabled("cpu"))
    if is_widened:
        query, key, value, bias = query.float(), key.float(), value.float(), None if bias is None else bias.float()
    pieces = query.split(queries.lengths, 2), key.split(keys.lengths, 2), value.split(keys.lengths, 2)
    outputs = []
    with torch.autocast("cpu", enabled=False):
        for q, k, v in zip(*pieces, strict=True):
            mask = None
            if bias is not None:
                mask = create_position_bias_mask(bias[:, :, : q.shape[2], : k.shape[2]], None, is_causal, q, k)
            elif is_causal and q.shape[2] < k.shape[2]:
                mask = q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(k.shape[2] - q.shape[2])
            output = scaled_dot_product_attention(
                q, k, v, mask, dropout, is_causal and mask is None, scale=scaling, enable_gqa=q.shape[1] != k.shape[1]
            )
            outputs.append(output.transpose(1, 2))
    joined = torch.cat(outputs, dim=1)
    return joined.to(dtype) if is_widened else joined
