"""A model's stacks of layers: finding them, cutting them, and making them cheaper to run."""

import numpy as np
from torch import nn
from transformers import PreTrainedModel
from transformers.activations import NewGELUActivation
from transformers.modeling_layers import GradientCheckpointingLayer

from launcher.api import JobError

_DEPTH_KEYS = ("num_hidden_layers", "num_decoder_layers", "encoder_layers", "decoder_layers")


def layer_stacks(model: nn.Module) -> list[nn.ModuleList]:
    """One for most models; the encoder's and then the decoder's for an encoder-decoder."""
    lists = (module for module in model.modules() if isinstance(module, nn.ModuleList) and len(module))
    return [stack for stack in lists if isinstance(stack[0], GradientCheckpointingLayer)]


def keep_layers(model: PreTrainedModel, count: int) -> None:
    """Keep `count` evenly spaced layers of each stack, the first among them: T5's holds its position bias."""
    if not (stacks := layer_stacks(model)) or count > min(map(len, stacks)):
        raise JobError(f"Cannot keep {count} layers of this model: name a smaller model in place of cutting one.")
    for stack in stacks:
        kept = np.linspace(0, len(stack) - 1, count).round().astype(int).tolist()
        for index in reversed(range(len(stack))):
            if index not in kept:
                del stack[index]
        for index, layer in enumerate(stack):
            for module in layer.modules():
                if hasattr(module, "layer_idx"):  # its slot in the cache of generation
                    module.layer_idx = index  # type: ignore[assignment]
    for config in {id(c): c for m in model.modules() if (c := getattr(m, "config", None))}.values():
        for key, value in vars(config).copy().items():
            if key in ("layer_types", "mlp_layer_types", "no_rope_layers") and value:
                setattr(config, key, [value[index] for index in kept])
        for key in _DEPTH_KEYS:
            if hasattr(config, key):
                setattr(config, key, count)


def fuse_activations(model: nn.Module) -> None:
    """GPT-2 spells out its GELU in seven operations, each kept for the backward pass. PyTorch has it as one."""
    for module in model.modules():
        for name, child in module.named_children():
            if isinstance(child, NewGELUActivation):
                setattr(module, name, nn.GELU(approximate="tanh"))
