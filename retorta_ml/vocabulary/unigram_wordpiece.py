"""New pieces for Unigram and WordPiece.

Merging proposes them, but these models segment by their own rules and need no stepping stones. So the grown
model is tried on the corpus, and a piece that it never uses gives its place to the next.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from retorta_ml.vocabulary.bpe import Candidate
from retorta_ml.vocabulary.memory_monitor import MemoryMonitor
from retorta_ml.vocabulary.missing_characters import nearest_spelling
from retorta_ml.vocabulary.vocabulary import Vocabulary
from retorta_ml.vocabulary.words import Splitter, Word

# Enough for a Unigram piece to beat its parts, too little to upset other choices.
_SCORE_BONUS = 1e-4
_MAX_TRIALS = 4


class _Piece(NamedTuple):
    parts: list[int]
    score: float


def append_pieces(
    vocabulary: Vocabulary,
    proposed: Iterable[Candidate],
    words: Iterable[Word],
    new_tokens: int,
    monitor: MemoryMonitor,
) -> None:
    before = len(vocabulary.parts)
    if vocabulary.kind == "WordPiece":
        for token in _dead_ends(vocabulary):
            vocabulary.append(token, nearest_spelling(vocabulary, token))
    fixed = len(vocabulary.parts)
    proposals = _describe(vocabulary, proposed)
    spellings = [word[0] + "".join(t.removeprefix(vocabulary.prefix) for t in word[1:]) for word in words]

    chosen: dict[str, _Piece] = {}
    for _ in range(_MAX_TRIALS):
        if not (more := dict(itertools.islice(proposals, max(0, new_tokens - fixed - len(chosen))))):
            break
        chosen |= more
        _append_all(vocabulary, chosen)
        model = vocabulary.build().model
        vocabulary.keep_first(fixed)
        used = {token.value for word in monitor.watch(spellings, every=4096) for token in model.tokenize(word)}
        del model  # before the next is built
        chosen = {token: piece for token, piece in chosen.items() if token in used}
    if chosen:
        _append_all(vocabulary, chosen)
    else:
        vocabulary.keep_first(before)


def _append_all(vocabulary: Vocabulary, pieces: dict[str, _Piece]) -> None:
    for token, piece in pieces.items():
        vocabulary.append(token, piece.parts, piece.score)


def _describe(vocabulary: Vocabulary, proposed: Iterable[Candidate]) -> Iterator[tuple[str, _Piece]]:
    scored = vocabulary.kind == "Unigram"
    pieces: dict[str, _Piece] = {}

    def look_up(token: str) -> _Piece:
        return pieces.get(token) or _Piece(vocabulary.expand(token), vocabulary.score(token) if scored else 0)

    for token, _, pair in proposed:
        if pair:
            left, right = map(look_up, pair)
            pieces[token] = _Piece(left.parts + right.parts, left.score + right.score + _SCORE_BONUS)
        else:
            pieces[token] = _Piece(vocabulary.as_bytes(token), vocabulary.lowest_score)
        yield token, pieces[token]


def _dead_ends(vocabulary: Vocabulary) -> list[str]:
    """Characters that WordPiece knows only inside longer pieces.

    It never backtracks: a new piece that ended just before one would make a known word unknown.
    """
    split, prefix = Splitter(vocabulary.original), vocabulary.prefix
    lacking: set[str] = set()
    for token in vocabulary.ids:
        spelling = token.removeprefix(prefix)
        inside = {prefix + c for c in (spelling if token != spelling else spelling[1:])}
        if (absent := {t for t in inside if t not in vocabulary.ids}) and split(spelling) == [spelling]:
            lacking |= absent
    return sorted(lacking)
