"""Bounding the text that a vocabulary learns from, and the memory that learning will take."""

import itertools
import zlib
from collections.abc import Iterable, Sequence

from tokenizers import Tokenizer

MAX_TEXT_BYTES = 16 * 2**10
MEAN_TEXT_BYTES = 4 * 2**10
MAX_CORPUS_BYTES = 64 * 2**20

# Fitted to peaks that benchmarks/vocabulary.py measures, with a margin.
_FIXED_BYTES = 4 * 2**20
_BYTES_PER_TOKEN = {"BPE": 950, "Unigram": 1900, "WordPiece": 700}
_BYTES_PER_ASCII_WORD_BYTE, _BYTES_PER_OTHER_WORD_BYTE = 40, 85  # other scripts split into more tokens
_BYTES_PER_TEXT_BYTE = 2
_WORKER_BYTES = 32 * 2**20
_SURVEYED_BYTES = 2 * 2**20


def bounded_corpus(texts: Iterable[str], cap: int) -> list[str]:
    """The first `cap` texts that are not blank, the longest cut short so that all fit the budget in bytes."""
    budget = min(MAX_CORPUS_BYTES, max(MAX_TEXT_BYTES, cap * MEAN_TEXT_BYTES))
    corpus: list[str] = []
    allowance, total = MAX_TEXT_BYTES, 0
    for text in itertools.islice((text for text in texts if text and not text.isspace()), max(0, cap)):
        corpus.append(_shorten(text, allowance))
        total += len(corpus[-1].encode())
        # Shortening all keeps the sample's breadth, which stopping early would lose.
        while total > budget:
            allowance = allowance * 3 // 4
            corpus = [_shorten(kept, allowance) for kept in corpus]
            total = sum(len(kept.encode()) for kept in corpus)
    return list(filter(None, corpus))


def _shorten(text: str, limit: int) -> str:
    # Lone surrogates, which JSON can carry and the tokenizer refuses, are dropped here too.
    encoded = text[: limit + 1].encode(errors="ignore")
    if len(encoded) <= limit:
        return encoded.decode()
    last_space = encoded.rfind(b" ", limit // 2, limit + 1)
    return encoded[: last_space if last_space > 0 else limit].decode(errors="ignore")


def estimate_bytes(tokenizer: Tokenizer, texts: Sequence[str], workers: int = 0) -> int:
    """What `grow` will need at its peak. It follows the vocabulary and the distinct words, not the length."""
    per_token = _BYTES_PER_TOKEN.get(type(tokenizer.model).__name__, max(_BYTES_PER_TOKEN.values()))
    vocabulary = per_token * int(tokenizer.get_vocab_size(with_added_tokens=False))
    length = sum(len(text.encode(errors="ignore")) for text in texts)
    words, text = _word_bytes(texts, one_in=1 + length // _SURVEYED_BYTES), _BYTES_PER_TEXT_BYTE * length
    in_workers = workers * (_WORKER_BYTES + vocabulary) + text if workers > 1 else 0
    return _FIXED_BYTES + vocabulary + words + text + in_workers


def _word_bytes(texts: Sequence[str], one_in: int) -> int:
    """From a sample of the distinct words, by hash: the estimate must not itself use up the memory."""
    words = (word for text in texts for word in text.encode(errors="ignore").split())
    total = 0
    for word in {word for word in words if zlib.crc32(word) % one_in == 0}:
        other = sum(byte > 127 for byte in word)
        total += _BYTES_PER_ASCII_WORD_BYTE * (len(word) + 1 - other) + _BYTES_PER_OTHER_WORD_BYTE * other
    return total * one_in
