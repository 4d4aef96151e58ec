"""The command without a verb: check a request or a sweep, freeze it, and run or submit it."""

import argparse
import dataclasses
import shlex
from collections.abc import Sequence
from typing import Any

from launcher.commands.output import conclude_run, conclude_sweep, messages_aside, print_json, print_points
from launcher.config.compose import compose
from launcher.config.overrides import split_override
from launcher.config.sbatch_file import IsArray
from launcher.config.stored import dump_yaml
from launcher.errors import RequestError
from launcher.requests.checker import Checker, check_machine, describe_unapplied, locate
from launcher.requests.request import Request, with_job_defaults
from launcher.requests.resources import describe_resources
from launcher.requests.sweep import CheckedSweep, check_sweep
from launcher.runs.folder import RunFolder
from launcher.runs.follow import wait_for_stops
from launcher.runs.status import needs_start, read_existing
from launcher.runtime.local import run_here
from launcher.submission.freeze import birth_of, render_script
from launcher.submission.queuing import Start, group_for_slurm, render_array
from launcher.submission.starting import start

_NOTHING_DONE = "--- dry run: nothing was written or submitted"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "settings",
        nargs="*",
        metavar="key=value",
        help="settings, such as data.train=FILE; add --cfg job to see them all",
    )
    parser.add_argument("-m", "--multirun", action="store_true", help="start a run for each value, as in -m seed=1,2,3")
    parser.add_argument("--dry-run", action="store_true", help="show config, resources and script; run nothing")
    parser.add_argument("--wait", action="store_true", help="follow a submitted run and exit with its result")
    parser.add_argument("--cfg", choices=["job"], help="print the composed config, unchecked")
    parser.add_argument("--json", action="store_true", help="print the run's status as JSON, and the rest to stderr")
    parser.set_defaults(own_command=[])


def main(args: argparse.Namespace) -> int:
    if args.multirun:
        return _sweep(args)
    try:
        if args.cfg or args.dry_run:
            _show_single(args)
            return 0
        with messages_aside(as_json=args.json):
            run = launch(args.settings, args.own_command)
    except IsArray:
        return _sweep(args)
    except RequestError as error:
        for key, text in map(split_override, args.settings):
            if "," in text and f"{key}={text} " in str(error):
                raise RequestError(f"{error} To sweep over several values, add -m.") from None
        raise
    return conclude_run(run, wait=args.wait, as_json=args.json)


def launch(words: list[str], command: Sequence[str] = ()) -> RunFolder:
    """Do what `retorta WORDS -- COMMAND` does: return once Slurm has the run, or once it has ended here."""
    asked, cluster_was_named = compose(words, command=command)
    check_machine(asked, cluster_was_named=cluster_was_named)
    checker = Checker(may_download=True)
    request = checker.check(asked)
    request = checker.as_begun(request, run := locate(request))
    wait_for_stops([run])
    status = read_existing([run]).get(run)
    if status and not needs_start(status):  # nor a plan: here, it may itself be what fills the memory
        found = f"This run is already {status.state}; name=NEW would start another."
        print(*request.notes, found, *describe_unapplied(request, run, words), sep="\n")
        return run
    request = checker.plan(request, run)
    for note in request.notes:
        print(note)
    run_here(start([Start.of(request, run)]))
    return run


def _sweep(args: argparse.Namespace) -> int:
    if args.cfg:
        raise RequestError("--cfg prints one config: drop -m and give each key one value, or use --dry-run.")
    with messages_aside(as_json=args.json):
        checked = check_sweep(args.settings, args.own_command, may_download=not args.dry_run, is_swept=args.multirun)
    if args.dry_run:
        _show_sweep(checked, as_json=args.json)
        return 0
    with messages_aside(as_json=args.json):
        for note in checked.notes:
            print(note)
        if left := len(checked.points) - len(checked.to_start):
            print(f"{left} point(s) are already completed or under way.")
        starts = [Start.of(checked.points[run].request, run) for run in checked.to_start]
        command = shlex.join(
            ["retorta", *["-m"] * args.multirun, *args.settings, *["--"] * bool(args.own_command), *args.own_command]
        )
        run_here(start(starts, checked.sweep, checked.values, command))
    return conclude_sweep(checked.sweep, list(checked.points), wait=args.wait, as_json=args.json)


def _show_single(args: argparse.Namespace) -> None:
    asked = compose(args.settings, command=args.own_command).config
    if args.cfg:
        print(dump_yaml(dataclasses.asdict(with_job_defaults(asked))), end="")
        return
    checker = Checker(may_download=False)
    run = locate(request := checker.check(asked))
    shown = _describe(checker.plan(checker.as_begun(request, run), run), run)
    if args.json:
        print_json(shown)
        return
    print(f"--- config\n{dump_yaml(shown['config'])}")
    print("--- resources", shown["resources"], *shown["notes"], sep="\n")
    if shown["script"]:
        print(f"\n--- script\n{shown['script']}", end="")
    print(f"\n{_NOTHING_DONE}")


def _describe(request: Request, run: RunFolder) -> dict[str, Any]:
    config = dataclasses.replace(request.config, name=run.name)
    return {
        "name": run.name,
        "path": str(run.path),
        "notes": request.notes,
        "config": dataclasses.asdict(config),
        "resources": describe_resources(config),
        "script": render_script(config, run, birth_of(run)) if config.cluster.scheduler == "slurm" else None,
    }


def _show_sweep(checked: CheckedSweep, *, as_json: bool) -> None:
    sweep, points = checked.sweep, checked.points
    configs = {run: points[run].request.config for run in checked.to_start}
    starts = [Start.of(points[run].request, run) for run in checked.to_start]
    for one in starts:
        one.awaited = dict.fromkeys(parent for parent in one.parents if not parent.has_completed())
    scripts = [
        render_array(sweep, sweep.path / f"array-{number}", group, checked.values)
        for number, group in enumerate(group_for_slurm(starts), 1)
    ]
    if as_json:
        shown = [_describe(point.request, run) | {"values": point.values} for run, point in points.items()]
        print_json({"name": sweep.name, "path": str(sweep.path), "points": shown, "scripts": scripts})
        return
    print(f"--- sweep {sweep.name}", *checked.notes, "", sep="\n")
    where = [describe_resources(configs[run]) if run in configs else "completed or under way" for run in points]
    print_points(list(checked.values.values()), {"NAME": [run.name for run in points]}, {"RESOURCES": where})
    for script in scripts:
        print(f"\n--- script\n{script}", end="")
    print(f"\n{_NOTHING_DONE}")
