"""The arguments that verbs share, such as `NAME ... runs_dir=FOLDER`. A name is that of a run or of a sweep."""

import argparse
from pathlib import Path

from launcher.config.overrides import is_override, parse_overrides
from launcher.config.schema import Config
from launcher.errors import RequestError
from launcher.runs.folder import RunFolder, find_runs, list_runs


def add_run_arguments(parser: argparse.ArgumentParser, help: str) -> None:
    parser.add_argument("runs", nargs="*", metavar="NAME", help=f"{help}; add runs_dir=FOLDER if not in ./runs")


def add_ranking_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--by", metavar="FIGURE", help="rank by this figure; FIGURE:max or :min says which way")


def split_words(words: list[str]) -> tuple[Path, list[str]]:
    """The folder of the runs, and the other words."""
    settings = [word for word in words if word.lstrip("+").startswith("runs_dir=")]
    runs_dir = Path(str(parse_overrides(settings).get("runs_dir") or Config().runs_dir)).expanduser().resolve()
    return runs_dir, [word for word in words if word not in settings]


def split_names_from_settings(words: list[str], verb: str) -> tuple[Path, list[str], list[str]]:
    """The folder of the runs, the names, and the `key=value` words."""
    runs_dir, words = split_words(words)
    settings = [word for word in words if is_override(word) and not (runs_dir / word).is_dir()]
    if not (names := [word for word in words if word not in settings]):
        raise RequestError(f"Name the run or the sweep to {verb}: `retorta status` lists them.")
    return runs_dir, names, settings


def select_runs(words: list[str]) -> tuple[list[RunFolder], bool]:
    """The runs that were named, a sweep standing for its points, or else all, oldest first; and whether any was."""
    runs_dir, names = split_words(words)
    if names:
        return list(dict.fromkeys(run for name in names for run in find_runs(runs_dir, name))), True
    if not (runs := list_runs(runs_dir)) and words and not runs_dir.is_dir():
        raise RequestError(f"There is no folder {runs_dir}: check runs_dir=.")
    return runs, False


def named_or_newest(words: list[str]) -> list[RunFolder]:
    runs, were_named = select_runs(words)
    if not runs:
        raise RequestError("There are no runs here: add runs_dir=FOLDER if they are elsewhere.")
    return runs if were_named else runs[-1:]
