"""Reading examples from a source: what `data.train`, `data.valid`, `data.test` or `data.unlabeled` names."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from launcher.api import Data, MissingInput, RequestError
from retorta_ml.data.cells import BadCell, example_maker
from retorta_ml.data.columns import Columns, choose_columns, count_known
from retorta_ml.data.digests import full_digest, sampled_digest
from retorta_ml.data.examples import Example
from retorta_ml.data.formats import open_table
from retorta_ml.data.formats.table import Table
from retorta_ml.data.limits import MB, SAMPLE_ROWS
from retorta_ml.data.references import is_written_out
from retorta_ml.data.sources import find_files

SAMPLE = str(Path(__file__).with_name("sample.jsonl"))

_QUICK_HASH_LIMIT = 200 * MB
_quick_digest = functools.partial(sampled_digest, blocks=16, block_size=2**16, with_time=True)


class Reader:
    """Iterate it for the examples, any number of times.

    `skipped` counts, by reason, the rows of the latest pass that gave no example, and `first_skipped` has the place
    of the first for each reason. `encodings` are those of the text files that were opened so far.
    """

    def __init__(self, source: str, data: Data, key: str) -> None:
        self.source, self._data, self._key = source, data, key
        self.encodings: set[str] = set()
        self.skipped: Counter[str] = Counter()
        self.first_skipped: dict[str, str] = {}
        with _reading(source):
            self.files = find_files(source, key)
            self._first_seen = self._sizes_and_times()
            self._first_table = self._open(self.files[0])
        self.columns = choose_columns(self._first_table.columns, data, self.files[0], key)

    def __iter__(self) -> Iterator[Example]:
        yield from filter(None, self._outcomes())
        if self._sizes_and_times() != self._first_seen:  # or a hash would stand for other examples
            raise RequestError(f"{self.source} changed while it was in use: finish writing it, then rerun.")

    def fingerprint(self, *, quick: bool) -> str:
        """A hash of the files' content. If `quick`, a source of over 200 MB is only sampled."""
        with _reading(self.source):
            is_sampled = quick and sum(path.stat().st_size for path in self.files) > _QUICK_HASH_LIMIT
            digests = map(_quick_digest if is_sampled else full_digest, self.files)
            return hashlib.sha256(b"".join(digests)).hexdigest()

    def describe(self) -> str:
        return self.columns.describe() + (f"; encoding {', '.join(sorted(self.encodings))}" if self.encodings else "")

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

    def _choose_again(self, table: Table, path: Path) -> Columns:
        columns = choose_columns(table.columns, self._data, path, self._key)
        if not columns.is_unlabeled and not self.columns.goes_with(columns):
            raise RequestError(
                f"{path} is read as {columns.describe()} and {self.files[0]} as {self.columns.describe()}: "
                "name files of one kind."
            )
        return columns

    def _outcomes(self) -> Iterator[Example | None]:
        """For each row its example, or None once it is counted."""
        self.skipped, self.first_skipped = Counter(), {}
        for index, path in enumerate(self.files):
            with _reading(path):
                table = self._open(path) if index else self._first_table
                if self.columns.is_unlabeled or self.columns.is_predictions:  # each file may lack some columns
                    columns = self._choose_again(table, path)
                else:
                    columns = self.columns.spelled_in(table.columns, path)
                make_example = example_maker(columns, self._data.normalize)
                for number, row in table.rows(columns.used()):
                    try:
                        outcome = row if isinstance(row, str) else make_example(row)
                    except BadCell as error:
                        raise RequestError(f"{table.place} {number}: {error}.") from None
                    except RequestError as error:
                        raise RequestError(f"{table.place} {number}, {error}") from None
                    if isinstance(outcome, str):
                        self.skipped[outcome] += 1
                        self.first_skipped.setdefault(outcome, f"{path.name}:{number}")
                    yield None if isinstance(outcome, str) else outcome


def open_reader(source: str, data: Data, key: str, *, whole_lists: bool = False) -> Reader:
    """Chooses the columns and tries the first rows. `key` is the one that names the source, as in data.train.

    With `whole_lists`, a list of texts is one answer in JSON, whatever its column's name.
    """
    reader = Reader(source, data, key)
    if whole_lists:
        reader.columns = dataclasses.replace(reader.columns, splits_lists=False)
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
