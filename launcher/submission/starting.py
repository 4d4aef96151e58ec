"""Starting checked runs, new or stopped, here or on Slurm. A run that is live or finished is left alone."""

import contextlib
import dataclasses
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from launcher import files
from launcher.config.schema import Config
from launcher.errors import RequestError
from launcher.requests.checker import needs_start, read_existing
from launcher.runs.folder import RunFolder
from launcher.runs.status import Status
from launcher.runs.sweeps import Points, Sweep
from launcher.submission.local_queue import run_in_turn, take_place
from launcher.submission.lock import claiming
from launcher.submission.queueing import Ready, queue


@dataclasses.dataclass(frozen=True)
class Start:
    run: RunFolder
    config: Config
    parents: list[RunFolder]
    write: Callable[[], None]
    """Makes the run's folder, or brings it up to date."""


def start(starts: Sequence[Start], sweep: Sweep | None = None, points: Points | None = None) -> None:
    """Return once Slurm has them all, or once they have all run here. `points` are added to the sweep."""
    if not starts and not sweep:
        return
    with claiming((sweep or starts[0].run).path.parent):
        # Read again: another command may have started them while these were checked.
        statuses = read_existing([run for one in starts for run in (one.run, *one.parents)])
        starts = [one for one in starts if needs_start(statuses.get(one.run))]
        runs = [Ready(one.run, one.config, _awaited(one, statuses)) for one in starts]
        unqueued = {one.run: _request_of(one.run) for one in starts}
        try:
            if sweep and points:
                sweep.add(points)  # first, so that an interrupted command leaves no point outside it
            for one in starts:
                if (status := statuses.get(one.run)) and not sweep:
                    print(f"Continuing {one.run.name}, which stopped: {status.cause}")
                one.write()
            for ready in queue([ready for ready in runs if not ready.config.runs_here], sweep):
                del unqueued[ready.run]
        except RequestError:
            _take_back(unqueued, sweep)
            raise
        here = [(ready, take_place(ready)) for ready in runs if ready.config.runs_here]
    run_in_turn(here)


def _awaited(child: Start, statuses: dict[RunFolder, Status]) -> dict[RunFolder, str | None]:
    awaited = {}
    for parent in child.parents:
        if parent == child.run:
            raise RequestError(f"{parent.name} cannot wait for itself: drop it from after=.")
        if not (status := statuses.get(parent)):
            raise RequestError(f"The run {parent.path}, whose result is needed, is gone: put it back.")
        if status.state in ("failed", "cancelled"):
            raise RequestError(f"It waits for {parent.name}, which has stopped ({status.cause}): resume it first.")
        if status.is_live and not status.slurm_job_id and not child.config.runs_here:
            raise RequestError(f"Slurm cannot wait for {parent.name}, which runs outside it: submit when it has ended.")
        if status.is_live:
            awaited[parent] = status.slurm_job_id
    return awaited


def _request_of(run: RunFolder) -> dict[Path, str]:
    """Empty for a new run."""
    return {file: file.read_text(encoding="utf-8") for file in (run.config_file, run.script_file) if file.exists()}


def _take_back(earlier: dict[RunFolder, dict[Path, str]], sweep: Sweep | None) -> None:
    """A request that is refused leaves nothing, except what Slurm has already taken."""
    for run, request in earlier.items():
        for file, text in request.items():
            with contextlib.suppress(OSError):  # the refusal may be that nothing can be written
                files.write_text(file, text)
        if not request and run.exists() and not run.attempts():
            shutil.rmtree(run.path)
    if sweep and sweep.exists() and not sweep.points():
        shutil.rmtree(sweep.path)
