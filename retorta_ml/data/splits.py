"""The training, validation and test examples, and what one pass over them finds out."""

import dataclasses
import hashlib
import heapq
import json
import random
from array import array
from collections.abc import Iterable, Iterator

import numpy as np

from launcher.api import Config, RequestError
from retorta_ml.data.examples import Example, Shape
from retorta_ml.data.reading import Reader, describe_skipped, open_readers

MAX_CLASSES = 10_000
_VALID_MAX, _VALID_MAX_WITH_LABELS = 128, 1000
_SAMPLE_TEXT_LIMIT = 2**16  # characters of one example kept in the sample, so that its size is bounded


@dataclasses.dataclass(frozen=True)
class Split:
    """Examples that can be read again and again. `key` changes whenever they do."""

    name: str
    key: str
    source: Iterable[Example]
    left_out: frozenset[int] = frozenset()

    def __iter__(self) -> Iterator[Example]:
        return (example for index, example in enumerate(self.source) if index not in self.left_out)


@dataclasses.dataclass(frozen=True)
class Splits:
    train: Split
    valid: Split
    test: Split | None
    train_count: int
    shape: Shape
    labels: list[str] | None
    sample: list[Example]
    """Seeded, and of the training split alone."""
    hashes: dict[str, str]
    """Of each source's content, by config key."""
    notes: list[str]
    warnings: list[str]

    def __iter__(self) -> Iterator[Split]:
        return (split for split in (self.train, self.valid, self.test) if split)

    def without_training_examples(self, indices: list[int]) -> "Splits":
        key = hashlib.sha256(f"{self.train.key} without {indices}".encode()).hexdigest()
        return dataclasses.replace(self, train=Split("train", key, self.train, frozenset(indices))) if indices else self


def survey(config: Config, sample_size: int) -> Splits:
    """Read every source once, in memory that grows by eight bytes a row."""
    data, readers = config.data, open_readers(config.data)
    hashes = {f"data.{name}": reader.fingerprint(quick=False) for name, reader in readers.items()}
    shape = readers["train"].columns.shape
    valid_max = data.valid_max or (_VALID_MAX_WITH_LABELS if shape == "label" else _VALID_MAX)
    drawn, digests, labels = _draw(readers["train"], valid_max + sample_size, config.seed)

    held_count = 0 if data.valid else min(valid_max, max(1, round(len(digests) * data.valid_share)))
    if len(digests) <= held_count:
        raise RequestError(
            f"data.train has {len(digests)} usable example(s){describe_skipped(readers['train'])}, "
            "too few to train and validate: add rows, or check the columns."
        )
    held = sorted(drawn[:held_count], key=lambda pair: pair[0])
    left_out = frozenset(index for index, _ in held)

    def key(name: str, *more: object) -> str:
        columns = readers[name].columns
        reading = [hashes[f"data.{name}"], columns.describe(), data.context, data.normalize]
        reading += [data.encoding] if data.encoding else []
        reading += [f"lists: {columns.splits_lists}"] if columns.may_hold_several else []
        return hashlib.sha256(json.dumps([*reading, *more]).encode()).hexdigest()

    given = {name: Split(name, key(name), reader) for name, reader in readers.items() if name != "train"}
    train = Split("train", key("train", "without", sorted(left_out)), readers["train"], left_out)
    valid = given.get("valid") or Split("valid", key("train", "only", sorted(left_out)), [e for _, e in held])

    trained = np.delete(np.frombuffer(digests, np.int64), list(left_out))
    notes, warnings = [f"train: {len(trained):,} examples{describe_skipped(readers['train'])}"], []
    for split in (valid, *([given["test"]] if "test" in given else [])):
        own = np.fromiter(map(_digest, split), np.int64)
        origin = describe_skipped(readers[split.name]) if split.name in readers else ", held out of train"
        if not len(own):
            raise RequestError(f"data.{split.name} has no usable example{origin}: check its columns.")
        notes.append(f"{split.name}: {len(own):,} examples{origin}")
        if repeated := int(np.isin(own, trained).sum()):
            warnings.append(
                f"{repeated:,} of the {len(own):,} {split.name} examples are also in train, "
                "so their figures will look better than the model is: remove the repeated rows."
            )
    sample = [_shortened(example) for _, example in drawn[held_count:][:sample_size]]
    return Splits(
        train, valid, given.get("test"), len(trained), shape, sorted(labels) or None, sample, hashes, notes, warnings
    )


def _draw(reader: Reader, count: int, seed: int) -> tuple[list[tuple[int, Example]], "array[int]", set[str]]:
    """A uniform sample in random order, with each example's index; a digest of every example; the labels."""
    draw, digests, labels = random.Random(seed).random, array("q"), set()

    def with_priorities() -> Iterator[tuple[float, int, Example]]:
        for index, example in enumerate(reader):
            digests.append(_digest(example))
            if example.label is not None:
                labels.add(example.label)
            if len(labels) > MAX_CLASSES:
                raise RequestError(f"There are over {MAX_CLASSES:,} classes: check that data.label names them.")
            yield draw(), index, example

    return [(index, example) for _, index, example in heapq.nlargest(count, with_priorities())], digests, labels


def _digest(example: Example) -> int:
    return hash(tuple(example.texts()))  # compared only within this process


def _shortened(example: Example) -> Example:
    return dataclasses.replace(example, text=example.text[:_SAMPLE_TEXT_LIMIT]) if example.text else example
