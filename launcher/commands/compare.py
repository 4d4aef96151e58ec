"""`retorta compare`: runs ranked by a held-out figure, with the settings in which they differ."""

import argparse
import shutil
import sys

from launcher.commands.arguments import add_ranking_argument, add_run_arguments, select_runs
from launcher.commands.output import print_json
from launcher.errors import RequestError
from launcher.results import records
from launcher.results.comparison import compare
from launcher.results.formats import format_for_terminal, format_latex, format_markdown
from launcher.results.groups import group_over
from launcher.results.history import History, read_histories
from launcher.results.layout import lay_out_groups, lay_out_runs
from launcher.results.tables import format_csv
from launcher.text import printable

EXAMPLES = """\
  retorta compare                              every run that has been evaluated
  retorta compare students teacher             a sweep and a run
  retorta compare students --by valid_kl
  retorta compare students --over seed         mean ± deviation for each setting
  retorta compare students --format latex --columns train.lr,test_rouge_l > table.tex
  retorta compare students --csv > students.csv
"""
_PIPED_WIDTH = 200


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser, "runs or sweeps, by default all that have been evaluated")
    add_ranking_argument(parser)
    parser.add_argument("--over", metavar="KEY,...", type=_names, help="average the runs that differ only in these")
    parser.add_argument(
        "--columns", metavar="NAME,...", type=_names, default=(), help="the settings and figures to show"
    )
    parser.add_argument("--format", choices=["latex", "markdown", "csv"], help="print the table for a document")
    parser.add_argument("--csv", action="store_true", help="print CSV, for a spreadsheet; the same as --format csv")
    parser.add_argument("--json", action="store_true", help="print one JSON object a line, for each row")


def main(args: argparse.Namespace) -> int:
    form = _choose_form(args)
    comparison = compare(_select(args), args.by)
    grouping = group_over(comparison, args.over) if args.over else None
    if form == "json":
        for record in records.of_groups(grouping) if grouping else records.of_runs(comparison):
            print_json(record)
        return 0
    is_document = form in ("latex", "markdown")
    if grouping:
        table = lay_out_groups(grouping, args.columns, is_brief=is_document)
    else:
        table = lay_out_runs(comparison, args.columns, is_brief=is_document)
    if form == "csv":
        sys.stdout.write(format_csv(records.groups_sheet(grouping) if grouping else records.runs_sheet(comparison)))
    elif is_document:
        print(format_latex(table) if form == "latex" else format_markdown(table))
    else:
        print(format_for_terminal(table, shutil.get_terminal_size((_PIPED_WIDTH, 0)).columns))
    if form in ("csv", "latex"):  # where nobody would see them
        for warning in table.warnings:
            print(printable(warning), file=sys.stderr)
    return 0


def _names(text: str) -> list[str]:
    if names := list(dict.fromkeys(text.replace(",", " ").split())):
        return names
    raise argparse.ArgumentTypeError("give one name, or several with commas between them")


def _choose_form(args: argparse.Namespace) -> str | None:
    forms: set[str] = set(filter(None, [args.format, args.csv and "csv", args.json and "json"]))
    if len(forms) > 1:
        raise RequestError(f"{' and '.join(sorted(forms))} are forms of one table: choose one of them.")
    if args.columns and forms & {"csv", "json"}:
        raise RequestError("CSV and JSON always have all columns: drop --columns.")
    return next(iter(forms), None)


def _select(args: argparse.Namespace) -> list[History]:
    runs, were_named = select_runs(args.runs)
    histories = read_histories(runs)
    if not were_named:
        rows = compare(histories, args.by).rows
        judged = {row.name for row in rows if row.figures}
        histories = [history for history in histories if history.name in judged and not history.settings["debug"]]
    if not histories:
        raise RequestError("No run here has been evaluated: name the runs, or add runs_dir=FOLDER.")
    return histories
