"""Following runs without pressing on Slurm: their states, a log as it grows and, on a terminal, a progress bar."""

import codecs
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import TextIO

from launcher import shared_disk
from launcher.runs.folder import Progress, RunFolder
from launcher.runs.state import read_record
from launcher.runs.status import Status, read_statuses

_CHUNK_BYTES = 2**20
_FIRST_QUERY_S, _LONGEST_QUERY_GAP_S = 2.0, 60.0


def follow(run: RunFolder, has_ended: Callable[[], bool], start: int = 0, *, pauses: bool = True) -> None:
    """Print the log from byte `start` until `has_ended()`."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    unfinished_line = ""
    with _display(sys.stdout) as show:
        while True:
            ended = has_ended()
            for fresh in _read_from(run, start):
                start += len(fresh)
                *lines, unfinished_line = (unfinished_line + decoder.decode(fresh)).split("\n")
                if len(unfinished_line) > _CHUNK_BYTES:  # a program's own progress bar may never end its line
                    lines, unfinished_line = [*lines, unfinished_line], ""
                show(lines, None)
            show([unfinished_line] if ended and unfinished_line else [], run.progress())
            if ended:
                return
            time.sleep(_tick_s(run) * pauses)


def _tick_s(run: RunFolder) -> float:
    return shared_disk.pause_s(run.path.parent, local=0.1, networked=2.0)


def _read_from(run: RunFolder, start: int) -> Iterator[bytes]:
    with suppress(FileNotFoundError):
        if (size := run.log_size()) > start:
            with run.log_file.open("rb") as log:
                log.seek(start)
                while log.tell() < size and (chunk := log.read(_CHUNK_BYTES)):
                    yield chunk


def wait_for_stops(runs: Sequence[RunFolder]) -> None:
    """A run that was cancelled takes a while to save, and can be neither continued nor deleted until it has."""
    if not (stopping := [run for run in runs if _is_stopping(run)]):
        return
    for tick, statuses in enumerate(watch(stopping)):
        if not (
            names := [s.name for s, run in zip(statuses, stopping, strict=True) if s.is_live and _is_stopping(run)]
        ):
            return
        if not tick:
            print(f"Waiting for {', '.join(names)} to save and stop.", flush=True)


def _is_stopping(run: RunFolder) -> bool:
    record = read_record(run)
    if record.is_settled:
        return False
    is_cancelled = record.was_cancelled if record.slurm_job_id else record.submission.cancelled
    return is_cancelled or bool(record.attempt and record.attempt.outcome is None and run.is_asked_to_stop())


def wait_for(run: RunFolder, start: int = 0) -> Status:
    """Follow a run that this process did not start."""
    ticks, status = watch([run]), None

    def has_ended() -> bool:
        nonlocal status
        (status,) = next(ticks)
        return not status.is_live

    follow(run, has_ended, start, pauses=False)  # the ticks set the pace
    assert status
    return status


def describe_progress(progress: Progress) -> str:
    parts = [f"step {progress.step}/{progress.total_steps}"]
    if progress.loss is not None:
        parts.append(f"loss {progress.loss:.4f}")
    if progress.tokens_per_s is not None:
        parts.append(f"{progress.tokens_per_s:,.0f} tokens/s")
    if progress.seconds_left is not None:
        parts.append(f"{format_duration(progress.seconds_left)} left")
    return "  ".join(parts)


def format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds))) if 0 <= seconds < 1e12 else "?"


@contextmanager
def _display(out: TextIO) -> Iterator[Callable[[list[str], Progress | None], None]]:
    if not out.isatty():
        yield lambda lines, _: print("".join(f"{line}\n" for line in lines), end="", file=out, flush=True)
        return

    from rich.console import Console  # not needed on the way to a submission
    from rich.progress import BarColumn, Progress as Bar, TextColumn

    columns = (BarColumn(bar_width=24), TextColumn("{task.description}", markup=False))
    with Bar(*columns, console=Console(file=out), transient=True) as bar:
        task = bar.add_task("", visible=False)

        def show(lines: list[str], progress: Progress | None) -> None:
            for line in lines:
                bar.console.out(line, highlight=False)
            if progress:
                done, total = progress.step, progress.total_steps
                text = describe_progress(progress)
                bar.update(task, description=text, completed=done, total=total, visible=done < total)

        yield show


def watch(runs: Sequence[RunFolder]) -> Iterator[list[Status]]:
    """Yield their statuses at every tick, until none is live. Slurm is asked ever more rarely while nothing changes."""
    records, statuses = [read_record(run) for run in runs], read_statuses(runs)
    gap, asked = _FIRST_QUERY_S, time.monotonic()
    yield statuses
    while any(status.is_live for status in statuses):
        time.sleep(_tick_s(runs[0]) * (1 + len(runs) / 10))
        latest = [read_record(run) for run in runs]
        if latest != records or time.monotonic() - asked >= gap:
            is_quiet = latest == records and any(record.slurm_job_id for record in records)
            gap = min(gap * 1.5, _LONGEST_QUERY_GAP_S) if is_quiet else _FIRST_QUERY_S
            statuses, records, asked = read_statuses(runs), latest, time.monotonic()
        yield statuses
