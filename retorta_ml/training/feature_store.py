"""A teacher's features on disk, in shards of consecutive examples that each appear whole or not at all."""

from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from launcher.api import whole_folder

SHARD_EXAMPLES = 256


class FeatureStore:
    """The first `len(self)` examples of a split."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.count = 0

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Tensor:
        with safe_open(self._file(index), "pt") as shard:
            features: Tensor = shard.get_tensor(str(index))
        return features

    def starts(self) -> set[int]:
        """Of the shards on disk. Listing them also makes NFS forget that another node's shard was missing."""
        found = {int(path.name) * SHARD_EXAMPLES for path in self.folder.glob("*") if path.name.isdigit()}
        return {start for start in found if self._file(start).is_file()}

    def write_shard(self, start: int, features: dict[int, Tensor]) -> None:
        file = self._file(start)
        with whole_folder(file.parent, replace=False) as draft:
            copies = {str(index): rows.to(torch.device("cpu"), copy=True) for index, rows in features.items()}
            save_file(copies, draft / file.name)

    def _file(self, index: int) -> Path:
        return self.folder / str(index // SHARD_EXAMPLES) / "features.safetensors"
