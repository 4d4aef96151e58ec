"""A model's stacks of layers: finding them, cutting them, and making them cheaper to run."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import nn
from transformers import PreTrainedModel
from transformers.activations import NewGELUActivation
from transformers.modeling_layers import GradientCheckpointingLayer

from launcher.api import JobError

_DEPTH_KEYS = ("num_hidden_layers", "num_decoder_layers", "encoder_layers", "decoder_layers")
_PER_LAYER_KEYS = ("layer_types", "mlp_layer_types", "no_rope_layers", "attention_layers", "attention_window")


def layer_stacks(model: nn.Module) -> list[nn.ModuleList]:
    """One for most models; the encoder's and then the decoder's for an encoder-decoder."""
    lists = (module for module in model.modules() if isinstance(module, nn.ModuleList) and len(module))
    return [stack for stack in lists if isinstance(stack[0], GradientCheckpointingLayer)]


def evenly_spaced_layers(model: nn.Module, count: int) -> list[list[int]]:
    """For each stack, `count` indices from its first to its last."""
    if not (stacks := layer_stacks(model)) or count > min(map(len, stacks)):
        raise JobError(f"Cannot keep {count} layers of this model: name a smaller model in place of cutting one.")
    return [np.linspace(0, len(stack) - 1, count).round().astype(int).tolist() for stack in stacks]


def keep_layers(model: PreTrainedModel, kept: Sequence[Sequence[int]]) -> None:
    """Keep these layers of each stack. Its first must be among them: T5's holds its position bias."""
    stacks = layer_stacks(model)
    for config in {id(c): c for m in model.modules() if (c := getattr(m, "config", None))}.values():
        # An encoder and a decoder may share one config, or each have their own.
        within = {part for m in model.modules() if getattr(m, "config", None) is config for part in m.modules()}
        if described := [own for stack, own in zip(stacks, kept, strict=True) if stack in within]:
            _describe_cut(config, described[0], described[-1])
    for stack, own in zip(stacks, kept, strict=True):
        for index in reversed(range(len(stack))):
            if index not in own:
                del stack[index]
        for index, layer in enumerate(stack):
            for module in layer.modules():
                for name in ("layer_idx", "layer_id"):  # its slot in the cache of generation
                    if hasattr(module, name):
                        setattr(module, name, index)


def _describe_cut(config: Any, kept: Sequence[int], kept_of_decoder: Sequence[int]) -> None:
    """So that the saved model is built again with the same kinds of layers."""
    for key, value in vars(config).copy().items():
        if key in _PER_LAYER_KEYS and isinstance(value, list | tuple) and value:
            setattr(config, key, [value[index] for index in kept])
        elif key == "first_k_dense_replace" and value:
            setattr(config, key, sum(index < value for index in kept))
    if "attention_types" in vars(config):  # GPT-Neo's short form of its `attention_layers`
        config.attention_types = [[config.attention_layers, 1]]
    for key in _DEPTH_KEYS:
        if hasattr(config, key):
            setattr(config, key, len(kept_of_decoder if "decoder" in key else kept))


def fuse_activations(model: nn.Module) -> None:
    """GPT-2 spells out its GELU in seven operations, each kept for the backward pass. PyTorch has it as one."""
    for module in model.modules():
        for name, child in module.named_children():
            if isinstance(child, NewGELUActivation):
                setattr(module, name, nn.GELU(approximate="tanh"))
