"""Finding held-out questions in the training data, by digests of eight bytes."""

import itertools
from array import array
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from retorta_ml.data.examples import Example, Message
from retorta_ml.data.turns import is_trained

_AT_ONCE = 2**16


def asked(example: Example) -> int:
    """A digest of all that a model reads before its answer. It compares only within this process."""
    return _of_turns(example.conversation()[0]) if example.messages else _of_text(example.question())


def learned(example: Example) -> list[int]:
    """The digests of the questions whose answers it teaches: a conversation has one for each answer."""
    if not (turns := example.messages):
        return [asked(example)]
    return [_of_turns(turns[:index]) for index, turn in enumerate(turns) if index and is_trained(turn)]


def count_seen_in_training(examples: Iterable[Example], trained: Iterable[Example]) -> int:
    """Each is read once, and only the digests of `examples` are kept."""
    questions = _sorted(array("q", map(asked, examples)))
    is_seen = np.zeros(len(questions), bool)
    digests = itertools.chain.from_iterable(map(learned, trained))
    while len(questions) and len(some := np.fromiter(itertools.islice(digests, _AT_ONCE), np.int64)):
        places = questions.searchsorted(some).clip(max=len(questions) - 1)
        is_seen[places[questions[places] == some]] = True
    return int(_occurrences(questions, questions[is_seen]).sum())


class Learned:
    """The questions of a training file, for when it cannot be known before its end which rows are held out."""

    def __init__(self, digests: "array[int]", held_out: Iterable[Example]) -> None:
        self._all = _sorted(digests)
        self._held_out = _sorted(array("q", itertools.chain.from_iterable(map(learned, held_out))))

    def count(self, examples: Iterable[Example]) -> tuple[int, int]:
        """How many of the examples ask what is trained, and how many there are."""
        seen = total = 0
        digests: Iterator[int] = map(asked, examples)
        while len(some := np.fromiter(itertools.islice(digests, _AT_ONCE), np.int64)):
            seen += int((_occurrences(self._all, some) > _occurrences(self._held_out, some)).sum())
            total += len(some)
        return seen, total


def _of_text(text: str) -> int:
    return hash(text.strip().casefold())


def _of_turns(turns: list[Message]) -> int:
    """A single turn is a prompt. A last turn such as "ok" is another question in each conversation."""
    digests = tuple(_of_text(turn["content"]) for turn in turns)
    return digests[0] if len(digests) == 1 else hash(digests)


def _sorted(digests: "array[int]") -> NDArray[np.int64]:
    """In place."""
    values = np.frombuffer(digests, np.int64)
    values.sort()
    return values


def _occurrences(ordered: NDArray[np.int64], values: NDArray[np.int64]) -> NDArray[np.intp]:
    return ordered.searchsorted(values, "right") - ordered.searchsorted(values, "left")
