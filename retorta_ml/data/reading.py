"""Reading examples from a source: what `data.train`, `data.valid` or `data.test` names."""

import contextlib
import functools
import hashlib
import itertools
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from launcher.api import Data, MissingInput, RequestError
from retorta_ml.data.cells import BadCell, example_maker
from retorta_ml.data.columns import choose_columns, count_known
from retorta_ml.data.digests import full_digest, sampled_digest
from retorta_ml.data.examples import Example
from retorta_ml.data.formats import open_table
from retorta_ml.data.formats.table import Table
from retorta_ml.data.limits import MB, SAMPLE_ROWS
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
        self.source, self._data = source, data
        self.encodings: set[str] = set()
        self.skipped: Counter[str] = Counter()
        self.first_skipped: dict[str, str] = {}
        with _reading(source):
            self.files = find_files(source, key)
            self._first_seen = self._sizes_and_times()
            self._first_table = self._open(self.files[0])
        self.columns = choose_columns(self._first_table.columns, data, self.files[0])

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

    def _outcomes(self) -> Iterator[Example | None]:
        """For each row its example, or None once it is counted."""
        self.skipped, self.first_skipped = Counter(), {}
        for index, path in enumerate(self.files):
            with _reading(path):
                table = self._open(path) if index else self._first_table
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


def open_reader(source: str, data: Data, key: str) -> Reader:
    """Chooses the columns and tries the first rows. `key` is data.train, data.valid or data.test."""
    reader = Reader(source, data, key)
    if not sum(1 for example in itertools.islice(reader._outcomes(), SAMPLE_ROWS) if example):
        if not reader.skipped:
            raise RequestError(f"{key}={source} has a header but no rows: check that it was saved whole.")
        reasons = ", ".join(f"{reason}: {count:,}" for reason, count in reader.skipped.items())
        raise RequestError(
            f"{key}={source} has no example in its first rows ({reasons}) with "
            f"{reader.columns.describe()}: fill them in, or choose other columns."
        )
    reader.skipped.clear()
    return reader


def open_readers(data: Data) -> dict[str, Reader]:
    """By split name, for the sources that were given."""
    if data.train is None and (data.valid or data.test):
        raise RequestError("data.valid and data.test need training examples too: add data.train=FILE.")
    sources = {"train": data.train or SAMPLE, "valid": data.valid, "test": data.test}
    readers = {name: open_reader(source, data, f"data.{name}") for name, source in sources.items() if source}
    for name, reader in readers.items():
        if reader.columns.shape != readers["train"].columns.shape:
            raise RequestError(
                f"data.{name} is read as {reader.columns.describe()} and data.train as "
                f"{readers['train'].columns.describe()}: give both the same columns."
            )
    return readers


def describe_skipped(reader: Reader) -> str:
    reasons = "; ".join(
        f"{reason}: {count:,}, first at {reader.first_skipped[reason]}" for reason, count in reader.skipped.items()
    )
    return f" (rows skipped, {reasons})" if reasons else ""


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
