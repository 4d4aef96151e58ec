"""Whether the process behind a local run is still there."""

import socket
import time

import psutil

from launcher.runs.folder import Attempt, RunFolder, Submission

HEARTBEAT_S = 30


def has_heartbeat(run: RunFolder, attempt: Attempt) -> bool:
    return time.time() - run.attempt_file(attempt).stat().st_mtime < 10 * HEARTBEAT_S


def is_alive(run: RunFolder, attempt: Attempt) -> bool:
    """Whether a local attempt's supervisor runs. One on another machine is known by its heartbeat."""
    if not attempt.is_open or attempt.slurm_job_id is not None:
        return False
    if attempt.node != socket.gethostname():
        return has_heartbeat(run, attempt)
    return _is_running(attempt.pid, attempt.started)


def has_waiter(submission: Submission) -> bool:
    """Whether a command still means to start this run. One on another machine is believed."""
    waiter = submission.waiter
    if not waiter or submission.cancelled:
        return False
    return waiter["node"] != socket.gethostname() or _is_running(waiter["pid"], waiter["started"])


def _is_running(pid: int, started_by: float) -> bool:
    try:
        process = psutil.Process(pid)
        # A process that began later has merely inherited the pid.
        return process.create_time() <= started_by + 2 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
