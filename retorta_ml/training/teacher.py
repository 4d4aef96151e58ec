"""A frozen teacher's features at the student's targets: from the cache where it has them, else computed."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from retorta_ml.data.encoding import Encoded
from retorta_ml.data.token_cache import Tokens
from retorta_ml.models.batch import Batch, to_device
from retorta_ml.models.network import Network
from retorta_ml.tokenizer.alignment import Alignment
from retorta_ml.training.feature_store import FeatureStore


@dataclasses.dataclass(frozen=True)
class TeacherInput:
    """For one micro-batch, whose cached examples come first."""

    cached: Tensor | None
    live: Batch | None


@dataclasses.dataclass
class Teacher:
    network: Network
    alignment: Alignment | None = None
    stores: dict[str, FeatureStore] = dataclasses.field(default_factory=dict)
    """By the key of the tokens that they were computed on."""

    def cached_count(self, tokens: Tokens) -> int:
        """The cache holds a split's first examples."""
        return len(self.stores[tokens.key]) if tokens.key in self.stores else 0

    def view(self, example: Encoded) -> Encoded:
        """The example in the teacher's vocabulary."""
        return self.alignment.expand(example) if self.alignment else example

    def prepare(self, tokens: Tokens, indices: Sequence[int]) -> TeacherInput:
        count = self.cached_count(tokens)
        cached = [self.stores[tokens.key][index] for index in indices if index < count]
        live = [self.view(tokens[index]) for index in indices if index >= count]
        return TeacherInput(
            to_device(torch.cat(cached), self.network.device) if cached else None,
            self.network.collate(live) if live else None,
        )

    @torch.no_grad()
    def features(self, prepared: TeacherInput) -> Tensor:
        parts = [] if prepared.cached is None else [prepared.cached]
        if prepared.live:
            # The head would round them to this type anyway, so the cache loses nothing.
            parts.append(self.network.features(prepared.live).to(self.network.dtype))
        return torch.cat(parts) if len(parts) > 1 else parts[0]
