"""Counting words, each as the tokenizer segments it. No new token crosses the edge of a word."""

import dataclasses
import itertools
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator

from tokenizers import Tokenizer

from retorta_ml.vocabulary.guard import Guard
from retorta_ml.vocabulary.splitting import Splitter
from retorta_ml.vocabulary.vocabulary import Vocabulary

Word = tuple[str, ...]
MAX_WORD_TOKENS = 64
_BYTE_LEVEL_SPACE, _BYTE_LEVEL_WHITESPACE = "Ġ", "ĠĊĉč"


@dataclasses.dataclass(frozen=True)
class WordRules:
    """Where words end. Plain values, to be sent to workers."""

    byte_level: bool
    whole_words: bool
    """WordPiece matches from the start of a word, so a part of one says nothing."""
    spaces: str
    unknown_id: int | None
    fallback_bytes: dict[str, int]

    @classmethod
    def of(cls, vocabulary: Vocabulary) -> "WordRules":
        marks = "".join(step["replacement"] for step in vocabulary.steps("pre_tokenizer", "Metaspace"))
        return cls(
            byte_level=vocabulary.byte_level,
            whole_words=vocabulary.kind == "WordPiece",
            spaces=f" ▁{marks}",
            unknown_id=vocabulary.unknown_id,
            fallback_bytes=vocabulary.fallback_bytes,
        )


def count_words(tokenizer: Tokenizer, rules: WordRules, texts: Iterable[str], guard: Guard) -> Counter[Word]:
    """A character that falls back to several bytes is given as itself, though it is no token yet."""
    model = tokenizer.model
    words: Counter[Word] = Counter()
    for spelling, count in guard.drain(Splitter(tokenizer).count(texts, guard)):
        tokens = [None if t.id == rules.unknown_id else sys.intern(t.value) for t in model.tokenize(spelling)]
        for word in _cut(_rejoin_bytes(tokens, rules) if rules.fallback_bytes else tokens, rules):
            words[word] += count
    return words


def _rejoin_bytes(tokens: list[str | None], rules: WordRules) -> Iterator[str | None]:
    for are_bytes, run in itertools.groupby(tokens, key=lambda token: token in rules.fallback_bytes):
        if not are_bytes:
            yield from run
            continue
        text = bytes(rules.fallback_bytes[token] for token in run if token).decode(errors="replace")
        # A token for a single byte would save nothing.
        yield from (None if c.isascii() or c == "\ufffd" else sys.intern(c) for c in text)


def _cut(tokens: Iterable[str | None], rules: WordRules) -> Iterator[Word]:
    """`None` stands for a token that joins nothing."""
    if rules.whole_words:
        if 0 < len(whole := tuple(filter(None, tokens))) <= MAX_WORD_TOKENS:
            yield whole
        return
    word: list[str] = []
    for token in tokens:
        if word and (token is None or len(word) == MAX_WORD_TOKENS or _is_edge(word[-1], token, rules)):
            yield tuple(word)
            word = []
        if token is not None:
            word.append(token)
    if word:
        yield tuple(word)


def _is_edge(left: str, right: str, rules: WordRules) -> bool:
    if rules.byte_level:  # runs of whitespace may join, as in indented code
        return right[0] == _BYTE_LEVEL_SPACE and left[-1] not in _BYTE_LEVEL_WHITESPACE
    # The Metaspace decoder drops every space in a text's first token, so a join must not bring one in.
    if any(space in right for space in rules.spaces):
        return True
    # As in SentencePiece's own training, letters, digits and punctuation stay apart.
    return left[-1] not in rules.spaces and _class(left[-1]) != _class(right[0])


def _class(character: str) -> str:
    return {"L": "letter", "M": "letter", "N": "digit"}.get(unicodedata.category(character)[0], "other")
