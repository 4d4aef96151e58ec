"""Bounding the text that a vocabulary learns from, and the memory that learning will take."""

import itertools
from collections.abc import Iterable, Sequence

from tokenizers import Tokenizer

MAX_TEXT_BYTES = 16 * 2**10
MEAN_TEXT_BYTES = 4 * 2**10
MAX_CORPUS_BYTES = 64 * 2**20

# Fitted to peaks that benchmarks/vocabulary.py measures, with a margin.
_FIXED_BYTES = 8 * 2**20
_BYTES_PER_TOKEN = {"BPE": 900, "Unigram": 1800, "WordPiece": 700}
_BYTES_PER_WORD_BYTE = 90
_BYTES_PER_TEXT_BYTE = 2
_WORKER_BYTES = 32 * 2**20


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
    distinct = {word for text in texts for word in text.split()}
    words = _BYTES_PER_WORD_BYTE * sum(len(word.encode(errors="ignore")) + 1 for word in distinct)
    text = _BYTES_PER_TEXT_BYTE * sum(len(text.encode(errors="ignore")) for text in texts)
    in_workers = workers * (_WORKER_BYTES + vocabulary) + text if workers > 1 else 0
    return _FIXED_BYTES + vocabulary + words + text + in_workers
