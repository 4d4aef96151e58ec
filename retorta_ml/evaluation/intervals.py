"""95% intervals that hold for a dozen rows, and when all of them are right or all wrong."""

import dataclasses
import math

Z = 1.959963984540054
# With fewer, 16 rows of a model that is mostly good and now and then fails get too narrow an interval.
_DOUBTING_ROWS = 4
_STUDENT = {1: 12.706205, 2: 4.302653, 3: 3.182446, 4: 2.776445}


@dataclasses.dataclass(frozen=True)
class Figure:
    value: float
    low: float
    high: float


def wilson(share: float, rows: float) -> Figure:
    if not rows:
        return Figure(share, 0.0, 1.0)
    pull = Z**2 / rows
    centre, reach = share + pull / 2, math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    low, high = (centre - reach) / (1 + pull), (centre + reach) / (1 + pull)
    return Figure(share, min(max(low, 0.0), share), max(min(high, 1.0), share))


@dataclasses.dataclass
class Moments:
    """Of the rows' values, which it does not keep."""

    rows: int = 0
    total: float = 0.0
    squares: float = 0.0
    least: float = math.inf
    most: float = -math.inf

    def add(self, value: float) -> None:
        self.rows += 1
        self.total += value
        self.squares += value * value
        self.least, self.most = min(self.least, value), max(self.most, value)

    @property
    def mean(self) -> float:
        return self.total / self.rows

    @property
    def variance(self) -> float:
        return max(self.squares / self.rows - self.mean**2, 0.0)

    def bounded(self, value: float) -> Figure:
        """For a figure from 0 to 1: Wilson's interval, for as many yes-or-no rows as would be as precise.

        A few rows may agree by chance, so their spread is drawn towards the widest that such a figure can have.
        """
        widest = value * (1 - value)
        spread = self.variance / widest if widest > 0 else 1.0
        return wilson(value, self.rows * (self.rows + _DOUBTING_ROWS) / (self.rows * spread + _DOUBTING_ROWS))

    def unbounded(self) -> Figure:
        """Student's interval. One row tells nothing of the spread, so it gets its own size to either side."""
        if self.rows == 1:
            return Figure(self.mean, self.mean - abs(self.mean), self.mean + abs(self.mean))
        reach = _student_quantile(self.rows - 1) * math.sqrt(self.variance / (self.rows - 1))
        return Figure(self.mean, self.mean - reach, self.mean + reach)


def _student_quantile(freedom: int) -> float:
    """Beyond the table, the Cornish-Fisher series is right to a part in a thousand."""
    terms = ((Z**3 + Z) / 4, (5 * Z**5 + 16 * Z**3 + 3 * Z) / 96, (3 * Z**7 + 19 * Z**5 + 17 * Z**3 - 15 * Z) / 384)
    return _STUDENT.get(freedom) or Z + sum(term / freedom**power for power, term in enumerate(terms, 1))
