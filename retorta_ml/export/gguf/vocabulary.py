"""A tokenizer as llama.cpp reads it.

llama.cpp's own converter knows tokenizers by a hash of their output, which a refit changes. Here one is known by how it
splits text into words, which a refit leaves alone.
"""

import dataclasses
import re
from typing import Any

from launcher.api import RequestError

Spec = dict[str, Any]
"""The content of a `tokenizer.json`."""

# GGUF's numbers for the kinds of token.
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_SPACE = "▁"
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp's name for each way of splitting, and of taking a known word whole. None is for SentencePiece's way.
_PRE_TOKENIZERS: dict[tuple[tuple[str, ...], bool], str | None] = {
    (("words", "bytes"), False): "gpt-2",
    (("digits", "words", "bytes"), False): "smollm",
    ((_WORDS.replace("DIGITS", r"\p{N}"), "bytes"), False): "qwen2",
    ((_WORDS.replace("DIGITS", r"\p{N}{1,3}"), "bytes"), True): "llama-bpe",
    ((_WORDS.replace("DIGITS", r"\p{N}{1,3}"), "bytes"), False): "dbrx",
    (("spaces",), False): None,
}


@dataclasses.dataclass(frozen=True)
class Splitting:
    pre_tokenizer: str | None
    space_before: str
    """Where SentencePiece's way puts a space: `never`, `first` or `always`, which is after special tokens too."""


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    tokens: list[str]
    kinds: list[int]
    merges: list[str]
    scores: list[float]
    """For SentencePiece's way, which takes the merge whose result scores highest."""


def splitting_of(spec: Spec) -> Splitting:
    """A tokenizer that llama.cpp has no equal of is refused."""
    model, steps, space_before = spec["model"], [], "never"
    for part in (*_parts(spec.get("normalizer")), *_parts(spec.get("pre_tokenizer"))):
        match part:
            case {"type": "NFC"}:  # as keyboards write
                pass
            case {"type": "Split", "pattern": {"String": " "}} if "spaces" in steps:  # none is left to split at
                pass
            case {"type": "Prepend", "prepend": "▁"}:
                space_before = "always"
            case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                steps.append("spaces")
            case {"type": "Metaspace", "replacement": "▁"} if not (part.get("split", True) and _joins_words(model)):
                steps.append("spaces")
                space_before = part.get("prepend_scheme", "always")
            case {"type": "Digits", "individual_digits": True}:
                steps.append("digits")
            case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
                steps.append(pattern)
            case {"type": "ByteLevel", "add_prefix_space": False}:
                steps += ["words"] * part.get("use_regex", True) + ["bytes"]
            case _:
                steps.append(part["type"])
    way = tuple(steps), bool(model.get("ignore_merges"))
    is_marked = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    has_all_bytes = "bytes" in steps or model.get("byte_fallback")
    if "merges" not in model or is_marked or not has_all_bytes or way not in _PRE_TOKENIZERS:
        raise RequestError(
            "llama.cpp would split text otherwise than this model's tokenizer, which is not of the kind of GPT-2's, "
            "SmolLM's, Llama's, Qwen's or Gemma's: export it as a folder, without --format gguf."
        )
    return Splitting(_PRE_TOKENIZERS[way], space_before)


def vocabulary_of(spec: Spec, splitting: Splitting, size: int) -> Vocabulary:
    """With a token for each of the model's `size` rows, of which some may only pad it."""
    model, has_bytes = spec["model"], splitting.pre_tokenizer is None
    known = {
        index: (token, _BYTE if has_bytes and _BYTE_TOKEN.fullmatch(token) else _NORMAL)
        for token, index in model["vocab"].items()
    }
    for added in spec["added_tokens"]:
        kind = _CONTROL if added["special"] else _USER_DEFINED
        if has_bytes and added["content"] == model.get("unk_token"):
            kind = _UNKNOWN
        # Gemma lists its runs of spaces here too, but text reaches them through the merges.
        if not (has_bytes and (set(added["content"]) == {_SPACE} or _BYTE_TOKEN.fullmatch(added["content"]))):
            known[added["id"]] = added["content"], kind
    rows = [known.get(index, (f"[PAD{index}]", _UNUSED)) for index in range(size)]
    pairs = _pairs(model)
    first_merge = {left + right: rank for rank, (left, right) in reversed(list(enumerate(pairs)))}
    scores = [-float(first_merge.get(token, len(pairs))) for token, _ in rows]
    return Vocabulary([token for token, _ in rows], [kind for _, kind in rows], list(map(" ".join, pairs)), scores)


def _parts(stage: Spec | None) -> list[Spec]:
    if not stage or stage["type"] != "Sequence":
        return [stage] if stage else []
    return [part for inner in stage.get("normalizers") or stage.get("pretokenizers", ()) for part in _parts(inner)]


def _pairs(model: Spec) -> list[list[str]]:
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in model.get("merges", ())]


def _joins_words(model: Spec) -> bool:
    """Where no merge does, it makes no difference that llama.cpp does not split at spaces."""
    return any(right.startswith(_SPACE) for _, right in _pairs(model))
