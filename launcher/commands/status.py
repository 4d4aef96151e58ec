"""`retorta status`: a table of all runs, or the story of one."""

import argparse
import time
from pathlib import Path

from launcher.commands.arguments import add_run_arguments, select_runs, split_words
from launcher.commands.output import print_json, print_result, status_as_json
from launcher.results.history import History
from launcher.results.tables import format_table
from launcher.results.usage import usage_rows
from launcher.runs.folder import Attempt, RunFolder
from launcher.runs.follow import format_duration
from launcher.runs.status import Status, read_statuses
from launcher.text import printable

EXAMPLES = """\
  retorta status                       every run in ./runs
  retorta status distill-1a2b3c4d      each attempt, why it ended, and what was done about it
  retorta status my-sweep --json
"""
_NEXT = {"retried": "started it again", "requeued": "requeued it"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser, "runs or sweeps, by default all")
    parser.add_argument("--json", action="store_true", help="print one JSON object a line, for each run")


def main(args: argparse.Namespace) -> int:
    names = split_words(args.runs)[1]
    runs, were_named = select_runs(args.runs, with_damaged=not names)
    statuses = read_statuses(runs)
    if args.json:
        for status in statuses:
            print_json(status_as_json(status))
    elif were_named and len(statuses) == 1:
        _print_story(statuses[0])
    elif statuses:
        _print_table(statuses)
    else:
        print("No runs here yet. `retorta job=distill` starts one.")
    return 0


def _print_story(status: Status) -> None:
    print_result(status)
    run = RunFolder(Path(status.path))
    has_steps = not History(run, status).only_answers
    for attempt in status.attempts:
        began = time.strftime("%m-%d %H:%M", time.localtime(attempt.started))
        took = f" for {format_duration(attempt.ended - attempt.started)}" if attempt.ended else ""
        steps = (
            f", steps {attempt.first_step} to {attempt.last_step}"
            if has_steps and attempt.last_step is not None
            else ""
        )
        story = f"\nattempt {attempt.number} on {attempt.node}, {began}{took}{steps}\n  {_describe_end(attempt)}"
        print(printable(story, keep_lines=True))
    if not status.is_live and (usage := usage_rows(run)):
        print(f"\n{format_table(list(usage.items()))}")


def _describe_end(attempt: Attempt) -> str:
    if attempt.cause is None:
        return "It completed." if attempt.outcome else "It is running."
    sentences = [attempt.cause]
    if (lost := attempt.steps_lost) is not None:
        sentences.append({0: "No step was lost.", 1: "1 step was lost."}.get(lost, f"{lost} steps were lost."))
    again = f"went on as job {attempt.successor}" if attempt.successor else _NEXT.get(attempt.outcome or "")
    if again:
        sentences.append(f"Retorta {attempt.change} and {again}." if attempt.change else f"Retorta {again}.")
    return " ".join(sentences)


def _print_table(statuses: list[Status]) -> None:
    rows = [["NAME", "STATE", "JOB", "STEP", "LOSS", "LEFT", "NOTE"]]
    for status in statuses:
        step = f"{status.step}/{status.total_steps}" if status.total_steps else "-"
        loss = "-" if status.loss is None else f"{status.loss:.4f}"
        left = "-" if status.seconds_left is None else format_duration(status.seconds_left)
        start = f" Expected at {status.expected_start[5:16].replace('T', ' ')}." if status.expected_start else ""
        said = f" It ends with: {status.last_lines[-1]}" if status.last_lines else ""
        note = " ".join(f"{status.cause or ''}{start}{said}".split())
        rows.append([status.name, status.state, status.slurm_job_id or "-", step, loss, left, note])
    print(format_table(rows))
