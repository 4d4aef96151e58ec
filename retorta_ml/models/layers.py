"""A model's stacks of layers: finding them, cutting them, and making them cheaper to run."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.activations import NewGELUActivation
from transformers.modeling_layers import GradientCheckpointingLayer

from launcher.api import JobError

_DEPTH_KEYS = ("num_hidden_layers", "num_decoder_layers", "encoder_layers", "decoder_layers")
_PER_LAYER_KEYS = (
    "intermediate_size",
    "activation_sparsity_pattern",
    "layers_block_type",
    "layer_types",
    "mlp_layer_types",
    "no_rope_layers",
    "attention_layers",
    "attention_window",
)


def text_side(model: Any) -> Any:
    """The model itself, unless it also sees or hears."""
    config = getattr(model, "config", None)
    is_multimodal = config and not config.is_encoder_decoder and config.get_text_config() is not config
    return model.get_decoder() if is_multimodal else model


def other_senses(model: Any) -> list[str]:
    """The names of the largest modules that text never passes through."""
    if (text := text_side(model)) is model:
        return []
    heads = (getattr(model, name, None) for name in ("score", "classifier"))
    read = {part for module in (text, model.get_output_embeddings(), *heads) if module for part in module.modules()}
    unread = [name for name, module in model.named_modules() if read.isdisjoint(module.modules())]
    return [name for name in unread if name.rpartition(".")[0] not in unread]


def layer_stacks(model: nn.Module) -> list[nn.ModuleList]:
    """One for most models; the encoder's and then the decoder's for an encoder-decoder."""
    lists = (module for module in text_side(model).modules() if isinstance(module, nn.ModuleList) and len(module))
    return [stack for stack in lists if isinstance(stack[0], GradientCheckpointingLayer)]


def evenly_spaced_layers(model: nn.Module, count: int) -> list[list[int]]:
    """For each stack, `count` indices from its first to its last."""
    if not (stacks := layer_stacks(model)) or count > min(map(len, stacks)):
        raise JobError(f"Cannot keep {count} layers of this model: name a smaller model in place of cutting one.")
    return [np.linspace(0, len(stack) - 1, count).round().astype(int).tolist() for stack in stacks]


def needs_last_layer(model: PreTrainedModel) -> bool:
    """Gemma 4's config makes the last layer one of full attention, whatever its file says."""
    config = model.config.get_text_config()
    if len(set(kinds := list(getattr(config, "layer_types", None) or ()))) < 2:
        return False
    alike = [kinds[0]] * len(kinds)
    return bool(type(config).from_dict(config.to_dict() | {"layer_types": list(alike)}).layer_types != alike)


def survives_cutting(model: PreTrainedModel) -> bool:
    """Of a model without weights: whether its config can describe any of its layers in another place."""

    def shapes(module: nn.Module) -> tuple[Any, ...]:
        return tuple((name, weight.shape) for name, weight in module.named_parameters(remove_duplicate=False))

    if not (stacks := layer_stacks(model)):
        return False
    for index in {shapes(layer): index for index, layer in enumerate(stacks[0])}.values():
        cut = copy.deepcopy(model)
        keep_layers(cut, [sorted({0, min(index, len(stack) - 1), len(stack) - 1}) for stack in stacks])
        with torch.device("meta"):
            if shapes(type(cut)(type(cut.config).from_dict(cut.config.to_dict()))) != shapes(cut):
                return False
    return True


def keep_layers(model: PreTrainedModel, kept: Sequence[Sequence[int]]) -> None:
    """Keep these layers of each stack. Its first must be among them: T5's holds its position bias."""
    stacks, model = layer_stacks(model), text_side(model)
    _cut_inputs_of_layers(model, kept[0], len(stacks[0]))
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


@torch.no_grad()
def _cut_inputs_of_layers(model: nn.Module, kept: Sequence[int], depth: int) -> None:
    """Gemma 3n and 4 give each layer a slice of a second embedding, and of a projection."""
    for name, module in model.named_modules():
        if name.endswith(("embed_tokens_per_layer", "per_layer_model_projection")):
            axis, size = (1, "embedding_dim") if isinstance(module, nn.Embedding) else (0, "out_features")
            slices = module.get_parameter("weight").unflatten(axis, (depth, -1)).unbind(axis)
            module.weight = nn.Parameter(torch.cat([slices[index] for index in kept], axis))
            setattr(module, size, module.weight.shape[axis])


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
