"""Figures of quality, from sums that can be added up over micro-batches and ranks."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import one_hot


def count_by_class(logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
    predicted, expected = (one_hot(classes, logits.shape[1]) for classes in (logits.argmax(-1), targets))
    return {"predicted": predicted.sum(0), "expected": expected.sum(0), "right": (predicted * expected).sum(0)}


def count_flags(logits: Tensor, flags: Tensor) -> dict[str, Tensor]:
    """Where a text may have several classes. It is right if all of them are."""
    predicted, expected = logits > 0, flags > 0
    by_class = {"predicted": predicted.sum(0), "expected": expected.sum(0), "right": (predicted & expected).sum(0)}
    return by_class | {"accuracy": (predicted == expected).all(1).sum()}


def flag_figures(counts: Mapping[str, Tensor]) -> dict[str, float]:
    right, either = counts["right"], counts["predicted"] + counts["expected"]
    scores = (2 * right / either)[either > 0]
    return {
        "micro_f1": float(2 * right.sum() / either.sum().clamp(min=1)),
        "macro_f1": float(scores.mean().nan_to_num()),
    }


def sum_scores(outputs: Tensor, scores: Tensor) -> dict[str, Tensor]:
    both = torch.cat([outputs, scores], 1).double()
    return {"absolute_error": (both[:, 0] - both[:, 1]).abs().sum(), "sums": both.sum(0), "products": both.T @ both}


def correlation(sums: Mapping[str, Tensor], count: int) -> float:
    """Pearson's, from the sums of `sum_scores`; 0 where either side does not vary."""
    covariance = sums["products"] - sums["sums"].outer(sums["sums"]) / count
    varies = bool((covariance.diag() > 1e-12 * sums["products"].diag()).all())
    return float(covariance[0, 1] / covariance.diag().prod().sqrt()) if varies else 0.0


def classification_figures(counts: Mapping[str, Tensor]) -> dict[str, float]:
    """From the sums of `count_by_class`. Macro F1 is over the classes that occur or are predicted."""
    right, either = counts["right"], counts["predicted"] + counts["expected"]
    scores = (2 * right / either)[either > 0]
    return {"accuracy": float(right.sum() / counts["expected"].sum()), "macro_f1": float(scores.mean())}


def language_figures(loss: float, tokens: int, text_bytes: float) -> dict[str, float]:
    """`loss` is the mean cross entropy of so many tokens, which spell so many bytes."""
    return {"perplexity": math.exp(min(loss, 700)), "bits_per_byte": loss * tokens / math.log(2) / max(text_bytes, 1)}
