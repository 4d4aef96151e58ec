"""Learning merges: the most frequent pair of neighbouring tokens, again and again."""

import heapq
import string
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

from retorta_ml.vocabulary.counting import Word
from retorta_ml.vocabulary.guard import Guard
from retorta_ml.vocabulary.vocabulary import Vocabulary

Pair = tuple[str, str]
MAX_TOKEN_LENGTH = 48


class Merge(NamedTuple):
    left: str
    right: str
    token: str
    frequency: int


def learn_merges(counted: Counter[Word], vocabulary: Vocabulary, min_frequency: int, guard: Guard) -> Iterator[Merge]:
    """Ties go to the pair that sorts first, so the order in which words were counted does not matter."""
    words, weights, join = list(counted), list(counted.values()), _joiner(vocabulary)
    counts: defaultdict[Pair, int] = defaultdict(int)
    holders: defaultdict[Pair, list[int]] = defaultdict(list)
    for index, word in enumerate(guard.watch(words, every=4096)):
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
        if (token := join(*best)) is None or token in learned:
            continue
        if len(learned) % 64 == 0:
            guard.check()
        learned.add(token)
        yield Merge(*best, token, count)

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


def _joiner(vocabulary: Vocabulary) -> Callable[[str, str], str | None]:
    """How a pair is spelled as one token; None if it must stay a pair."""
    prefix, digits_apart = vocabulary.prefix, vocabulary.keeps_digits_apart()

    def join(left: str, right: str) -> str | None:
        token = left + right.removeprefix(prefix)
        if token in vocabulary.ids or len(token) > MAX_TOKEN_LENGTH:
            return None
        if token.startswith(prefix) != left.startswith(prefix):  # "#" and "###" would pass for "##"
            return None
        # A model that has learned arithmetic digit by digit would lose it.
        if digits_apart and any(character in string.digits for character in token):
            return None
        return token

    return join


def _merge(word: Word, pair: Pair, token: str) -> Word:
    left, right = pair
    result: list[str] = []
    for current in word:
        if current == right and result and result[-1] == left:
            result[-1] = token
        else:
            result.append(current)
    return tuple(result)
