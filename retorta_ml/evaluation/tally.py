"""Adding predictions up to figures, in memory that does not grow with their number."""

import collections
import hashlib
import json
import pickle
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any

from retorta_ml.data.examples import Example, Prediction
from retorta_ml.evaluation.chrf import Chrf
from retorta_ml.evaluation.confusion import Confusion
from retorta_ml.evaluation.faults import FAULTS
from retorta_ml.evaluation.files import write_row_values
from retorta_ml.evaluation.intervals import Figure, Moments
from retorta_ml.evaluation.metrics import ROW_SCORES
from retorta_ml.evaluation.own_metric import Better, Score


class Tally:
    """Most figures are means of the rows' scores. chrF and the macro figures come from counts that are pooled."""

    def __init__(self, figures: Mapping[str, Better], own: Mapping[str, Score], *, of_classes: bool) -> None:
        self.figures, self.rows = figures, 0
        self.pool = Confusion() if of_classes else Chrf() if "chrf" in figures else None
        scores = ROW_SCORES | dict(own)
        self._scores = {name: scores[name] for name in (*figures, *["accuracy"] * of_classes) if name in scores}
        self._totals: dict[str, float] = collections.defaultdict(float)

    def add(self, prediction: Prediction) -> dict[str, float]:
        """Return the row's own scores. One without a reference has none, and does not count."""
        if not (references := prediction.example.references()):
            return {}
        scores = {}
        for name, score in self._scores.items():
            best = min if self.figures.get(name) == "lower" else max
            scores[name] = best(score(prediction.text, reference) for reference in references)
        counts: Any = self.pool and self.pool.add(prediction.text, references)
        if isinstance(self.pool, Chrf):
            scores["chrf"] = self.pool.score(counts)
        scores |= {name: float(fault.is_in(prediction)) for name, fault in FAULTS.items() if name in self.figures}
        self.rows += 1
        for name, value in scores.items():
            self._totals[name] += value
        self._keep(prediction.example, scores, counts)
        return scores

    def values(self) -> dict[str, float]:
        if not self.rows:
            return {}
        values = {name: total / self.rows for name, total in self._totals.items()}
        values |= self.pool.values() if self.pool else {}
        return {name: values[name] for name in self.figures}

    def _keep(self, example: Example, scores: dict[str, float], counts: Any) -> None:
        """The values alone need no row again."""


class FullTally(Tally):
    """Also keeps the rows, in a scratch file, for intervals and for paired tests."""

    def __init__(
        self, figures: Mapping[str, Better], own: Mapping[str, Score], scratch: IO[bytes], *, of_classes: bool
    ) -> None:
        super().__init__(figures, own, of_classes=of_classes)
        self._scratch, self._own, self._key_sum = scratch, set(own), 0

    @property
    def digest(self) -> str:
        """Of the prompts and references, in whatever order."""
        return f"{self._key_sum % 2**64:016x}"

    def finish(self, table: IO[bytes], alive: Callable[[], None]) -> dict[str, Figure]:
        """Write the rows' values to `table`, and return the figures."""
        moments = {name: Moments() for name in self.figures}

        def rows() -> Iterator[list[float]]:
            for key, values in self._row_values(alive):
                for name, moment in moments.items():
                    moment.add(values[name])
                yield [key, *(values[name] for name in self.figures)]

        write_row_values(table, list(self.figures), self.rows, rows())
        return {name: self._with_interval(name, value, moments[name]) for name, value in self.values().items()}

    def _with_interval(self, name: str, value: float, moments: Moments) -> Figure:
        if name == "absolute_error" or (name in self._own and not 0 <= moments.least <= moments.most <= 1):
            return moments.unbounded()
        if isinstance(self.pool, Confusion) and name in self.pool.values():
            return self.pool.widen(name, moments.bounded(value))
        return moments.bounded(value)

    def _row_values(self, alive: Callable[[], None]) -> Iterator[tuple[int, dict[str, float]]]:
        """Values whose mean is the figure, and whose spread is its error: for a pooled one, the jackknife's."""
        if not self.pool:
            yield from ((key, scores) for key, scores, _ in self._kept(alive))
            return
        whole = self.pool.values()
        shifts = dict.fromkeys(whole, 0.0)
        for _, _, counts in self._kept(alive):
            for name, value in self.pool.without(counts).items():
                shifts[name] += (value - whole[name]) / self.rows
        for key, scores, counts in self._kept(alive):
            for name, value in self.pool.without(counts).items():
                scores[name] = whole[name] + (self.rows - 1) * (whole[name] - value + shifts[name])
            yield key, scores

    def _keep(self, example: Example, scores: dict[str, float], counts: Any) -> None:
        key = _row_key(example)
        self._key_sum += key
        pickle.dump((key, scores, counts), self._scratch)

    def _kept(self, alive: Callable[[], None]) -> Iterator[tuple[int, dict[str, float], Any]]:
        self._scratch.seek(0)
        for _ in range(self.rows):
            alive()
            yield pickle.load(self._scratch)


def _row_key(example: Example) -> int:
    """The same in every run that is asked this question, as a prompt or as a conversation."""
    asked = [message["content"] for message in example.conversation()[0]] or [example.question()]
    texts = [[unicodedata.normalize("NFC", text) for text in part] for part in (asked, example.references())]
    return int.from_bytes(
        hashlib.blake2b(json.dumps([texts[0], sorted(set(texts[1]))]).encode(), digest_size=8).digest()
    )
