"""A classifier's confusion matrix, at a size that can be read."""

import dataclasses
from collections import Counter

from launcher.results.evaluation import Evaluation


@dataclasses.dataclass(frozen=True)
class Matrix:
    labels: list[str]
    counts: list[list[int]]
    """A row for each reference, and a column for each prediction."""
    merged: int
    """How many classes the last row and column stand for, if there were too many."""

    @property
    def shares(self) -> list[list[float]]:
        """Of each row, so that a rare class shows as clearly as a common one."""
        return [[count / (sum(row) or 1) for count in row] for row in self.counts]


def make_matrix(evaluation: Evaluation, most: int) -> Matrix:
    """Of more than `most` classes, those that take part in the fewest mistakes are merged."""
    confusion = evaluation.confusion
    labels = list(dict.fromkeys([*(own.label for own in evaluation.classes), *(x for pair in confusion for x in pair)]))
    kept = labels
    if len(labels) > most:
        mistakes: Counter[str] = Counter()
        for reference, prediction, count in commonest_mistakes(evaluation):
            mistakes.update({reference: count, prediction: count})
        worst = set(sorted(labels, key=lambda label: -mistakes[label])[: most - 1])
        kept = [label for label in labels if label in worst]
    merged, places = len(labels) - len(kept), {label: place for place, label in enumerate(kept)}
    shown = [*kept, f"({merged:,} others)"] if merged else kept
    counts = [[0] * len(shown) for _ in shown]
    for (reference, prediction), count in confusion.items():
        counts[places.get(reference, -1)][places.get(prediction, -1)] += count
    return Matrix(shown, counts, merged)


def commonest_mistakes(evaluation: Evaluation) -> list[tuple[str, str, int]]:
    """The reference, the prediction and the count of each."""
    mistakes = [(*pair, count) for pair, count in evaluation.confusion.items() if pair[0] != pair[1]]
    return sorted(mistakes, key=lambda mistake: -mistake[2])
