"""The command without a verb: check a request, freeze it, and run or submit it."""

import argparse
import contextlib
import dataclasses
import shutil
import sys
from typing import TextIO

from launcher.backends import partitions, slurm
from launcher.backends.script import render_script
from launcher.commands.reporting import command_for, print_json, print_result
from launcher.config.compose import Composed, compose
from launcher.config.schema import Config
from launcher.config.stored import dump_yaml
from launcher.errors import JobError, RequestError
from launcher.runs.folder import RunFolder, Submission
from launcher.runs.follow import wait_for
from launcher.runs.status import Status, read_status
from launcher.submission import freeze
from launcher.submission.environment import check_environment
from launcher.submission.places import runs_here
from launcher.submission.planning import plan_request
from launcher.submission.request import Request, make_request, with_job_defaults
from launcher.submission.resources import describe_resources, resolve_resources


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("settings", nargs="*", metavar="key=value", help="--cfg job lists the keys")
    parser.add_argument("--dry-run", action="store_true", help="show config, resources and script; run nothing")
    parser.add_argument("--wait", action="store_true", help="follow a submitted run and exit with its result")
    parser.add_argument("--cfg", choices=["job"], help="print the composed config, unchecked")
    parser.add_argument("--json", action="store_true", help="print the run's status as JSON, and the rest to stderr")


def main(args: argparse.Namespace) -> int:
    composed = compose(args.settings)
    if args.cfg:
        print(dump_yaml(dataclasses.asdict(with_job_defaults(composed.config))), end="")
        return 0
    if not args.dry_run:
        _check_place(composed)
    request, run = _check(composed.config, may_download=not args.dry_run)
    if args.dry_run:
        _show(request, run, as_json=args.json)
        return 0

    with contextlib.redirect_stdout(sys.stderr if args.json else sys.stdout) as out:
        status = _launch(request, run, out, wait=args.wait)
        print_result(status)
    if args.json:
        print_json(status)
    return 0 if status.is_live or status.state == "completed" else 1


def _check_place(composed: Composed) -> None:
    config = composed.config
    if not runs_here(config) and not slurm.is_configured():
        raise RequestError(
            f"This machine has no Slurm to submit to {config.cluster.name}: run the command on its login node, "
            "or print a script to take there with `retorta script ...`."
        )
    meant_here = composed.cluster_was_named and config.cluster.scheduler == "local"
    if runs_here(config) and not meant_here and slurm.is_configured() and not slurm.on_compute_node():
        way = "debug inside `srun --pty bash`" if config.debug else "submit it, as in +cluster=carbono"
        raise RequestError(f"This would run on a Slurm login node: {way}, or insist with cluster=local.")
    if config.cluster.scheduler == "local" and not config.env.is_current:
        raise RequestError("A local run uses the interpreter that starts it: activate that environment, and drop env=.")


def _check(asked: Config, *, may_download: bool) -> tuple[Request, RunFolder]:
    live = partitions.query_partitions() if asked.cluster.scheduler == "slurm" else None
    request = make_request(resolve_resources(asked, live), may_download=may_download)
    run = freeze.locate(request)
    # A run that needs no start is not planned: here, it may itself be what fills the memory.
    status = read_status(run) if may_download and run.exists() else None
    if not (status and (status.is_live or status.state == "completed")):
        request = plan_request(request, asked, live, run)
    if may_download and not runs_here(asked):
        check_environment(request.config, request.code)
    return request, run


def _show(request: Request, run: RunFolder, *, as_json: bool) -> None:
    config = dataclasses.replace(request.config, name=run.name)
    resources = describe_resources(config)
    script = render_script(config, run) if config.cluster.scheduler == "slurm" else None
    if as_json:
        shown = {"config": dataclasses.asdict(config), "resources": resources, "script": script}
        print_json({"name": run.name, "path": str(run.path), "notes": request.notes, **shown})
        return
    print(f"--- config\n{dump_yaml(dataclasses.asdict(config))}")
    print("--- resources", resources, *request.notes, sep="\n")
    if script:
        print(f"\n--- script\n{script}", end="")
    print("\n--- dry run: nothing was written or submitted")


def _launch(request: Request, run: RunFolder, out: TextIO, *, wait: bool) -> Status:
    """Start the run, unless the same one has finished or is under way."""
    for note in request.notes:
        print(note)
    is_new = not run.exists()
    if is_new:
        freeze.create(request, run)
    else:
        status = read_status(run)
        if status.state == "completed" or status.is_live:
            print(f"This run is already {status.state}; name=NEW would start another.")
            return _wait(run, out) if wait and status.is_live else status
        print(f"Continuing {run.name}, which stopped: {status.cause}")
        freeze.update(request, run)

    submission = Submission(attempts_before=len(run.attempts()), log_offset=run.log_size())
    if not runs_here(request.config):
        status = _submit(request, run, submission, is_new=is_new)
        return _wait(run, out) if wait else status

    from launcher.backends import local  # with the worker and the GPU check, which a submission does not need

    if request.config.debug:
        with contextlib.suppress(JobError, RequestError):  # the status tells of these; others are for pdb
            local.run_in_process(run)
    else:
        run.save_submission(submission)
        local.run_frozen(run, out)
    return read_status(run)


def _submit(request: Request, run: RunFolder, submission: Submission, *, is_new: bool) -> Status:
    from launcher.backends.submit import submit  # submitit takes 0.15 s to import

    try:
        submission.slurm_job_id = submit(run.script_file, request.config)
    except RequestError:
        if is_new:
            shutil.rmtree(run.path)
        raise
    run.save_submission(submission)
    print(f"Submitted to {describe_resources(request.config)}")
    return read_status(run)


def _wait(run: RunFolder, out: TextIO) -> Status:
    print(
        f"Following {run.name}, Slurm job {run.submission().slurm_job_id}. Ctrl-C leaves it running.",
        flush=True,
    )
    try:
        return wait_for(run, run.submission().log_offset, out)
    except KeyboardInterrupt:
        print(f"\nThe run goes on: `{command_for('cancel', run.path)}` stops it.")
        raise
