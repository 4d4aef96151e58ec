"""The command without a verb: check a request or a sweep, freeze it, and run or submit it."""

import argparse
import dataclasses
from typing import Any

from launcher.commands.outcome import conclude_run, conclude_sweep, print_points, talking
from launcher.commands.output import print_json
from launcher.config.compose import compose
from launcher.config.overrides import split_override
from launcher.config.stored import dump_yaml
from launcher.errors import RequestError
from launcher.requests.chains import has_completed, parents_of
from launcher.requests.checker import Checker, locate
from launcher.requests.request import Request, with_job_defaults
from launcher.requests.resources import describe_resources
from launcher.requests.sweep import CheckedSweep, check_sweep
from launcher.runs.folder import RunFolder
from launcher.slurm.script import render_script
from launcher.submission.freeze import Freezer
from launcher.submission.launching import launch, start_of
from launcher.submission.queueing import Ready, group_by_request, render_array
from launcher.submission.starting import start

_NOTHING_DONE = "--- dry run: nothing was written or submitted"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("settings", nargs="*", metavar="key=value", help="--cfg job lists the keys")
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep over values such as 1,2 or range(1,5)")
    parser.add_argument("--dry-run", action="store_true", help="show config, resources and script; run nothing")
    parser.add_argument("--wait", action="store_true", help="follow a submitted run and exit with its result")
    parser.add_argument("--cfg", choices=["job"], help="print the composed config, unchecked")
    parser.add_argument("--json", action="store_true", help="print the run's status as JSON, and the rest to stderr")
    parser.set_defaults(own_command=[])


def main(args: argparse.Namespace) -> int:
    if args.multirun:
        return _sweep(args)
    try:
        return _single(args)
    except RequestError as error:
        for key, text in map(split_override, args.settings):
            if "," in text and f"{key}={text} " in str(error):
                raise RequestError(f"{error} To sweep over several values, add -m.") from None
        raise


def _single(args: argparse.Namespace) -> int:
    if not (args.cfg or args.dry_run):
        with talking(as_json=args.json):
            status = launch(args.settings, args.own_command, wait=args.wait)
        return conclude_run(status, as_json=args.json)
    asked = compose(args.settings, command=args.own_command).config
    if args.cfg:
        print(dump_yaml(dataclasses.asdict(with_job_defaults(asked))), end="")
        return 0
    checker = Checker(may_download=False)
    run = locate(request := checker.request(asked))
    shown = _describe(checker.plan(request, asked, run), run)
    if args.json:
        print_json(shown)
        return 0
    print(f"--- config\n{dump_yaml(shown['config'])}")
    print("--- resources", shown["resources"], *shown["notes"], sep="\n")
    if shown["script"]:
        print(f"\n--- script\n{shown['script']}", end="")
    print(f"\n{_NOTHING_DONE}")
    return 0


def _sweep(args: argparse.Namespace) -> int:
    if args.cfg:
        raise RequestError("--cfg prints one config: drop -m and give each key one value, or use --dry-run.")
    checked = check_sweep(args.settings, args.own_command, may_download=not args.dry_run)
    if args.dry_run:
        _show_sweep(checked, as_json=args.json)
        return 0
    with talking(as_json=args.json):
        for note in checked.notes:
            print(note)
        if left := len(checked.points) - len(checked.to_start):
            print(f"{left} point(s) are already completed or under way.")
        freezer = Freezer()
        starts = [start_of(checked.points[run].request, run, freezer) for run in checked.to_start]
        start(starts, checked.sweep, checked.values)
    return conclude_sweep(checked.sweep, list(checked.points), wait=args.wait, as_json=args.json)


def _describe(request: Request, run: RunFolder) -> dict[str, Any]:
    config = dataclasses.replace(request.config, name=run.name)
    return {
        "name": run.name,
        "path": str(run.path),
        "notes": request.notes,
        "config": dataclasses.asdict(config),
        "resources": describe_resources(config),
        "script": render_script(config, run) if config.cluster.scheduler == "slurm" else None,
    }


def _show_sweep(checked: CheckedSweep, *, as_json: bool) -> None:
    sweep, points = checked.sweep, checked.points
    configs = {run: points[run].request.config for run in checked.to_start}
    queued = []
    for run, config in configs.items():
        parents = (parent for parent in parents_of(config, points[run].request.inputs) if not has_completed(parent))
        queued += [] if config.runs_here else [Ready(run, config, dict.fromkeys(parents))]
    scripts = [
        render_array(sweep, sweep.path / f"array-{number}", group, checked.values)
        for number, group in enumerate(group_by_request(queued), 1)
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
