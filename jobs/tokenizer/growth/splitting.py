"""Text as a tokenizer's model receives it: normalized, pre-tokenized, and without the added tokens.

`Tokenizer.encode` is no use here, as it obeys whatever truncation and padding its last caller left set.
"""

import re
from collections.abc import Iterable

from tokenizers import Tokenizer


class Splitter:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._normalizer, self._pre_tokenizer = tokenizer.normalizer, tokenizer.pre_tokenizer
        added = tokenizer.get_added_tokens_decoder().values()
        self._raw_added = _any_of(token.content for token in added if not token.normalized)
        self._normalized_added = _any_of(self._normalize(t.content) for t in added if t.normalized)

    def __call__(self, text: str) -> list[str]:
        stretches = [
            stretch
            for raw in _between(self._raw_added, text)
            for stretch in _between(self._normalized_added, self._normalize(raw))
        ]
        if self._pre_tokenizer is None:
            return stretches
        return [word for stretch in stretches for word, _ in self._pre_tokenizer.pre_tokenize_str(stretch)]

    def _normalize(self, text: str) -> str:
        return text if self._normalizer is None else str(self._normalizer.normalize_str(text))


def _any_of(tokens: Iterable[str]) -> re.Pattern[str] | None:
    longest_first = sorted(filter(None, tokens), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first))) if longest_first else None


def _between(pattern: re.Pattern[str] | None, text: str) -> list[str]:
    return list(filter(None, pattern.split(text) if pattern else [text]))
