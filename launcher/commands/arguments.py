"""The arguments that verbs share, such as `NAME ... runs_dir=FOLDER`. A name is that of a run or of a sweep."""

import argparse
import sys
from pathlib import Path

from launcher.config.overrides import is_override, parse_overrides
from launcher.config.schema import Config
from launcher.errors import Damaged, RequestError
from launcher.runs.folder import RunFolder, list_runs
from launcher.runs.sweeps import find_runs, find_sweep, list_sweeps
from launcher.text import printable


def add_run_arguments(parser: argparse.ArgumentParser, help: str) -> None:
    parser.add_argument("runs", nargs="*", metavar="NAME", help=f"{help}; add runs_dir=FOLDER if not in ./runs")


def add_ranking_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--by",
        metavar="FIGURE",
        help="rank by this metric, such as valid_loss; add :max or :min to say which is better",
    )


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


def select_runs(words: list[str], *, with_damaged: bool = False) -> tuple[list[RunFolder], bool]:
    """The runs that were named, a sweep standing for its points, or else all, oldest first; and whether any was.

    Damaged runs and missing points are told of. `with_damaged` is for a verb that needs no config.
    """
    runs_dir, names = split_words(words)
    if names:
        runs = list(dict.fromkeys(run for name in names for run in find_runs(runs_dir, name)))
    elif not (runs := list_runs(runs_dir)) and words and not runs_dir.is_dir():
        raise RequestError(f"There is no folder {runs_dir}: check runs_dir=.")
    for lack in describe_missing_points(runs_dir, names):
        remark(lack)
    return sound_runs(runs, with_damaged=with_damaged, were_named=bool(names)), bool(names)


def describe_missing_points(runs_dir: Path, names: list[str]) -> list[str]:
    """Of the sweeps among the names, or else of all."""
    lacks: list[str | None] = []
    for sweep in filter(None, (find_sweep(runs_dir, name) for name in names)) if names else list_sweeps(runs_dir):
        try:
            lacks.append(sweep.describe_missing())
        except Damaged as error:
            lacks.append(str(error))
    return list(filter(None, lacks))


def sound_runs(runs: list[RunFolder], *, with_damaged: bool = False, were_named: bool = True) -> list[RunFolder]:
    """The others are told of, or refused if they are all that was asked for."""
    sound = []
    for run in runs:
        try:
            run.manifest()
            run.stored_config()
            for file in run.damaged_state():
                remark(f"The run {run.name} has a damaged {file.relative_to(run.path)}, which it can do without.")
        except Damaged as error:
            if len(runs) == 1 and were_named and not with_damaged:
                raise
            remark(str(error) if with_damaged else f"{run.name} is left out. {error}")
            sound += [run] * with_damaged
        else:
            sound.append(run)
    if were_named and not sound:
        raise RequestError("None of these runs can be read: restore them, or delete them with `retorta rm`.")
    return sound


def remark(text: str) -> None:
    print(printable(text), file=sys.stderr)


def named_or_newest(words: list[str], *, with_damaged: bool = False) -> list[RunFolder]:
    runs, were_named = select_runs(words, with_damaged=with_damaged)
    if not runs:
        raise RequestError("There are no runs here: add runs_dir=FOLDER if they are elsewhere.")
    return runs if were_named else runs[-1:]
