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

from jobs.data.encoding import Encoded, Encoder
from jobs.data.examples import Example
from jobs.data.splits import Split
from launcher.api import whole_folder

_LAYOUT_VERSION = 1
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
        return Encoded(self._inputs[input_start:input_end], self._targets[target_start:target_end])


def tokenize(split: Split, encoder: Encoder, cache_dir: Path) -> Tokens:
    key = hashlib.sha256(f"{_LAYOUT_VERSION} {split.key} {encoder.fingerprint()}".encode()).hexdigest()[:24]
    folder = cache_dir / "tokens" / key
    if not folder.exists():
        with whole_folder(folder, replace=False) as draft:
            _write(draft, split, encoder)
    return Tokens(folder)


def _write(folder: Path, examples: Iterable[Example], encoder: Encoder) -> None:
    counts, ends = Counts(), np.zeros((1, 2), np.int64)
    with ExitStack() as stack:
        files = {
            name: stack.enter_context((folder / name).open("wb")) for name in ("inputs", "targets", "ends", "dropped")
        }
        files["ends"].write(ends.tobytes())
        for batch in _batches(examples):
            encoded = encoder.encode(batch)
            target_counts = [example.target_count for example in encoded]
            is_kept = np.array(
                [bool(count and len(e.inputs)) for e, count in zip(encoded, target_counts, strict=True)], bool
            )
            kept = list(itertools.compress(encoded, is_kept))
            files["dropped"].write((np.flatnonzero(~is_kept) + counts.examples + counts.dropped).tobytes())
            counts.dropped += len(encoded) - len(kept)
            if not kept:
                continue
            lengths = np.array([(len(example.inputs), len(example.targets)) for example in kept], np.int64)
            ends = ends[-1] + lengths.cumsum(axis=0)
            files["inputs"].write(np.concatenate([example.inputs for example in kept]).tobytes())
            files["targets"].write(np.concatenate([example.targets for example in kept]).tobytes())
            files["ends"].write(ends.tobytes())
            counts.examples += len(kept)
            counts.truncated += sum(example.truncated for example in kept)
            counts.input_tokens += int(lengths[:, 0].sum())
            counts.target_tokens += sum(target_counts)
            counts.longest = max(counts.longest, int(lengths.max()))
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
    yield batch


def _map(path: Path, dtype: Any) -> NDArray[Any]:
    return np.asarray(np.memmap(path, dtype, mode="r")) if path.stat().st_size else np.empty(0, dtype)
