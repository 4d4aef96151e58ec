"""A split's tokens: computed once, streamed to disk, and memory-mapped by every attempt and run that needs them."""

import dataclasses
import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from launcher.api import use_cached, whole_folder
from retorta_ml.data.examples import Example, Family
from retorta_ml.data.limits import LARGE_LOSS, describe_share
from retorta_ml.data.splits import Split
from retorta_ml.data.tokenizing import IGNORED, Encoded, Encoder

_LAYOUT_VERSION = 2
_FILES = ("inputs", "targets", "ends", "rows")
_BATCH_EXAMPLES, _BATCH_CHARACTERS = 512, 2**20


@dataclasses.dataclass
class Counts:
    rows: int = 0
    examples: int = 0
    """A row may give several."""
    truncated: int = 0
    dropped: int = 0
    """Under `data.long=drop`, or left with nothing to predict, as when a prompt fills `max_length`."""
    input_tokens: int = 0
    target_tokens: int = 0
    longest: int = 0
    kept_tokens: int = 0
    lost_tokens: int = 0

    @property
    def lost_share(self) -> float:
        return self.lost_tokens / max(self.kept_tokens + self.lost_tokens, 1)

    def add(
        self, rows: list[list[Encoded]], family: Family
    ) -> tuple[list[Encoded], NDArray[np.int64], NDArray[np.int64]]:
        """Return the examples that are kept, their two lengths, and their rows."""
        encoded = list(itertools.chain.from_iterable(rows))
        lengths = np.array([(len(example.inputs), len(example.targets)) for example in encoded], np.int64)
        # Counted over the whole batch at once: example by example, this takes as long as parsing the file.
        running = np.concatenate([[0], (np.concatenate([example.targets for example in encoded]) != IGNORED).cumsum()])
        target_counts = np.diff(running[lengths[:, 1].cumsum()], prepend=0)
        is_kept = (target_counts > 0) & (lengths[:, 0] > 0)
        kept, lengths = list(itertools.compress(encoded, is_kept)), lengths[is_kept]
        owners = np.arange(self.rows, self.rows + len(rows)).repeat(list(map(len, rows)))[is_kept]
        read, written = map(int, lengths.sum(0))

        self.rows += len(rows)
        self.examples += len(kept)
        self.dropped += len(encoded) - len(kept)
        self.truncated += sum(example.truncated for example in kept)
        self.input_tokens += read
        self.target_tokens += int(target_counts[is_kept].sum())
        self.longest = int(lengths[:, : 2 - (family == "classifier")].max(initial=self.longest))
        self.kept_tokens += read + {"causal": len(kept), "seq2seq": written, "classifier": 0}[family]
        self.lost_tokens += sum(example.lost for example in encoded)
        return kept, lengths, owners

    def describe(self, max_length: int) -> str:
        origin = f" from {self.rows:,} rows" * (self.examples + self.dropped != self.rows)
        return (
            f"{self.examples:,} examples{origin}, {self.input_tokens:,} tokens read, {self.target_tokens:,} predicted; "
            f"at max_length={max_length}, {self.truncated:,} truncated and {self.dropped:,} dropped"
            + f", which loses {describe_share(self.lost_share)} of the tokens"
            * bool(self.lost_tokens)
        )

    def warning(self, split: str, max_length: int) -> str | None:
        if self.lost_share < LARGE_LOSS:
            return None
        return (
            f"{describe_share(self.lost_share)} of the {split} tokens are lost, as {self.truncated:,} examples are "
            f"truncated and {self.dropped:,} dropped at data.max_length={max_length}: raise it, or for plain text "
            "set data.long=split."
        )


class Tokens:
    """The encoded examples of one split."""

    def __init__(self, folder: Path) -> None:
        self.key = folder.name
        self.counts = Counts(**json.loads((folder / "counts.json").read_text()))
        self._inputs, self._targets = (_map(folder / name, np.int32) for name in ("inputs", "targets"))
        self._ends = _map(folder / "ends", np.int64).reshape(-1, 2)
        self.rows: NDArray[np.int64] = _map(folder / "rows", np.int64)
        """The row that each example comes from."""

    @property
    def dropped(self) -> list[int]:
        """The rows that gave no example."""
        return np.flatnonzero(self.first_of_rows() < 0).tolist()

    def first_of_rows(self) -> NDArray[np.int64]:
        """For each row, the index of its first example, or -1."""
        firsts = np.full(self.counts.rows, -1)
        rows, indices = np.unique(self.rows, return_index=True)
        firsts[rows] = indices
        return firsts

    def __len__(self) -> int:
        return self.counts.examples

    def __getitem__(self, index: int) -> Encoded:
        (input_start, target_start), (input_end, target_end) = self._ends[index], self._ends[index + 1]
        example = Encoded(self._inputs[input_start:input_end], self._targets[target_start:target_end])
        example.address = self.key, index
        return example


def tokenize(split: Split, encoder: Encoder, cache_dir: Path) -> Tokens:
    key = hashlib.sha256(f"{_LAYOUT_VERSION} {split.key} {encoder.fingerprint()}".encode()).hexdigest()[:24]
    folder = use_cached(cache_dir / "tokens" / key)
    if not folder.exists():
        with whole_folder(folder, replace=False) as draft:
            _write(draft, split, encoder)
    return Tokens(folder)


def _write(folder: Path, examples: Iterable[Example], encoder: Encoder) -> None:
    counts, last_ends = Counts(), np.zeros(2, np.int64)
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in _FILES}
        files["ends"].write(last_ends.tobytes())
        for batch in batches(examples):
            kept, lengths, rows = counts.add(encoder.encode_rows(batch), encoder.family)
            ends = last_ends + lengths.cumsum(axis=0)
            files["inputs"].write(b"".join(example.inputs for example in kept))  # type: ignore[misc]
            files["targets"].write(b"".join(example.targets for example in kept))  # type: ignore[misc]
            files["ends"].write(ends.tobytes())
            files["rows"].write(rows.tobytes())
            last_ends = ends[-1] if len(ends) else last_ends
    (folder / "counts.json").write_text(json.dumps(dataclasses.asdict(counts)))


def batches(examples: Iterable[Example]) -> Iterator[list[Example]]:
    batch: list[Example] = []
    characters = 0
    for example in examples:
        batch.append(example)
        characters += sum(map(len, example.texts()))
        if len(batch) == _BATCH_EXAMPLES or characters >= _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _map(path: Path, dtype: Any) -> NDArray[Any]:
    return np.asarray(np.memmap(path, dtype, mode="r")) if path.stat().st_size else np.empty(0, dtype)
