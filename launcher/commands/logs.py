"""`retorta logs`: the output of all of a run's attempts."""

import argparse
import sys

from launcher.commands.selection import add_run_arguments, select_runs
from launcher.errors import RequestError
from launcher.runs.follow import follow, wait_for

EXAMPLES = """\
  retorta logs                         the newest run
  retorta logs -f distill-1a2b3c4d     follow it, through its requeues and on all its ranks
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser, "the run, by default the newest")
    parser.add_argument("-f", "--follow", action="store_true", help="keep printing until the run ends")


def main(args: argparse.Namespace) -> int:
    runs, were_named = select_runs(args.runs)
    if not runs:
        raise RequestError("There are no runs here: add runs_dir=FOLDER if they are elsewhere.")
    if were_named and len(runs) > 1:
        raise RequestError(f"logs prints one run at a time: give one name, such as {runs[0].name}.")
    run = runs[-1]
    if args.follow:
        wait_for(run)
    elif run.log_size():
        follow(run, has_ended=lambda: True)
    else:
        print(f"{run.name} has written nothing yet; -f waits for it.", file=sys.stderr)
    return 0
