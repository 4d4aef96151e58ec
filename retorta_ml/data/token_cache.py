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

from launcher.api import whole_folder
from retorta_ml.data.examples import Example
from retorta_ml.data.splits import Split
from retorta_ml.data.tokenizing import IGNORED, Encoded, Encoder

_LAYOUT_VERSION = 1
_FILES = ("inputs", "targets", "ends", "dropped")
_BATCH_EXAMPLES, _BATCH_CHARACTERS = 512, 2**20


@dataclasses.dataclass
class Counts:
    examples: int = 0
    truncated: int = 0
    dropped: int = 0
    """Left with nothing to predict, as when a prompt fills `max_length`."""
    input_tokens: int = 0
    target_tokens: int = 0
    longest: int = 0

    def describe(self, max_length: int) -> str:
        return (
            f"{self.examples:,} examples, {self.input_tokens:,} tokens read, {self.target_tokens:,} predicted; "
            f"at max_length={max_length}, {self.truncated:,} truncated and {self.dropped:,} dropped"
        )


class Tokens:
    """The encoded examples of one split."""

    def __init__(self, folder: Path) -> None:
        self.key = folder.name
        self.counts = Counts(**json.loads((folder / "counts.json").read_text()))
        self._inputs, self._targets = (_map(folder / name, np.int32) for name in ("inputs", "targets"))
        self._ends = _map(folder / "ends", np.int64).reshape(-1, 2)
        self.dropped: list[int] = _map(folder / "dropped", np.int64).tolist()

    def __len__(self) -> int:
        return self.counts.examples

    def __getitem__(self, index: int) -> Encoded:
        (input_start, target_start), (input_end, target_end) = self._ends[index], self._ends[index + 1]
        example = Encoded(self._inputs[input_start:input_end], self._targets[target_start:target_end])
        example.address = self.key, index
        return example


def tokenize(split: Split, encoder: Encoder, cache_dir: Path) -> Tokens:
    key = hashlib.sha256(f"{_LAYOUT_VERSION} {split.key} {encoder.fingerprint()}".encode()).hexdigest()[:24]
    folder = cache_dir / "tokens" / key
    if not folder.exists():
        with whole_folder(folder, replace=False) as draft:
            _write(draft, split, encoder)
    return Tokens(folder)


def _write(folder: Path, examples: Iterable[Example], encoder: Encoder) -> None:
    counts, last_ends = Counts(), np.zeros(2, np.int64)
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in _FILES}
        files["ends"].write(last_ends.tobytes())
        for batch in _batches(examples):
            encoded = encoder.encode(batch)
            inputs, targets = [example.inputs for example in encoded], [example.targets for example in encoded]
            lengths = np.array([list(map(len, inputs)), list(map(len, targets))], np.int64).T
            # Counted over the whole batch at once: example by example, this takes as long as parsing the file.
            running = np.concatenate([[0], (np.concatenate(targets) != IGNORED).cumsum()])
            target_counts = np.diff(running[lengths[:, 1].cumsum()], prepend=0)
            is_kept = (target_counts > 0) & (lengths[:, 0] > 0)
            ends = last_ends + lengths[is_kept].cumsum(axis=0)

            files["inputs"].write(b"".join(itertools.compress(inputs, is_kept)))  # type: ignore[arg-type]
            files["targets"].write(b"".join(itertools.compress(targets, is_kept)))  # type: ignore[arg-type]
            files["ends"].write(ends.tobytes())
            files["dropped"].write((np.flatnonzero(~is_kept) + counts.examples + counts.dropped).tobytes())
            last_ends = ends[-1] if len(ends) else last_ends
            counts.examples += len(ends)
            counts.dropped += len(encoded) - len(ends)
            counts.truncated += sum(example.truncated for example in itertools.compress(encoded, is_kept))
            counts.input_tokens = int(last_ends[0])
            counts.target_tokens += int(target_counts[is_kept].sum())
            counts.longest = int(lengths[is_kept].max(initial=counts.longest))
    (folder / "counts.json").write_text(json.dumps(dataclasses.asdict(counts)))


def _batches(examples: Iterable[Example]) -> Iterator[list[Example]]:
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
