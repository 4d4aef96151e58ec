"""Figures of quality, from sums that can be added up over micro-batches and ranks."""

import math
from collections.abc import Mapping

from torch import Tensor
from torch.nn.functional import one_hot


def count_by_class(logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
    predicted, expected = (one_hot(classes, logits.shape[1]) for classes in (logits.argmax(-1), targets))
    return {"predicted": predicted.sum(0), "expected": expected.sum(0), "right": (predicted * expected).sum(0)}


def classification_figures(counts: Mapping[str, Tensor]) -> dict[str, float]:
    """From the sums of `count_by_class`. Macro F1 is over the classes that occur or are predicted."""
    right, either = counts["right"], counts["predicted"] + counts["expected"]
    scores = (2 * right / either)[either > 0]
    return {"accuracy": float(right.sum() / counts["expected"].sum()), "macro_f1": float(scores.mean())}


def language_figures(loss: float, tokens: int, text_bytes: float) -> dict[str, float]:
    """`loss` is the mean cross entropy of so many tokens, which spell so many bytes."""
    return {"perplexity": math.exp(min(loss, 700)), "bits_per_byte": loss * tokens / math.log(2) / max(text_bytes, 1)}
