"""A model's dimensions: from its config and the headers of its files, or else from a census."""

import dataclasses
import functools
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from retorta_ml.data.examples import Family
from retorta_ml.memory.census import CannotBuild, Census, take_census
from retorta_ml.models.locate import ModelFiles

_LLAMA_LIKE = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "granite", "phi3", "smollm3")
_T5_LIKE = ("t5", "mt5")
_KNOWN = (*_LLAMA_LIKE, *_T5_LIKE, "gpt2", "bert", "distilbert", "roberta", "xlm-roberta")
_EXPERT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_TOLERANCE = 0.02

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
    is_usual: bool
    """Whether the architecture is one whose layers these fields describe, and not only resemble."""
    is_known: bool
    """Whether its parameters are counted, and not guessed."""
    unexplained: int = 0
    """Parameters beyond the tables and the linear layers, such as a mixture's experts."""
    idle: int = 0
    """Those of the experts that a token is not sent to."""
    linear_layers: tuple[Matrix, ...] | None = None
    """From a census."""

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
        """What LoRA adapts, and what can be quantized."""
        if self.linear_layers is not None:
            return list(self.linear_layers)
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
        linear = self.linear_layers
        return dataclasses.replace(
            self,
            layers=count,
            decoder_layers=self.decoder_layers and count,
            unexplained=self.unexplained * count // self.layers,
            idle=self.idle * count // self.layers,
            linear_layers=linear and linear[: len(linear) * count // self.layers],
        )


def read_shape(config: Mapping[str, Any], family: Family) -> Shape | None:
    """None if the config does not look like a transformer's."""
    kind = config.get("model_type")
    values = {**config, **(config.get("text_config") or {})}
    first = functools.partial(_first, values)
    hidden = first("hidden_size", "n_embd", "d_model", "dim")
    layers = first("encoder_layers", "num_hidden_layers", "n_layer", "n_layers", "num_layers")
    heads = first("num_attention_heads", "n_head", "n_heads", "num_heads", "encoder_attention_heads")
    if not (hidden and layers and heads and first("vocab_size")):
        return None
    is_t5, is_llama_like = kind in _T5_LIKE, kind in _LLAMA_LIKE or "rms_norm_eps" in values
    rates = {key: rate for key, rate in values.items() if "drop" in key and type(rate) is float and rate > 0}
    has_position_table = not (is_t5 or is_llama_like)
    inner = first("intermediate_size", "n_inner", "d_ff", "hidden_dim", "ffn_dim", "encoder_ffn_dim") or 4 * hidden
    return Shape(
        family=family,
        hidden=hidden,
        inner=first("num_experts_per_tok") * (first("moe_intermediate_size") or inner) or inner,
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
        is_usual=kind in _KNOWN,
        is_known=kind in _KNOWN,
    )


def shape_of(files: ModelFiles, dropout: float | None) -> Shape | None:
    shape = read_shape(files.config, files.family)
    if not (shape and shape.is_known):
        stored = 0 if files.is_quantized else sum(map(_count_parameters, _weight_files(files)))
        if shape and abs(stored - shape.parameters) <= _TOLERANCE * stored:  # so no census need be waited for
            shape = dataclasses.replace(shape, is_known=True)
        elif census := _census_of(files):
            shape = _counted_shape(census, files.family)
        elif shape:
            shape = dataclasses.replace(shape, unexplained=max(stored - shape.parameters, 0))
    if shape and dropout is not None:
        return dataclasses.replace(shape, drops=dropout > 0, drops_attention=dropout > 0)
    return shape


def _census_of(files: ModelFiles) -> Census | None:
    try:
        return take_census(files.config, files.family)
    except CannotBuild:
        return None


def _counted_shape(census: Census, family: Family) -> Shape | None:
    """Activations are still those of the transformer that it resembles most, even if it has no attention."""
    config = census.config
    stand_ins = {name: 1 for name in ("num_attention_heads", "num_hidden_layers") if not _first(config, name)}
    if not (shape := read_shape(config, family) or read_shape(config | stand_ins, family)):
        return None
    experts, chosen = _first(config, *_EXPERT_KEYS), _first(config, "num_experts_per_tok")
    shape = dataclasses.replace(
        shape,
        is_known=True,
        is_tied=census.is_tied,
        positions=0,
        linear_layers=tuple((reads, writes) for reads, writes in census.linear_layers),
        idle=census.in_experts * (experts - chosen) // experts if experts > chosen > 0 else 0,
    )
    return dataclasses.replace(shape, unexplained=census.parameters - shape.parameters)


def _first(values: Mapping[str, Any], *keys: str) -> int:
    return next((values[key] for key in keys if type(values.get(key)) is int and values[key] > 0), 0)


def _weight_files(files: ModelFiles) -> list[Path]:
    return _weight_files(files.base) if files.base else list(files.folder.glob("model*.safetensors"))


def _count_parameters(path: Path) -> int:
    """From the header of a safetensors file. A damaged one counts as none: loading it will say what is wrong."""
    try:
        with path.open("rb") as file:
            header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), 2**26)))
        shapes = (tensor["shape"] for name, tensor in header.items() if name != "__metadata__")
        return sum(math.prod(shape) for shape in shapes if len(shape) in (2, 3))  # not norms, biases or masks
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return 0
