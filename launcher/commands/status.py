"""`retorta status`: a table of all runs, or the story of those that are named."""

import argparse

from launcher.commands.reporting import print_json, print_result
from launcher.commands.selection import add_run_arguments, select_runs
from launcher.runs.status import Status, read_statuses


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser, "runs to tell about, by default all")
    parser.add_argument("--json", action="store_true", help="print one JSON object a line, for each run")


def main(args: argparse.Namespace) -> int:
    runs, were_named = select_runs(args.runs)
    statuses = read_statuses(runs)
    if args.json:
        for status in statuses:
            print_json(status)
    elif were_named:
        for status in statuses:
            _print_story(status)
    elif statuses:
        _print_table(statuses)
    else:
        print("No runs here yet. `retorta job=distill` starts one.")
    return 0


def _print_story(status: Status) -> None:
    print_result(status)
    for attempt in status.attempts:
        ending = attempt.cause or attempt.outcome or "running"
        print(f"  attempt {attempt.number} on {attempt.node}: {ending}")


def _print_table(statuses: list[Status]) -> None:
    rows = [["NAME", "STATE", "JOB", "STEP", "CAUSE"]]
    for status in statuses:
        step = f"{status.step}/{status.total_steps}" if status.total_steps else "-"
        rows.append([status.name, status.state, status.slurm_job_id or "-", step, status.cause or ""])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
