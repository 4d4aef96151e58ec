"""Continued BPE. New merges rank after all the old ones, so they only ever join whole old tokens."""

from collections import Counter, deque
from collections.abc import Iterator

from retorta_ml.vocabulary.counting import Word
from retorta_ml.vocabulary.guard import Guard
from retorta_ml.vocabulary.merging import Merge, learn_merges
from retorta_ml.vocabulary.vocabulary import Vocabulary


def candidates(vocabulary: Vocabulary, words: Counter[Word], min_frequency: int, guard: Guard) -> Iterator[str | Merge]:
    """Merges and characters that now fall back to bytes, the most frequent first.

    A character is at least as frequent as any pair that holds it, so it comes before its merges.
    """
    counts: Counter[str] = Counter()
    if vocabulary.fallback_bytes:
        for word, count in words.items():
            for token in word:
                if token not in vocabulary.ids:
                    counts[token] += count
    frequent = (character for character, count in counts.items() if count >= min_frequency)
    waiting = deque(sorted(frequent, key=lambda character: (-counts[character], character)))
    for merge in learn_merges(words, vocabulary, min_frequency, guard):
        while waiting and counts[waiting[0]] >= merge.frequency:
            yield waiting.popleft()
        yield merge
    yield from waiting


def append_merges(
    vocabulary: Vocabulary, words: Counter[Word], new_tokens: int, min_frequency: int, guard: Guard
) -> None:
    for candidate in candidates(vocabulary, words, min_frequency, guard):
        if isinstance(candidate, str):
            vocabulary.append(candidate, vocabulary.as_bytes(candidate))
        else:
            left, right, token, _ = candidate
            vocabulary.append(token, vocabulary.expand(left) + vocabulary.expand(right))
            vocabulary.model["merges"].append([left, right])
        if len(vocabulary.parts) >= new_tokens:
            return


def expands_exactly(vocabulary: Vocabulary) -> bool:
    """Merges always do, but for two oddities that a vocabulary may bring with it."""
    # Such a token can reach the model as text, and `ignore_merges` now finds it there.
    if vocabulary.model["ignore_merges"] and any(t["single_word"] for t in vocabulary.spec["added_tokens"]):
        return False
    # A character that becomes a token would no longer take part in the merges of its bytes.
    fallback = vocabulary.fallback_bytes
    return not any(left in fallback or right in fallback for left, right in vocabulary.model["merges"])
