"""An attempt's record, from the claim that makes it the run's one owner to its end."""

import contextlib
import os
import re
import shutil
import socket
import time
from collections.abc import Sequence
from typing import Any

from launcher import files
from launcher.credentials import hide_secrets
from launcher.node.allocation import node_name
from launcher.runs.folder import Attempt, RunFolder
from launcher.runs.state import LOST, PREEMPTED, has_heartbeat, is_alive, notice_in
from launcher.runtime.log import log
from launcher.runtime.ranks import Report, read_reports
from launcher.runtime.recovery import Decision
from launcher.slurm.tools import query_queue

_RESERVE_BYTES = 256 * 1024
_LOG_TAIL_BYTES = 64 * 1024
_ATTEMPT_LINE = re.compile(r"  attempt +\d+ of ")


def claim(run: RunFolder, job_id: str | None, previous: Attempt | None = None) -> Attempt | None:
    """Become the owner, by being the first to create the next attempt's file. `previous` is this process's."""
    last = next(reversed(run.attempts()), None)
    if last and last.outcome == "completed":
        log("attempt", f"{run.name} has already completed; nothing to do")
        return None
    if last and last != previous and _still_owns(run, last, job_id):
        log("attempt", f"{run.name} is already running on {last.node}; leaving it to that attempt")
        return None
    node = node_name() if job_id else socket.gethostname()
    attempt = Attempt(last.number + 1 if last else 1, node, job_id, os.getpid(), time.time())
    try:
        run.save_attempt(attempt, exclusive=True)
    except FileExistsError:
        log("attempt", f"{run.name} was started twice; leaving it to the other start")
        return None
    if last and last.outcome is None:
        _close_lost(run, last)
    run.stop_file.unlink(missing_ok=True)
    shutil.rmtree(run.ranks_dir(attempt.number), ignore_errors=True)  # of an attempt whose own file was lost
    run.ranks_dir(attempt.number).mkdir()
    with contextlib.suppress(OSError):
        run.reserve_file.write_bytes(os.urandom(_RESERVE_BYTES))  # random, or a file system may compress it away
    run.append_event("attempt_started", attempt=attempt.number, node=node, slurm_job_id=job_id, pid=attempt.pid)
    log("attempt", f"{attempt.number} of {run.name} on {node}" + (f", Slurm job {job_id}" if job_id else ""))
    return attempt


def _still_owns(run: RunFolder, attempt: Attempt, own_job_id: str | None) -> bool:
    if attempt.slurm_job_id is None:
        return is_alive(run, attempt)
    if not attempt.is_open or attempt.slurm_job_id == own_job_id:
        return False
    job = query_queue([run.owner()], [attempt.slurm_job_id]).jobs.get(attempt.slurm_job_id)
    return job.is_running if job else has_heartbeat(run, attempt)


def _close_lost(run: RunFolder, attempt: Attempt) -> None:
    attempt.ended = run.attempt_file(attempt).stat().st_mtime  # its last heartbeat
    attempt.outcome, attempt.fault, attempt.cause = "interrupted", "killed", LOST
    # Slurm may have killed it before it could record a preemption, which must not count as a failure.
    own_log = _ATTEMPT_LINE.split(files.read_tail(run.log_file, _LOG_TAIL_BYTES))[-1]
    if notice_in(own_log) == PREEMPTED:
        attempt.fault, attempt.cause = PREEMPTED.fault, PREEMPTED.cause
    measure_progress(run, attempt)
    _write_end(run, attempt)


def was_cancelled(run: RunFolder, attempt: Attempt) -> bool:
    """By `retorta cancel`, whose signal may have come too early or too late to be heard."""
    submission = run.submission()
    if attempt.slurm_job_id is None and attempt.number != submission.attempts_before + 1:
        return False
    return submission.cancelled and submission.slurm_job_id == attempt.slurm_job_id


def since_started_by_hand(run: RunFolder) -> list[Attempt]:
    """The attempts that recovery answers for. Whoever continues a stopped run gives it a clean slate."""
    attempts = run.attempts()[run.submission().attempts_before :]
    last_stop = max((i for i, a in enumerate(attempts) if a.outcome in ("failed", "cancelled")), default=-1)
    return attempts[last_stop + 1 :]


def measure_progress(run: RunFolder, attempt: Attempt) -> None:
    saves = [event for event in run.events() if event["event"] == "checkpoint"]
    steps = [(event.get("attempt"), step if type(step := event.get("step")) is int else None) for event in saves]
    own = [step for number, step in steps if number == attempt.number]
    earlier = [step or 0 for number, step in steps if number != attempt.number]
    attempt.saved_step = next((step for _, step in reversed(steps) if step is not None), None)
    if (progress := run.progress()) and progress.attempt == attempt.number:
        attempt.first_step = progress.first_step
        attempt.last_step = max(progress.step, *(step or 0 for step in own), 0)
    attempt.advanced = any(step is None or step > max(earlier, default=0) for step in own)


def record_end(run: RunFolder, attempt: Attempt, decision: Decision) -> None:
    run.reserve_file.unlink(missing_ok=True)  # room for the cause, should the disk be full
    attempt.ended, attempt.outcome = time.time(), decision.outcome
    attempt.cause, attempt.remedy, attempt.change = hide_secrets(decision.cause), decision.remedy, decision.change
    _write_end(run, attempt)
    change = f" Next: {attempt.change}." if attempt.change else ""
    log(attempt.outcome, f"{attempt.cause}{change}" if attempt.cause else f"in {attempt.ended - attempt.started:.0f} s")


def _write_end(run: RunFolder, attempt: Attempt) -> None:
    details = {key: getattr(attempt, key) for key in ("outcome", "fault", "cause", "change")}
    usage = _total_usage(read_reports(run, attempt.number))
    with contextlib.suppress(OSError):
        run.append_event("attempt_ended", attempt=attempt.number, **details, **usage)
    run.save_attempt(attempt)


def _total_usage(reports: Sequence[Report]) -> dict[str, Any]:
    by_node = [sum(r.host_peak_bytes for r in reports if r.node == node) for node in {r.node for r in reports}]
    busy = [report.gpu_busy for report in reports if report.gpu_busy is not None]
    return {
        "host_peak_bytes": max(by_node, default=None),
        "cpu_seconds": round(sum(report.cpu_seconds for report in reports), 1) if reports else None,
        "gpu_peak_bytes": max(filter(None, (report.gpu_peak_bytes for report in reports)), default=None),
        "gpu_busy": round(sum(busy) / len(busy), 3) if busy else None,
    }
