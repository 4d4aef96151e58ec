"""Continued BPE. New merges rank after all the old ones, so they only ever join whole old tokens."""

import heapq
import string
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice, pairwise
from typing import NamedTuple

from retorta_ml.vocabulary.memory_monitor import MemoryMonitor
from retorta_ml.vocabulary.vocabulary import Vocabulary
from retorta_ml.vocabulary.words import Word

Pair = tuple[str, str]
MAX_TOKEN_LENGTH = 48


class Candidate(NamedTuple):
    token: str
    frequency: int
    pair: Pair | None = None  # None for a character that now falls back to bytes


def candidates(
    vocabulary: Vocabulary, words: Counter[Word], min_frequency: int, monitor: MemoryMonitor
) -> Iterator[Candidate]:
    """The most frequent first. A character is as frequent as any pair that holds it, so it precedes its merges."""
    counts: Counter[str] = Counter()
    for word, count in words.items() if vocabulary.fallback_bytes else ():
        for token in word:
            if token not in vocabulary.ids:
                counts[token] += count
    characters = [Candidate(token, count) for token, count in counts.items() if count >= min_frequency]
    characters.sort(key=lambda character: (-character.frequency, character.token))
    merges = learn_merges(words, vocabulary, min_frequency, monitor)
    return iter(heapq.merge(characters, merges, key=lambda candidate: -candidate.frequency))


def learn_merges(
    counted: Counter[Word], vocabulary: Vocabulary, min_frequency: int, monitor: MemoryMonitor
) -> Iterator[Candidate]:
    """Ties go to the pair that sorts first, so the order in which words were counted does not matter."""
    words, weights, digits_apart = list(counted), list(counted.values()), vocabulary.keeps_digits_apart()
    counts: defaultdict[Pair, int] = defaultdict(int)
    holders: defaultdict[Pair, list[int]] = defaultdict(list)
    for index, word in enumerate(monitor.watch(words, every=4096)):
        for pair in pairwise(word):
            counts[pair] += weights[index]
            holders[pair].append(index)
    heap = [(-count, pair) for pair, count in counts.items() if count >= min_frequency]
    heapq.heapify(heap)

    learned: set[str] = set()
    while heap:
        negated, best = heapq.heappop(heap)
        # Once a pair exists its count only falls, so an outdated entry can wait until it surfaces.
        if (count := counts[best]) != -negated:
            if count >= min_frequency:
                heapq.heappush(heap, (-count, best))
            continue
        if (token := _join(*best, vocabulary, digits_apart)) is None or token in learned:
            continue
        if len(learned) % 64 == 0:
            monitor.check()
        learned.add(token)
        yield Candidate(token, count, best)

        fresh: set[Pair] = set()
        for index in holders.pop(best):
            word, weight = words[index], weights[index]
            if len(merged := _merge(word, best, token)) == len(word):
                continue
            words[index] = merged
            for pair in pairwise(word):
                counts[pair] -= weight
            for pair in pairwise(merged):
                counts[pair] += weight
                if token in pair:
                    holders[pair].append(index)
                    fresh.add(pair)
        for pair in fresh:
            if counts[pair] >= min_frequency:
                heapq.heappush(heap, (-counts[pair], pair))


def _join(left: str, right: str, vocabulary: Vocabulary, digits_apart: bool) -> str | None:
    """How a pair is spelled as one token; None if it must stay a pair."""
    token = left + right.removeprefix(vocabulary.prefix)
    if token in vocabulary.ids or len(token) > MAX_TOKEN_LENGTH:
        return None
    if token.startswith(vocabulary.prefix) != left.startswith(vocabulary.prefix):  # "#" and "###" would pass for "##"
        return None
    # A model that has learned arithmetic digit by digit would lose it.
    return None if digits_apart and any(character in string.digits for character in token) else token


def _merge(word: Word, pair: Pair, token: str) -> Word:
    left, right = pair
    result: list[str] = []
    for current in word:
        if current == right and result and result[-1] == left:
            result[-1] = token
        else:
            result.append(current)
    return tuple(result)


def append_merges(vocabulary: Vocabulary, proposed: Iterable[Candidate], new_tokens: int) -> None:
    for token, _, pair in islice(proposed, new_tokens - len(vocabulary.parts)):
        if pair:
            vocabulary.append(token, vocabulary.expand(pair[0]) + vocabulary.expand(pair[1]))
            vocabulary.model["merges"].append(list(pair))
        else:
            vocabulary.append(token, vocabulary.as_bytes(token))


def expands_exactly(vocabulary: Vocabulary) -> bool:
    """Merges always do, but for two oddities that a vocabulary may bring with it."""
    # Such a token can reach the model as text, and `ignore_merges` now finds it there.
    if vocabulary.model["ignore_merges"] and any(t["single_word"] for t in vocabulary.spec["added_tokens"]):
        return False
    # A character that becomes a token would no longer take part in the merges of its bytes.
    fallback = vocabulary.fallback_bytes
    return not any(left in fallback or right in fallback for left, right in vocabulary.model["merges"])
