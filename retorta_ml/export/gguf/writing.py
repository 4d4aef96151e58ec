"""Writing a loaded model and its tokenizer as a GGUF file, a tensor at a time."""

import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from launcher.api import JobError
from retorta_ml.data.examples import Example
from retorta_ml.data.tokenizing import PROMPT_END, Encoder
from retorta_ml.export.gguf.architectures import WINDOW_PERIODS, architecture_of, ropes_of, scaling_of
from retorta_ml.export.gguf.vocabulary import splitting_of, vocabulary_of

_Type = gguf.GGMLQuantizationType
_FILE_TYPES = {"f16": gguf.LlamaFileType.MOSTLY_F16, "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0}
# For a model without a template, so that llama.cpp's chat asks it as training did.
_PLAIN_TEMPLATE = "{{ messages[-1].content + " + json.dumps(PROMPT_END) + " }}"
# llama.cpp takes a Gemma of so many layers for the 27B, and scales its attention by the width over the heads.
_LARGEST_GEMMA = {"gemma2": 46, "gemma3": 62}
_PROBE = Example("?", "!")

Weight = tuple[str, tuple[int, ...], Callable[[], Tensor]]
"""Its name and shape in the file, and what makes it."""


def write_gguf(model: Any, tokenizer: Any, path: Path, name: str, quantize: str) -> list[str]:
    """Return the tokens at which an answer stops."""
    config = model.config.get_text_config()
    architecture = architecture_of(config.to_dict())
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_name(name)
    writer.add_file_type(_FILE_TYPES[quantize])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_shape(writer, config, architecture)
    stops = _add_tokenizer(writer, model, tokenizer)
    weights = [(*weight, _type_of(weight, quantize)) for weight in _weights(model, config, architecture)]
    for key, shape, _, kind in weights:
        size = math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
        writer.add_tensor_info(key, shape, torch.empty(0).numpy().dtype, size, kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for key, _, make, kind in weights:
            tensor = make()
            if not (tensor if kind == _Type.F32 else tensor.half()).isfinite().all():
                raise JobError(f"The weight {key} does not fit in 16 bits: export a folder, without --format gguf.")
            writer.write_tensor_data(gguf.quantize(tensor.contiguous().numpy(), kind))
    finally:
        writer.close()
    return stops


def _type_of(weight: Weight, quantize: str) -> _Type:
    name, shape, _ = weight
    if len(shape) == 1 or name.startswith("position_embd"):  # llama.cpp adds and scales in fp32
        return _Type.F32
    return _Type.Q8_0 if quantize == "q8_0" and shape[-1] % gguf.GGML_QUANT_SIZES[_Type.Q8_0][0] == 0 else _Type.F16


def _head_width(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def _add_shape(writer: gguf.GGUFWriter, config: Any, architecture: str) -> None:
    window = getattr(config, "sliding_window", None)
    knows_windows = architecture in WINDOW_PERIODS
    # Within its window, a model that has one answers as if it had none.
    writer.add_context_length(min(config.max_position_embeddings, (not knows_windows and window) or 2**31))
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    if architecture == "gpt2":
        writer.add_feed_forward_length(config.n_inner or 4 * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(_head_width(config))
    writer.add_value_length(_head_width(config))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    _add_rope(writer, config)
    if knows_windows:
        writer.add_sliding_window(config.sliding_window)
        # Where the file is silent, llama.cpp caps Gemma 2's by its own values. A huge cap is none.
        no_cap = 1e6 if architecture == "gemma2" else 0.0
        writer.add_final_logit_softcapping(config.final_logit_softcapping or no_cap)
        writer.add_attn_logit_softcapping(config.attn_logit_softcapping or no_cap)


def _add_rope(writer: gguf.GGUFWriter, config: Any) -> None:
    rope, windowed = ropes_of(config.to_dict())
    writer.add_rope_dimension_count(_head_width(config))
    writer.add_rope_freq_base(rope["rope_theta"])
    if windowed:
        writer.add_rope_freq_base_swa(windowed["rope_theta"])
    if (scaling := scaling_of(rope)) in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(scaling))
        writer.add_rope_scaling_factor(rope["factor"])
    if scaling == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


def _add_tokenizer(writer: gguf.GGUFWriter, model: Any, tokenizer: Any) -> list[str]:
    spec, size = json.loads(tokenizer.backend_tokenizer.to_str()), len(model.get_input_embeddings().weight)
    splitting = splitting_of(spec)
    vocabulary = vocabulary_of(spec, splitting, size)
    writer.add_tokenizer_model("gpt2" if splitting.pre_tokenizer else "llama")
    writer.add_tokenizer_pre(splitting.pre_tokenizer or "default")
    writer.add_token_list(vocabulary.tokens)
    writer.add_token_types(vocabulary.kinds)
    if splitting.pre_tokenizer:
        writer.add_token_merges(vocabulary.merges)
    else:
        writer.add_token_scores(vocabulary.scores)

    encoder = Encoder(tokenizer, "causal", model.config.get_text_config().max_position_embeddings)
    first, *_ = encoder.encode_prompt(_PROBE)[0]
    writer.add_add_bos_token(first == tokenizer.bos_token_id)
    writer.add_add_eos_token(False)
    template = tokenizer.chat_template
    # llama.cpp puts a space after every special token or before no text, so a template must bring its own.
    is_up_to_template = bool(template) and splitting.space_before == "first"
    writer.add_add_space_prefix(splitting.space_before != "never" and not is_up_to_template)
    opening = '{{ " " }}' * (is_up_to_template and first not in tokenizer.added_tokens_decoder)
    named = template if isinstance(template, dict) else {"default": template or _PLAIN_TEMPLATE}
    writer.add_chat_template([{"name": name, "template": opening + text} for name, text in named.items()])

    own = model.generation_config.eos_token_id
    ends = tokenizer.eos_token_id, encoder.end_of_turn(), *(own if isinstance(own, list) else [own])
    stops = [end for end in dict.fromkeys(ends) if end is not None and end < size]
    # llama.cpp has three keys for them. The first is also what a template calls `eos_token`.
    for add, end in zip(
        (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id), stops, strict=False
    ):
        add(end)
    writer.add_array("tokenizer.ggml.eos_token_ids", stops)  # which Ollama reads
    others = {"bos": writer.add_bos_token_id, "unk": writer.add_unk_token_id, "pad": writer.add_pad_token_id}
    for role, add in others.items():
        if (index := getattr(tokenizer, f"{role}_token_id")) is not None and index < size:
            add(index)
    return [vocabulary.tokens[end] for end in stops]


def _weights(model: Any, config: Any, architecture: str) -> Iterator[Weight]:
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, decoder = gguf.get_tensor_name_map(kind, config.num_hidden_layers), model.get_decoder()
    for key, weight in decoder.named_parameters():
        name = names.get_name(key if architecture == "gpt2" else f"model.{key}", (".weight", ".bias"))
        if not name:
            raise JobError(f"llama.cpp has no place for the weight {key}: export a folder, without --format gguf.")
        is_transposed = weight.ndim == 2 and isinstance(decoder.get_submodule(key.rpartition(".")[0]), Conv1D)
        yield _weight(name, weight.T if is_transposed else weight, config, architecture)
    head = model.get_output_embeddings().weight
    if not torch.equal(head, model.get_input_embeddings().weight):
        if architecture in ("gemma", "gemma2"):
            raise JobError("llama.cpp takes this Gemma's embeddings for its output layer, which differs from them.")
        yield _weight("output.weight", head, config, architecture)
    if scaling_of(rope := ropes_of(config.to_dict())[0]) == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, _head_width(config), 2) / _head_width(config))
        yield _weight("rope_freqs.weight", plain / decoder.rotary_emb.inv_freq, config, architecture)


def _weight(name: str, source: Tensor, config: Any, architecture: str) -> Weight:
    def make() -> Tensor:
        tensor, role = source.detach().float(), name.split(".")[-2]
        if architecture == "llama" and role in ("attn_q", "attn_k"):
            # transformers rotates a head's first half against its second, and llama.cpp each row against the next.
            halves: Tensor = tensor.unflatten(0, (-1, 2, _head_width(config) // 2))
            return halves.transpose(1, 2).flatten(0, 2)
        if architecture.startswith("gemma") and role.endswith("norm"):
            tensor = tensor + 1  # stored as its distance from 1
        if (architecture, role) in (("gemma2", "attn_q"), ("gemma3", "attn_q_norm")):
            # The file has no key for the scale of attention, so the queries make up for llama.cpp's.
            is_largest = config.num_hidden_layers == _LARGEST_GEMMA[architecture]
            assumed = config.hidden_size // config.num_attention_heads if is_largest else _head_width(config)
            return tensor * math.sqrt(assumed / config.query_pre_attn_scalar)
        return tensor

    return name, tuple(source.shape), make
