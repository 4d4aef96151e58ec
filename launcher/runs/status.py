"""The state of a run: from its folder, and from Slurm only when the folder cannot know."""

import dataclasses
import socket
import time
from collections.abc import Sequence
from typing import Any, Literal

import psutil

from launcher import files
from launcher.backends import slurm
from launcher.runs.folder import Attempt, RunFolder, Submission
from launcher.runtime.diagnosis import cause_in_log

State = Literal["pending", "running", "completed", "failed", "cancelled"]
HEARTBEAT_S = 30
_LOG_TAIL_BYTES = 8192
_SLURM_CAUSES = {
    "TIMEOUT": "The time limit was reached: ask for more with time=.",
    "OUT_OF_MEMORY": "The job ran out of memory: ask for more with mem=.",
    "NODE_FAIL": "The node failed.",
    "PREEMPTED": "The job was preempted.",
}


@dataclasses.dataclass(frozen=True)
class Status:
    name: str
    path: str
    state: State
    slurm_job_id: str | None
    step: int | None
    total_steps: int | None
    cause: str | None
    attempts: list[Attempt]
    metrics: dict[str, Any]

    @property
    def is_live(self) -> bool:
        return self.state in ("pending", "running")


@dataclasses.dataclass(frozen=True)
class Record:
    """What a folder says of its latest submission."""

    submission: Submission
    attempts: list[Attempt]

    @property
    def attempt(self) -> Attempt | None:
        """The newest attempt, unless it belongs to an earlier submission."""
        return self.attempts[-1] if len(self.attempts) > self.submission.attempts_before else None

    @property
    def slurm_job_id(self) -> str | None:
        return (self.attempt or self.submission).slurm_job_id

    @property
    def was_cancelled(self) -> bool:
        is_local = self.slurm_job_id is None
        return self.submission.cancelled and not is_local and self.submission.slurm_job_id == self.slurm_job_id

    @property
    def is_settled(self) -> bool:
        return self.attempt is not None and self.attempt.outcome in ("completed", "failed", "cancelled")


def read_record(run: RunFolder) -> Record:
    return Record(run.submission(), run.attempts())


def read_status(run: RunFolder) -> Status:
    return read_statuses([run])[0]


def read_statuses(runs: Sequence[RunFolder]) -> list[Status]:
    records = [read_record(run) for run in runs]
    jobs = slurm.query_jobs([r.slurm_job_id for r in records if r.slurm_job_id and not r.is_settled])
    statuses = []
    for run, record in zip(runs, records, strict=True):
        run.manifest()  # refuses a newer format
        alive = record.attempt is not None and is_alive(run, record.attempt)
        # Read again: a run that ended a moment ago has since written how.
        latest = record if record.is_settled else read_record(run)
        log = files.read_tail(run.log_file, _LOG_TAIL_BYTES, latest.submission.log_offset)
        job = jobs.get(latest.slurm_job_id or "", slurm.UNREACHABLE)
        state, cause = decide(latest, job, alive or latest.attempt != record.attempt, log)
        progress = files.read_json(run.progress_file) or {}
        statuses.append(
            Status(
                name=run.name,
                path=str(run.path),
                state=state,
                slurm_job_id=latest.slurm_job_id,
                step=progress.get("step"),
                total_steps=progress.get("total_steps"),
                cause=cause,
                attempts=_with_lost_causes(latest, state, cause),
                metrics=files.read_json(run.metrics_file) or {},
            )
        )
    return _with_jobs_submitted_by_hand(runs, statuses)


def _with_jobs_submitted_by_hand(runs: Sequence[RunFolder], statuses: list[Status]) -> list[Status]:
    """`sbatch job.sbatch` leaves no trace in a stopped run's folder until the job starts."""
    stopped = [
        i for i, status in enumerate(statuses) if status.slurm_job_id and status.state in ("failed", "cancelled")
    ]
    queued = slurm.query_own_scripts() if stopped else {}
    for index in stopped:
        if new_ids := queued.get(runs[index].script_file, set()) - {statuses[index].slurm_job_id}:
            statuses[index] = dataclasses.replace(
                statuses[index], state="pending", slurm_job_id=min(new_ids), cause=None
            )
    return statuses


def decide(record: Record, job: slurm.JobState, alive: bool, log: str) -> tuple[State, str | None]:
    """`job` is Slurm's word on the run's job; `alive` tells if a local supervisor still runs."""
    attempt = record.attempt
    if attempt and (attempt.outcome == "completed" or attempt.outcome == "failed"):
        return attempt.outcome, attempt.cause
    if attempt and attempt.outcome == "cancelled":
        return "cancelled", attempt.cause
    if record.slurm_job_id is None:
        if attempt is None:
            return "failed", cause_in_log(log) or "The run was created but never started."
        return ("running", None) if alive else ("failed", "Its process was killed, or the machine restarted.")
    is_open = attempt is not None and attempt.outcome is None
    if job.is_running or (job is slurm.UNREACHABLE and is_open and not record.was_cancelled):
        return "running", None
    if record.was_cancelled or job.state == "CANCELLED":
        return "cancelled", "The job was cancelled."
    if job.is_waiting or job is slurm.UNREACHABLE:
        return "pending", f"Slurm holds it for: {job.reason}." if job.reason else None
    if job.state == "COMPLETED" and is_open:
        return "completed", None  # a network file system shows the attempt's end a little late
    known = _SLURM_CAUSES.get(job.state) or (attempt and attempt.cause) or cause_in_log(log)
    return "failed", known or f"The job ended ({job.state}) with no word: is runs_dir shared with the nodes?"


def _with_lost_causes(record: Record, state: State, cause: str | None) -> list[Attempt]:
    """An attempt that was killed could not write its own end."""
    attempts = []
    for attempt in record.attempts:
        if attempt.outcome is None and attempt is not record.attempt:
            attempt = dataclasses.replace(attempt, cause="It was killed, or its node went down.")
        elif attempt.outcome is None and state in ("failed", "cancelled"):
            attempt = dataclasses.replace(attempt, cause=cause)
        attempts.append(attempt)
    return attempts


def has_heartbeat(run: RunFolder, attempt: Attempt) -> bool:
    return time.time() - run.attempt_file(attempt).stat().st_mtime < 10 * HEARTBEAT_S


def is_alive(run: RunFolder, attempt: Attempt) -> bool:
    """Whether a local attempt's supervisor runs. One on another machine is known by its heartbeat."""
    if attempt.outcome is not None or attempt.slurm_job_id is not None:
        return False
    if attempt.node != socket.gethostname():
        return has_heartbeat(run, attempt)
    try:
        process = psutil.Process(attempt.pid)
        # A process that began after the attempt has merely inherited its pid.
        return process.create_time() <= attempt.started + 2 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
