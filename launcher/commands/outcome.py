"""How a submission or a resumption ends: waiting, the summary of a run or a sweep, and the exit status."""

import collections
import contextlib
import dataclasses
import sys
from collections.abc import Iterator, Sequence

from launcher.commands.output import command_for, print_json, print_result
from launcher.runs.folder import RunFolder
from launcher.runs.polling import watch
from launcher.runs.status import Status, read_statuses
from launcher.runs.sweeps import Sweep


@contextlib.contextmanager
def talking(*, as_json: bool) -> Iterator[None]:
    """Under --json, everything but the result goes to stderr."""
    with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
        yield


def conclude_run(status: Status, *, as_json: bool) -> int:
    with talking(as_json=as_json):
        print_result(status)
    if as_json:
        print_json(status)
    return _exit_status([status])


def conclude_sweep(sweep: Sweep, runs: Sequence[RunFolder], *, wait: bool, as_json: bool) -> int:
    with talking(as_json=as_json):
        statuses = read_statuses(runs)
        _print_sweep(sweep, statuses)
        if wait and any(status.is_live for status in statuses):
            statuses = _wait(sweep, runs, statuses)
            _print_sweep(sweep, statuses)
    if as_json:
        values = sweep.points()
        points = [dataclasses.asdict(status) | {"values": values[status.name]} for status in statuses]
        print_json({"name": sweep.name, "path": str(sweep.path), "points": points})
    return _exit_status(statuses)


def print_points(values: Sequence[dict[str, str]], before: dict[str, list[str]], after: dict[str, list[str]]) -> None:
    """A row for each point, with its swept values between other columns."""
    keys = dict.fromkeys(key for point in values for key in point)
    swept = {key: [" ".join(point.get(key, "-").split()) for point in values] for key in keys}
    columns = [[title, *cells] for title, cells in (*before.items(), *swept.items(), *after.items()) if any(cells)]
    widths = [max(map(len, column)) for column in columns]
    for row in zip(*columns, strict=True):
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _print_sweep(sweep: Sweep, statuses: list[Status]) -> None:
    values = sweep.points()
    after: dict[str, list[str]] = {
        "STATE": [status.state for status in statuses],
        "JOB": [status.slurm_job_id or "" for status in statuses],
        "CAUSE": ["" if status.is_live else status.cause or "" for status in statuses],
    }
    print()
    print_points([values[status.name] for status in statuses], {"NAME": [status.name for status in statuses]}, after)
    counts = collections.Counter(status.state for status in statuses)
    print(f"\nsweep  {sweep.name}: {', '.join(f'{count} {state}' for state, count in counts.items())}")
    verb = "resume" if _exit_status(statuses) else "compare" if set(counts) == {"completed"} else "status"
    print(f"next   {command_for(verb, sweep.path)}")


def _wait(sweep: Sweep, runs: Sequence[RunFolder], statuses: list[Status]) -> list[Status]:
    print(f"\nWaiting for {sweep.name}. Ctrl-C leaves it running.", flush=True)
    try:
        for latest in watch(runs):
            for before, now in zip(statuses, latest, strict=True):
                if now.state != before.state:
                    print(f"{now.name} is {now.state}" + (f": {now.cause}" if now.cause else ""), flush=True)
            statuses = latest
    except KeyboardInterrupt:
        print(f"\nThe sweep goes on: `{command_for('cancel', sweep.path)}` stops it.")
        raise
    return statuses


def _exit_status(statuses: list[Status]) -> int:
    return int(any(status.state in ("failed", "cancelled") for status in statuses))
