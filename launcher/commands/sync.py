"""`retorta sync`: send runs to a tracker of experiments."""

import argparse
import dataclasses
import importlib
import importlib.util
import os
import sys

from launcher.commands.arguments import add_run_arguments, named_or_newest
from launcher.commands.output import print_json
from launcher.errors import RequestError
from launcher.locations import state_folder
from launcher.results.history import read_histories
from launcher.runs.lock import locked
from launcher.text import printable

EXAMPLES = """\
  MLFLOW_TRACKING_URI=http://mlflow.example.org retorta sync students --to mlflow
  retorta sync teacher students --to wandb --project thesis
  WANDB_MODE=offline retorta sync teacher --to wandb
"""
_PACKAGES = {"mlflow": "mlflow-skinny alembic", "wandb": "wandb"}
# The clients would report on their own use, and MLflow's would try a dead server for minutes.
_CLIENT_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_LOGGING_LEVEL": "WARNING",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "WANDB_ERROR_REPORTING": "false",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser, "runs or sweeps, by default the newest run")
    parser.add_argument("--to", choices=list(_PACKAGES), required=True, help="the tracker to send them to")
    parser.add_argument("--project", metavar="NAME", help="MLflow's experiment or W&B's project, by default retorta")
    parser.add_argument("--json", action="store_true", help="print one JSON object a line, for each run")


def main(args: argparse.Namespace) -> int:
    runs = named_or_newest(args.runs)
    # A folder of that name, such as W&B makes, would pass for a package that has no file.
    if not getattr(importlib.util.find_spec(args.to), "origin", None):
        raise RequestError(
            f"{args.to} is not installed: run `{sys.executable} -m pip install {_PACKAGES[args.to]}`, and try again."
        )
    for name, value in _CLIENT_DEFAULTS.items():
        os.environ.setdefault(name, value)
    tracker = importlib.import_module(f"launcher.trackers.to_{args.to}")
    # Two commands at once would each create the run.
    with locked(state_folder() / f"syncing-{args.to}", "point XDG_STATE_HOME at a folder of yours") as keep_lock:
        for sent in tracker.send(read_histories(runs), args.project):
            keep_lock()
            if args.json:
                print_json(dataclasses.asdict(sent))
            else:
                print(printable(f"{sent.name}: sent {sent.points:,} point{'s' * (sent.points != 1)} to {sent.where}"))
    return 0
