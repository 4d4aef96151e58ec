"""Text as a tokenizer's model receives it: normalized, pre-tokenized, and without the added tokens.

`Tokenizer.encode` is no use here, as it obeys whatever truncation and padding its last caller left set.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from tokenizers import Tokenizer

from retorta_ml.vocabulary.guard import Guard

_LONE_SPACE = re.compile(r"(?<=\S)(?= \S)")
_PROBE = "It's é a Word, (one) 12 345 ... - x.\n\n  y 語 語 z"


class Splitter:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._normalizer, self._pre_tokenizer = tokenizer.normalizer, tokenizer.pre_tokenizer
        added = tokenizer.get_added_tokens_decoder().values()
        self._raw_added = _any_of(token.content for token in added if not token.normalized)
        self._normalized_added = _any_of(self._normalize(t.content) for t in added if t.normalized)

    def __call__(self, text: str) -> list[str]:
        return [word for stretch in self._stretches(text) for word in self._pre_tokenize(stretch)]

    def count(self, texts: Iterable[str], guard: Guard) -> Counter[str]:
        """Pre-tokenizing is the slowest step, so what repeats between spaces goes through it once."""
        in_chunks = [word for chunk in _LONE_SPACE.split(_PROBE) for word in self._pre_tokenize(chunk)]
        splits_at_spaces = in_chunks == self._pre_tokenize(_PROBE)
        chunks: Counter[str] = Counter()
        for text in guard.watch(texts, every=64):
            for stretch in self._stretches(text):
                chunks.update(_LONE_SPACE.split(stretch) if splits_at_spaces else [stretch])
        words: Counter[str] = Counter()
        for chunk, count in guard.drain(chunks):
            for word in self._pre_tokenize(chunk):
                words[word] += count
        return words

    def _stretches(self, text: str) -> Iterator[str]:
        for raw in _between(self._raw_added, text):
            yield from _between(self._normalized_added, self._normalize(raw))

    def _pre_tokenize(self, text: str) -> list[str]:
        if self._pre_tokenizer is None:
            return [text]
        return [word for word, _ in self._pre_tokenizer.pre_tokenize_str(text)]

    def _normalize(self, text: str) -> str:
        return text if self._normalizer is None else str(self._normalizer.normalize_str(text))


def _any_of(tokens: Iterable[str]) -> re.Pattern[str] | None:
    longest_first = sorted(filter(None, tokens), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first))) if longest_first else None


def _between(pattern: re.Pattern[str] | None, text: str) -> list[str]:
    return list(filter(None, pattern.split(text) if pattern else [text]))
