"""A classifier's figures, from how often each class was taken for each other."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from retorta_ml.evaluation.intervals import Figure, wilson

Cell = tuple[str, str]
"""The reference, and the prediction."""
_KINDS = ("f1", "precision", "recall")


@dataclasses.dataclass
class _Counts:
    right: int = 0
    predicted: int = 0
    expected: int = 0

    def fraction(self, kind: str) -> tuple[int, int]:
        if kind == "f1":
            return 2 * self.right, self.predicted + self.expected
        return self.right, self.predicted if kind == "precision" else self.expected

    def value(self, kind: str, undefined: float = 0.0) -> float:
        part, whole = self.fraction(kind)
        return part / whole if whole else undefined

    def figure(self, kind: str) -> Figure:
        if kind != "f1":
            return wilson(self.value(kind), self.fraction(kind)[1])
        # F1 rises with a plain share: that of the right rows, among those that have the class on either side.
        either = self.predicted + self.expected - self.right
        share = wilson(self.right / either, either)
        return Figure(self.value(kind), 2 * share.low / (1 + share.low), 2 * share.high / (1 + share.high))


class Confusion:
    """Macro figures are means over the classes that occur or are predicted, as scikit-learn's are."""

    def __init__(self) -> None:
        self.cells: collections.Counter[Cell] = collections.Counter()
        self._classes: dict[str, _Counts] = collections.defaultdict(_Counts)
        self._values: dict[str, float] = {}

    def add(self, prediction: str, references: Sequence[str]) -> Cell:
        reference = prediction if prediction in references else references[0]
        self.cells[reference, prediction] += 1
        self._classes[reference].expected += 1
        self._classes[prediction].predicted += 1
        self._classes[prediction].right += reference == prediction
        self._values = {}
        return reference, prediction

    def values(self) -> dict[str, float]:
        classes = self._classes.values()
        self._values = self._values or {
            f"macro_{kind}": math.fsum(counts.value(kind) for counts in classes) / len(classes) for kind in _KINDS
        }
        return self._values

    def without(self, cell: Cell) -> dict[str, float]:
        """The `values` if a row of this cell were left out. A class that has no other row keeps its figure."""
        values, (reference, prediction) = dict(self.values()), cell
        for label in {reference, prediction}:
            whole = self._classes[label]
            rest = _Counts(
                whole.right - (reference == prediction),
                whole.predicted - (label == prediction),
                whole.expected - (label == reference),
            )
            for kind in _KINDS:
                value = whole.value(kind)
                values[f"macro_{kind}"] += (rest.value(kind, undefined=value) - value) / len(self._classes)
        return values

    def widen(self, name: str, figure: Figure) -> Figure:
        """A rare class may be all right or all wrong by chance, which only its own interval allows for."""
        parts = [counts.figure(name.removeprefix("macro_")) for counts in self._classes.values()]
        below = math.hypot(*(part.value - part.low for part in parts)) / len(parts)
        above = math.hypot(*(part.high - part.value for part in parts)) / len(parts)
        return Figure(figure.value, min(figure.low, figure.value - below), max(figure.high, figure.value + above))

    def sole_prediction(self) -> str | None:
        """The class of every prediction, if the references have others too."""
        predicted = [label for label, counts in self._classes.items() if counts.predicted]
        expected = [label for label, counts in self._classes.items() if counts.expected]
        return predicted[0] if len(predicted) == 1 and len(expected) > 1 else None

    def describe(self, labels: Sequence[str]) -> dict[str, Any]:
        """For evaluation.json, in the order of `labels`."""
        places = {label: place for place, label in enumerate(dict.fromkeys([*labels, *sorted(self._classes)]))}
        classes = {
            label: {kind: dataclasses.asdict(counts.figure(kind)) for kind in ("precision", "recall", "f1")}
            | {"support": counts.expected}
            for label in places
            if (counts := self._classes.get(label))
        }
        cells = sorted(self.cells, key=lambda cell: (places[cell[0]], places[cell[1]]))
        return {"classes": classes, "confusion": [[*cell, self.cells[cell]] for cell in cells]}
