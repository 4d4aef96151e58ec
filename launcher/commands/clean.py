"""`retorta clean`: show what can be freed, and with --yes free it."""

import argparse
from pathlib import Path

from launcher.commands.arguments import add_run_arguments, select_runs, split_words
from launcher.commands.output import format_size, print_json
from launcher.files import DRAFT_PREFIX, size_of
from launcher.results.cleaning import Item, delete, set_aside, survey
from launcher.results.history import read_histories
from launcher.results.tables import format_table
from launcher.runs.family import runs_around
from launcher.runs.lock import changing_runs

EXAMPLES = """\
  retorta clean                      show what would go: completed runs' checkpoints, and the caches
  retorta clean --yes                remove it
  retorta clean students --yes       only the checkpoints of this run or sweep
  retorta clean --stopped --yes      also what failed and cancelled runs would continue from
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser, "runs or sweeps, by default all of them and the caches")
    parser.add_argument("--yes", action="store_true", help="really delete; without this, it only lists what would go")
    parser.add_argument(
        "--stopped",
        action="store_true",
        help="also delete the checkpoints of stopped runs, which must then start from the beginning",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object a line, for each folder")


def main(args: argparse.Namespace) -> int:
    runs, were_named = select_runs(args.runs, with_damaged=True)
    runs_dir = split_words(args.runs)[0]

    def look() -> list[Item]:
        around = runs_around([runs_dir, *(run.path.parent for run in runs)])
        all_runs = read_histories([*runs, *around])
        return survey(all_runs[: len(runs)], all_runs, None if were_named else runs_dir, stopped=args.stopped)

    sizes = {
        item: size
        for item in look()
        if (size := size_of(item.path, with_shared=False)) or size_of(item.path) or _is_worth_showing(item.path)
    }
    removable = [item for item in sizes if not item.kept_because]
    if not args.json:
        _print_table(sizes, "remove" if args.yes else "would remove")
    if args.yes and removable:
        # Measuring can take minutes on a network file system, and a run may have been continued meanwhile.
        with changing_runs(runs_dir if not were_named else runs[0].path.parent):
            still = set(look())
            removable = [item for item in removable if item in still]
            drafts = [set_aside(item.path) for item in removable]
        for draft in drafts:
            delete(draft)
    total = format_size(sum(sizes[item] for item in removable))
    if args.json:
        for item, size in sizes.items():
            shown = {"path": str(item.path), "bytes": size, "kept_because": item.kept_because}
            print_json(shown | {"removed": args.yes and item in removable})
    elif removable:
        print(f"Freed {total}." if args.yes else f"Nothing was removed: add --yes to free {total}.")
    else:
        print("Nothing to remove.")
    return 0


def _is_worth_showing(empty: Path) -> bool:
    return empty.is_symlink() or (empty.name.startswith(DRAFT_PREFIX) and empty.exists())


def _print_table(sizes: dict[Item, int], verb: str) -> None:
    rows = [
        [
            "keep" if item.kept_because else verb,
            format_size(sizes[item]),
            str(item.path).removeprefix(f"{Path.cwd()}/"),
            item.kept_because or "",
        ]
        for item in sorted(sizes, key=lambda item: bool(item.kept_because))
    ]
    if rows:
        print(format_table(rows, right_aligned={1}), end="\n\n", flush=True)
