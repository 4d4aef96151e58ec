"""From the results of the harness's tasks to a run's figures."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

from retorta_ml.evaluation.harness.loading import Suite
from retorta_ml.evaluation.harness.running import Result
from retorta_ml.evaluation.intervals import Figure, Moments, Z
from retorta_ml.evaluation.own_metric import Better


@dataclasses.dataclass(frozen=True)
class Benchmark:
    """A figure of a task, or of a group."""

    name: str
    """As in `arc_easy_acc_norm`."""
    label: str
    value: float
    interval: Figure | None
    better: Better
    rows: list[tuple[int, float]]
    """Each row's key and score, if the figure is their mean."""

    @property
    def is_share(self) -> bool:
        return _are_shares(self.rows)


def group_figures(suite: Suite, results: Mapping[str, Result]) -> dict[str, dict[str, Any]]:
    """Of the groups that say how their tasks add up."""
    figures = {name: result["figures"] for name, result in results.items()}
    return {name: group.aggregate(figures) for name, group in suite.groups.items() if group.has_aggregation}


def headline_figures(suite: Suite, results: Mapping[str, Result]) -> list[Benchmark]:
    """A group with figures of its own stands for all that it holds: MMLU is one column, and not sixty."""
    groups = group_figures(suite, results)
    members = {name: [task.task_name for task in suite.groups[name].get_all_tasks()] for name in groups}
    hidden = {group.name for name in groups for group in suite.groups[name].get_all_groups()}.union(*members.values())
    members |= {name: [name] for name in results}
    figures = groups | {name: result["figures"] for name, result in results.items()}
    order = list(suite.tasks)
    shown = sorted(
        (name for name in members if members[name] and name not in hidden),
        key=lambda name: order.index(members[name][0]),
    )
    return [
        _benchmark(name, key, figures[name], [results[task] for task in members[name]])
        for name in shown
        for key, value in figures[name].items()
        if "," in key and "_stderr," not in key and isinstance(value, int | float) and math.isfinite(value)
    ]


def _benchmark(owner: str, key: str, figures: Mapping[str, Any], parts: list[Result]) -> Benchmark:
    """`key` is a metric and the filter of the answers, as in `exact_match,strict-match`."""
    metric, _, answer_filter = key.partition(",")
    value, error = figures[key], figures.get(f"{metric}_stderr,{answer_filter}")
    rows = [row for part in parts for row in part["rows"].get(key, ())]
    moments = Moments()
    for _, score in rows:
        moments.add(score)
    if not rows or not math.isclose(moments.mean, value, abs_tol=1e-6):
        rows = []
    interval = None
    if _are_shares(rows):  # whose standard error is nil when all are right or all wrong
        interval = moments.bounded(value)
    elif isinstance(error, int | float) and math.isfinite(error):
        interval = Figure(value, value - Z * error, value + Z * error)
    label = f"{owner} {metric}" + (f" ({answer_filter})" if answer_filter != "none" else "")
    is_lower = any(part["higher_is_better"].get(metric) is False for part in parts)
    return Benchmark(
        "_".join(re.findall(r"\w+", label)), label, value, interval, "lower" if is_lower else "higher", rows
    )


def _are_shares(rows: list[tuple[int, float]]) -> bool:
    return bool(rows) and all(0 <= score <= 1 for _, score in rows)
