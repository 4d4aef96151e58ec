"""`retorta resume`: continue stopped runs, and of a sweep only the points that stopped."""

import argparse

from launcher.commands.arguments import sound_runs, split_names_from_settings
from launcher.commands.output import conclude_run, conclude_sweep, messages_aside
from launcher.errors import RequestError
from launcher.runs.folder import RunFolder
from launcher.runs.follow import wait_for_stops
from launcher.runs.status import needs_start, read_existing
from launcher.runs.sweeps import Sweep, find_runs, find_sweep
from launcher.runtime.local import run_here
from launcher.submission.resuming import Resumer
from launcher.submission.starting import start

EXAMPLES = """\
  retorta resume teacher                      go on from the last checkpoint
  retorta resume teacher mem=64G time=2d      with other resources
  retorta resume teacher students             a run, and the stopped runs of a sweep
  retorta resume mine --refreeze              with the code as you have mended it
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs",
        nargs="*",
        metavar="NAME | key=value",
        help="runs or sweeps, and any settings that do not change the result, such as mem=64G",
    )
    parser.add_argument(
        "--refreeze", action="store_true", help="continue with your current code, and not the copy made at submission"
    )
    parser.add_argument("--wait", action="store_true", help="follow it, and exit with its result")
    parser.add_argument("--json", action="store_true", help="print the status as JSON, and the rest to stderr")


def main(args: argparse.Namespace) -> int:
    runs_dir, names, changes = split_names_from_settings(args.runs, "resume")
    targets = [(find_sweep(runs_dir, name), sound_runs(find_runs(runs_dir, name))) for name in names]
    with messages_aside(as_json=args.json):
        resumer = Resumer(changes, args.refreeze)
        for sweep, runs in targets:
            _resume(resumer, sweep, runs)
    how = {"wait": args.wait, "as_json": args.json}
    return max(conclude_sweep(sweep, runs, **how) if sweep else conclude_run(runs[0], **how) for sweep, runs in targets)


def _resume(resumer: Resumer, sweep: Sweep | None, runs: list[RunFolder]) -> None:
    wait_for_stops(runs)
    statuses = read_existing(runs)
    if not (stopped := [run for run in runs if needs_start(statuses[run])]):
        name, is_live = (sweep or runs[0]).name, any(status.is_live for status in statuses.values())
        if is_live and resumer.asks_for_changes(runs[0]):
            raise RequestError(f"{name} is under way, and only what has stopped can be changed: cancel it first.")
        if resumer.asks_for_changes(runs[0]):
            raise RequestError(
                f"{name} has completed, so {resumer.describe_asked(runs[0])} was not changed: "
                "submit a new run with the change, under another name=."
            )
        print(f"No point of {name} has stopped." if sweep else f"{name} is already {statuses[runs[0]].state}.")
        return
    starts, notes = zip(*map(resumer.prepare, stopped), strict=True)
    if sweep:
        print(f"Resuming {len(stopped)} of the {len(runs)} points of {sweep.name}.")
        if len(stopped) < len(runs) and resumer.asks_for_changes(runs[0]):
            print(f"Of the others, {resumer.describe_asked(runs[0])} was not changed.")
    for note in dict.fromkeys(note for lines in notes for note in lines):
        print(note)
    run_here(start(starts, sweep))
