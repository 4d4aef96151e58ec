"""Bringing a run up to date in Weights & Biases, or in its offline folder."""

import itertools
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import wandb

from launcher.errors import RequestError, first_line
from launcher.results.history import History
from launcher.trackers.record import Sent, facts_of, id_of, points_of, results_of


def send(histories: Iterable[History], project: str | None) -> Iterator[Sent]:
    try:
        for history in histories:
            yield _send(history, project or os.environ.get("WANDB_PROJECT") or "retorta")
    except wandb.Error as error:
        raise RequestError(
            f"W&B did not take it ({first_line(error)}): run `wandb login`, or export WANDB_MODE=offline."
        ) from None


def _send(history: History, project: str) -> Sent:
    """W&B's own step counts the points, so a run that is resumed there tells how many it has."""
    key = id_of(history)
    # It would record this machine and this command, which did not do the training.
    quiet = wandb.Settings(
        silent=True, console="off", disable_git=True, save_code=False, x_disable_stats=True, x_disable_meta=True
    )
    run = wandb.init(project=project, id=key, name=history.name, resume="allow", settings=quiet)
    points, folder = 0, Path(run.dir).parent
    where = str(folder if run.offline else run.url)
    try:
        run.config.update(history.config, allow_val_change=True)
        run.define_metric("*", step_metric="step")
        for index, point in itertools.islice(enumerate(points_of(history)), run.step, None):
            run.log({"step": point.step, **point.figures}, step=index, commit=True)
            points += 1
        run.summary.update(results_of(history) | facts_of(history))
    finally:
        is_offline = run.offline
        run.finish(exit_code=int(history.status.has_stopped))
    # Offline, nothing is resumed: the whole run was written anew, and replaces what was there.
    for earlier in folder.parent.glob(f"offline-run-*-{key}") if is_offline else ():
        if earlier != folder:
            shutil.rmtree(earlier)
    return Sent(history.name, key, points, where)
