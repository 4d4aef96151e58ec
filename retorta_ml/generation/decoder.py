"""A batch's way through a model, a token at a time, with the cache of what it has read."""

import inspect
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.cache_utils import Cache, DynamicLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from retorta_ml.models.batch import to_device
from retorta_ml.models.network import Network

SDPA_WITHOUT_WAITS = "retorta_sdpa"
_RESERVED_TOKENS = 32


def _mask_without_looking(*, attention_mask: Tensor | None = None, **arguments: Any) -> Tensor | None:
    """transformers would wait for the GPU at each token, to see if any row is padded. We pass a mask only then."""
    if attention_mask is None:
        return sdpa_mask(**arguments)
    arguments |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    mask = sdpa_mask(attention_mask=attention_mask, **arguments)
    assert mask is not None
    # Padding on the left sees no token at all, of which a kernel may make NaN.
    return mask | ~mask.any(-1, keepdim=True) if mask.shape[2] > 1 else mask


AttentionInterface.register(SDPA_WITHOUT_WAITS, sdpa_attention_forward)
AttentionMaskInterface.register(SDPA_WITHOUT_WAITS, _mask_without_looking)


def takes_padding(network: Network) -> bool:
    """Of a causal model. One that cannot be told its positions may count the padding among them."""
    return "position_ids" in inspect.signature(network.module.forward).parameters


class Decoder:
    """`tokens` has a row for each prompt: what the decoder has read, and then what it has written."""

    def __init__(self, network: Network, prompts: Sequence[Sequence[int]]) -> None:
        self._network, self._is_causal = network, network.family == "causal"
        self._accepted = inspect.signature(network.module.forward).parameters
        self._cache: Cache | None = None
        self._encoded: Tensor | None = None
        config, width = network.module.config, max(map(len, prompts))
        if self._is_causal:
            # On the left, and with a token that the row has anyway, so that a repetition penalty sees nothing new.
            rows = [[prompt[0]] * (width - len(prompt)) + list(prompt) for prompt in prompts]
            mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
            self.tokens = self._send(rows)
            self._positions = self._send((np.cumsum(mask, 1) - 1).clip(0))
        else:
            pad, own = config.pad_token_id or 0, network.module.generation_config
            start = own.bos_token_id if own.decoder_start_token_id is None else own.decoder_start_token_id
            self._sources = self._send([list(prompt) + [pad] * (width - len(prompt)) for prompt in prompts])
            mask = [[1] * len(prompt) + [0] * (width - len(prompt)) for prompt in prompts]
            self.tokens = self._send([[start]] * len(prompts))
        self._mask = self._send(mask) if min(map(len, prompts)) < width else None

    def logits(self) -> Tensor:
        """Of each row's next token, in fp32."""
        self._network.before_pass()
        return self._network.with_tables(self._run_model)

    def append(self, tokens: Tensor) -> None:
        self.tokens = torch.cat([self.tokens, tokens[:, None]], 1)
        if self._is_causal:
            self._positions = torch.cat([self._positions, self._positions[:, -1:] + 1], 1)
            self._mask = None if self._mask is None else torch.nn.functional.pad(self._mask, (0, 1), value=1)

    def keep(self, indices: Sequence[int]) -> None:
        """Drop all other rows."""
        kept = self._send(indices)
        for name, value in vars(self).copy().items():
            if isinstance(value, Tensor):
                setattr(self, name, value.index_select(0, kept))
        if self._cache is not None:
            self._cache.reorder_cache(kept)  # type: ignore[arg-type]

    def _run_model(self) -> Tensor:
        unread = slice(None) if self._cache is None else slice(-1, None)
        optional: dict[str, Any] = {"logits_to_keep": 1}
        # Models that bring their own code still call it by its earlier name.
        optional["cache" if "cache" in self._accepted else "past_key_values"] = self._cache
        if self._is_causal:
            inputs: dict[str, Any] = {"input_ids": self.tokens[:, unread]}
            optional["position_ids"] = self._positions[:, unread]
        else:
            inputs = {"input_ids": self._sources} if self._encoded is None else {"encoder_outputs": (self._encoded,)}
            inputs["decoder_input_ids"] = self.tokens[:, unread]
        inputs |= {name: value for name, value in optional.items() if name in self._accepted}
        if getattr(self._network.module.config.get_text_config(), "output_router_logits", False):
            inputs["output_router_logits"] = False  # their loss would count the cached tokens, and fail
        with _flat_last_positions(self._network.module):
            outputs = self._network.module(**inputs, attention_mask=self._mask, use_cache=True)
        self._encoded = outputs.get("encoder_last_hidden_state")
        if self._cache is None:  # a model with a state of another kind reads everything again for each token
            self._cache = next((_reserving(value) for value in outputs.values() if isinstance(value, Cache)), None)
        logits: Tensor = outputs.logits[:, -1].float()
        return logits

    def _send(self, values: Any) -> Tensor:
        return to_device(torch.from_numpy(np.array(values, np.int64)), self._network.device)


def _flat_last_positions(model: Any) -> AbstractContextManager[Any]:
    """They are a view with gaps. Given that, a frozen output layer on a CPU copies all of its weights for each row."""
    layer = model.get_output_embeddings()
    return (
        layer.register_forward_pre_hook(lambda _, given: (given[0].clone(memory_format=torch.contiguous_format),))
        if layer
        else nullcontext()
    )


class _ReservingLayer(DynamicLayer):
    """Writes a token's keys and values into room that it has reserved. Its parent copies all the others each time."""

    keys: Tensor
    values: Tensor

    def __init__(self, layer: DynamicLayer) -> None:
        vars(self).update(vars(layer))
        # Under autocast, rotated keys are in fp32, and attention would round all of them again for each token.
        self._reserved = [self.keys.to(self.values.dtype), self.values]
        self._show(self.keys.shape[-2])

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start = self.keys.shape[-2]
        end = start + key_states.shape[-2]
        if end > self._reserved[0].shape[-2]:
            more = (0, 0, 0, end - start + _RESERVED_TOKENS)
            self._reserved = [torch.nn.functional.pad(states, more) for states in (self.keys, self.values)]
        for reserved, states in zip(self._reserved, (key_states, value_states), strict=True):
            reserved[..., start:end, :] = states
        self._show(end)
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._reserved = [reserved.index_select(0, beam_idx) for reserved in self._reserved]
        self._show(self.keys.shape[-2])

    def _show(self, length: int) -> None:
        self.keys, self.values = (reserved[..., :length, :] for reserved in self._reserved)


def _reserving(cache: Any) -> Cache:
    layers = getattr(cache, "self_attention_cache", cache).layers
    for index, layer in enumerate(layers):
        if type(layer) is DynamicLayer and layer.get_seq_length():
            layers[index] = _ReservingLayer(layer)
    return cache  # type: ignore[no-any-return]
