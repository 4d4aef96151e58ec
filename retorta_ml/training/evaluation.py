"""Held-out figures: loss and perplexity, accuracy and F1 for classes, and closeness to a teacher."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from launcher.api import Job, JobError, Stopped
from retorta_ml.data.encoding import IGNORED
from retorta_ml.data.token_cache import Tokens
from retorta_ml.distributed import ranks
from retorta_ml.training.losses import kl, label_loss
from retorta_ml.training.objective import MicroBatch, Objective
from retorta_ml.training.shrinking import in_smaller_pieces

_EXAMPLES_AT_ONCE = 64
_DEBUG_EXAMPLES = 8


@dataclasses.dataclass
class _Tally:
    sums: NDArray[np.float64]
    """Of the loss, the divergence from the teacher, and agreements with it."""
    expected: list[int]
    predicted: list[int]


@torch.no_grad()
def evaluate(
    objective: Objective,
    tokens: Tokens,
    tokenizer: Any,
    indices: Sequence[int],
    should_stop: Callable[[], bool] = lambda: False,
    *,
    alone: bool = False,
) -> dict[str, float]:
    """Means over all targets, shared among the ranks unless `alone`. Raises `Stopped` on all if one should stop.

    `loss` is on the labels alone, so that it compares across jobs.
    """
    network, at_once = objective.network, _EXAMPLES_AT_ONCE * (1 if alone else ranks.count())
    network.model.eval()
    tallies, targets = [], 0
    for start in range(0, len(indices), at_once):
        share = objective.share(tokens, indices[start : start + at_once], alone=alone)
        own = in_smaller_pieces(objective, share, functools.partial(_tally, objective, should_stop))
        for tally in [own] if alone else ranks.gather(own):
            if tally is None:
                raise Stopped
            tallies.append(tally)
        targets += share.all_targets

    loss, divergence, agreement = (np.sum([tally.sums for tally in tallies], axis=0) / targets).tolist()
    figures = {"loss": loss}
    if network.family == "classifier":
        predicted = np.array([label for tally in tallies for label in tally.predicted])
        figures |= classification_figures(predicted, np.array([label for tally in tallies for label in tally.expected]))
    else:
        answers = [(row := tokens[index].targets)[row != IGNORED].tolist() for index in indices]
        size = sum(len(text.encode()) for text in tokenizer.backend_tokenizer.decode_batch(answers))
        figures["perplexity"] = math.exp(min(loss, 700))
        figures["bits_per_byte"] = loss * targets / math.log(2) / max(size, 1)
    return figures | ({"kl": divergence, "agreement": agreement} if objective.teacher else {})


def _tally(objective: Objective, should_stop: Callable[[], bool], micro_batches: Sequence[MicroBatch]) -> _Tally | None:
    network, teacher, distillation = objective.network, objective.teacher, objective.distillation
    sums = torch.zeros(3, dtype=torch.float64, device=network.device)
    expected, predicted = [], []
    for micro in micro_batches:
        if should_stop():
            return None
        taught = teacher.features(micro.teacher_input) if teacher and micro.teacher_input else None
        features = network.features(micro.batch)
        project = network.head.projection()
        project_teachers = teacher.network.head.projection() if teacher else project
        for rows in network.head.chunks(features):
            logits = network.head.finish(project(features[rows]))
            sums[0] += label_loss(logits, micro.batch.targets[rows])
            if network.family == "classifier":
                expected += micro.batch.targets[rows].tolist()
                predicted += logits.argmax(-1).tolist()
            if teacher and distillation and taught is not None:
                own = distillation.student_log_probs(logits, 1)
                theirs = distillation.teacher_log_probs(teacher.network.head.finish(project_teachers(taught[rows])), 1)
                sums[1] += kl(theirs, own)
                sums[2] += (own.argmax(-1) == theirs.argmax(-1)).sum()
    return _Tally(sums.cpu().numpy(), expected, predicted)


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
