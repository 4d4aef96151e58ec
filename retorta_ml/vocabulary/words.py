"""Splitting text into words and counting them, each as the tokenizer segments it. No new token crosses their edges."""

import itertools
import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator

from tokenizers import Tokenizer

from retorta_ml.vocabulary.memory_monitor import MemoryMonitor
from retorta_ml.vocabulary.vocabulary import Vocabulary

Word = tuple[str, ...]
MAX_WORD_TOKENS = 64
_BYTE_LEVEL_SPACE, _BYTE_LEVEL_WHITESPACE = "Ġ", "ĠĊĉč"
_LONE_SPACE = re.compile(r"(?<=\S)(?= \S)")
_PROBE = "It's é a Word, (one) 12 345 ... - x.\n\n  y 語 語 z"


class Splitter:
    """Text as a tokenizer's model receives it: normalized, pre-tokenized, and without the added tokens.

    `Tokenizer.encode` is no use here, as it obeys whatever truncation and padding its last caller left set.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._normalizer, self._pre_tokenizer = tokenizer.normalizer, tokenizer.pre_tokenizer
        added = tokenizer.get_added_tokens_decoder().values()
        self._raw_added = _any_of(token.content for token in added if not token.normalized)
        self._normalized_added = _any_of(self._normalize(t.content) for t in added if t.normalized)

    def __call__(self, text: str) -> list[str]:
        return [word for stretch in self._stretches(text) for word in self._pre_tokenize(stretch)]

    def count(self, texts: Iterable[str], monitor: MemoryMonitor) -> Counter[str]:
        """Pre-tokenizing is the slowest step, so what repeats between spaces goes through it once."""
        in_chunks = [word for chunk in _LONE_SPACE.split(_PROBE) for word in self._pre_tokenize(chunk)]
        splits_at_spaces = in_chunks == self._pre_tokenize(_PROBE)
        chunks: Counter[str] = Counter()
        for text in monitor.watch(texts, every=64):
            for stretch in self._stretches(text):
                chunks.update(_LONE_SPACE.split(stretch) if splits_at_spaces else [stretch])
        words: Counter[str] = Counter()
        for chunk, count in monitor.drain(chunks):
            for word in self._pre_tokenize(chunk):
                words[word] += count
        return words

    def _stretches(self, text: str) -> Iterator[str]:
        for raw in filter(None, self._raw_added.split(text)):
            yield from filter(None, self._normalized_added.split(self._normalize(raw)))

    def _pre_tokenize(self, text: str) -> list[str]:
        if self._pre_tokenizer is None:
            return [text]
        return [word for word, _ in self._pre_tokenizer.pre_tokenize_str(text)]

    def _normalize(self, text: str) -> str:
        return text if self._normalizer is None else str(self._normalizer.normalize_str(text))


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(filter(None, tokens), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or r"\A(?!)")  # without tokens, it never matches


def count_words(
    tokenizer: Tokenizer, vocabulary: Vocabulary, texts: Iterable[str], monitor: MemoryMonitor
) -> Counter[Word]:
    """A character that falls back to several bytes is given as itself, though it is no token yet."""
    model = tokenizer.model
    words: Counter[Word] = Counter()
    for spelling, count in monitor.drain(Splitter(tokenizer).count(texts, monitor)):
        tokens = [None if t.id == vocabulary.unknown_id else sys.intern(t.value) for t in model.tokenize(spelling)]
        for word in _cut(_rejoin_bytes(tokens, vocabulary) if vocabulary.fallback_bytes else tokens, vocabulary):
            words[word] += count
    return words


def _rejoin_bytes(tokens: list[str | None], vocabulary: Vocabulary) -> Iterator[str | None]:
    for are_bytes, run in itertools.groupby(tokens, key=lambda token: token in vocabulary.fallback_bytes):
        if not are_bytes:
            yield from run
            continue
        text = bytes(vocabulary.fallback_bytes[token] for token in run if token).decode(errors="replace")
        # A token for a single byte would save nothing.
        yield from (None if c.isascii() or c == "\ufffd" else sys.intern(c) for c in text)


def _cut(tokens: Iterable[str | None], vocabulary: Vocabulary) -> Iterator[Word]:
    """`None` stands for a token that joins nothing."""
    if vocabulary.kind == "WordPiece":  # it matches from the start of a word, so a part of one says nothing
        if 0 < len(whole := tuple(filter(None, tokens))) <= MAX_WORD_TOKENS:
            yield whole
        return
    word: list[str] = []
    for token in tokens:
        if word and (token is None or len(word) == MAX_WORD_TOKENS or _is_edge(word[-1], token, vocabulary)):
            yield tuple(word)
            word = []
        if token is not None:
            word.append(token)
    if word:
        yield tuple(word)


def _is_edge(left: str, right: str, vocabulary: Vocabulary) -> bool:
    if vocabulary.byte_level:  # runs of whitespace may join, as in indented code
        return right[0] == _BYTE_LEVEL_SPACE and left[-1] not in _BYTE_LEVEL_WHITESPACE
    # The Metaspace decoder drops every space in a text's first token, so a join must not bring one in.
    if any(space in right for space in vocabulary.spaces):
        return True
    # As in SentencePiece's own training, letters, digits and punctuation stay apart.
    return left[-1] not in vocabulary.spaces and _class(left[-1]) != _class(right[0])


def _class(character: str) -> str:
    return {"L": "letter", "M": "letter", "N": "digit"}.get(unicodedata.category(character)[0], "other")
