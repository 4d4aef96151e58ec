"""One run's figures in words, for `status`, `show` and the end of a run."""

from typing import Any

from launcher.results.evaluation import Estimate, Evaluation
from launcher.results.figures import SHARE, Figure, is_flaw, is_number, split_of
from launcher.results.history import History

_MOST_CLASSES = 30


def describe_metrics(history: History) -> dict[str, str]:
    """A figure and its `_before` share a row, and a flaw that no answer has gets none."""
    metrics, shown = history.status.metrics, {}
    for name in _in_order(history, list(metrics)):
        figure, value = history.figure(name), metrics[name]
        if (name.endswith("_before") and name.removesuffix("_before") in metrics) or (is_flaw(name) and not value):
            continue
        shown[name] = f"{_format(figure, value)} {figure.format_interval(history.intervals.get(name))}".rstrip()
        if f"{name}_before" in metrics:
            shown[name] = f"{_format(figure, metrics[f'{name}_before'])} before, {shown[name]} after"
    return shown


def describe_answers(history: History) -> str | None:
    if not history.predictions:
        return None
    judged = " and ".join(own.describe_rows() for own in history.evaluations.values())
    return f"{history.predictions}" + (f" (judged on {judged}; 95% intervals in brackets)" if judged else "")


def figure_rows(history: History) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = []
    for name in _in_order(history, list(history.figures)):
        figure = history.figure(name.removesuffix("_before"))
        interval = figure.format_interval(history.intervals.get(name))
        rows.append((name, figure.format(history.figures[name]), interval and f"95% interval {interval}"))
    return rows


def class_rows(evaluation: Evaluation) -> list[tuple[str, ...]]:
    """With a header. Of many classes, those with the lowest F1."""
    if not (classes := evaluation.worst_classes()):
        return []
    names = ("precision", "recall", "f1")
    rows = [
        (own.label, f"{own.support:,}", *(_format_share(own.figures.get(name)) for name in names))
        for own in classes[:_MOST_CLASSES]
    ]
    if len(classes) > _MOST_CLASSES:
        rows.append((f"and {len(classes) - _MOST_CLASSES:,} better ones", "", "", "", ""))
    return [("class", "rows", *names), *rows]


def _format_share(estimate: Estimate | None) -> str:
    return f"{SHARE.format(estimate.value)} {SHARE.format_interval(estimate.interval)}".rstrip() if estimate else "-"


def _in_order(history: History, names: list[str]) -> list[str]:
    """Of each split, the quality of the answers and then their flaws. The rest stay as the job reported them."""

    def place(name: str) -> tuple[int, ...]:
        name = name.removesuffix("_before")
        if name in history.qualities:
            return 0, split_of(name) == "test", 0, history.qualities.index(name)
        return (0, split_of(name) == "test", 1) if is_flaw(name) else (1,)

    return sorted(names, key=place)


def _format(figure: Figure, value: Any) -> str:
    if figure.is_share and is_number(value):
        return figure.format(value)
    return f"{value:.5g}" if isinstance(value, float) else str(value)
