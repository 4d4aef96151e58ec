"""`retorta cancel`: stop runs, leaving their folders ready to be continued."""

import argparse
import contextlib
import dataclasses
import os
import signal
import socket

from launcher.backends import slurm
from launcher.commands.selection import add_run_arguments, select_runs
from launcher.errors import RequestError
from launcher.runs.folder import RunFolder
from launcher.runs.status import Status, read_statuses


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser, "runs to stop")


def main(args: argparse.Namespace) -> int:
    runs, were_named = select_runs(args.runs)
    if not were_named:
        raise RequestError("Name the run to cancel: `retorta status` lists them.")
    for run, status in zip(runs, read_statuses(runs), strict=True):
        if not status.is_live:
            print(f"{run.name} is not running: it is {status.state}.")
        elif status.slurm_job_id:
            _cancel_on_slurm(run, status.slurm_job_id)
            print(f"Cancelled {run.name} (Slurm job {status.slurm_job_id}).")
        else:
            _cancel_here(status)
            print(f"Asked {run.name} to save and stop.")
    return 0


def _cancel_on_slurm(run: RunFolder, job_id: str) -> None:
    if (answer := slurm.call("scancel", job_id)).returncode:
        raise RequestError(f"Slurm did not cancel job {job_id} ({answer.stderr.strip()}): try on the login node.")
    # Without accounting, Slurm forgets an ended job within minutes.
    before = sum(attempt.slurm_job_id != job_id for attempt in run.attempts())
    run.save_submission(
        dataclasses.replace(run.submission(), slurm_job_id=job_id, attempts_before=before, cancelled=True)
    )


def _cancel_here(status: Status) -> None:
    attempt = status.attempts[-1]
    if attempt.node != socket.gethostname():
        raise RequestError(f"{status.name} runs on {attempt.node}: cancel it from there.")
    with contextlib.suppress(ProcessLookupError):
        os.kill(attempt.pid, signal.SIGTERM)
