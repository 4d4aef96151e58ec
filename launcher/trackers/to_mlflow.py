"""Bringing a run up to date in MLflow. The tracker itself keeps the count of what it has been sent."""

import itertools
import os
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException

from launcher.config.overrides import format_setting
from launcher.credentials import hide_secrets
from launcher.errors import RequestError, first_line
from launcher.results.history import History
from launcher.trackers.record import Sent, facts_of, id_of, plain_name, points_of, results_of

T = TypeVar("T")

_ID, _POINTS = "retorta.id", "retorta.points"
_STATES = dict(pending="SCHEDULED", running="RUNNING", completed="FINISHED", failed="FAILED", cancelled="KILLED")
_MOST_METRICS, _MOST_PARAMS, _LONGEST_VALUE = 900, 100, 5000  # within MLflow's limits for one request


def send(histories: Iterable[History], project: str | None) -> Iterator[Sent]:
    try:
        client = MlflowClient()
        experiment = _experiment(client, project or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "retorta")
        for history in histories:
            yield _send(client, experiment, history)
    except MlflowException as error:
        raise RequestError(
            f"MLflow did not take it ({first_line(error)[:300]}): check MLFLOW_TRACKING_URI and your login to it, "
            "and repeat the command."
        ) from None


def _experiment(client: MlflowClient, name: str) -> str:
    if not (found := client.get_experiment_by_name(name)):
        return str(client.create_experiment(name))
    if found.lifecycle_stage != "active":
        raise RequestError(f"The experiment {name} was deleted in MLflow: restore it, or choose another --project.")
    return str(found.experiment_id)


def _send(client: MlflowClient, experiment: str, history: History) -> Sent:
    key = id_of(history)
    found = client.search_runs([experiment], f"tags.`{_ID}` = '{key}'")
    began = int(1000 * history.manifest["created"])
    run = found[0] if found else client.create_run(experiment, began, {_ID: key}, history.name)
    run_id, status = run.info.run_id, history.status
    _send_settings(client, run, history)
    points = _send_points(client, run, history)
    now, results = int(1000 * time.time()), results_of(history).items()
    changed = [
        Metric(name, value, now, status.step or 0) for name, value in results if run.data.metrics.get(name) != value
    ]
    for metrics in _batches(changed, _MOST_METRICS):
        client.log_batch(run_id, metrics=metrics)
    if status.is_live:
        client.update_run(run_id, _STATES[status.state])
    else:
        ended = status.attempts[-1].ended if status.attempts else None
        client.set_terminated(run_id, _STATES[status.state], int(1000 * ended) if ended else run.info.end_time)
    return Sent(history.name, run_id, points, hide_secrets(str(client.tracking_uri)))


def _send_settings(client: MlflowClient, run: Run, history: History) -> None:
    """A parameter cannot change, so what `resume` has changed since becomes a tag."""
    stored = run.data.params
    settings = {plain_name(key): format_setting(value)[:_LONGEST_VALUE] for key, value in history.settings.items()}
    for params in _batches([Param(key, value) for key, value in settings.items() if key not in stored], _MOST_PARAMS):
        client.log_batch(run.info.run_id, params=params)
    tags = facts_of(history) | {
        f"now.{key}": value
        for key, value in settings.items()
        if stored.get(key, value) != value or f"now.{key}" in run.data.tags
    }
    for batch in _batches([RunTag(key, value[:_LONGEST_VALUE]) for key, value in tags.items()], _MOST_PARAMS):
        client.log_batch(run.info.run_id, tags=batch)


def _send_points(client: MlflowClient, run: Run, history: History) -> int:
    """Each request carries the new count, so one that is cut off loses nothing and repeats nothing."""
    count = before = int(run.data.tags.get(_POINTS, 0))
    metrics: list[Metric] = []

    def flush() -> None:
        client.log_batch(run.info.run_id, metrics=metrics, tags=[RunTag(_POINTS, str(count))])
        metrics.clear()

    for point in itertools.islice(points_of(history), before, None):
        if len(metrics) + len(point.figures) > _MOST_METRICS:
            flush()
        metrics += [Metric(name, value, int(1000 * point.time), point.step) for name, value in point.figures.items()]
        count += 1
    flush()
    return count - before


def _batches(items: list[T], size: int) -> Iterator[list[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))
