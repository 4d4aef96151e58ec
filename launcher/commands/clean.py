"""`retorta clean`: show what can be freed, and with --yes free it."""

import argparse
from pathlib import Path

from launcher.commands.arguments import add_run_arguments, select_runs, split_words
from launcher.commands.output import print_json
from launcher.config.units import format_bytes
from launcher.results.cleaning import Item, remove, size_of, survey
from launcher.results.history import read_histories
from launcher.results.tables import format_table
from launcher.runs.folder import CACHE_FOLDER, list_runs

EXAMPLES = """\
  retorta clean                      show what would go: completed runs' checkpoints, and the caches
  retorta clean --yes                remove it
  retorta clean students --yes       only the checkpoints of this run or sweep
  retorta clean --stopped --yes      also what failed and cancelled runs would continue from
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser, "runs or sweeps, by default all of them and the caches")
    parser.add_argument("--yes", action="store_true", help="remove what is otherwise only shown")
    parser.add_argument("--stopped", action="store_true", help="include failed and cancelled runs, which start anew")
    parser.add_argument("--json", action="store_true", help="print one JSON object a line, for each folder")


def main(args: argparse.Namespace) -> int:
    items = _survey(args.runs, stopped=args.stopped)
    sizes = {
        item: size
        for item in items
        if (size := size_of(item.path, with_shared=False)) or size_of(item.path) or item.path.is_symlink()
    }
    removable = [item for item in sizes if not item.kept_because]
    if not args.json:
        _print_table(sizes, "remove" if args.yes else "would remove")
    if args.yes and removable:
        # Measuring can take minutes on a network file system, and a run may have been continued meanwhile.
        still = set(_survey(args.runs, stopped=args.stopped))
        removable = [item for item in removable if item in still]
        for item in removable:
            remove(item)
    total = _format_size(sum(sizes[item] for item in removable))
    if args.json:
        for item, size in sizes.items():
            shown = {"path": str(item.path), "bytes": size, "kept_because": item.kept_because}
            print_json(shown | {"removed": args.yes and item in removable})
    elif removable:
        print(f"Freed {total}." if args.yes else f"Nothing was removed: add --yes to free {total}.")
    else:
        print("Nothing to remove.")
    return 0


def _survey(words: list[str], *, stopped: bool) -> list[Item]:
    runs, were_named = select_runs(words)
    runs_dir = split_words(words)[0]
    folders = dict.fromkeys([runs_dir, *(run.path.parent for run in runs)])
    all_runs = read_histories([*runs, *(run for folder in folders for run in list_runs(folder))])
    cache = runs_dir / CACHE_FOLDER if runs and not were_named else None
    return survey(all_runs[: len(runs)], all_runs, cache, stopped=stopped)


def _print_table(sizes: dict[Item, int], verb: str) -> None:
    rows = [
        [
            "keep" if item.kept_because else verb,
            _format_size(sizes[item]),
            str(item.path).removeprefix(f"{Path.cwd()}/"),
            item.kept_because or "",
        ]
        for item in sorted(sizes, key=lambda item: bool(item.kept_because))
    ]
    if rows:
        print(format_table(rows, right_aligned={1}), end="\n\n", flush=True)


def _format_size(size: int) -> str:
    return format_bytes(size) if size >= 2**20 else f"{size / 1024:.0f} KiB"
