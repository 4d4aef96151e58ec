"""sacreBLEU's chrF, a row at a time. Its public functions want the whole corpus in memory."""

import unicodedata
from collections.abc import Sequence


class Chrf:
    """The corpus's score comes from the sums of its rows' counts, and is not the mean of their scores."""

    def __init__(self) -> None:
        from sacrebleu.metrics.chrf import CHRF  # slow to import, and only needed if the figure is

        self._metric = CHRF()
        self._totals = [0] * 3 * self._metric.order

    def add(self, prediction: str, references: Sequence[str]) -> list[int]:
        """Return the row's counts of n-grams, against the reference that it matches best."""
        given, *expected = (unicodedata.normalize("NFC", text) for text in (prediction, *references))
        counts: list[int] = self._metric._extract_corpus_statistics([given], [[text] for text in expected])[0]
        self._totals = [total + count for total, count in zip(self._totals, counts, strict=True)]
        return counts

    def score(self, counts: list[int]) -> float:
        return min(self._metric._compute_f_score(counts) / 100, 1.0)

    def values(self) -> dict[str, float]:
        return {"chrf": self.score(self._totals)}

    def without(self, counts: list[int]) -> dict[str, float]:
        """The `values` if the row with these counts were left out."""
        return {"chrf": self.score([total - count for total, count in zip(self._totals, counts, strict=True)])}
