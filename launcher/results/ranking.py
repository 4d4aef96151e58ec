"""Which figure runs are ranked by. The choice does not depend on the order in which they were named."""

import dataclasses
from collections.abc import Iterable, Sequence

from launcher.errors import RequestError, suggest
from launcher.results.figures import USUAL_RANKING, Figure, is_flaw, is_speed, split_of
from launcher.results.history import History

_DIRECTIONS = {":min": "lower", ":max": "higher"}


def describe_figures(histories: Sequence[History]) -> dict[str, Figure]:
    """All that any of the runs has, the most telling first."""
    described = {name: figure for history in histories for name, figure in history.described.items()}
    known = {name: history for history in histories for name in history.figures}
    ordered = [*_merge(map(_leading, histories)), *_merge(h.described for h in histories), *USUAL_RANKING, *known]
    return {name: described.get(name) or known[name].figure(name) for name in ordered if name in known}


def choose_figure(histories: Sequence[History], by: str | None) -> Figure | None:
    """`by` is a figure's name, which may end in :min or :max."""
    known = describe_figures(histories)
    if by is None:
        return known.get(_default(histories, known) or "")
    name, asked = (by[:-4], _DIRECTIONS[by[-4:]]) if by[-4:] in _DIRECTIONS else (by, None)
    if name not in known:
        raise RequestError(f"No run has the figure {name}: {suggest(name, known) if known else 'none has any yet.'}")
    return dataclasses.replace(known[name], better=asked or known[name].better)


def rank(histories: Sequence[History], by: Figure) -> list[History]:
    """Those that completed with the figure, the best first. The other figures of its split break ties."""
    ranked = [h for h in histories if h.status.state == "completed" and by.name in h.figures]
    others = [
        figure
        for name, figure in describe_figures(ranked).items()
        if figure.better and name.startswith(f"{split_of(by.name)}_") and all(name in h.figures for h in ranked)
    ]
    return sorted(ranked, key=lambda h: [badness(figure, h.figures[figure.name]) for figure in (by, *others)])


def badness(figure: Figure, value: float) -> float:
    return -value if figure.better == "higher" else value


def is_held_out(name: str) -> bool:
    """Perplexity only repeats the loss."""
    return name.startswith(("valid_", "test_")) and not name.endswith(("_before", "_perplexity"))


def _default(histories: Sequence[History], known: dict[str, Figure]) -> str | None:
    """The figure of answers that most runs have. A loss must do where it alone can rank two of them."""
    stated = {*USUAL_RANKING, *(name for history in histories for name in history.described)}
    preferred = [name for name in known if name in stated and not is_flaw(name)]
    evaluated = [h for h in histories if h.qualities or any(name in h.figures for name in preferred)]
    evaluated = [h for h in evaluated if h.status.state == "completed"] or evaluated

    def count(name: str) -> int:
        return sum(name in history.figures for history in evaluated)

    shared = [name for name in preferred if count(name) == len(evaluated)]
    of_answers = max(_merge(map(_leading, evaluated)), key=count, default=None)
    if of_answers and (count(of_answers) >= min(2, len(evaluated)) or not shared):
        return of_answers
    # Or else a program's own figures. How well it did says more than how fast.
    others = list(filter(is_held_out, known)) or [name for name in known if not name.endswith("_before")]
    return next(iter(shared or sorted(others, key=lambda name: (not known[name].better, is_speed(name)))), None)


def _leading(history: History) -> list[str]:
    """The figures of its answers, and any that its job put before them."""
    if not history.qualities:
        return []
    names = list(dict.fromkeys([*(name for name in history.described if name in history.figures), *history.qualities]))
    first = names.index(history.qualities[0]) if history.qualities[0] in history.described else 0
    return [name for name in (*names[:first], *history.qualities) if name in history.figures]


def _merge(orders: Iterable[Iterable[str]]) -> list[str]:
    """By the earliest place that each name has. Validation comes first: choosing by the test split flatters it."""
    places: dict[str, int] = {}
    for order in orders:
        for place, name in enumerate(order):
            places[name] = min(place, places.get(name, place))
    return sorted(places, key=lambda name: (split_of(name) == "test", places[name], name))
