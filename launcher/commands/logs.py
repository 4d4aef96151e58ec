"""`retorta logs`: the output of all of a run's attempts."""

import argparse
import sys

from launcher.commands.arguments import add_run_arguments, named_or_newest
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
    run, *others = named_or_newest(args.runs, with_damaged=True)
    if others:
        raise RequestError(f"logs prints one run at a time: give one name, such as {run.name}.")
    if args.follow:
        wait_for(run)
    elif run.log_size():
        follow(run, has_ended=lambda: True)
    else:
        print(f"{run.name} has written nothing yet; -f waits for it.", file=sys.stderr)
    return 0
