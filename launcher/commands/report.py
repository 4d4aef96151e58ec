"""`retorta report`: a run or a sweep as one HTML file."""

import argparse
import tempfile
from pathlib import Path

from launcher import files
from launcher.commands.arguments import (
    add_ranking_argument,
    add_run_arguments,
    describe_missing_points,
    named_or_newest,
    split_words,
)
from launcher.commands.output import print_json
from launcher.errors import refusing_os_errors
from launcher.results.comparison import Comparison, compare
from launcher.results.history import read_histories
from launcher.results.plot_folder import check_plot_folder, deliver_plots, describe_plots
from launcher.results.report import check_replaceable, render_report

EXAMPLES = """\
  retorta report                                the newest run, as NAME.html
  retorta report students                       a sweep
  retorta report teacher students --to week.html
  retorta report students --plots figures/      also each chart as PDF, PNG and CSV
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser, "runs or sweeps, by default the newest run")
    parser.add_argument("--to", metavar="FILE", help="where to write it, by default NAME.html")
    parser.add_argument("--plots", metavar="FOLDER", help="also write each chart there, as PDF and PNG with its CSV")
    add_ranking_argument(parser)
    parser.add_argument("--json", action="store_true", help="print the file's path and its runs as JSON")


def main(args: argparse.Namespace) -> int:
    histories = read_histories(named_or_newest(args.runs))
    names = [Path(name).resolve().name for name in split_words(args.runs)[1]] or [histories[0].name]
    path = Path(args.to or ".").expanduser().absolute()
    if path.is_dir():
        path /= f"{names[0] if len(names) == 1 else 'report'}.html"
    title = ", ".join(names) if len(names) <= 3 else f"{len(histories)} runs"
    folder = Path(args.plots).expanduser().absolute() if args.plots else None
    if folder:
        check_plot_folder(folder)
    comparison = compare(histories, args.by)
    page = render_report(title, comparison, describe_missing_points(*split_words(args.runs)) if args.runs else [])
    with refusing_os_errors(f"write {path}", "choose another file with --to"):
        check_replaceable(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_text(path, page)
    plots = _write_plots(comparison, path.stem, folder) if folder else []
    if args.json:
        print_json({"path": str(path), "runs": [history.name for history in histories], "plots": list(map(str, plots))})
    else:
        print(f"Wrote {path}")
        if folder:
            print(describe_plots(plots, folder))
    return 0


def _write_plots(comparison: Comparison, prefix: str, folder: Path) -> list[Path]:
    from launcher.results.plots import draw_plots  # matplotlib, which is slow to import

    with tempfile.TemporaryDirectory() as drawn:
        draw_plots(comparison, prefix, Path(drawn))
        return deliver_plots(Path(drawn), folder)
