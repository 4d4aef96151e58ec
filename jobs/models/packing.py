"""Running several examples as one row, with no padding, and with no attention between them.

Every layer but attention treats tokens one by one, so it can take the row whole. Attention is called
for each example, with no mask, which lets PyTorch choose its fused kernel on any device.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from jobs.models.layers import layer_stacks

PACKED_ATTENTION = "retorta_packed"


@dataclasses.dataclass(frozen=True)
class Packing:
    """Passed to the model as the keyword `packing`, which transformers hands down to its layers."""

    lengths: list[int]
    decoder_lengths: list[int] | None = None
    first_positions: Tensor | None = None
    """For a classifier: where each example begins."""

    def lengths_for(self, attention: nn.Module) -> tuple[list[int], list[int]]:
        """Of the queries and of the keys."""
        if self.decoder_lengths is None or not attention.is_decoder:
            return self.lengths, self.lengths
        return self.decoder_lengths, self.decoder_lengths if attention.is_causal else self.lengths


@torch.compiler.disable  # type: ignore[untyped-decorator]  # or each new set of lengths would compile anew
def _attend_within_examples(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    packing: Packing,
    position_bias: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    query_lengths, key_lengths = packing.lengths_for(module)
    pieces = query.split(query_lengths, 2), key.split(key_lengths, 2), value.split(key_lengths, 2)
    outputs = []
    for q, k, v in zip(*pieces, strict=True):
        if position_bias is not None and position_bias.numel():
            options["position_bias"] = position_bias[:, :, : q.shape[2], : k.shape[2]]
        outputs.append(sdpa_attention_forward(module, q, k, v, None, **options)[0])
    return torch.cat(outputs, dim=1), None


AttentionInterface.register(PACKED_ATTENTION, _attend_within_examples)


def add_packing_hooks(model: PreTrainedModel, *, is_classifier: bool) -> None:
    """The hooks do nothing in a call without `packing`."""
    for module in model.modules():
        if hasattr(module, "has_relative_attention_bias") and hasattr(module, "compute_bias"):
            module.register_forward_pre_hook(_bias_of_longest_example, with_kwargs=True)
    if is_classifier and (stacks := layer_stacks(model)):
        stacks[-1][-1].register_forward_hook(_keep_first_tokens, with_kwargs=True)


def _bias_of_longest_example(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """T5's bias depends only on distance, so every example takes a corner of one small table."""
    if "packing" not in kwargs or kwargs.get("position_bias") is not None:
        return None
    longest = max(kwargs["packing"].lengths_for(module)[0])
    bias = module.compute_bias(longest, longest) if module.has_relative_attention_bias else torch.empty(0)
    return args, kwargs | {"position_bias": bias}


def _keep_first_tokens(_module: nn.Module, _args: Any, kwargs: dict[str, Any], output: Tensor) -> Any:
    """A classifier's head reads the first token of each row, so each example becomes a row of one token."""
    return output[0, kwargs["packing"].first_positions, None] if "packing" in kwargs else None
