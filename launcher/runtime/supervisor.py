"""The supervisor: it claims a run, starts its worker, and records how that ended.

    python -m launcher.runtime.supervisor RUN_FOLDER

It stays small and free of torch, so that it outlives whatever kills the worker.
"""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from launcher import files
from launcher.backends import slurm
from launcher.runs.folder import Attempt, Outcome, RunFolder
from launcher.runs.status import HEARTBEAT_S, has_heartbeat, is_alive
from launcher.runtime.diagnosis import Evidence, diagnose
from launcher.runtime.log import log, start_log
from launcher.runtime.processes import frozen_command, frozen_environment

_EVIDENCE_BYTES = 65536
_END_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


def supervise(run: RunFolder) -> int:
    """The exit status: 0 unless the run failed or stopped, so that Slurm never shows a failure as COMPLETED."""
    on_slurm = run.config().cluster.scheduler == "slurm"
    job_id = os.environ.get("SLURM_JOB_ID") if on_slurm else None
    if on_slurm and not slurm.on_compute_node():
        print("retorta: This script would train on the login node: give it to sbatch.", file=sys.stderr)
        return 2
    attempt = _claim(run, job_id)
    if attempt is None:
        return 0
    outcome, cause = diagnose(_run_worker(run, attempt))
    _record_end(run, attempt, outcome, cause)
    if outcome == "requeued" and job_id:
        for number in _END_SIGNALS:
            signal.signal(number, signal.SIG_IGN)  # inherited, so the requeue's SIGTERM spares scontrol
        if (answer := slurm.call("scontrol", "requeue", job_id)).returncode:
            cause = f"The time limit was near and Slurm would not requeue the job ({answer.stderr.strip()})."
            _record_end(run, attempt, "failed", cause)
    return 0 if outcome == "completed" else 1


@contextmanager
def attempt_in_process(run: RunFolder) -> Iterator[None]:
    """Keep the records of an attempt whose job runs in this very process."""
    start_log(also_to=run.log_file)
    attempt = _claim(run, None)
    assert attempt, "a debug run has a new folder"
    try:
        yield
    except KeyboardInterrupt:
        _record_end(run, attempt, "cancelled", "It was asked to stop.")
    except Exception as error:
        _record_end(run, attempt, "failed", _last_error(run, attempt) or repr(error))
        raise
    else:
        _record_end(run, attempt, "completed", None)


def _claim(run: RunFolder, job_id: str | None) -> Attempt | None:
    """Become the run's one owner, by being the first to create the next attempt's file."""
    earlier = run.attempts()
    if earlier and earlier[-1].outcome == "completed":
        log("attempt", f"{run.name} has already completed; nothing to do")
        return None
    if earlier and _still_owns(run, earlier[-1], job_id):
        log("attempt", f"{run.name} is already running on {earlier[-1].node}; leaving it to that attempt")
        return None
    node = os.environ.get("SLURMD_NODENAME", "") if job_id else socket.gethostname()
    attempt = Attempt(len(earlier) + 1, node, job_id, os.getpid(), time.time())
    try:
        run.save_attempt(attempt, exclusive=True)
    except FileExistsError:
        log("attempt", f"{run.name} was started twice; leaving it to the other start")
        return None
    run.stop_file.unlink(missing_ok=True)
    run.append_event("attempt_started", attempt=attempt.number, node=node, slurm_job_id=job_id)
    log("attempt", f"{attempt.number} of {run.name} on {node}" + (f", Slurm job {job_id}" if job_id else ""))
    return attempt


def _still_owns(run: RunFolder, attempt: Attempt, own_job_id: str | None) -> bool:
    if attempt.slurm_job_id is None:
        return is_alive(run, attempt)
    if attempt.outcome is not None or attempt.slurm_job_id == own_job_id:
        return False
    job = slurm.query_jobs([attempt.slurm_job_id]).get(attempt.slurm_job_id)
    return job.is_running if job else has_heartbeat(run, attempt)


def _run_worker(run: RunFolder, attempt: Attempt) -> Evidence:
    received: set[int] = set()
    worker: subprocess.Popen[bytes] | None = None

    def request_stop(number: int, _frame: object) -> None:
        received.add(number)
        run.stop_file.touch()  # a file, since NCCL and data loaders have their own uses for signals
        if number == signal.SIGQUIT and worker:
            worker.kill()

    for number in (*_END_SIGNALS, signal.SIGUSR1):
        if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # respect nohup
            signal.signal(number, request_stop)

    command, log_start = frozen_command("worker", run), run.log_size()
    if attempt.slurm_job_id:
        # In a step of its own, a worker that Slurm kills for its memory does not take the supervisor along.
        cpus = os.environ.get("SLURM_CPUS_PER_TASK", "1")  # srun does not inherit it in 22.05 and 23.02
        command = ["srun", "--nodes=1", "--ntasks=1", f"--cpus-per-task={cpus}", "--export=ALL", *command]
    # The worker leaves when this pipe closes, so a killed supervisor leaves no orphan writing to the run.
    worker = subprocess.Popen(command, cwd=run.code_dir, env=frozen_environment(os.environ), stdin=subprocess.PIPE)
    while worker.poll() is None:
        with suppress(subprocess.TimeoutExpired):
            worker.wait(HEARTBEAT_S)
        with suppress(OSError):
            run.attempt_file(attempt).touch()
    events = run.events(_EVIDENCE_BYTES)
    return Evidence(
        exit_code=worker.returncode,
        on_slurm=attempt.slurm_job_id is not None,
        terminated=bool(received - {signal.SIGUSR1}),
        warned_of_time=signal.SIGUSR1 in received and attempt.slurm_job_id is not None,
        saved_progress=any(e["event"] == "checkpoint" and e.get("attempt") == attempt.number for e in events),
        error=_last_error(run, attempt),
        log=files.read_tail(run.log_file, _EVIDENCE_BYTES, log_start),
    )


def _last_error(run: RunFolder, attempt: Attempt) -> str | None:
    events = reversed(run.events(_EVIDENCE_BYTES))
    return next((e["cause"] for e in events if e["event"] == "error" and e["attempt"] == attempt.number), None)


def _record_end(run: RunFolder, attempt: Attempt, outcome: Outcome, cause: str | None) -> None:
    attempt.ended, attempt.outcome, attempt.cause = time.time(), outcome, cause
    log(outcome, cause or f"in {attempt.ended - attempt.started:.0f} s")
    run.append_event("attempt_ended", attempt=attempt.number, outcome=outcome, cause=cause)
    run.save_attempt(attempt)


if __name__ == "__main__":
    start_log()
    sys.exit(supervise(RunFolder(Path(sys.argv[1]).resolve())))
