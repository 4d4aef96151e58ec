"""`job.lm_eval`: lm-evaluation-harness, with its data fetched before the queue. Only the job imports torch."""

import contextlib
import dataclasses
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from launcher.api import Job, JobError, MissingInput, Preflight, RequestError, Stopped, file_digest
from retorta_ml.evaluation.files import encode_json, store_evaluation, whole_file, write_row_values
from retorta_ml.evaluation.harness.loading import Suite, fetch_suite, load_suite
from retorta_ml.evaluation.harness.offline import offline
from retorta_ml.evaluation.harness.own_tasks import files_of_tasks, is_own
from retorta_ml.evaluation.harness.results import group_figures, headline_figures
from retorta_ml.evaluation.harness.running import Result, run_task, without_bars, wrap_model
from retorta_ml.stages.inputs import find_model

if TYPE_CHECKING:
    from retorta_ml.models.loading import Model

_FOLDER_INPUT, _FILES_INPUT = "job.lm_eval folder", "job.lm_eval files"
_DEBUG_ROWS = 4
_STOP_CHECK_GAP_S = 1.0


def check_lm_eval(preflight: Preflight, tasks: Sequence[str], key: str = "model") -> None:
    """Freeze the user's own tasks and fetch the data of all, for the model that `job.KEY` names."""
    if not (entries := _entries(tasks)):
        return
    if find_model(preflight, key).family == "classifier":
        raise RequestError(f"job.lm_eval asks a model to go on with texts, but job.{key} is a classifier: drop it.")
    preflight.packages.append("lm-eval")
    if preflight.is_frozen:
        return
    if not importlib.util.find_spec("lm_eval"):
        raise MissingInput(
            "job.lm_eval needs lm-evaluation-harness, here and in the job's environment: "
            "run `pip install lm-eval==0.4.13` in both."
        )
    _freeze_own_tasks(preflight, entries)
    if preflight.may_download or not all(map(is_own, entries)):
        preflight.once(_fetch, entries, preflight.may_download)


def _entries(tasks: Sequence[str]) -> list[str]:
    words = (word.strip() for task in tasks for word in task.split(","))
    return list(dict.fromkeys(os.path.expanduser(word) for word in words if word))  # noqa: PTH111


def _fetch(entries: list[str], may_download: bool) -> None:
    if may_download and sys.stderr.isatty():
        print(f"Preparing {', '.join(entries)} for the harness, and fetching any data that is missing", file=sys.stderr)
    fetch_suite(entries, Path.cwd(), names_only=not may_download)


def _freeze_own_tasks(preflight: Preflight, entries: list[str]) -> None:
    """`work/lm_eval/` mirrors the folders around the working one, so that relative paths lead to the copies."""
    files = files_of_tasks(entries)
    relative = {Path(os.path.normpath(Path.cwd() / file)) for file in files if not file.is_absolute()}
    root = Path(os.path.commonpath([Path.cwd(), *relative]))
    preflight.copies |= {f"lm_eval/{file.relative_to(root)}": file for file in relative}
    if root != Path.cwd():
        preflight.inputs[_FOLDER_INPUT] = str(Path.cwd().relative_to(root))
    if digest := _digest_of_unfrozen(files):
        preflight.inputs[_FILES_INPUT] = digest


def _digest_of_unfrozen(files: set[Path]) -> str | None:
    """Files that are named by absolute paths are read where they lie."""
    digests = [file_digest(file) for file in sorted(files) if file.is_absolute()]
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16] if digests else None


def run_lm_eval(job: Job, model: "Model", tasks: Sequence[str]) -> None:
    """On every rank, each with the whole model. After a stop, it goes on with the tasks that have not ended."""
    from retorta_ml.distributed import ranks

    if not (entries := _entries(tasks)):
        return
    (folder := job.path / "work/lm_eval" / job.inputs.get(_FOLDER_INPUT, "")).mkdir(parents=True, exist_ok=True)
    with contextlib.chdir(folder), offline(), without_bars(job):
        with ranks.in_order(min(ranks.own(), 1), 2):  # the others find rank 0's tables in the cache
            suite = _load(job, entries)
        left = ranks.from_first(lambda: [name for name in suite.tasks if not _result_file(job, name).exists()])
        own = ranks.balance([len(suite.tasks[name].eval_docs) for name in left], ranks.count())[ranks.own()]
        if own:
            with contextlib.suppress(Stopped):
                _run_tasks(job, model, suite, [left[index] for index in sorted(own)])
    ranks.wait_for_all()
    undone = ranks.from_first(lambda: [name for name in left if not _result_file(job, name).exists()])
    if undone:
        if len(undone) < len(left):
            job.event("checkpoint", f"{len(undone)} of the harness's {len(suite.tasks)} tasks are left", step=None)
        raise Stopped
    if job.rank == 0:
        _report(job, suite, {name: json.loads(_result_file(job, name).read_bytes()) for name in suite.tasks})


def _load(job: Job, entries: list[str]) -> Suite:
    try:
        if _digest_of_unfrozen(files_of_tasks(entries)) != job.inputs.get(_FILES_INPUT):
            raise JobError("The files of job.lm_eval changed after submission: repeat the command to start anew.")
        return load_suite(entries)
    except RequestError as error:
        raise JobError(str(error)) from None


def _run_tasks(job: Job, model: "Model", suite: Suite, names: list[str]) -> None:
    config, network = job.config, model.network
    # `auto` tries sizes until one fits, and too large a one in the host's memory gets the job killed.
    batch_size = config.train.micro_batch or (1 if job.device == "cpu" else "auto")
    with network.unpacked(), _stopping_on_request(job, model):
        wrapped = wrap_model(model, batch_size)
        for done, name in enumerate(names):
            job.progress(done, len(names))
            result = run_task(
                wrapped, name, suite.tasks[name], seed=config.seed, limit=_DEBUG_ROWS if config.debug else None
            )
            with whole_file(_result_file(job, name)) as file:
                file.write(encode_json(result))
            job.event("checkpoint", f"the harness has run {name}", step=None)
    job.progress(len(names), len(names))


@contextlib.contextmanager
def _stopping_on_request(job: Job, model: "Model") -> Iterator[None]:
    """The harness has no place to be stopped at but the model's own passes."""
    next_check = 0.0

    def before_pass(*_: object) -> None:
        nonlocal next_check
        if time.monotonic() >= next_check:
            next_check = time.monotonic() + _STOP_CHECK_GAP_S
            if job.stop_requested:
                raise Stopped

    with model.network.module.register_forward_pre_hook(before_pass):
        yield


def _result_file(job: Job, task: str) -> Path:
    return job.path / "state/lm_eval" / f"{quote(task, safe='')}.json"


def _report(job: Job, suite: Suite, results: Mapping[str, Result]) -> None:
    record = {
        "lm_eval_version": importlib.metadata.version("lm-eval"),
        "results": group_figures(suite, results) | {name: result["figures"] for name, result in results.items()},
        "configs": {name: result["config"] for name, result in results.items()},
    }
    with whole_file(job.path / "lm_eval.json") as file:
        file.write(encode_json(record, indent=2))
    figures = headline_figures(suite, results)
    for figure in figures:
        name, interval = f"test_{figure.name}", figure.interval
        job.describe_figure(name, better=figure.better, label=figure.label, is_share=figure.is_share)
        if figure.rows:
            with whole_file(job.path / "scores" / f"{name}.npy") as file:
                write_row_values(file, [figure.name], len(figure.rows), figure.rows)
        bounds = f" ({interval.low:.3f} to {interval.high:.3f})" if interval else ""
        job.log("lm_eval", f"{figure.label} {figure.value:.3f}{bounds}")
    intervals = {figure.name: dataclasses.asdict(figure.interval) for figure in figures if figure.interval}
    store_evaluation(job.path, "lm_eval", {"figures": intervals})
    job.report(**{f"test_{figure.name}": figure.value for figure in figures})
