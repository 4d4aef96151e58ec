"""Which of a model's layers matter most: those without which its predictions change most."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from retorta_ml.data.examples import Example
from retorta_ml.data.tokenizing import IGNORED, Encoded, Encoder
from retorta_ml.models.head import Head
from retorta_ml.models.layers import layer_stacks
from retorta_ml.models.loading import Model
from retorta_ml.models.network import Network

_TOKENS = 1024
_TARGETS_OF_ONE = 48  # the beginnings of many answers tell more than one long answer
_MEASURED_AGAIN = 3


def few_examples(model: Model, examples: Sequence[Example], max_length: int) -> list[Encoded]:
    """The first ones that have a target, until they have `_TOKENS`."""
    family, taken, tokens = model.network.family, [], 0
    encoder = Encoder(model.tokenizer, family, max_length, ["any"])
    for example in examples:
        # Only predictions are compared, so a text needs no true class.
        encoded = encoder.encode([Example(text=example.text, label="any") if family == "classifier" else example])[0]
        if not encoded.target_count:
            continue
        end = np.flatnonzero(encoded.targets != IGNORED)[:_TARGETS_OF_ONE][-1] + 1
        taken.append(Encoded(encoded.inputs[:end] if family == "causal" else encoded.inputs, encoded.targets[:end]))
        if (tokens := tokens + taken[-1].size(family)) >= _TOKENS:
            break
    return taken


@torch.no_grad()
def most_important_layers(network: Network, examples: Sequence[Encoded], count: int) -> list[list[int]]:
    """For each stack, the `count` layers that remain when the one that is missed least is dropped again and again.

    Each layer is left out once. Before each later drop, only the few likeliest are tried again, so the passes grow
    with the depth and not with its square. The first layer always stays: T5's holds its position bias.

    The choices are made on the device. So nothing waits for it until the end, and ranks that share a sharded model
    run the same passes whatever they measure.
    """
    stacks, batch = layer_stacks(network.module), network.collate(examples)
    whole = network.features(batch)
    masks = [torch.zeros(len(stack), dtype=torch.bool, device=network.device) for stack in stacks]

    def harm_without(index: Tensor, skipped: Tensor) -> Tensor:
        skipped.index_fill_(0, index, True)
        features = network.features(batch)
        skipped.index_fill_(0, index, False)
        return _divergence(network.head, whole, features)

    with _skipping(stacks, masks):
        for skipped in masks:
            harms = torch.full_like(skipped, torch.inf, dtype=torch.float32)
            tried = torch.arange(1, len(skipped), device=network.device)
            for left in range(len(skipped), count, -1):
                if count == 1:  # there is nothing to choose
                    skipped[1:].fill_(True)
                    break
                if left < len(skipped):
                    tried = harms.topk(min(_MEASURED_AGAIN, left - 1), largest=False).indices
                measured = torch.stack([harm_without(index, skipped) for index in tried.split(1)])
                least = tried.index_select(0, measured.argmin(0, keepdim=True))
                skipped.index_fill_(0, least, True)
                harms.index_copy_(0, tried, measured).index_fill_(0, least, torch.inf)
    return [[index for index, is_skipped in enumerate(mask.tolist()) if not is_skipped] for mask in masks]


def _divergence(head: Head, whole: Tensor, cut: Tensor) -> Tensor:
    """The KL of the cut model's predictions from the whole one's. Large but finite if either overflows."""
    project, sums = head.projection(), []
    for rows in head.chunks(whole):
        wanted, got = (head.finish(project(features[rows])).log_softmax(-1) for features in (whole, cut))
        sums.append(nn.functional.kl_div(got, wanted, reduction="sum", log_target=True))
    return torch.stack(sums).sum().float().nan_to_num(nan=torch.finfo(torch.float32).max)


@contextmanager
def _skipping(stacks: Sequence[nn.ModuleList], masks: Sequence[Tensor]) -> Iterator[None]:
    """A layer hands on its input while its place in its stack's mask is true. It still runs, as sharding needs."""
    with ExitStack() as hooks:
        for stack, mask in zip(stacks, masks, strict=True):
            for layer, is_skipped in zip(stack, mask, strict=True):
                # Ahead of the hook by which a packed classifier keeps only each example's first token.
                hook = functools.partial(_hand_on_input, is_skipped)
                hooks.enter_context(layer.register_forward_hook(hook, prepend=True, with_kwargs=True))
        yield


def _hand_on_input(is_skipped: Tensor, _layer: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
    given, made = args[0] if args else kwargs["hidden_states"], output if isinstance(output, Tensor) else output[0]
    hidden = torch.where(is_skipped, given.to(made.dtype), made)
    return hidden if isinstance(output, Tensor) else (hidden, *output[1:])
