"""What the verbs print about a run or a sweep, and how a submission ends: waiting, its summary and its exit status."""

import collections
import contextlib
import dataclasses
import json
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from launcher.config.units import format_bytes
from launcher.files import finite_or_null
from launcher.results.caveats import warnings_of
from launcher.results.history import History
from launcher.results.lineup import read_lineup
from launcher.results.summary import describe_answers, describe_lineup, describe_metrics
from launcher.results.tables import format_table
from launcher.runs.folder import RunFolder
from launcher.runs.follow import wait_for, watch
from launcher.runs.status import Status, read_status, read_statuses
from launcher.runs.sweeps import Sweep
from launcher.text import printable


def print_json(value: Any) -> None:
    plain = json.loads(json.dumps(value, default=dataclasses.asdict))
    print(json.dumps(finite_or_null(plain), ensure_ascii=False))


def status_as_json(status: Status) -> dict[str, Any]:
    lineup = read_lineup(Path(status.path))
    return dataclasses.asdict(status) | {"comparison": lineup and lineup.stored}


def format_size(size: int) -> str:
    return format_bytes(size) if size >= 2**20 else f"{size / 1024:.0f} KiB"


def command_for(verb: str, run_path: Path) -> str:
    """A command to paste, from the current folder."""
    words = ["retorta", *verb.split(), run_path.name]
    if run_path.parent != Path("runs").resolve():
        words.append(f"runs_dir={run_path.parent}")
    return shlex.join(words)


def print_result(status: Status) -> None:
    run = RunFolder(Path(status.path))
    history = History(run, status)
    print(describe_lineup(history), end="")
    rows = {"run": status.name, "state": status.state, "cause": status.cause, "job id": status.slurm_job_id}
    rows["it said"] = "\n".join(status.last_lines)
    rows["expected"] = status.expected_start and f"to start at {status.expected_start.replace('T', ' ')}"
    if status.total_steps and (status.is_live or not history.only_answers):
        rows["step"] = f"{status.step} of {status.total_steps}"
    rows |= describe_metrics(history)
    rows["answers"] = describe_answers(history)
    rows["log"] = str(run.log_file)
    if status.is_live:
        rows["follow"] = command_for("logs -f", run.path)
    elif status.state != "completed" and not run.config().debug:
        rows["continue"] = command_for("resume", run.path)
    elif (result := run.result()).exists() and result != history.predictions:
        rows[result.name] = str(result)
    shown = {label: text for label, text in rows.items() if text}
    width = max(map(len, shown))
    for label, text in [*shown.items(), *(("warning", warning) for warning in warnings_of(history))]:
        indented = printable(text, keep_lines=True).replace("\n", "\n" + " " * (width + 2))
        print(f"{printable(label):<{width}}  {indented}")


@contextlib.contextmanager
def messages_aside(*, as_json: bool) -> Iterator[None]:
    """Under --json, everything but the result goes to stderr."""
    with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
        yield


def conclude_run(run: RunFolder, *, wait: bool, as_json: bool) -> int:
    with messages_aside(as_json=as_json):
        status, submission = read_status(run), run.submission()
        if wait and status.is_live:
            job = f", Slurm job {submission.slurm_job_id}" if submission.slurm_job_id else ""
            with _waiting(f"Following {run.name}{job}", "run", run.path):
                status = wait_for(run, submission.log_offset)
        print_result(status)
    if as_json:
        print_json(status_as_json(status))
    return int(status.has_stopped)


def conclude_sweep(sweep: Sweep, runs: Sequence[RunFolder], *, wait: bool, as_json: bool) -> int:
    with messages_aside(as_json=as_json):
        statuses = read_statuses(runs)
        _print_sweep(sweep, statuses)
        if wait and any(status.is_live for status in statuses):
            with _waiting(f"\nWaiting for {sweep.name}", "sweep", sweep.path):
                statuses = _print_changes(runs, statuses)
            _print_sweep(sweep, statuses)
    if as_json:
        values = sweep.points()
        points = [status_as_json(status) | {"values": values[status.name]} for status in statuses]
        print_json({"name": sweep.name, "path": str(sweep.path), "points": points, "missing": sweep.missing()})
    return int(bool(sweep.missing()) or any(status.has_stopped for status in statuses))


def print_points(values: Sequence[dict[str, str]], before: dict[str, list[str]], after: dict[str, list[str]]) -> None:
    """A row for each point, with its swept values between other columns."""
    keys = dict.fromkeys(key for point in values for key in point)
    swept = {key: [" ".join(point.get(key, "-").split()) for point in values] for key in keys}
    columns = [[title, *cells] for title, cells in (*before.items(), *swept.items(), *after.items()) if any(cells)]
    print(format_table(list(zip(*columns, strict=True))))


def _print_sweep(sweep: Sweep, statuses: list[Status]) -> None:
    values = sweep.points()
    after: dict[str, list[str]] = {
        "STATE": [status.state for status in statuses],
        "JOB": [status.slurm_job_id or "" for status in statuses],
        "CAUSE": ["" if status.is_live else status.cause or "" for status in statuses],
    }
    print()
    print_points(
        [values.get(status.name, {}) for status in statuses], {"NAME": [status.name for status in statuses]}, after
    )
    counts = collections.Counter[str](status.state for status in statuses)
    counts.update("missing" for _ in sweep.missing())
    print(f"\nsweep  {sweep.name}: {', '.join(f'{count} {state}' for state, count in counts.items())}")
    verb = (
        "resume" if counts["failed"] or counts["cancelled"] else "compare" if set(counts) == {"completed"} else "status"
    )
    print(f"next   {printable(sweep.describe_missing() or command_for(verb, sweep.path))}")


def _print_changes(runs: Sequence[RunFolder], statuses: list[Status]) -> list[Status]:
    """Until none is live."""
    for latest in watch(runs):
        for before, now in zip(statuses, latest, strict=True):
            if now.state != before.state:
                print(f"{now.name} is {now.state}" + (f": {printable(now.cause)}" if now.cause else ""), flush=True)
        statuses = latest
    return statuses


@contextlib.contextmanager
def _waiting(heading: str, what: str, path: Path) -> Iterator[None]:
    print(f"{heading}. Ctrl-C leaves it running.", flush=True)
    try:
        yield
    except KeyboardInterrupt:
        print(f"\nThe {what} goes on: `{command_for('cancel', path)}` stops it.")
        raise
