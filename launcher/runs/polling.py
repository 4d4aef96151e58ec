"""Waiting for runs, without pressing on Slurm."""

import time
from collections.abc import Iterator, Sequence

from launcher.runs.folder import RunFolder
from launcher.runs.state import read_record
from launcher.runs.status import Status, read_statuses

_TICK_S = 0.1
_TICK_PER_RUN_S = 0.01
_FIRST_QUERY_S, _LONGEST_QUERY_GAP_S = 2.0, 60.0


def watch(runs: Sequence[RunFolder]) -> Iterator[list[Status]]:
    """Yield their statuses at every tick, until none is live. Slurm is asked ever more rarely while nothing changes."""
    records, statuses = [read_record(run) for run in runs], read_statuses(runs)
    gap, asked = _FIRST_QUERY_S, time.monotonic()
    yield statuses
    while any(status.is_live for status in statuses):
        time.sleep(_TICK_S + _TICK_PER_RUN_S * len(runs))
        latest = [read_record(run) for run in runs]
        if latest != records or time.monotonic() - asked >= gap:
            is_quiet = latest == records and any(record.slurm_job_id for record in records)
            gap = min(gap * 1.5, _LONGEST_QUERY_GAP_S) if is_quiet else _FIRST_QUERY_S
            statuses, records, asked = read_statuses(runs), latest, time.monotonic()
        yield statuses
