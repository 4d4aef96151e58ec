"""Adding a teacher's answers to the examples that a student trains on."""

import dataclasses
import hashlib
import heapq
import itertools
import json
import random
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from launcher.api import Config, file_digest
from retorta_ml.data.cell_values import clean_text
from retorta_ml.data.examples import Example, Message
from retorta_ml.data.overlap import asked
from retorta_ml.data.splits import Split, Splits, held_count

ANSWERS_FILE = "teacher_answers.jsonl"


@dataclasses.dataclass(frozen=True)
class Answers:
    """Of a file of predictions, those to other prompts than `left_out`."""

    file: Path
    classifies: bool
    normalize: Sequence[str]
    left_out: frozenset[int] = frozenset()

    def __iter__(self) -> Iterator[Example]:
        with self.file.open("rb") as lines:
            examples = (self._example(json.loads(line)) for line in lines)
            yield from (example for example in examples if asked(example) not in self.left_out)

    def _example(self, row: dict[str, Any]) -> Example:
        if self.classifies:
            return Example(text=row["prompt"], label=row["prediction"])
        answer = clean_text(row["prediction"].strip(), self.normalize)
        if "messages" in row:
            return Example(
                messages=[*row["messages"], Message(role="assistant", content=answer)], tools=row.get("tools")
            )
        return Example(row["prompt"], answer)


@dataclasses.dataclass(frozen=True)
class _Chain:
    parts: tuple[Iterable[Example], ...]

    def __iter__(self) -> Iterator[Example]:
        return itertools.chain(*self.parts)


def with_taught(splits: Splits, file: Path, config: Config, *, classifies: bool) -> tuple[Splits, list[int]]:
    """Also give, for each answer that is left out because validation or test asks its prompt, that prompt's digest.

    With nothing to validate on, some prompts are held out, and the teacher's answers stand as their references.
    """
    answers, digest = Answers(file, classifies, config.data.normalize), _key(file_digest(file), config.data.normalize)
    shape, valid = "label" if classifies else splits.shape, splits.valid
    tested = frozenset(map(asked, splits.test or ()))
    if not next(iter(valid), None):
        candidates = dataclasses.replace(answers, left_out=tested)
        count = held_count(config.data, shape, len(set(map(asked, candidates))))
        held = _draw(_first_of_each(candidates), count, config.seed)
        valid = Split("valid", _key(digest, config.seed, count, splits.test and splits.test.key), held)
    held_out = tested | set(map(asked, valid))
    left_out = [prompt for prompt in map(asked, answers) if prompt in held_out]
    answers = dataclasses.replace(answers, left_out=frozenset(left_out))
    count = sum(1 for _ in answers)
    key = _key(splits.train.key, digest, valid.key, splits.test and splits.test.key)
    train = Split("train", key, _Chain((splits.train, answers)))
    taught = dataclasses.replace(splits, train=train, valid=valid, shape=shape, train_count=splits.train_count + count)
    sample = _draw(train, config.refit.corpus_cap, config.seed)
    return dataclasses.replace(taught, sample=sample, untaught_sample=splits.sample, taught_count=count), left_out


def _first_of_each(examples: Iterable[Example]) -> Iterator[Example]:
    seen: set[int] = set()
    for example in examples:
        if (digest := asked(example)) not in seen:
            seen.add(digest)
            yield example


def _draw(examples: Iterable[Example], count: int, seed: int) -> list[Example]:
    draw = random.Random(seed).random
    return heapq.nlargest(count, examples, key=lambda _: draw())


def _key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
