"""Texts to ids and back, with any tokenizer of transformers: those written in Python have no `backend_tokenizer`."""

import functools
import json
from collections.abc import Sequence
from typing import Any

_ANCHORS = ("\n", ".", "0")


class TokenIds:
    """With `of_answers`, those of an encoder-decoder's answers, which may have their own pieces and language code."""

    def __init__(self, tokenizer: Any, *, of_answers: bool = False) -> None:
        self._tokenizer, self._side = tokenizer, "text_target" if of_answers else "text"
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        whole, (bare,) = tokenizer(**{self._side: "a"})["input_ids"], self.bare(["a"])
        start = next(start for start in range(len(whole) + 1) if whole[start : start + len(bare)] == bare)
        self.opening: list[int] = whole[:start]
        self.closing: list[int] = whole[start + len(bare) :]

    def describe(self) -> str:
        """Equal for two only if they give the same ids."""
        own = self._backend.to_str() if self._backend else json.dumps(self._tokenizer.get_vocab(), sort_keys=True)
        return f"{self.opening} {self.closing} {own}"

    def bare(self, texts: Sequence[str]) -> list[list[int]]:
        if not (self._backend and texts):
            call = functools.partial(self._tokenizer, add_special_tokens=False, verbose=False)
            return [call(**{self._side: text})["input_ids"] for text in texts]
        self._backend.no_padding()
        self._backend.no_truncation()
        return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def whole(self, texts: Sequence[str]) -> list[list[int]]:
        return [self.closed(self.opened(ids)) for ids in self.bare(texts)]

    def opened(self, ids: list[int]) -> list[int]:
        """A text may spell out its BOS, and gets no second one."""
        return ids if ids[: len(self.opening)] == self.opening else self.opening + ids

    def closed(self, ids: list[int]) -> list[int]:
        is_closed = len(ids) > len(self.opening) and ids[len(ids) - len(self.closing) :] == self.closing
        return ids if is_closed else ids + self.closing

    def following(self, contexts: Sequence[str], texts: Sequence[str]) -> list[list[int]]:
        """Of each text as a model writes it after its context, whose tokens are given and take in none of it."""
        distinct = list(set(contexts))
        given = dict(zip(distinct, self.bare(distinct), strict=True))
        joint = self.bare([context + text for context, text in zip(contexts, texts, strict=True)])
        return [
            ids[len(given[context]) :] if ids[: len(given[context])] == given[context] else self._apart(text)
            for context, text, ids in zip(contexts, texts, joint, strict=True)
        ]

    def _apart(self, text: str) -> list[int]:
        """After something, since at the start of a text some tokenizers add a space."""
        for anchor in _ANCHORS:
            given, ids = self.bare([anchor, anchor + text])
            if ids[: len(given)] == given:
                return ids[len(given) :]
        return self.bare([text])[0]


def count_tokens(tokenizer: Any, text: str) -> int:
    return len(tokenizer(text, verbose=False)["input_ids"])


def decode_all(tokenizer: Any, rows: Sequence[Sequence[int]]) -> list[str]:
    """Without special tokens."""
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        return list(backend.decode_batch(rows))
    return [tokenizer.decode(row, skip_special_tokens=True) for row in rows]
