"""Reading examples from a source: what `data.train`, `data.valid`, `data.test` or `data.unlabeled` names."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from launcher.api import Data, MissingInput, RequestError, file_digest
from retorta_ml.data.cell_values import BadCell
from retorta_ml.data.cells import example_maker
from retorta_ml.data.columns import Columns, count_known, fold
from retorta_ml.data.digests import sampled_digest
from retorta_ml.data.examples import Example, Shape
from retorta_ml.data.formats import open_table
from retorta_ml.data.formats.table import FirstRows, Table
from retorta_ml.data.limits import MB, SAMPLE_ROWS
from retorta_ml.data.references import is_written_out
from retorta_ml.data.side_columns import understand, with_side_columns
from retorta_ml.data.sources import find_files

SAMPLE = str(Path(__file__).with_name("sample.jsonl"))

_COLUMN_KEYS = ("prompt", "response", "text", "label", "messages", "chosen", "rejected")
_DEMANDS = ("label", "text", "prompt", "messages")
_MOST_KINDS = 32
_FORMERLY_SAMPLED_BYTES = 200 * MB


class Reader:
    """Iterate it for the examples, any number of times.

    `skipped` counts, by reason, the rows of the latest pass that gave no example, and `first_skipped` has the place
    of the first for each reason. `encodings` are those of the text files that were opened so far.
    """

    def __init__(self, source: str, data: Data, key: str, *, whole_lists: bool = False) -> None:
        self.source, self._data, self._key, self._whole_lists = source, data, key, whole_lists
        self.encodings: set[str] = set()
        self.skipped: Counter[str] = Counter()
        self.first_skipped: dict[str, str] = {}
        with _reading(source):
            self.files = find_files(source, key)
            self._first_seen = self._sizes_and_times()
            self._first_table = self._open(self.files[0])
            self._kinds = {path: self._understand(path) for path in _one_of_each_kind(self.files)}
        self.columns = max(self._kinds.values(), key=lambda columns: _DEMANDS.index(columns.shape))
        """Of a mixture, those that ask most of a model."""
        for path, columns in self._kinds.items():
            self._check_mixes(columns, path)
        self._check_keys_are_used()

    def __iter__(self) -> Iterator[Example]:
        yield from filter(None, self._outcomes())
        if self._sizes_and_times() != self._first_seen:  # or a hash would stand for other examples
            raise RequestError(f"{self.source} changed while it was in use: finish writing it, then rerun.")

    def fingerprint(self) -> str:
        """A hash of all the files' content."""
        with _reading(self.source):
            return hashlib.sha256(b"".join(map(file_digest, self.files))).hexdigest()

    def former_fingerprint(self) -> str:
        """As the first release pinned it."""
        with _reading(self.source):
            if sum(path.stat().st_size for path in self.files) <= _FORMERLY_SAMPLED_BYTES:
                return self.fingerprint()
            samples = (sampled_digest(path, blocks=16, block_size=2**16, with_time=True) for path in self.files)
            return hashlib.sha256(b"".join(samples)).hexdigest()

    def describe(self) -> str:
        described = "; and ".join(dict.fromkeys(columns.describe() for columns in self._kinds.values()))
        return described + (f"; encoding {', '.join(sorted(self.encodings))}" if self.encodings else "")

    @property
    def shapes(self) -> set[Shape]:
        return {columns.shape for columns in self._kinds.values()}

    def first_examples(self, count: int) -> list[Example]:
        """Of files of several kinds, some of each."""
        if len(set(map(repr, self._kinds.values()))) == 1:
            return list(itertools.islice(self, count))
        rows = [list(itertools.islice(filter(None, self._outcomes([path])), count)) for path in self._kinds]
        return list(filter(None, itertools.chain(*itertools.zip_longest(*rows))))[:count]

    def learns_lists(self) -> bool:
        """Whether its first rows have lists under a name such as `answers`, which are read as one answer in JSON."""
        if self.columns.splits_lists or not self.columns.may_hold_several:
            return False
        examples = filter(None, itertools.islice(self._outcomes(), SAMPLE_ROWS))
        return any(is_written_out(example.response) for example in examples)

    def _sizes_and_times(self) -> list[tuple[int, int]]:
        with _reading(self.source):
            return [(status.st_size, status.st_mtime_ns) for status in map(Path.stat, self.files)]

    def _open(self, path: Path) -> Table:
        encoding = None if self._data.encoding == "auto" else self._data.encoding
        table = open_table(path, functools.partial(count_known, self._data), encoding)
        if not table.columns:
            raise RequestError(f"{path} has no rows: check that it was saved whole.")
        self.encodings.update(filter(None, [table.encoding]))
        return table

    def _table(self, path: Path) -> Table:
        return self._first_table if path == self.files[0] else self._open(path)

    def _understand(self, path: Path, first: FirstRows | None = None) -> Columns:
        """Of several files, one that has none of the named columns is read by its usual names."""
        first, data = first or FirstRows(self._table(path)), self._data
        if self.files[1:] and self._named().isdisjoint(map(fold, first.header)):
            data = dataclasses.replace(data, **dict.fromkeys(_COLUMN_KEYS), context=[])  # type: ignore[arg-type]
        with contextlib.suppress(*[RequestError] * (data != self._data)):
            return self._with_lists(understand(first, data, path, self._key))
        return self._with_lists(understand(first, self._data, path, self._key))

    def _with_lists(self, columns: Columns) -> Columns:
        return dataclasses.replace(columns, splits_lists=False) if self._whole_lists else columns

    def _named(self) -> set[str]:
        return {
            fold(name) for name in (*(getattr(self._data, key) for key in _COLUMN_KEYS), *self._data.context) if name
        }

    def _check_keys_are_used(self) -> None:
        """A mistyped name is in no file."""
        if self._named() and all(self._named().isdisjoint(map(fold, each.header)) for each in self._kinds.values()):
            understand(FirstRows(self._first_table), self._data, self.files[0], self._key)

    def _check_mixes(self, columns: Columns, path: Path) -> None:
        if not columns.is_unlabeled and not self.columns.mixes_with(columns):
            other = next(path for path, own in self._kinds.items() if own is self.columns)
            raise RequestError(
                f"{path} is read as {columns.describe()} and {other} as {self.columns.describe()}, which no one "
                "model learns from: name files of one kind."
            )

    def _outcomes(self, files: Sequence[Path] = ()) -> Iterator[Example | None]:
        """For each row its example, or None once it is counted."""
        self.skipped, self.first_skipped = Counter(), {}
        for path in files or self.files:
            with _reading(path):
                yield from self._outcomes_of(path, self._table(path))

    def _outcomes_of(self, path: Path, table: Table) -> Iterator[Example | None]:
        first = FirstRows(table)
        self._check_mixes(columns := self._kinds.get(path) or self._understand(path, first), path)
        make_example, known = example_maker(columns, self._data, table), set(first.header)
        for number, row in table.rows([*columns.used(), *columns.media]):
            try:
                if table.has_lists and not isinstance(row, str) and not row.keys() <= known:
                    known.update(row)
                    first.add_keys_of(row)
                    columns = with_side_columns(columns, first, self._data, path, self._key)
                    make_example = example_maker(columns, self._data, table)
                outcome = row if isinstance(row, str) else make_example(row)
            except BadCell as error:
                raise RequestError(f"{table.place} {number}: {error}.") from None
            except RequestError as error:
                raise RequestError(f"{table.place} {number}, {error}") from None
            if isinstance(outcome, str):
                self.skipped[outcome] += 1
                self.first_skipped.setdefault(outcome, f"{path.name}:{number}")
            yield None if isinstance(outcome, str) else outcome


def _one_of_each_kind(files: list[Path]) -> list[Path]:
    """Files that differ only in their numbers are taken for parts of one, until they are read."""
    kinds = {re.sub(r"\d{3,}", "", str(path)): path for path in reversed(files)}
    return sorted(kinds.values(), key=files.index)[:_MOST_KINDS]


def open_reader(source: str, data: Data, key: str, *, whole_lists: bool = False) -> Reader:
    """Chooses the columns and tries the first rows. `key` is the one that names the source, as in data.train.

    With `whole_lists`, a list of texts is one answer in JSON, whatever its column's name.
    """
    reader = Reader(source, data, key, whole_lists=whole_lists)
    if not sum(1 for example in itertools.islice(reader._outcomes(), SAMPLE_ROWS) if example):
        if not reader.skipped:
            raise RequestError(f"{key}={source} has a header but no rows: check that it was saved whole.")
        reasons = ", ".join(f"{reason}: {count:,}" for reason, count in reader.skipped.items())
        fix = "fill them in, or choose other columns"
        if reader.columns.is_predictions:
            fix = "generate them again, with a higher generate.max_new_tokens or a better model"
        raise RequestError(
            f"{key}={source} has no example in its first rows ({reasons}) with {reader.columns.describe()}: {fix}."
        )
    reader.skipped.clear()
    return reader


def open_readers(data: Data) -> dict[str, Reader]:
    """Those of a training, by split name."""
    check_has_training(data)
    readers = {"train": open_reader(data.train or SAMPLE, data, "data.train")}
    for name, source in {"valid": data.valid, "test": data.test}.items():
        if not source:
            continue
        # A model that learns to write lists is judged by whole lists.
        reader = readers[name] = open_reader(source, data, f"data.{name}", whole_lists=readers["train"].learns_lists())
        if reader.columns.shape == "label" or reader.columns.shape not in readers["train"].shapes:
            check_alike(name, reader.columns, readers["train"].columns)
    return readers


def open_held_out(data: Data) -> dict[str, Reader]:
    """Those of a training that has no labelled examples."""
    sources = {"valid": data.valid, "test": data.test}
    return {name: open_reader(source, data, f"data.{name}") for name, source in sources.items() if source}


def check_has_training(data: Data) -> None:
    if data.train is None and (data.valid or data.test):
        raise RequestError("data.valid and data.test need training examples too: add data.train=FILE.")


def check_alike(name: str, columns: Columns, train: Columns, trained: str = "data.train") -> None:
    if not columns.goes_with(train):
        raise RequestError(
            f"data.{name} is read as {columns.describe()} and {trained} as {train.describe()}: "
            "give both the same columns."
        )


def describe_skipped(reader: Reader) -> str:
    reasons = "; ".join(
        f"{reason}: {count:,}, first at {reader.first_skipped[reason]}" for reason, count in reader.skipped.items()
    )
    return f" (rows skipped, {reasons})" if reasons else ""


def describe_lists(reader: Reader) -> str:
    return (
        f"The lists in {reader.columns.names['response']} are learned whole, as JSON. If each holds several right "
        "answers, call the column references, without data.response: then the first is learned."
    )


@contextlib.contextmanager
def _reading(path: object) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise MissingInput(f"{error.filename or path} does not exist any more: put it back.") from None
    except PermissionError as error:
        raise RequestError(f"Cannot read {error.filename or path}: check its permissions.") from None
    except OSError as error:
        raise RequestError(f"Cannot read {path} ({error.strerror}): check the path and its disk.") from None
