"""One run's figures in words, for `status`, `show` and the end of a run."""

from typing import Any

from launcher.results.evaluation import Estimate, Evaluation
from launcher.results.figures import GAP_CLOSED, SHARE, Figure, is_flaw, is_number, split_of
from launcher.results.history import History
from launcher.results.tables import format_table
from launcher.text import printable

_MOST_CLASSES = 30


def describe_metrics(history: History) -> dict[str, str]:
    """A figure and its `_before` share a row, and a flaw that no answer has gets none."""
    metrics, shown = history.status.metrics, {}
    for name in _in_order(history, [name for name in metrics if not _is_in_lineup(history, name)]):
        figure, value = history.figure(name), metrics[name]
        if (name.endswith("_before") and name.removesuffix("_before") in metrics) or (is_flaw(name) and not value):
            continue
        shown[name] = f"{_format(figure, value)} {figure.format_interval(history.intervals.get(name))}".rstrip()
        if f"{name}_before" in metrics:
            shown[name] = f"{_format(figure, metrics[f'{name}_before'])} before, {shown[name]} after"
    return shown


def _is_in_lineup(history: History, name: str) -> bool:
    """Whether the lineup's table stands for it. One that was measured before training too has more to tell."""
    if not (lineup := history.lineup):
        return False
    tabled = {f"{lineup.split}_{name}" for model in lineup.models for name in model.figures}
    tabled |= {GAP_CLOSED.name} if history.status.metrics.get(GAP_CLOSED.name) == lineup.gap_closed else set()
    tabled |= {"parameters"} if all(model.parameters for model in lineup.models) else set()
    return history.is_of_another(name) or (name in tabled and f"{name}_before" not in history.status.metrics)


def describe_answers(history: History) -> str | None:
    if not history.predictions:
        return None
    judged = " and ".join(own.describe_rows() for own in history.evaluations.values())
    return f"{history.predictions}" + (f" (judged on {judged}; 95% intervals in brackets)" if judged else "")


def figure_rows(history: History, *, of_others: bool = False) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = []
    for name in _in_order(history, [name for name in history.figures if history.is_of_another(name) == of_others]):
        figure = history.figure(name.removesuffix("_before"))
        interval = figure.format_interval(history.intervals.get(name))
        rows.append((name, figure.format(history.figures[name]), interval and f"95% interval {interval}"))
    return rows


def describe_lineup(history: History) -> str:
    """Its verdict, its table and an empty line, to put before all else. Empty for a run that has none."""
    if not (lineup := history.lineup):
        return ""
    return f"{printable(lineup.verdict)}\n\n{format_table(lineup.table(history.events))}\n{lineup.caption()}\n\n"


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
