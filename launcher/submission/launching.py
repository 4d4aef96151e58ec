"""From the words of a command to a run that is queued, or has run here."""

import sys
from collections.abc import Sequence

from launcher.commands.output import command_for
from launcher.config.compose import compose
from launcher.errors import RequestError
from launcher.requests.chains import parents_of
from launcher.requests.checker import Checker, check_place, locate, needs_start, read_existing
from launcher.requests.identity import differing_keys
from launcher.requests.request import Request
from launcher.runs.folder import RunFolder
from launcher.runs.follow import wait_for
from launcher.runs.status import Status, read_status
from launcher.submission import freeze
from launcher.submission.starting import Start, start


def launch(words: list[str], command: Sequence[str] = (), *, wait: bool = False) -> Status:
    """Do what `retorta WORDS -- COMMAND` does, up to its summary."""
    composed, checker = compose(words, command=command), Checker(may_download=True)
    check_place(composed)
    request = checker.request(composed.config)
    run = locate(request)
    status = read_existing([run]).get(run)
    # A run that needs no start is not planned: here, it may itself be what fills the memory.
    if needs_start(status):
        request = checker.plan(request, composed.config, run)
    print(*request.notes, sep="\n", end="\n" * bool(request.notes))
    if status and not needs_start(status):
        print(f"This run is already {status.state}; name=NEW would start another.")
    else:
        start([start_of(request, run, freeze.Freezer())])
        status = read_status(run)
    return follow_to_end(run) if wait and status.is_live else status


def start_of(request: Request, run: RunFolder, freezer: freeze.Freezer) -> Start:
    def write() -> None:
        if not run.exists():
            freezer.create(request, run)
        elif request.is_fresh or differing_keys(run.manifest()["identity"], request.identity):
            raise RequestError(f"{run.name} was just taken by another command: try again.")
        else:
            freeze.update(request.config, run)

    return Start(run, request.config, parents_of(request.config, request.inputs), write)


def follow_to_end(run: RunFolder) -> Status:
    submission = run.submission()
    job = f", Slurm job {submission.slurm_job_id}" if submission.slurm_job_id else ""
    print(f"Following {run.name}{job}. Ctrl-C leaves it running.", flush=True)
    try:
        return wait_for(run, submission.log_offset, sys.stdout)
    except KeyboardInterrupt:
        print(f"\nThe run goes on: `{command_for('cancel', run.path)}` stops it.")
        raise
