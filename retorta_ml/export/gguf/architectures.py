"""Which models llama.cpp can run from a file of ours, told from a config alone."""

from typing import Any

from launcher.api import RequestError

# By transformers' model type: llama.cpp's name for it, and the activation that llama.cpp takes it to have.
_SILU, _GELU = ("silu",), ("gelu_pytorch_tanh", "gelu_new")
_ARCHITECTURES = {
    "llama": ("llama", _SILU),
    "mistral": ("llama", _SILU),
    "qwen2": ("qwen2", _SILU),
    "qwen3": ("qwen3", _SILU),
    "gemma": ("gemma", (*_GELU, "gelu")),  # the first Gemma's config misnames the one that it was trained with
    "gemma2": ("gemma2", _GELU),
    "gemma3_text": ("gemma3", _GELU),
    "gpt2": ("gpt2", _GELU),
}
# Every so many layers, one sees the whole text, and the others a window of it.
WINDOW_PERIODS = {"gemma2": 2, "gemma3": 6}
_YARN_KEYS = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}
_INSTEAD = "export it as a folder, without --format gguf."


def architecture_of(config: dict[str, Any]) -> str:
    """llama.cpp's name for it. `config` is that of the text side. A model that would answer otherwise is refused."""
    kind = config.get("model_type")
    if kind not in _ARCHITECTURES:
        raise RequestError(
            f"This model is a {kind}, and GGUF is written for Llama, Mistral, Qwen 2 and 3, Gemma 1 to 3 and GPT-2: "
            + _INSTEAD
        )
    architecture, activations = _ARCHITECTURES[kind]
    if oddity := _oddity(config, architecture, activations):
        raise RequestError(f"llama.cpp would answer otherwise than this {kind}, which has {oddity}: {_INSTEAD}")
    return architecture


def ropes_of(config: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The rotary embedding of the layers that see the whole text, and that of the others."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    return rope.get("full_attention", rope), rope.get("sliding_attention", {})


def scaling_of(rope: dict[str, Any]) -> str:
    return str(rope.get("rope_type") or rope.get("type") or "default")


def _oddity(config: dict[str, Any], architecture: str, activations: tuple[str, ...]) -> str | None:
    key = next((key for key in ("activation_function", "hidden_activation", "hidden_act") if config.get(key)), None)
    if key and config[key] not in activations:
        return f"the activation {config[key]}"
    flags = ["scale_attn_by_inverse_layer_idx", "add_cross_attention", "use_bidirectional_attention"]
    if flag := next(filter(config.get, flags + ["attention_bias"] * (architecture not in ("llama", "qwen2"))), None):
        return flag
    if config.get("scale_attn_weights") is False:
        return "scale_attn_weights off"
    if architecture == "gemma3" and config.get("attn_logit_softcapping"):
        return "attn_logit_softcapping"
    if period := WINDOW_PERIODS.get(architecture):
        is_full = [kind == "full_attention" for kind in config.get("layer_types") or ()]
        if is_full != [number % period == 0 for number in range(1, len(is_full) + 1)]:
            return "its windowed layers in other places, as a student that was cut may"
    rope, windowed = ropes_of(config)
    scalings = ("default", "linear", "yarn", *["llama3"] * (architecture == "llama"))
    is_odd_yarn = scaling_of(rope) == "yarn" and any(rope[key] is not None for key in rope.keys() - _YARN_KEYS)
    if scaling_of(rope) not in scalings or is_odd_yarn or scaling_of(windowed) != "default":
        return f"a rotary embedding that is scaled by {scaling_of(windowed if scaling_of(rope) == 'default' else rope)}"
    return None
