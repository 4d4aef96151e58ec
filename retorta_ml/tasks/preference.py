"""Direct preference optimisation (Rafailov and others, 2023): raising a chosen answer over a rejected one."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from launcher.api import JobError
from retorta_ml.context import Reporter
from retorta_ml.data.pairs import Pair, Pairs, tokenize_pairs
from retorta_ml.data.splits import Splits
from retorta_ml.distributed import ranks
from retorta_ml.models.batch import Batch, to_device
from retorta_ml.models.head import ChunkedLoss
from retorta_ml.models.loading import Model
from retorta_ml.tasks import PREFERENCE_FIGURES
from retorta_ml.tasks.supervised import TokenTask, report_tokens
from retorta_ml.tasks.task import Task

_TIE = 1e-3  # of log-probabilities, which differ by this much with the micro-batch that they are computed in


@dataclasses.dataclass(frozen=True)
class PairBatch:
    answers: Batch
    """Each chosen one is followed by its rejected one."""
    owners: Tensor
    """For each target, the index of its answer."""
    ends: Tensor
    """Of each answer's targets."""
    reference: Tensor
    indices: list[int]
    """Of the pairs, in their split."""


@dataclasses.dataclass(frozen=True)
class _LinearizedLoss(ChunkedLoss):
    """The chunks' loss has the gradient of `value`, which itself is no sum over targets."""

    value: Tensor

    def differentiate(self, factor: Tensor, *, compiles: bool = False) -> tuple[Tensor, Tensor]:
        return self.value.to(factor.dtype), super().differentiate(factor, compiles=compiles)[1]


class Preference(TokenTask):
    """The reference is the model as it was loaded. Its log-probabilities are part of the data, so it is not kept."""

    data: Mapping[str, Pairs]  # type: ignore[assignment]
    sequences = 2

    def __init__(self, model: Model, splits: Splits, beta: float = 0.1) -> None:
        super().__init__(model, splits)
        self.beta, self.figures = beta, PREFERENCE_FIGURES
        self.default_lr = 1e-5 if model.adapter else 1e-6
        self.shares_prompts = all(ranks.gather(self.network.can_share_prompts()))

    def obstacle_to_growth(self) -> str:
        return "preferences cannot teach new tokens"

    def tokenize(self, max_length: int, cache_dir: Path, reporter: Reporter) -> None:
        self.encoder = self._make_encoder(max_length)
        with ranks.in_order(min(ranks.own(), 1), 2):  # the others find rank 0's tokens in the cache
            self.data = {split.name: tokenize_pairs(split, self.encoder, cache_dir) for split in self.splits}
        for name, pairs in self.data.items():
            report_tokens(reporter, name, pairs.counts, max_length)
            if not len(pairs):
                raise JobError(
                    f"No {name} pair has two answers that differ within data.max_length={max_length} tokens: "
                    "raise it, or check data.chosen and data.rejected."
                )
            if unpaired := pairs.unpaired:
                reporter.warn(
                    f"{unpaired:,} {name} rows are left out, as they have no rejected answer to their prompt."
                )

    def count(self, example: Any) -> int:
        return 1

    def size(self, example: Any) -> int:
        return sum(int(answer.size(self.network.family)) for answer in (example.chosen, example.rejected))

    def collate(self, examples: Sequence[Any]) -> PairBatch:
        pairs: Sequence[Pair] = examples
        answers = [answer for pair in pairs for answer in (pair.chosen, pair.rejected)]
        counts = np.array([answer.target_count for answer in answers])
        arrays = np.arange(len(answers)).repeat(counts), counts.cumsum(), np.array([pair.reference for pair in pairs])
        owners, ends, reference = (to_device(torch.from_numpy(array), self.network.device) for array in arrays)
        collate = self.network.collate_pairs if self.shares_prompts else self.network.collate
        return PairBatch(collate(answers), owners, ends, reference, [pair.index for pair in pairs])

    def loss(self, batch: PairBatch) -> ChunkedLoss:
        """Each target's weight follows from its whole pair, so the logits are made twice, a chunk at a time."""
        features, targets = self.network.features(batch.answers), batch.answers.targets
        margins = self._margins(self.log_probabilities(batch, features) - batch.reference)
        slopes = self.beta * torch.sigmoid(-margins)
        weights = torch.stack([slopes, -slopes], 1).flatten()[batch.owners]
        value = nn.functional.softplus(-margins).sum()
        return _LinearizedLoss(
            self.network.head, features, _weighted_label_loss, lambda rows: (targets[rows], weights[rows]), value
        )

    def measure(self, batch: PairBatch) -> dict[str, Any]:
        own = self.log_probabilities(batch)
        gains = own - batch.reference
        margins = self._margins(gains)
        return {
            "preference_accuracy": _wins(gains),
            "loss": nn.functional.softplus(-margins).sum(),
            "reward_margin": margins.sum(),
            "chosen_reward": self.beta * gains[:, 0].sum(),
            "chosen_likelier": _wins(own),
        }

    def summarize(self, sums: Mapping[str, Tensor], count: int) -> dict[str, float]:
        return Task.summarize(self, sums, count)

    @torch.no_grad()
    def log_probabilities(self, batch: PairBatch, features: Tensor | None = None) -> Tensor:
        """A row for each pair: of its chosen and its rejected answer, in float64."""
        features = self.network.features(batch.answers) if features is None else features
        head, targets = self.network.head, batch.answers.targets
        project = head.projection()
        losses = [
            nn.functional.cross_entropy(head.finish(project(features[rows])), targets[rows], reduction="none")
            for rows in head.chunks(features)
        ]
        # By differences of a running sum: on a GPU, `index_add_` would add in another order each time.
        totals = torch.cat(losses).double().cumsum(0)[batch.ends - 1]
        return -totals.diff(prepend=totals.new_zeros(1)).view(-1, 2)

    def _margins(self, gains: Tensor) -> Tensor:
        return self.beta * (gains[:, 0] - gains[:, 1])


def _weighted_label_loss(logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits, targets, reduction="none") * weights.to(logits.dtype)


def _wins(scores: Tensor) -> Tensor:
    """Of the chosen answers. A tie is half a win, so the untrained model gets what chance would."""
    lead = scores[:, 0] - scores[:, 1]
    return ((lead > _TIE).sum() + (lead >= -_TIE).sum()) / 2
