"""`retorta rm`: show what deleting runs and sweeps would free, and with --yes delete them."""

import argparse
import contextlib
import dataclasses
from pathlib import Path

from launcher import files
from launcher.commands.arguments import add_run_arguments, split_words
from launcher.commands.output import command_for, format_size, messages_aside, print_json
from launcher.errors import Damaged, RequestError
from launcher.results.cleaning import delete, drafts_elsewhere, set_aside
from launcher.results.history import read_histories
from launcher.results.needs import describe_need, readers_among
from launcher.results.tables import format_table
from launcher.runs.family import runs_around
from launcher.runs.folder import RunFolder, find_run
from launcher.runs.follow import wait_for_stops
from launcher.runs.lock import changing_runs
from launcher.runs.sweeps import Points, Sweep, find_sweep, list_sweeps

EXAMPLES = """\
  retorta rm trial                     show what would go, and how much it would free
  retorta rm trial --yes               delete it
  retorta rm teacher students --yes    a run, together with the sweep that needs it
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser, "runs or sweeps to delete")
    parser.add_argument("--yes", action="store_true", help="really delete; without this, it only lists what would go")
    parser.add_argument("--json", action="store_true", help="print one JSON object a line, for each folder")


def main(args: argparse.Namespace) -> int:
    runs_dir, names = split_words(args.runs)
    if not names:
        raise RequestError("Name the run or the sweep to delete: `retorta status` lists them.")
    with messages_aside(as_json=args.json):
        runs, sweeps = _find(runs_dir, names)
        wait_for_stops(runs)
    _refuse_if_needed(runs)
    paths = [*(run.path for run in runs), *(sweep.path for sweep in sweeps)]
    paths += [draft for run in runs for draft in drafts_elsewhere(run) if draft.exists()]
    sizes, total = [files.size_of(path) for path in paths], files.total_size(paths, with_shared=False)
    if args.yes:
        _delete(runs, sweeps, paths)
    if args.json:
        for path, size in zip(paths, sizes, strict=True):
            print_json({"path": str(path), "bytes": size, "removed": args.yes})
        return 0
    shown = (str(path).removeprefix(f"{Path.cwd()}/") for path in paths)
    rows = [
        ["removed" if args.yes else "would remove", format_size(n), path] for n, path in zip(sizes, shown, strict=True)
    ]
    print(format_table(rows, right_aligned={1}), end="\n\n")
    print(
        f"Freed {format_size(total)}." if args.yes else f"Nothing was removed: add --yes to free {format_size(total)}."
    )
    return 0


def _find(runs_dir: Path, names: list[str]) -> tuple[list[RunFolder], list[Sweep]]:
    """A point that another sweep has too goes only if it is named itself."""
    sweeps = list(dict.fromkeys(filter(None, (find_sweep(runs_dir, name) for name in names))))
    runs = [find_run(runs_dir, name) for name in names if not find_sweep(runs_dir, name)]
    for sweep in sweeps:
        others = {
            name: other for other in list_sweeps(sweep.path.parent) if other not in sweeps for name in _points(other)
        }
        for name in _points(sweep):
            if name in others:
                print(f"{name} stays, as it is a point of {others[name].name} too.")
            else:
                runs.append(RunFolder(sweep.path.with_name(name)))
    return list(dict.fromkeys(runs)), sweeps


def _points(sweep: Sweep) -> Points:
    with contextlib.suppress(Damaged):
        return sweep.points()
    return {}


def _refuse_if_needed(runs: list[RunFolder]) -> None:
    histories = read_histories([*runs, *runs_around([run.path.parent for run in runs])])
    readers = readers_among(histories[len(runs) :])
    for history in histories[: len(runs)]:
        if history.status.is_live:
            cancel = command_for("cancel", history.run.path)
            raise RequestError(f"{history.name} is {history.status.state}, so nothing was deleted: `{cancel}` first.")
        if reader := describe_need(readers, history.run):
            raise RequestError(
                f"{history.name} is needed by {reader}, so nothing was deleted: name that run too, "
                "or wait until it has finished. If it is an adapter of this model, export it and delete it first."
            )


def _delete(runs: list[RunFolder], sweeps: list[Sweep], paths: list[Path]) -> None:
    folders = sorted({each.path.parent for each in runs} | {each.path.parent for each in sweeps})
    with contextlib.ExitStack() as locks:
        for folder in folders:
            locks.enter_context(changing_runs(folder))
        _refuse_if_needed(runs)  # again, now that no command can submit
        drafts = [set_aside(path) for path in paths]
        for sweep in (sweep for folder in folders for sweep in list_sweeps(folder)):
            _strike_out(sweep, {run.name for run in runs if run.path.parent == sweep.path.parent})
    for draft in drafts:
        delete(draft)


def _strike_out(sweep: Sweep, names: set[str]) -> None:
    """Or the sweep would count them as missing."""
    with contextlib.suppress(Damaged):
        listing = sweep.listing()
        if not (points := {name: values for name, values in listing.points.items() if name not in names}):
            delete(set_aside(sweep.path))
        elif points != listing.points:
            sweep.save(dataclasses.replace(listing, points=points))
