"""The `NAME ... runs_dir=FOLDER` arguments that verbs share."""

import argparse
from pathlib import Path

from launcher.config.overrides import parse_overrides
from launcher.config.schema import Config
from launcher.errors import RequestError
from launcher.runs.folder import RunFolder, find_run, list_runs


def add_run_arguments(parser: argparse.ArgumentParser, help: str) -> None:
    parser.add_argument("runs", nargs="*", metavar="NAME", help=f"{help}; add runs_dir=FOLDER if not in ./runs")


def select_runs(words: list[str]) -> tuple[list[RunFolder], bool]:
    """The runs that were named, or else all of them, oldest first; and whether any was named."""
    settings = [word for word in words if word.lstrip("+").startswith("runs_dir=")]
    runs_dir = Path(parse_overrides(settings).get("runs_dir") or Config().runs_dir).expanduser().resolve()
    if names := [word for word in words if word not in settings]:
        return [find_run(runs_dir, name) for name in names], True
    if not (runs := list_runs(runs_dir)) and settings and not runs_dir.is_dir():
        raise RequestError(f"There is no folder {runs_dir}: check runs_dir=.")
    return runs, False
