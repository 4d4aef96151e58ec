"""A tokenizer's JSON, opened for appending."""

import json
import re
from collections.abc import Iterator
from typing import Any

from tokenizers import Tokenizer, pre_tokenizers

_BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
_NUMBER = re.compile("[0-9]{2}")


class CannotGrow(Exception):
    """This kind of tokenizer cannot be grown soundly. The message says why."""


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        try:
            text = tokenizer.to_str()
        except Exception as error:  # the library raises nothing narrower
            raise CannotGrow(f"the tokenizer cannot be written as JSON: {error}") from error
        self.original = tokenizer
        self.spec: dict[str, Any] = json.loads(text)
        self.model: dict[str, Any] = self.spec["model"]
        self.kind: str = self.model["type"]
        self.prefix: str = self.model.get("continuing_subword_prefix") or ""
        self.marks_positions = bool(self.prefix or self.model.get("end_of_word_suffix"))
        self.added: dict[str, int] = {token["content"]: token["id"] for token in self.spec["added_tokens"]}
        self.old_size: int = tokenizer.get_vocab_size(with_added_tokens=True)
        self.parts: list[list[int]] = []
        if self.kind == "Unigram":
            self.ids: dict[str, int] = {piece: index for index, (piece, _) in enumerate(self.model["vocab"])}
            self.unknown_id: int | None = self.model["unk_id"]
            self.lowest_score: float = min(score for _, score in self.model["vocab"])
        else:
            self.ids = self.model["vocab"]
            self.unknown_id = self.ids.get(self.model["unk_token"])
        self.byte_level = bool(self.steps("pre_tokenizer", "ByteLevel") or self.steps("normalizer", "ByteLevel"))
        self.spaces = " ▁" + "".join(step["replacement"] for step in self.steps("pre_tokenizer", "Metaspace"))
        self.fallback_bytes: dict[str, int] = {
            token: byte
            for byte, token in enumerate(_BYTE_TOKENS)
            if self.model.get("byte_fallback") and token in self.ids
        }

    def steps(self, stage: str, kind: str) -> list[dict[str, Any]]:
        """The steps of one kind in a stage of the pipeline, however they are nested."""
        return [step for step in _flatten(self.spec[stage]) if step["type"] == kind]

    def prepare_to_append(self) -> None:
        if reason := self._obstacle():
            raise CannotGrow(reason)
        # Added tokens outside the model take their ids from its end, and would move as it grew.
        for token, index in sorted(self.added.items(), key=lambda item: item[1]):
            if token not in self.ids:
                self._enter(token, index)
        if sorted(self.ids.values()) != list(range(self.old_size)):
            raise CannotGrow("the tokenizer's ids have gaps or duplicates, so new ones would collide")

    def _obstacle(self) -> str | None:
        if self.kind not in ("BPE", "Unigram", "WordPiece"):
            return f"a {self.kind} tokenizer cannot grow; BPE, Unigram and WordPiece can"
        if self.kind == "BPE" and self.marks_positions:
            return "a BPE tokenizer that marks the inside or the end of words cannot grow"
        if self.model.get("dropout"):
            return "a BPE tokenizer with dropout has no fixed segmentation to grow from"
        needs_unknown = self.kind != "BPE" or self.model["unk_token"] is not None
        if needs_unknown and self.unknown_id is None and not self.writes_everything():
            return "the tokenizer has no unknown token in its vocabulary, and fails on new characters"
        return None

    def writes_everything(self) -> bool:
        if self.kind not in ("BPE", "Unigram") or self.marks_positions:
            return False
        if self.byte_level:
            return all(character in self.ids for character in pre_tokenizers.ByteLevel.alphabet())
        return len(self.fallback_bytes) == len(_BYTE_TOKENS)

    def keeps_digits_apart(self) -> bool:
        return not any(
            _NUMBER.search(token) for token in self.ids if token not in self.added and token not in self.fallback_bytes
        )

    def missing(self, word: str) -> list[str]:
        """The one-character tokens that spelling `word` out would need, and the vocabulary lacks."""
        needed = [*word[:1], *(self.prefix + character for character in word[1:])]
        return [token for token in needed if token not in self.ids and not self.as_bytes(token)]

    def as_bytes(self, character: str) -> list[int]:
        """The ids that byte fallback gives a character; none if it cannot."""
        tokens = [_BYTE_TOKENS[byte] for byte in character.encode()]
        return [self.ids[t] for t in tokens] if all(t in self.fallback_bytes for t in tokens) else []

    def expand(self, token: str) -> list[int]:
        index = self.ids[token]
        return [index] if index < self.old_size else self.parts[index - self.old_size]

    def score(self, token: str) -> float:
        return float(self.model["vocab"][self.ids[token]][1])

    def append(self, token: str, parts: list[int], score: float | None = None) -> None:
        self._enter(token, self.old_size + len(self.parts), score)
        self.parts.append(parts)

    def _enter(self, token: str, index: int, score: float | None = None) -> None:
        self.ids[token] = index
        if self.kind == "Unigram":
            self.model["vocab"].append([token, self.lowest_score if score is None else score])

    def keep_first(self, count: int) -> None:
        """Take back all but the first `count` new tokens."""
        while len(self.parts) > count:
            self.parts.pop()
            self.ids.popitem()
            if self.kind == "Unigram":
                self.model["vocab"].pop()

    def to_json(self) -> str:
        return json.dumps(self.spec, ensure_ascii=False)

    def build(self) -> Tokenizer:
        return Tokenizer.from_str(self.to_json())


def _flatten(step: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if step is None:
        return
    yield step
    for inner in step.get("normalizers") or step.get("pretokenizers") or ():
        yield from _flatten(inner)
