"""The status of runs: from their folders, and from Slurm only what a folder cannot know."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from launcher import files
from launcher.runs.folder import Attempt, RunFolder
from launcher.runs.state import LOST, Record, State, decide, has_waiter, is_alive, read_record
from launcher.slurm.tools import UNREACHABLE, Queue, query_queue

_LOG_TAIL_BYTES = 8192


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
    asked = [
        run for run, r in records.items() if r.slurm_job_id and not (r.attempt and r.attempt.outcome == "completed")
    ]
    unsettled = [str(records[run].slurm_job_id) for run in asked if not records[run].is_settled]
    queue = query_queue({run.path.stat().st_uid for run in asked}, unsettled) if asked else Queue()
    statuses: dict[RunFolder, Status] = {}
    for run, record in records.items():
        status = _status(run, record, queue)
        parents = [statuses[parent] for parent in _parents(record) if parent in statuses]
        statuses[run] = _behind_parents(status, record, parents)
    return [statuses[run] for run in runs]


def _parents(record: Record) -> list[RunFolder]:
    """They matter only to a run that has not started."""
    return [] if record.attempt else [RunFolder(Path(path)) for path in record.submission.parents]


def _read_with_parents(run: RunFolder, records: dict[RunFolder, Record], children: tuple[RunFolder, ...] = ()) -> None:
    """Parents come first."""
    if run in records or run in children:
        return
    run.manifest()  # refuses a newer format
    record = read_record(run)
    for parent in filter(RunFolder.exists, _parents(record)):
        _read_with_parents(parent, records, (*children, run))
    records[run] = record


def _status(run: RunFolder, record: Record, queue: Queue) -> Status:
    alive = is_alive(run, record.attempt) if record.attempt else has_waiter(record.submission)
    # Read again: a run that ended a moment ago has since written how.
    latest = record if record.is_settled else read_record(run)
    log = "" if latest.is_settled else files.read_tail(run.log_file, _LOG_TAIL_BYTES, latest.submission.log_offset)
    job_id = latest.slurm_job_id
    job = queue.jobs.get(job_id or "", UNREACHABLE)
    state, cause = decide(latest, job, alive or latest.attempt != record.attempt, log)
    progress = files.read_json(run.progress_file) or {}
    attempts = _with_inferred_ends(latest, state, cause, progress)
    if state in ("failed", "cancelled") and (by_hand := queue.live_by_script.get(run.script_file, set()) - {job_id}):
        job_id = min(by_hand)
        state, cause, job = "pending", None, queue.jobs[job_id]
    return Status(
        name=run.name,
        path=str(run.path),
        state=state,
        slurm_job_id=job_id,
        step=progress.get("step"),
        total_steps=progress.get("total_steps"),
        loss=progress.get("loss"),
        seconds_left=progress.get("seconds_left") if state == "running" else None,
        cause=cause,
        expected_start=job.expected_start if state == "pending" else None,
        attempts=attempts,
        metrics=run.metrics(),
    )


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


def _with_inferred_ends(record: Record, state: State, cause: str | None, progress: dict[str, Any]) -> list[Attempt]:
    """The attempts with what they could not write themselves: an end by force, and the steps that were lost."""
    attempts = [dataclasses.replace(attempt) for attempt in record.attempts]
    if attempts and (last := attempts[-1]).outcome is None:
        if state != "running" and state != "completed":
            last.cause = cause if record.attempt and state != "pending" else LOST
        if progress.get("attempt") == last.number:
            last.first_step, last.last_step = progress["first_step"], progress["step"]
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
