"""`retorta show`: all that it takes to repeat a run or to cite it."""

import argparse
import datetime
import itertools
import shlex
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from launcher.commands.arguments import add_run_arguments, named_or_newest
from launcher.commands.output import print_json
from launcher.config.overrides import format_setting
from launcher.errors import RequestError
from launcher.results.answers import read_mistakes
from launcher.results.caveats import warnings_of
from launcher.results.history import History, read_histories
from launcher.results.summary import class_rows, describe_lineup, figure_rows
from launcher.results.tables import format_csv, format_table
from launcher.results.usage import read_usage, sufficient_request, usage_rows
from launcher.text import printable

EXAMPLES = """\
  retorta show                       the newest run
  retorta show teacher
  retorta show teacher --json | jq .config.train
  retorta show student --mistakes > mistakes.csv
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser, "runs or sweeps, by default the newest run")
    parser.add_argument("--mistakes", action="store_true", help="print the held-out rows that it got wrong, as CSV")
    parser.add_argument("--json", action="store_true", help="print one JSON object a line, for each run")


def main(args: argparse.Namespace) -> int:
    histories = read_histories(named_or_newest(args.runs))
    if args.mistakes:
        _print_mistakes(histories, as_json=args.json)
    elif args.json:
        for history in histories:
            print_json(_as_json(history))
    else:
        print("\n\n".join(map(_as_text, histories)))
    return 0


def _print_mistakes(histories: list[History], *, as_json: bool) -> None:
    if len(histories) > 1:
        raise RequestError(f"--mistakes is for one run: name one, such as {histories[0].name}.")
    mistakes = read_mistakes(histories[0])
    if as_json:
        for mistake in mistakes:
            print_json(mistake)
        return
    first = list(itertools.islice(mistakes, 1))  # a refusal comes before the header
    measure = "probability" if first and "probability" in first[0] else "score"
    fields = ["row", "prompt", "reference", "prediction", measure]
    sys.stdout.write(format_csv([fields]))
    for mistake in itertools.chain(first, mistakes):
        sys.stdout.write(format_csv([[mistake.get(field) for field in fields]]))


def _as_json(history: History) -> dict[str, Any]:
    usage = read_usage(history.run)
    return {
        "name": history.name,
        "path": history.status.path,
        "state": history.status.state,
        "created": history.manifest["created"],
        "config": history.config,
        "versions": history.versions,
        "inputs": history.inputs,
        "metrics": history.status.metrics,
        "comparison": history.lineup and history.lineup.stored,
        "intervals": history.intervals,
        "predictions": {split: str(path) for split, path in _predictions(history).items()},
        "warnings": warnings_of(history),
        "usage": usage and vars(usage) | {"would_do": sufficient_request(history.run, usage)},
    }


def _as_text(history: History) -> str:
    created = datetime.datetime.fromtimestamp(history.manifest["created"])
    status = history.status
    state = f"{status.state}: {status.cause}" if status.cause else status.state
    sections: dict[str, Iterable[tuple[str, ...]]] = {
        f"Run {history.name}": [("state", state), ("created", f"{created:%Y-%m-%d %H:%M}"), ("folder", status.path)],
        "Config": _config_rows(history),
        "Inputs": history.inputs.items(),
        "Versions": history.versions.items(),
        "Figures": figure_rows(history),
        "Figures by model, and of earlier trainings": figure_rows(history, of_others=True),
        **{f"Classes, on {own.describe_rows()}": class_rows(own) for own in history.evaluations.values()},
        "Answers": [(name, str(path)) for name, path in _predictions(history).items()],
        "Warnings": [(warning,) for warning in warnings_of(history)],
        "Resources": usage_rows(history.run).items(),
    }
    return describe_lineup(history) + "\n\n".join(
        f"{printable(title)}\n{format_table([['', *row] for row in rows])}" for title, rows in sections.items() if rows
    )


def _predictions(history: History) -> dict[str, Path]:
    """By split. Prompts without answers are of none."""
    judged = {split: own.predictions for split, own in history.evaluations.items()}
    return judged or ({"unlabeled": history.predictions} if history.predictions else {})


def _config_rows(history: History) -> list[tuple[str]]:
    """By section, on as few lines as the terminal allows."""
    width = max(shutil.get_terminal_size((120, 0)).columns - 2, 40)
    lines: dict[str, list[str]] = {}
    for key, value in history.settings.items():
        word = f"{key}={shlex.quote(format_setting(value))}"
        section = lines.setdefault(key.rpartition(".")[0], [""])
        if section[-1] and len(section[-1]) + len(word) >= width:
            section.append("")
        section[-1] += f" {word}" if section[-1] else word
    return [(line,) for section in lines.values() for line in section]
