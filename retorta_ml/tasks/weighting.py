"""A classifier's loss, with a weight for each class."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from retorta_ml.models.head import Loss, label_loss


def weighted(loss: Loss, weights: Sequence[float], device: torch.device) -> Loss:
    """The loop divides it by the step's examples. Dividing by their weights would undo them in a step of one class."""
    by_class = torch.tensor(weights, dtype=torch.float64, device=device)

    def weighted_loss(logits: Tensor, targets: Tensor) -> Tensor:
        if loss is label_loss:
            return nn.functional.cross_entropy(logits, targets, by_class.to(logits.dtype), reduction="sum")
        # A user's loss may sum over its rows, so it is given one at a time.
        losses = torch.stack([loss(*row).sum() for row in zip(logits.split(1), targets.split(1), strict=True)])
        return losses * by_class[targets].to(losses.dtype)

    return weighted_loss
