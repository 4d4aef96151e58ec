"""Whether two runs differ by more than noise, on the rows that both answered. See docs/metrics.md.

A run's `scores/SPLIT.npy` has a key for each row, and for each figure a value whose mean over the rows is that
figure. So nothing here knows a metric. NumPy is imported late, as most commands do without it.
"""

import dataclasses
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.runs.folder import RunFolder

if TYPE_CHECKING:
    from numpy.typing import NDArray

_KEY = "row key"
_Z = 1.959963984540054
_MOST_ENUMERATED, _MOST_SAMPLED = 18, 2000
_DRAWS, _DRAWS_AT_ONCE = 20_000, 500
_ROUNDING = 1e-9


@dataclasses.dataclass(frozen=True)
class Difference:
    """The first run's figure less the second's, with its 95% interval."""

    value: float
    low: float
    high: float
    p_value: float
    """The chance of so large a difference, to either side, between two runs that are as good as each other."""
    rows: int


def paired_test(first: RunFolder, second: RunFolder, figure: str) -> Difference | None:
    """Of a figure such as `test_rouge_l`. None if either lacks it, or they have no row in common."""
    split, _, name = figure.partition("_")
    ours, theirs = _read_table(first, split, name), _read_table(second, split, name)
    if ours is None or theirs is None:
        return None
    if len(ours) == len(theirs) and (ours[_KEY] == theirs[_KEY]).all():
        differences = ours[name] - theirs[name]
    else:
        our_rows, their_rows = _common_rows(ours[_KEY], theirs[_KEY])
        differences = ours[name][our_rows] - theirs[name][their_rows]
    return mean_difference(differences) if len(differences) else None


def mean_difference(differences: "NDArray[Any]") -> Difference:
    """The interval is Bonett and Price's, which adds a typical difference to either side, for any kind of score."""
    rows, changed = len(differences), differences[abs(differences) > _ROUNDING]
    total, squares = float(changed.sum()), float(changed @ changed)
    typical_square = squares / len(changed) if len(changed) else 1.0
    centre = total / (rows + 2)
    reach = _Z * math.sqrt(((squares + 2 * typical_square) / (rows + 2) - centre**2) / (rows + 2))
    low, high, p_value = centre - reach, centre + reach, _sign_flip_test(changed)
    if p_value >= 0.05:  # the test is exact and the interval is not, so the test has the last word
        low, high = min(low, 0.0), max(high, 0.0)
    if not len(changed) or abs(changed).max() <= 1:
        low, high = max(low, -1.0), min(high, 1.0)
    return Difference(total / rows, low, high, p_value, rows)


def _sign_flip_test(differences: "NDArray[Any]") -> float:
    """If the runs are as good as each other, each row's difference might as well have had the other sign."""
    import numpy as np

    if not len(differences):
        return 1.0
    sizes, observed = abs(differences), abs(float(differences.sum()))
    if np.ptp(sizes) <= _ROUNDING:
        return _sign_test(int((differences > 0).sum()), len(sizes))
    if len(sizes) > _MOST_SAMPLED:
        return math.erfc(observed / math.sqrt(2 * float(sizes @ sizes)))
    sizes.sort()  # so that the order of the rows does not matter
    bar = observed - _ROUNDING * float(sizes.sum())
    if len(sizes) <= _MOST_ENUMERATED:
        sums = np.zeros(1)
        for size in sizes:
            sums = np.concatenate([sums + size, sums - size])
        return float(np.mean(abs(sums) >= bar))
    generator, as_large = np.random.default_rng(0), 0
    for _ in range(_DRAWS // _DRAWS_AT_ONCE):
        are_positive = generator.integers(2, size=(_DRAWS_AT_ONCE, len(sizes)), dtype=bool)
        as_large += int((abs(2 * (are_positive @ sizes) - sizes.sum()) >= bar).sum())
    return (as_large + 1) / (_DRAWS + 1)


def _sign_test(wins: int, rows: int) -> float:
    """What flipping signs comes to when all differences have one size: for right and wrong, McNemar's exact test."""
    log_scale = math.lgamma(rows + 1) - rows * math.log(2)
    counts = range(min(wins, rows - wins) + 1)
    tail = math.fsum(math.exp(log_scale - math.lgamma(count + 1) - math.lgamma(rows - count + 1)) for count in counts)
    return min(2 * tail, 1.0)


def _read_table(run: RunFolder, split: str, name: str) -> "NDArray[Any] | None":
    """A figure with rows of its own, as a benchmark has, is in a file of its own."""
    paths = (run.path / "scores" / f"{stem}.npy" for stem in (f"{split}_{name}", split))
    if not (path := next(filter(Path.is_file, paths), None)):
        return None
    import numpy as np

    try:
        table: NDArray[Any] = np.load(path, mmap_mode="r")
    except (OSError, ValueError, EOFError):  # cut short by a copy, which is no reason to show no comparison
        return None
    return table if {_KEY, name} <= set(table.dtype.names or ()) else None


def _common_rows(ours: "NDArray[Any]", theirs: "NDArray[Any]") -> "tuple[NDArray[Any], NDArray[Any]]":
    """Indices that pair equal keys. Of a row that is repeated, the nth goes with the nth."""
    import numpy as np

    our_order, their_order = np.argsort(ours, kind="stable"), np.argsort(theirs, kind="stable")
    ours, theirs = ours[our_order], theirs[their_order]
    places = np.searchsorted(theirs, ours) + np.arange(len(ours)) - np.searchsorted(ours, ours)
    is_shared = places < np.searchsorted(theirs, ours, side="right")
    return our_order[is_shared], their_order[places[is_shared]]
