"""A run's state, and why it ended: from its folder's record, its log, and Slurm's word or its process."""

import dataclasses
import re
import socket
import time
from pathlib import Path
from typing import Literal

import psutil

from launcher import shared_disk
from launcher.runs.folder import Attempt, Fault, RunFolder, Submission
from launcher.runs.records import as_record
from launcher.slurm.reasons import explain_reason
from launcher.slurm.tools import UNREACHABLE, JobState, Queue

State = Literal["pending", "running", "completed", "failed", "cancelled"]
LOST = "It was killed, or its node went down."

_SLURM_CAUSES = {
    "TIMEOUT": "The time limit was reached: ask for more with time=.",
    "OUT_OF_MEMORY": "The job ran out of memory: ask for more with mem=.",
    "NODE_FAIL": "The node failed.",
    "PREEMPTED": "The job was preempted.",
}
HEARTBEAT_S = 30
_LONGEST_SBATCH_S = 120
_LAST_LINES, _LONGEST_LINE = 8, 300
_OUR_LINE = re.compile(r"\d\d-\d\d \d\d:\d\d:\d\d  |(srun|slurmstepd\S*): ")
_ATTEMPT_LINE = re.compile(r"^\d\d-\d\d \d\d:\d\d:\d\d  attempt ", re.MULTILINE)
OUT_OF_MEMORY = re.compile(r"exceeded memory limit \(\d|Detected \d+ oom[-_]kill event|\d: Out Of Memory")
_SLURM_NOTICE = re.compile(r"\*\*\* JOB .* CANCELLED AT \S+(?: DUE TO ([A-Z ]+?)(?:,.*)?| DUE to .*)? \*\*\*")


@dataclasses.dataclass(frozen=True)
class Ending:
    fault: Fault | None
    cause: str | None = None
    nodes: tuple[str, ...] = ()
    """Those at fault."""


HOST_MEMORY = Ending("host_memory", "The job ran out of host memory.")
PREEMPTED = Ending("preemption", "The job was preempted.")
TIME_LIMIT = Ending("time_limit", "The time limit was reached.")
_CANCELLED = Ending("cancel", "The job was cancelled.")
_NOTICES = {
    "TIME LIMIT": TIME_LIMIT,
    "PREEMPTION": PREEMPTED,
    "NODE FAILURE": Ending("slurm", "A node failed."),
    "JOB REQUEUE": Ending("slurm", "The job was requeued from outside."),
}


@dataclasses.dataclass(frozen=True)
class Waiter:
    """A submission's `waiter`."""

    node: str
    pid: int
    started: float
    script: str | None = None
    task: int | None = None
    earlier: list[str] = dataclasses.field(default_factory=list)

    def find_job(self, queue: Queue) -> str | None:
        """The job that sbatch made, though its id was never recorded."""
        jobs = sorted(queue.jobs_of(Path(self.script or "")), key=lambda job: (len(job), job))
        made = (job for job in jobs if job.partition("_")[0] not in self.earlier)
        return next((job for job in made if self.task is None or job.endswith(f"_{self.task}")), None)

    def is_alive(self) -> bool:
        """One on another machine is believed, but not for longer than sbatch can take."""
        if self.node == socket.gethostname():
            return is_running(self.pid, self.started)
        return not self.script or time.time() - self.started < _LONGEST_SBATCH_S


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
        return (self.attempt.successor or self.attempt.slurm_job_id) if self.attempt else self.submission.slurm_job_id

    @property
    def waiter(self) -> Waiter | None:
        return None if self.attempt else as_record(Waiter, self.submission.waiter)

    @property
    def is_being_queued(self) -> bool:
        """sbatch was called, or was about to be, and its answer is not recorded."""
        return bool(self.waiter and self.waiter.script)

    def with_job_found(self, queue: Queue) -> "Record":
        if not (self.waiter and self.waiter.script and (job_id := self.waiter.find_job(queue))):
            return self
        return Record(dataclasses.replace(self.submission, slurm_job_id=job_id, waiter=None), self.attempts)

    @property
    def was_cancelled(self) -> bool:
        is_local = self.slurm_job_id is None
        return self.submission.cancelled and not is_local and self.submission.slurm_job_id == self.slurm_job_id

    @property
    def is_settled(self) -> bool:
        return self.attempt is not None and self.attempt.outcome in ("completed", "failed", "cancelled")


def read_record(run: RunFolder) -> Record:
    return Record(run.submission(), run.attempts())


def decide(record: Record, job: JobState, alive: bool, log: str) -> tuple[State, str | None]:
    """`job` is Slurm's word on the run's job; `alive` tells if a local run's process is still there."""
    attempt = record.attempt
    if attempt and (attempt.outcome == "completed" or attempt.outcome == "failed"):
        return attempt.outcome, attempt.cause
    if attempt and attempt.outcome == "cancelled":
        return "cancelled", attempt.cause
    if record.slurm_job_id is None:
        return _decide_local(record, alive, log)
    is_open = attempt is not None and attempt.is_open
    if job.is_running or (job is UNREACHABLE and is_open and not record.was_cancelled):
        return "running", None
    if record.was_cancelled or job.state == "CANCELLED":
        return "cancelled", "The job was cancelled."
    if job.is_waiting or job is UNREACHABLE:
        return "pending", explain_reason(job.reason) if job.reason else None
    if job.state == "COMPLETED" and is_open:
        return "completed", None  # its end could not be written
    known = _SLURM_CAUSES.get(job.state) or (attempt and attempt.cause) or cause_in_log(log)
    return "failed", known or f"The job ended ({job.state}) with no word: do the nodes see runs_dir, and has it room?"


def _decide_local(record: Record, alive: bool, log: str) -> tuple[State, str | None]:
    if record.attempt:
        return ("running", None) if alive else ("failed", "Its process was killed, or the machine restarted.")
    if record.is_being_queued:
        if alive:
            return "pending", "It is being handed to Slurm, whose answer is not known yet."
        return "failed", cause_in_log(log) or "Its submission was interrupted, and Slurm has no job for it."
    if alive:
        return "pending", "It waits for its turn."
    if record.submission.waiter:
        return "cancelled", "It was stopped before its turn."
    return "failed", cause_in_log(log) or "The run was created but never started."


def has_heartbeat(run: RunFolder, attempt: Attempt) -> bool:
    return time.time() - shared_disk.stat(run.attempt_file(attempt)).st_mtime < 10 * HEARTBEAT_S


def is_alive(run: RunFolder, attempt: Attempt) -> bool:
    """Whether a local attempt's supervisor runs. One on another machine is known by its heartbeat."""
    if not attempt.is_open or attempt.slurm_job_id is not None:
        return False
    if attempt.node != socket.gethostname():
        return has_heartbeat(run, attempt)
    return is_running(attempt.pid, attempt.started)


def is_running(pid: int, started_by: float) -> bool:
    try:
        process = psutil.Process(pid)
        # A process that began later has merely inherited the pid.
        return pid > 0 and process.create_time() <= started_by + 2 and process.status() != psutil.STATUS_ZOMBIE
    except (psutil.Error, ValueError, OverflowError):
        return False


def notice_in(log: str) -> Ending | None:
    notices = _SLURM_NOTICE.findall(log)
    return _NOTICES.get(notices[-1], _CANCELLED) if notices else None


def cause_in_log(log: str) -> str | None:
    """For a job that ended with no supervisor to say why."""
    if said := re.findall(r"^retorta: (.+)$", log, re.MULTILINE):
        return str(said[-1])
    if ending := HOST_MEMORY if OUT_OF_MEMORY.search(log) else notice_in(log):
        return ending.cause
    last_line = log.strip().rpartition("\n")[2]
    return f"Its log ends with: {last_line}" if last_line else None


def last_lines(log: str) -> list[str]:
    """Of what the job itself printed in its latest attempt."""
    own = _ATTEMPT_LINE.split(log)[-1].split("\n")[1:]
    shown = (line.rstrip().rpartition("\r")[2] for line in own if not _OUR_LINE.match(line))
    return [line[:_LONGEST_LINE] for line in shown if line.strip()][-_LAST_LINES:]
