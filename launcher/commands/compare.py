"""`retorta compare`: runs ranked by a held-out figure, with the settings in which they differ."""

import argparse
import sys

from launcher.commands.arguments import add_ranking_argument, add_run_arguments, select_runs
from launcher.commands.output import print_json
from launcher.config.overrides import format_setting
from launcher.errors import RequestError
from launcher.results.comparison import Comparison, brief_setting, compare
from launcher.results.history import History, format_figure, is_number, read_histories
from launcher.results.tables import Cell, format_csv, format_table, printable

EXAMPLES = """\
  retorta compare                              every run that has been evaluated
  retorta compare students teacher             a sweep and a run
  retorta compare students --by valid_kl
  retorta compare students --csv > students.csv
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser, "runs or sweeps, by default all that have been evaluated")
    add_ranking_argument(parser)
    parser.add_argument("--csv", action="store_true", help="print CSV, for a spreadsheet")
    parser.add_argument("--json", action="store_true", help="print one JSON object a line, for each run")


def main(args: argparse.Namespace) -> int:
    if args.csv and args.json:
        raise RequestError("--csv and --json are two forms of one table: choose one.")
    runs, were_named = select_runs(args.runs)
    histories = read_histories(runs)
    if not were_named:
        histories = list(filter(_is_readable, histories))
        judged = {row.name for row in compare(histories, args.by).rows if row.figures}
        histories = [history for history in histories if history.name in judged and not history.settings["debug"]]
    if not histories:
        raise RequestError("No run here has been evaluated: name the runs, or add runs_dir=FOLDER.")
    comparison = compare(histories, args.by)
    if args.json:
        for row in comparison.rows:
            print_json(vars(row) | {"by": comparison.by})
    elif args.csv:
        sys.stdout.write(format_csv(_for_spreadsheet(comparison)))
    else:
        _print_table(comparison)
    return 0


def _is_readable(history: History) -> bool:
    try:
        return bool(history.config)
    except RequestError as error:
        print(printable(f"{history.name} is left out. {error}"), file=sys.stderr)
        return False


def _for_spreadsheet(comparison: Comparison) -> list[list[Cell]]:
    settings, figures = comparison.settings, comparison.figures
    rows: list[list[Cell]] = [["rank", "name", "state", *settings, *figures, "other_data"]]
    for row in comparison.rows:
        values = (row.settings.get(key) for key in settings)
        cells = [value if value is None or is_number(value) else format_setting(value) for value in values]
        rows.append([row.rank, row.name, row.state, *cells, *map(row.figures.get, figures), ", ".join(row.other_data)])
    return rows


def _print_table(comparison: Comparison) -> None:
    settings, figures = comparison.settings, comparison.figures
    rows = [["#", "name", "state", *settings, *figures]]
    for row in comparison.rows:
        rows.append(
            [
                f"{'*' if row.other_data else ''}{row.rank or '-'}",
                row.name,
                row.state,
                *(brief_setting(row.settings[key]) if key in row.settings else "-" for key in settings),
                *(format_figure(row.figures[name]) if name in row.figures else "-" for name in figures),
            ]
        )
    if all(row.state == "completed" for row in comparison.rows):
        rows = [row[:2] + row[3:] for row in rows]
    print(format_table(rows, right_aligned={0, *range(len(rows[0]) - len(figures), len(rows[0]))}))
    print("", *map(printable, comparison.notes()), sep="\n")
