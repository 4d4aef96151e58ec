"""Held-out figures: loss and perplexity, accuracy and F1 for classes, and closeness to a teacher."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from jobs.data.encoding import IGNORED
from jobs.data.token_cache import Tokens
from jobs.training.losses import kl, label_loss
from jobs.training.objective import Objective
from launcher.api import Job, JobError

_EXAMPLES_AT_ONCE = 64
_DEBUG_EXAMPLES = 8


@torch.no_grad()
def evaluate(
    objective: Objective,
    tokens: Tokens,
    tokenizer: Any,
    indices: Sequence[int],
    check_stop: Callable[[], None] = lambda: None,
) -> dict[str, float]:
    """Means over all targets. `loss` is on the labels alone, so that it compares across jobs."""
    network, teacher, distillation = objective.network, objective.teacher, objective.distillation
    network.model.eval()
    sums = torch.zeros(3, dtype=torch.float64, device=network.device)
    predicted, expected = [], []
    for start in range(0, len(indices), _EXAMPLES_AT_ONCE):
        for micro in objective.prepare(tokens, indices[start : start + _EXAMPLES_AT_ONCE]):
            check_stop()
            taught = teacher.features(micro.teacher_input) if teacher and micro.teacher_input else None
            features = network.features(micro.batch)
            expected.append(micro.batch.targets)
            for rows in network.head.chunks(features):
                logits = network.head.logits(features[rows])
                sums[0] += label_loss(logits, micro.batch.targets[rows])
                if network.family == "classifier":
                    predicted.append(logits.argmax(-1))
                if teacher and distillation and taught is not None:
                    own = distillation.student_log_probs(logits, 1)
                    theirs = distillation.teacher_log_probs(teacher.network.head.logits(taught[rows]), 1)
                    sums[1] += kl(theirs, own)
                    sums[2] += (own.argmax(-1) == theirs.argmax(-1)).sum()

    targets = torch.cat(expected).cpu().numpy()
    loss, divergence, agreement = (sums / len(targets)).tolist()
    figures = {"loss": loss}
    if network.family == "classifier":
        figures |= classification_figures(torch.cat(predicted).cpu().numpy(), targets)
    else:
        answers = [(row := tokens[index].targets)[row != IGNORED].tolist() for index in indices]
        size = sum(len(text.encode()) for text in tokenizer.backend_tokenizer.decode_batch(answers))
        figures["perplexity"] = math.exp(min(loss, 700))
        figures["bits_per_byte"] = loss * len(targets) / math.log(2) / max(size, 1)
    return figures | ({"kl": divergence, "agreement": agreement} if teacher else {})


def classification_figures(predicted: NDArray[np.int64], expected: NDArray[np.int64]) -> dict[str, float]:
    """Macro F1 is over the classes that occur or are predicted."""
    scores = [
        2
        * np.sum((predicted == label) & (expected == label))
        / (np.sum(predicted == label) + np.sum(expected == label))
        for label in np.union1d(predicted, expected)
    ]
    return {"accuracy": float(np.mean(predicted == expected)), "macro_f1": float(np.mean(scores))}


def evaluated_indices(job: Job, tokens: Tokens) -> range:
    return range(min(len(tokens), _DEBUG_EXAMPLES) if job.config.debug else len(tokens))


def record_evaluation(job: Job, split: str, step: int, figures: dict[str, float]) -> None:
    if not all(map(math.isfinite, figures.values())):
        raise JobError(f"The {split} loss at step {step} is not finite: lower train.lr, or use train.precision=fp32.")
    described = "  ".join(f"{name} {value:.4g}" for name, value in figures.items())
    job.event("eval", f"{split} at step {step}: {described}", split=split, step=step, **figures)
    suffix = "_before" if split == "valid" and step == 0 else ""
    job.report(**{f"{split}_{name}{suffix}": value for name, value in figures.items()})
