"""`retorta cancel`: stop runs, leaving their folders ready to be continued."""

import argparse
import contextlib
import dataclasses
import os
import signal
import socket
from pathlib import Path

from launcher.commands.arguments import add_run_arguments, select_runs
from launcher.commands.output import print_json
from launcher.errors import RequestError
from launcher.runs.folder import RunFolder
from launcher.runs.state import is_alive, read_record
from launcher.runs.status import Status, read_statuses
from launcher.slurm.tools import call

EXAMPLES = """\
  retorta cancel distill-1a2b3c4d
  retorta cancel my-sweep              every point that waits or runs
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser, "runs or sweeps to stop")
    parser.add_argument("--json", action="store_true", help="print one JSON object a line, for each run")


def main(args: argparse.Namespace) -> int:
    runs, were_named = select_runs(args.runs, with_damaged=True)
    if not were_named:
        raise RequestError("Name the run to cancel: `retorta status` lists them.")
    statuses = read_statuses(runs)
    live = [status for status in statuses if status.is_live]
    _cancel_on_slurm([status for status in live if status.slurm_job_id])
    # Those that wait go first, or one would start as another stops.
    for status in sorted((s for s in live if not s.slurm_job_id), key=lambda status: status.state != "pending"):
        _cancel_here(status)
    for status in statuses:
        if args.json:
            print_json({"name": status.name, "cancelled": status.is_live, "was": status.state})
        elif not status.is_live:
            print(f"{status.name} is not running: it is {status.state}.")
        elif status.slurm_job_id:
            print(f"Cancelled {status.name} (Slurm job {status.slurm_job_id}).")
        else:
            print(
                f"Asked {status.name} to save and stop." if status.state == "running" else f"Cancelled {status.name}."
            )
    return 0


def _cancel_on_slurm(statuses: list[Status]) -> None:
    job_ids = [str(status.slurm_job_id) for status in statuses]
    if job_ids and (answer := call("scancel", *job_ids)).returncode:
        raise RequestError(f"Slurm did not cancel ({answer.stderr.strip()}): try again, on the login node.")
    for status in statuses:  # without accounting, Slurm forgets an ended job within minutes
        run, job_id = RunFolder(Path(status.path)), status.slurm_job_id
        before = sum(attempt.slurm_job_id != job_id for attempt in run.attempts())
        run.save_submission(
            dataclasses.replace(
                run.submission(), slurm_job_id=job_id, attempts_before=before, cancelled=True, waiter=None
            )
        )


def _cancel_here(status: Status) -> None:
    run, attempt = RunFolder(Path(status.path)), status.attempts[-1] if status.state == "running" else None
    if read_record(run).is_being_queued:
        raise RequestError(f"Slurm has not said whether it took {status.name}: try again in a minute.")
    if attempt and attempt.node != socket.gethostname():
        raise RequestError(f"{status.name} runs on {attempt.node}: cancel it from there.")
    with contextlib.suppress(*[OSError] * bool(attempt)):  # the signal does without a disk
        run.save_submission(dataclasses.replace(run.submission(), cancelled=True))
    # Read again: one that waited may have begun before it could see that.
    if (attempt := read_record(run).attempt) and is_alive(run, attempt) and attempt.node == socket.gethostname():
        with contextlib.suppress(ProcessLookupError):
            os.kill(attempt.pid, signal.SIGTERM)
