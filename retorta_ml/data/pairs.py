"""Preferences as tokens: for each row, its prompt with the chosen answer, and with the rejected one."""

import dataclasses
from pathlib import Path

import numpy as np

from retorta_ml.data.preferences import sides_of
from retorta_ml.data.splits import Split
from retorta_ml.data.token_cache import Counts, Tokens, tokenize
from retorta_ml.data.tokenizing import Encoded, Encoder


@dataclasses.dataclass(frozen=True)
class Pair:
    chosen: Encoded
    rejected: Encoded
    reference: tuple[float, float]
    """The log-probabilities of the two, under the untrained model."""
    index: int


class Pairs:
    """Those whose two answers differ within the tokens that are kept. Others have nothing to teach."""

    def __init__(self, chosen: Tokens, rejected: Tokens, unpaired: int) -> None:
        self.unpaired = unpaired
        self._sides, self.key = (chosen, rejected), f"{chosen.key}-{rejected.key}"
        _, *places = np.intersect1d(chosen.rows, rejected.rows, assume_unique=True, return_indices=True)
        differs = [chosen[one].answer() != rejected[other].answer() for one, other in zip(*places, strict=True)]
        self._places = np.stack(places, 1)[np.array(differs, bool)]
        self.reference = np.zeros((len(self), 2))
        summed = {name: value + getattr(rejected.counts, name) for name, value in vars(chosen.counts).items()}
        self.counts = dataclasses.replace(
            Counts(**summed),
            rows=chosen.counts.rows,
            examples=len(self),
            dropped=chosen.counts.rows - len(self),
            longest=max(chosen.counts.longest, rejected.counts.longest),
        )

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> Pair:
        chosen, rejected = (side[place] for side, place in zip(self._sides, self._places[index], strict=True))
        return Pair(chosen, rejected, tuple(self.reference[index]), index)


def tokenize_pairs(split: Split, encoder: Encoder, cache_dir: Path) -> Pairs:
    def tokens(side: int) -> Tokens:
        examples = (pair[side] for pair in map(sides_of, split) if pair)
        return tokenize(Split(split.name, f"{split.key} side {side}", examples), encoder, cache_dir)

    return Pairs(tokens(0), tokens(1), sum(not example.rejected for example in split))
