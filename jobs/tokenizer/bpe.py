"""Continued BPE: learning more merges on top of a tokenizer's own, so that every old id keeps its meaning."""

import dataclasses
import heapq
import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from tokenizers import Tokenizer

Word = tuple[int, ...]
Pair = tuple[int, int]
_MAX_WORD_TOKENS = 64


@dataclasses.dataclass(frozen=True)
class Growth:
    tokenizer_json: str
    parts: list[list[int]]
    """For each new token in the order of its id, the old tokens that it stands for."""


def is_byte_level_bpe(spec: dict[str, Any]) -> bool:
    return spec["model"]["type"] == "BPE" and '"ByteLevel"' in json.dumps(spec["pre_tokenizer"])


def grow(tokenizer: Tokenizer, texts: Iterable[str], new_tokens: int, min_frequency: int) -> Growth:
    spec = json.loads(tokenizer.to_str())
    # Added tokens take their ids from the end of the vocabulary, and would move if it grew without them.
    vocabulary = spec["model"]["vocab"] = tokenizer.get_vocab(with_added_tokens=True)
    spelling = {index: token for token, index in vocabulary.items()}
    first_id = max(spelling) + 1
    parts: dict[int, list[int]] = {}
    merges = _learn_merges(_count_words(tokenizer, texts), spelling, min_frequency)
    for index, (left, right) in zip(range(first_id, first_id + new_tokens), merges, strict=False):
        vocabulary[spelling[index]] = index
        spec["model"]["merges"].append([spelling[left], spelling[right]])
        parts[index] = parts.get(left, [left]) + parts.get(right, [right])
    return Growth(json.dumps(spec, ensure_ascii=False), list(parts.values()))


def _count_words(tokenizer: Tokenizer, texts: Iterable[str]) -> Counter[Word]:
    """Each word as the old tokenizer splits it. No merge crosses a word's edge."""
    words: Counter[Word] = Counter()
    for text in texts:
        encoding = tokenizer.encode(text, add_special_tokens=False)
        by_word = itertools.groupby(zip(encoding.word_ids, encoding.ids, strict=True), key=lambda pair: pair[0])
        for _, members in by_word:
            if 1 < len(word := tuple(token for _, token in members)) <= _MAX_WORD_TOKENS:
                words[word] += 1
    return words


def _learn_merges(counted: Counter[Word], spelling: dict[int, str], min_frequency: int) -> Iterator[Pair]:
    """The most frequent pair, again and again. Each takes the next id, and is entered in `spelling`."""
    words, weights = list(counted), list(counted.values())
    counts: Counter[Pair] = Counter()
    holders: defaultdict[Pair, set[int]] = defaultdict(set)

    def tally(index: int, sign: int) -> Iterator[Pair]:
        for pair in itertools.pairwise(words[index]):
            counts[pair] += sign * weights[index]
            holders[pair].add(index)
            yield pair

    heap = [(-counts[pair], pair) for pair in {p for index in range(len(words)) for p in tally(index, 1)}]
    heapq.heapify(heap)
    known, next_id = set(spelling.values()), max(spelling) + 1
    while heap and -heap[0][0] >= min_frequency:
        negated, pair = heapq.heappop(heap)
        if -negated != counts[pair] or (token := spelling[pair[0]] + spelling[pair[1]]) in known:
            continue  # an outdated count, or a second way to spell a token
        known.add(token)
        spelling[next_id] = token
        changed: set[Pair] = set()
        for index in list(holders[pair]):
            changed.update(tally(index, -1))
            words[index] = _merge(words[index], pair, next_id)
            changed.update(tally(index, 1))
        for other in changed:
            heapq.heappush(heap, (-counts[other], other))
        next_id += 1
        yield pair


def _merge(word: Word, pair: Pair, merged: int) -> Word:
    result: list[int] = []
    for token in word:
        if result and (result[-1], token) == pair:
            result[-1] = merged
        else:
            result.append(token)
    return tuple(result)
