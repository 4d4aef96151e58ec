"""The training, validation and test examples, and what one pass over them finds out."""

import dataclasses
import hashlib
import heapq
import itertools
import json
import random
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator

from launcher.api import Config, Data, RequestError
from retorta_ml.data.coming import as_predictions
from retorta_ml.data.examples import Example, Shape
from retorta_ml.data.limits import SAMPLE_ROWS
from retorta_ml.data.overlap import Learned, learned
from retorta_ml.data.reading import Reader, describe_skipped, open_held_out, open_reader, open_readers

MAX_CLASSES = 10_000
_READING = 2  # raised whenever the same file and keys come to give other examples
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
    seen_in_training: dict[str, int] = dataclasses.field(default_factory=dict)
    """For each held-out split, how many of its examples ask what a training example asks."""
    class_counts: dict[str, int] = dataclasses.field(default_factory=dict)
    """In the training split."""
    taught_count: int = 0
    """How many of the training examples, its last, have a teacher's answer in place of a label."""
    untaught_sample: list[Example] | None = None
    """`sample` as it was before those answers."""
    long: str = "truncate"
    """As `data.long`."""

    @property
    def references(self) -> list[Example]:
        """The sample that decides which figures suit the data, on which a teacher's answers have no say."""
        return self.untaught_sample or self.sample

    def __iter__(self) -> Iterator[Split]:
        return (split for split in (self.train, self.valid, self.test) if split)

    def without_training_examples(self, indices: list[int]) -> "Splits":
        key = hashlib.sha256(f"{self.train.key} without {indices}".encode()).hexdigest()
        return dataclasses.replace(self, train=Split("train", key, self.train, frozenset(indices))) if indices else self


def survey(config: Config, sample_size: int) -> Splits:
    """Read every source once, in memory that grows by eight bytes a row."""
    data, readers = config.data, open_readers(config.data)
    hashes = {f"data.{name}": reader.fingerprint() for name, reader in readers.items()}
    shape = readers["train"].columns.shape
    drawn, count, digests, labels = _draw(readers["train"], _most_held(data, shape) + sample_size, config.seed)

    held_out = held_count(data, shape, count)
    if count <= held_out:
        raise RequestError(
            f"data.train has {count} usable example(s){describe_skipped(readers['train'])}, "
            "too few to train and validate: add rows, or check the columns."
        )
    held = sorted(drawn[:held_out], key=lambda pair: pair[0])
    left_out = frozenset(index for index, _ in held)

    def key(name: str, *more: object) -> str:
        return _key(readers[name], hashes[f"data.{name}"], data, *more)

    given = {name: Split(name, key(name), reader) for name, reader in readers.items() if name != "train"}
    train = Split("train", key("train", "without", sorted(left_out)), readers["train"], left_out)
    valid = given.get("valid") or Split("valid", key("train", "only", sorted(left_out)), [e for _, e in held])

    trained, train_count, seen = Learned(digests, (example for _, example in held)), count - held_out, {}
    notes, warnings = [f"train: {train_count:,} examples{describe_skipped(readers['train'])}"], []
    notes += readers["train"].columns.remarks()
    for split in (valid, *([given["test"]] if "test" in given else [])):
        seen[split.name], own = trained.count(split)
        origin = describe_skipped(readers[split.name]) if split.name in readers else ", held out of train"
        if not own:
            raise RequestError(f"data.{split.name} has no usable example{origin}: check its columns.")
        notes.append(f"{split.name}: {own:,} examples{origin}")
        if seen[split.name]:
            warnings.append(
                f"{seen[split.name]:,} of the {own:,} {split.name} examples are also in train, by what they ask, "
                "so their figures will look better than the model is: remove the repeated rows."
            )
    sample = [_shortened(example) for _, example in drawn[held_out:][:sample_size]]
    classes, counts = sorted(labels) or None, dict(labels - Counter(c for _, e in held for c in e.classes()))
    found = train_count, shape, classes, sample, hashes, notes, warnings, seen, counts
    return Splits(train, valid, given.get("test"), *found, long=data.long)


def survey_without_labels(config: Config) -> Splits:
    """With nothing to train on until a teacher has answered. The sample has stand-ins, or else held-out examples."""
    data, readers = config.data, open_held_out(config.data)
    hashes = {f"data.{name}": reader.fingerprint() for name, reader in readers.items()}
    given = {name: Split(name, _key(reader, hashes[f"data.{name}"], data), reader) for name, reader in readers.items()}
    prompts = list(itertools.islice(open_reader(data.unlabeled or "", data, "data.unlabeled"), SAMPLE_ROWS))
    columns, sample = as_predictions(prompts, None, config.generate.max_new_tokens)
    sample = list(itertools.islice(itertools.chain(*given.values()), SAMPLE_ROWS)) or sample
    notes = [
        "train: no labelled examples",
        *(f"{name}: {sum(1 for _ in own):,} examples" for name, own in given.items()),
    ]
    train, valid = Split("train", "", []), given.get("valid") or Split("valid", "", [])
    return Splits(train, valid, given.get("test"), 0, columns.shape, None, sample, hashes, notes, [], long=data.long)


def _key(reader: Reader, digest: str, data: Data, *more: object) -> str:
    columns = reader.columns
    reading = [_READING, digest, repr(columns), data.context, data.normalize, data.encoding, data.ignore, data.system]
    return hashlib.sha256(json.dumps([*reading, *more]).encode()).hexdigest()


def training_examples(reader: Reader, data: Data, seed: int) -> Iterable[Example]:
    """Those of data.train that `survey` does not hold out."""
    if data.valid:
        return reader
    drawn, count, _, _ = _draw(reader, _most_held(data, reader.columns.shape), seed)
    held = drawn[: held_count(data, reader.columns.shape, count)]
    return Split("train", "", reader, frozenset(index for index, _ in held))


def _most_held(data: Data, shape: Shape) -> int:
    return data.valid_max or (_VALID_MAX_WITH_LABELS if shape == "label" else _VALID_MAX)


def held_count(data: Data, shape: Shape, count: int) -> int:
    return 0 if data.valid else min(_most_held(data, shape), max(1, round(count * data.valid_share)))


def _draw(reader: Reader, size: int, seed: int) -> tuple[list[tuple[int, Example]], int, "array[int]", Counter[str]]:
    """A uniform sample in random order, with indices; the count of examples; their questions' digests; the labels."""
    draw, count, digests, labels = random.Random(seed).random, 0, array("q"), Counter[str]()

    def with_priorities() -> Iterator[tuple[float, int, Example]]:
        nonlocal count
        for count, example in enumerate(reader, 1):
            digests.extend(learned(example))
            labels.update(example.classes() if example.label else ())
            if len(labels) > MAX_CLASSES:
                raise RequestError(f"There are over {MAX_CLASSES:,} classes: check that data.label names them.")
            yield draw(), count - 1, example

    drawn = [(index, example) for _, index, example in heapq.nlargest(size, with_priorities())]
    return drawn, count, digests, labels


def _shortened(example: Example) -> Example:
    return dataclasses.replace(example, text=example.text[:_SAMPLE_TEXT_LIMIT]) if example.text else example
