"""The status of runs: from their folders, and from Slurm only what a folder cannot know."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from launcher import files
from launcher.credentials import hide_secrets
from launcher.runs.folder import Attempt, Progress, RunFolder
from launcher.runs.state import LOST, Record, State, decide, is_alive, last_lines, read_record
from launcher.slurm.tools import UNREACHABLE, Queue, query_queue

_LOG_TAIL_BYTES = 8192
_POINTS_TO_LOG = re.compile("its log shows")


@dataclasses.dataclass(frozen=True)
class Status:
    name: str
    path: str
    state: State
    slurm_job_id: str | None
    step: int | None
    total_steps: int | None
    loss: float | None
    seconds_left: float | None
    cause: str | None
    """Why it stopped, or why it is pending."""
    expected_start: str | None
    """Slurm's estimate, in the cluster's time."""
    attempts: list[Attempt]
    metrics: dict[str, Any]
    last_lines: list[str] = dataclasses.field(default_factory=list)
    """What a program printed before it failed, where `cause` cannot tell why."""

    @property
    def is_live(self) -> bool:
        return self.state in ("pending", "running")

    @property
    def has_stopped(self) -> bool:
        """Short of its end, so that it can be resumed."""
        return self.state in ("failed", "cancelled")


def read_status(run: RunFolder) -> Status:
    return read_statuses([run])[0]


def read_statuses(runs: Sequence[RunFolder]) -> list[Status]:
    """With at most one `squeue` and one `sacct`, however many they are."""
    records: dict[RunFolder, Record] = {}
    for run in runs:
        _read_with_parents(run, records)
    # Stopped runs too, since `sbatch job.sbatch` leaves no trace in a folder until the job starts.
    asked = [run for run, record in records.items() if _may_have_job(run, record)]
    unsettled = [job_id for run in asked if not records[run].is_settled and (job_id := records[run].slurm_job_id)]
    queue = query_queue({run.owner() for run in asked}, unsettled) if asked else Queue()
    statuses: dict[RunFolder, Status] = {}
    for run, record in records.items():
        status = _status(run, record, queue)
        parents = [statuses[parent] for parent in _parents(record) if parent in statuses]
        statuses[run] = _behind_parents(status, record, parents)
    return [statuses[run] for run in runs]


def _may_have_job(run: RunFolder, record: Record) -> bool:
    if record.attempt and record.attempt.outcome == "completed":
        return False
    return bool(record.slurm_job_id or record.is_being_queued) or (not record.waiter and run.script_file.exists())


def _parents(record: Record) -> list[RunFolder]:
    """They matter only to a run that has not started."""
    return [] if record.attempt else [RunFolder(Path(path)) for path in record.submission.parents]


def _read_with_parents(run: RunFolder, records: dict[RunFolder, Record], children: tuple[RunFolder, ...] = ()) -> None:
    """Parents come first."""
    if run in records or run in children:
        return
    record = read_record(run)
    for parent in filter(RunFolder.exists, _parents(record)):
        _read_with_parents(parent, records, (*children, run))
    records[run] = record


def _status(run: RunFolder, record: Record, queue: Queue) -> Status:
    alive = is_alive(run, record.attempt) if record.attempt else _is_awaited(record, queue)
    # Read again: a run that ended a moment ago has since written how.
    latest = record if record.is_settled else read_record(run)
    alive |= latest.attempt != record.attempt or latest.waiter != record.waiter
    latest = latest.with_job_found(queue)
    is_explained = latest.is_settled and not _POINTS_TO_LOG.search(latest.attempts[-1].cause or "")
    log = "" if is_explained else hide_secrets(_log_tail(run, latest))
    job_id = latest.slurm_job_id
    job = queue.jobs.get(job_id or "", UNREACHABLE)
    state, cause = decide(latest, job, alive, log)
    progress = run.progress()
    attempts = _with_inferred_ends(latest, state, cause, progress)
    if state in ("failed", "cancelled") and (by_hand := queue.live_jobs_of(run.script_file) - {job_id}):
        job_id = min(by_hand)
        state, cause, job = "pending", None, queue.jobs[job_id]
    return Status(
        name=run.name,
        path=str(run.path),
        state=state,
        slurm_job_id=job_id,
        step=progress.step if progress else None,
        total_steps=progress.total_steps if progress else None,
        loss=progress.loss if progress else None,
        seconds_left=progress.seconds_left if progress and state == "running" else None,
        cause=hide_secrets(cause),
        expected_start=job.expected_start if state == "pending" else None,
        attempts=attempts,
        metrics=run.metrics(),
        last_lines=last_lines(log) if state == "failed" and _POINTS_TO_LOG.search(cause or "") else [],
    )


def _is_awaited(record: Record, queue: Queue) -> bool:
    """Whether a command still means to start it. While Slurm is silent, sbatch may have done so."""
    if not record.waiter or record.submission.cancelled:
        return False
    return record.waiter.is_alive() or (record.is_being_queued and not queue.has_answered)


def _log_tail(run: RunFolder, record: Record) -> str:
    try:
        return files.read_tail(run.log_file, _LOG_TAIL_BYTES, min(max(record.submission.log_offset, 0), run.log_size()))
    except PermissionError:  # a colleague's, which holds a secret
        return ""


def _behind_parents(status: Status, record: Record, parents: list[Status]) -> Status:
    """Slurm cancels the child of a failed job without saying why, and may then forget it."""
    if status.state == "pending" and (live := [parent.name for parent in parents if parent.is_live]):
        return dataclasses.replace(status, cause=f"It waits for {', '.join(live)}.")
    if status.is_live or status.state == "completed" or record.submission.cancelled:
        return status
    for parent in parents:
        # A parent that was resumed since is live again, but its child is not.
        stops = [attempt.cause for attempt in parent.attempts if attempt.outcome in ("failed", "cancelled")]
        if parent.has_stopped or (parent.is_live and stops):
            why = stops[-1] if parent.is_live else parent.cause
            return dataclasses.replace(
                status, state="cancelled", cause=f"It waited for {parent.name}, which stopped: {why}"
            )
    return status


def _with_inferred_ends(record: Record, state: State, cause: str | None, progress: Progress | None) -> list[Attempt]:
    """The attempts with what they could not write themselves: an end by force, and the steps that were lost."""
    attempts = [dataclasses.replace(attempt, cause=hide_secrets(attempt.cause)) for attempt in record.attempts]
    if attempts and (last := attempts[-1]).outcome is None:
        if state != "running" and state != "completed":
            last.cause = cause if record.attempt and state != "pending" else LOST
        if progress and progress.attempt == last.number:
            last.first_step, last.last_step = progress.first_step, progress.step
    for index, attempt in enumerate(attempts):
        if attempt.last_step is not None and attempt.outcome not in (None, "completed"):
            later_starts = (later.first_step for later in attempts[index + 1 :] if later.first_step is not None)
            attempt.steps_lost = max(attempt.last_step - next(later_starts, attempt.saved_step or 0), 0)
    return attempts


def read_existing(runs: list[RunFolder]) -> dict[RunFolder, Status]:
    existing = [run for run in dict.fromkeys(runs) if run.exists()]
    return dict(zip(existing, read_statuses(existing), strict=True)) if existing else {}


def needs_start(status: Status | None) -> bool:
    return status is None or status.has_stopped
