"""Running on this machine, in the foreground: one run after another, each once its parents have completed."""

import contextlib
import dataclasses
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from launcher.errors import JobError, RequestError
from launcher.runs.folder import RunFolder, Submission
from launcher.runs.follow import follow, watch
from launcher.runtime.rank_processes import frozen_command, frozen_environment


def run_here(reserved: dict[RunFolder, Submission]) -> None:
    """A run that fails or is cancelled leaves the others to run; Ctrl-C stops them all."""
    unstarted = dict(reserved)
    try:
        for number, (run, submission) in enumerate(reserved.items(), 1):
            if not _await_parents(run, submission):
                continue
            del unstarted[run]
            if len(reserved) > 1:
                print(f"--- {run.name} ({number} of {len(reserved)})", flush=True)
            birth = run.birth()
            was_interrupted = _debug(run) if run.config().debug else _run_frozen(run, birth)
            if run.was_deleted(birth):
                raise RequestError(f"{run.name} was deleted while it ran: submit it again, if it is still wanted.")
            if len(run.attempts()) == submission.attempts_before:  # it could not start, and its log says why
                _amend(run, submission, waiter=None)
            if was_interrupted:
                return
    finally:
        for run, submission in unstarted.items():
            _amend(run, submission, cancelled=True)


def _amend(run: RunFolder, submission: Submission, **changes: Any) -> None:
    """Unless another command has cancelled it, or submitted it anew."""
    if run.submission() == submission:
        run.save_submission(dataclasses.replace(submission, **changes))


def _await_parents(run: RunFolder, submission: Submission) -> bool:
    """False if one stops, or if the run is cancelled meanwhile."""
    if submission.parents and run.submission() == submission:
        print(f"Waiting for {submission.describe_parents()}.", flush=True)
        for statuses in watch([RunFolder(Path(parent)) for parent in submission.parents]):
            if any(status.has_stopped for status in statuses):
                _amend(run, submission, waiter=None)  # its status names the parent
            if run.submission() != submission:
                break
    return run.submission() == submission


def _run_frozen(run: RunFolder, birth: str) -> bool:
    """Start the supervisor that Slurm would start, and show its log until it ends. True if a signal came."""
    start = run.log_size()
    with run.log_file.open("ab") as log:
        process = subprocess.Popen(
            frozen_command("supervisor", run, birth),
            cwd=run.code_dir,
            env=frozen_environment(os.environ),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
    received: list[int] = []

    def pass_on(number: int, _frame: object) -> None:
        received.append(number)
        is_impatient = received.count(signal.SIGINT) > 1
        process.send_signal(signal.SIGQUIT if is_impatient else number)
        if number == signal.SIGINT and not is_impatient:
            print("\nSaving before the run stops. Ctrl-C again stops it at once.", file=sys.stderr)

    previous = {number: signal.signal(number, pass_on) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        follow(run, lambda: process.poll() is not None, start)
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    return bool(received)


def _debug(run: RunFolder) -> bool:
    """True after Ctrl-C."""
    with contextlib.suppress(JobError, RequestError):  # the status tells of these; others are for pdb
        run_in_process(run)
    return any(attempt.outcome == "cancelled" for attempt in run.attempts())


def run_in_process(run: RunFolder) -> None:
    """With no frozen copy and no child process, so that breakpoints work and exceptions propagate."""
    from launcher.runtime import supervisor, worker  # slow to import, with the GPU check

    with supervisor.attempt_in_process(run):
        worker.execute(run)
