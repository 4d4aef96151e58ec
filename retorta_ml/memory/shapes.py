"""A model's dimensions, from its config and the headers of its files."""

import dataclasses
import functools
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from retorta_ml.data.examples import Family
from retorta_ml.models.locate import ModelFiles

_LLAMA_LIKE = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "granite", "phi3", "smollm3")
_T5_LIKE = ("t5", "mt5")
_KNOWN = (*_LLAMA_LIKE, *_T5_LIKE, "gpt2", "bert", "distilbert", "roberta", "xlm-roberta")

Matrix = tuple[int, int]
"""The values that a linear layer reads and writes for each token."""


@dataclasses.dataclass(frozen=True)
class Shape:
    family: Family
    hidden: int
    inner: int
    heads: int
    head_size: int
    kv_heads: int
    layers: int
    decoder_layers: int
    """Of an encoder-decoder, whose `layers` are its encoder's."""
    vocabulary: int
    positions: int
    is_tied: bool
    is_gated: bool
    has_rms_norm: bool
    has_fused_qkv: bool
    norms_heads: bool
    """Whether queries and keys have norms of their own."""
    is_t5: bool
    drops: bool
    drops_attention: bool
    is_known: bool
    """Whether the architecture is one whose layers these fields describe, and not only resemble."""
    unexplained: int = 0
    """Parameters that the weights have beyond these dimensions, such as a mixture's experts."""

    @functools.cached_property
    def attention(self) -> list[Matrix]:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        inputs = [queries + 2 * keys] if self.has_fused_qkv else [queries, keys, keys]
        return [*((self.hidden, width) for width in inputs), (queries, self.hidden)]

    @functools.cached_property
    def feed_forward(self) -> list[Matrix]:
        return [(self.hidden, self.inner)] * (1 + self.is_gated) + [(self.inner, self.hidden)]

    @functools.cached_property
    def matrices(self) -> list[Matrix]:
        """What LoRA adapts."""
        layer = self.attention + self.feed_forward
        return layer * self.layers + (layer + self.attention) * self.decoder_layers

    @functools.cached_property
    def matrix_parameters(self) -> int:
        return sum(reads * writes for reads, writes in self.matrices)

    @functools.cached_property
    def matrix_sides(self) -> int:
        return sum(reads + writes for reads, writes in self.matrices)

    @property
    def layer_parameters(self) -> int:
        return self.matrix_parameters + self.unexplained

    @property
    def quantizable_parameters(self) -> int:
        """transformers spares the last matrix of each of T5's layers."""
        spared = self.inner * self.hidden * (self.layers + self.decoder_layers) if self.is_t5 else 0
        return self.matrix_parameters - spared

    @property
    def table(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def tables(self) -> int:
        return 1 if self.is_tied or self.family == "classifier" else 2

    @functools.cached_property
    def parameters(self) -> int:
        """Less norms and biases, which are about a thousandth."""
        return self.matrix_parameters + self.tables * self.table + self.positions * self.hidden + self.unexplained

    def with_layers(self, count: int) -> "Shape":
        unexplained = self.unexplained * count // self.layers
        return dataclasses.replace(
            self, layers=count, decoder_layers=self.decoder_layers and count, unexplained=unexplained
        )


def read_shape(config: Mapping[str, Any], family: Family, stored_parameters: int = 0) -> Shape | None:
    """None if the config does not look like a transformer's. `stored_parameters` corrects an unknown one."""
    kind = config.get("model_type")
    values = {**config, **config.get("text_config", {})}

    def first(*keys: str) -> int:
        return next((values[key] for key in keys if type(values.get(key)) is int and values[key] > 0), 0)

    hidden = first("hidden_size", "n_embd", "d_model", "dim")
    layers = first("encoder_layers", "num_hidden_layers", "n_layer", "n_layers", "num_layers")
    heads = first("num_attention_heads", "n_head", "n_heads", "num_heads", "encoder_attention_heads")
    if not (hidden and layers and heads and first("vocab_size")):
        return None
    is_t5, is_llama_like = kind in _T5_LIKE, kind in _LLAMA_LIKE or "rms_norm_eps" in values
    rates = {key: rate for key, rate in values.items() if "drop" in key and type(rate) is float and rate > 0}
    has_position_table = not (is_t5 or is_llama_like)
    shape = Shape(
        family=family,
        hidden=hidden,
        inner=first("intermediate_size", "n_inner", "d_ff", "hidden_dim", "ffn_dim", "encoder_ffn_dim") or 4 * hidden,
        heads=heads,
        head_size=first("head_dim", "d_kv") or hidden // heads,
        kv_heads=first("num_key_value_heads") or heads,
        layers=layers,
        decoder_layers=(first("num_decoder_layers", "decoder_layers") or layers) if family == "seq2seq" else 0,
        vocabulary=first("vocab_size"),
        positions=first("max_position_embeddings", "n_positions") if has_position_table else 0,
        is_tied=bool(values.get("tie_word_embeddings", not is_llama_like or "gemma" in str(kind))),
        is_gated=is_llama_like or "gated" in str(values.get("feed_forward_proj")),
        has_rms_norm=is_llama_like or is_t5,
        has_fused_qkv=kind in ("gpt2", "phi3"),
        norms_heads=kind in ("qwen3", "gemma3_text"),
        is_t5=is_t5,
        drops=any("att" not in key for key in rates),
        drops_attention=any("att" in key or is_t5 for key in rates),
        is_known=kind in _KNOWN,
    )
    if shape.is_known:
        return shape
    return dataclasses.replace(shape, unexplained=max(stored_parameters - shape.parameters, 0))


def shape_of(files: ModelFiles, dropout: float | None) -> Shape | None:
    shape = read_shape(files.config, files.family)
    if shape and not shape.is_known:
        shape = read_shape(files.config, files.family, sum(map(_count_parameters, _weight_files(files))))
    if shape and dropout is not None:
        return dataclasses.replace(shape, drops=dropout > 0, drops_attention=dropout > 0)
    return shape


def _weight_files(files: ModelFiles) -> list[Path]:
    return _weight_files(files.base) if files.base else list(files.folder.glob("model*.safetensors"))


def _count_parameters(path: Path) -> int:
    """From the header of a safetensors file. A damaged one counts as none: loading it will say what is wrong."""
    try:
        with path.open("rb") as file:
            header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), 2**26)))
        return sum(math.prod(tensor["shape"]) for name, tensor in header.items() if name != "__metadata__")
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return 0
