"""A frozen teacher's features at the student's targets: from the cache where it has them, else computed."""

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from launcher.api import refresh_folder, whole_folder
from retorta_ml.data.tokenizing import IGNORED, Encoded
from retorta_ml.models.batch import Batch, to_device
from retorta_ml.models.network import Network
from retorta_ml.tasks.byte_alignment import UNMATCHED
from retorta_ml.tasks.own_reading import OwnReading

SHARD_EXAMPLES = 256


class Alignment:
    """A grown token is a run of old ones, so the teacher reads the run, and predicts after its last part."""

    def __init__(self, old_size: int, parts: list[list[int]]) -> None:
        self.first_parts = [run[0] for run in parts]
        self.widths = np.array([1] * old_size + [len(run) for run in parts], np.int64)
        self._starts = self.widths.cumsum() - self.widths
        self._runs = np.concatenate([np.arange(old_size), *parts]).astype(np.int32)

    def expand(self, example: Encoded) -> Encoded:
        widths = self.widths[example.inputs]
        ends = widths.cumsum()
        inputs = self._runs[np.repeat(self._starts[example.inputs] - (ends - widths), widths) + np.arange(ends[-1])]
        targets = np.full(len(inputs), IGNORED, np.int32)
        first_parts = self._runs[self._starts[np.maximum(example.targets, 0)]]
        targets[ends - 1] = np.where(example.targets == IGNORED, IGNORED, first_parts)
        return Encoded(inputs, targets)


class FeatureStore:
    """The features of a split's first `count` examples, on disk in shards that each appear whole or not at all."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.count = 0

    def __getitem__(self, index: int) -> Tensor:
        with safe_open(self._file(index), "pt") as shard:
            features: Tensor = shard.get_tensor(str(index))
        return features

    def starts(self) -> set[int]:
        """Of the shards on disk, whichever node wrote them."""
        refresh_folder(self.folder)
        found = {int(path.name) * SHARD_EXAMPLES for path in self.folder.glob("*") if path.name.isdigit()}
        return {start for start in found if self._file(start).is_file()}

    def write_shard(self, start: int, features: dict[int, Tensor]) -> None:
        file = self._file(start)
        with whole_folder(file.parent, replace=False) as draft:
            copies = {str(index): rows.to(torch.device("cpu"), copy=True) for index, rows in features.items()}
            save_file(copies, draft / file.name)

    def _file(self, index: int) -> Path:
        return self.folder / str(index // SHARD_EXAMPLES) / "features.safetensors"


@dataclasses.dataclass(frozen=True)
class TeacherInput:
    """For one micro-batch, whose cached examples come first."""

    cached: Tensor | None
    live: Batch | None
    live_rows: Tensor | None
    """Under its own reading, which of the teacher's targets stands beside each of the student's."""
    is_compared: Tensor
    """For each of the student's targets."""


@dataclasses.dataclass
class Teacher:
    network: Network
    alignment: Alignment | None = None
    reading: OwnReading | None = None
    stores: dict[str, FeatureStore] = dataclasses.field(default_factory=dict)
    """By the key of the tokens that they were computed on."""

    def has_cached(self, example: Encoded) -> bool:
        key, index = example.address or ("", 0)
        return key in self.stores and index < self.stores[key].count

    def view(self, example: Encoded) -> Encoded:
        """The student's tokens in the teacher's vocabulary, where that is the same but for a refit."""
        return self.alignment.expand(example) if self.alignment else example

    def collate(self, examples: Sequence[Encoded]) -> TeacherInput:
        addresses = (example.address for example in examples if example.address and self.has_cached(example))
        cached, device = [self.stores[key][index] for key, index in addresses], self.network.device
        live_rows = None
        if self.reading:
            views, matches = zip(*map(self.reading.read, examples), strict=True)
            live, is_compared = list(views[len(cached) :]), np.concatenate(matches) != UNMATCHED
            firsts = itertools.accumulate((view.target_count for view in live), initial=0)
            if rows := [first + own.clip(0) for own, first in zip(matches[len(cached) :], firsts, strict=False)]:
                live_rows = to_device(torch.from_numpy(np.concatenate(rows)), device)
        else:
            live = [self.view(example) for example in examples[len(cached) :]]
            is_compared = np.ones(sum(example.target_count for example in examples), bool)
        return TeacherInput(
            to_device(torch.cat(cached), device) if cached else None,
            self.network.collate(live) if live else None,
            live_rows,
            to_device(torch.from_numpy(is_compared), device),
        )

    @torch.no_grad()
    def features(self, prepared: TeacherInput) -> Tensor:
        """A row for each of the student's targets."""
        parts = [] if prepared.cached is None else [prepared.cached]
        if prepared.live:
            # The head would round them to this type anyway, so the cache loses nothing.
            live = self.network.features(prepared.live).to(self.network.dtype)
            parts.append(live if prepared.live_rows is None else live.index_select(0, prepared.live_rows))
        return torch.cat(parts) if len(parts) > 1 else parts[0]
