"""Starting checked runs: write their folders, then hand them to Slurm or reserve them for this machine."""

import contextlib
import dataclasses
import itertools
import os
import shutil
import socket
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import psutil

from launcher import files
from launcher.config.schema import Config
from launcher.errors import RequestError, refusing_os_errors
from launcher.requests.chains import parents_of
from launcher.requests.identity import differing_keys, stored_identity
from launcher.requests.request import Request
from launcher.requests.resources import describe_resources
from launcher.runs.folder import Points, RunFolder, Submission, Sweep, describe_point
from launcher.runs.status import Status, needs_start, read_existing
from launcher.slurm.script import render
from launcher.submission.freeze import Freezer, update

_STALE_LOCK_S = 300


@dataclasses.dataclass
class Start:
    run: RunFolder
    config: Config
    parents: list[RunFolder]
    request: Request | None = None
    """What to write in the run's folder; None leaves it as it is."""
    kind: Literal["submit", "resume", "refreeze"] = "submit"
    awaited: dict[RunFolder, str | None] = dataclasses.field(default_factory=dict)
    """Its unfinished parents, each with its Slurm job."""

    @classmethod
    def of(cls, request: Request, run: RunFolder) -> "Start":
        return cls(run, request.config, parents_of(request.config, request.inputs), request)

    def submission(self) -> Submission:
        parents = [str(parent.path) for parent in self.awaited]
        return Submission(None, len(self.run.attempts()), self.run.log_size(), parents=parents)


def start(
    starts: Sequence[Start], sweep: Sweep | None = None, points: Points | None = None
) -> dict[RunFolder, Submission]:
    """Return the runs that are for this machine, which the caller must run. `points` are added to the sweep."""
    if not starts and not sweep:
        return {}
    with _locked((sweep or starts[0].run).path.parent):
        # Read again: another command may have started them while these were checked.
        statuses = read_existing([run for one in starts for run in (one.run, *one.parents)])
        starts = [one for one in starts if needs_start(statuses.get(one.run))]
        for one in starts:
            one.awaited = _awaited(one, statuses)
        unqueued, freezer = {one.run: _request_of(one.run) for one in starts}, Freezer()
        try:
            if sweep and points:
                sweep.add(points)  # first, so that an interrupted command leaves no point outside it
            for one in starts:
                if (status := statuses.get(one.run)) and not sweep:
                    print(f"Continuing {one.run.name}, which stopped: {status.cause}")
                if one.request:
                    _write(one.request, one.run, one.kind, freezer)
            for group in group_for_slurm(starts):
                _queue(group, sweep)
                for one in group:
                    del unqueued[one.run]
        except RequestError:
            _roll_back(unqueued, sweep)
            raise
        return {one.run: _reserve(one) for one in starts if one.config.runs_here}


def _write(request: Request, run: RunFolder, kind: str, freezer: Freezer) -> None:
    if kind == "refreeze":
        freezer.refreeze(request, run)
    elif not run.exists():
        freezer.create(request, run)
    elif kind == "submit" and (
        request.is_fresh or differing_keys(stored_identity(run, request.given), request.identity)
    ):
        raise RequestError(f"{run.name} was just taken by another command: try again.")
    else:
        update(request.config, run)


def group_for_slurm(starts: Sequence[Start]) -> list[list[Start]]:
    """The tasks of an array share their resources and the runs that they wait for."""
    groups: dict[tuple[object, ...], list[Start]] = {}
    for one in starts:
        if not one.config.runs_here:
            shared = render("resources.sbatch.j2", one.config), one.config.throttle, *one.awaited
            groups.setdefault(shared, []).append(one)
    return list(groups.values())


def _queue(group: list[Start], sweep: Sweep | None) -> None:
    """A sweep's points as an array, or else one run as a job."""
    from launcher.slurm.submit import submit  # submitit takes 0.15 s to import

    first = group[0]
    submissions = [one.submission() for one in group]  # before the job can start, and add an attempt
    script = _write_array(sweep, group) if sweep else first.run.script_file
    # A job keeps its id when it is requeued, so this holds until the parent really ends.
    parents = ":".join(filter(None, first.awaited.values()))
    flags = [f"--dependency=afterok:{parents}", "--kill-on-invalid-dep=yes"] if parents else []
    try:
        job_id = submit(script, first.config, *flags)
    except RequestError:
        if sweep:
            script.unlink()
            shutil.rmtree(script.with_suffix(""))
        raise
    for task, (one, submission) in enumerate(zip(group, submissions, strict=True)):
        submission.slurm_job_id = f"{job_id}_{task}" if sweep else job_id
        one.run.save_submission(submission)
    what = f" {len(group)} point(s) as array {job_id}, {first.config.throttle} at a time," if sweep else ""
    print(f"Submitted{what} to {describe_resources(first.config)}")
    if first.awaited:
        print(f"It waits in the queue for {submissions[0].describe_parents()}.")


def _reserve(one: Start) -> Submission:
    """Record that this command will run it, so that it shows as pending and no other does."""
    submission = one.submission()
    submission.waiter = {"node": socket.gethostname(), "pid": os.getpid(), "started": time.time()}
    one.run.save_submission(submission)
    return submission


def render_array(sweep: Sweep, logs: Path, group: list[Start], values: Points) -> str:
    config, points = group[0].config, [(one.run, describe_point(values[one.run.name])) for one in group]
    return render("array.sbatch.j2", config, name=sweep.name, points=points, logs=logs, runs_dir=sweep.path.parent)


def _write_array(sweep: Sweep, group: list[Start]) -> Path:
    logs = next(path for n in itertools.count(1) if not (path := sweep.path / f"array-{n}").exists())
    logs.mkdir()
    for task, one in enumerate(group):
        # Slurm says why it ended a task only in the file that it opened itself.
        (logs / f"{task}.log").symlink_to(Path("../..", one.run.log_file.relative_to(sweep.path.parent)))
    files.write_text(script := logs.with_suffix(".sbatch"), render_array(sweep, logs, group, sweep.points()))
    return script


def _awaited(child: Start, statuses: dict[RunFolder, Status]) -> dict[RunFolder, str | None]:
    awaited = {}
    for parent in child.parents:
        if parent == child.run:
            raise RequestError(f"{parent.name} cannot wait for itself: drop it from after=.")
        if not (status := statuses.get(parent)):
            raise RequestError(f"The run {parent.path}, whose result is needed, is gone: put it back.")
        if status.has_stopped:
            raise RequestError(f"It waits for {parent.name}, which has stopped ({status.cause}): resume it first.")
        if status.is_live and not status.slurm_job_id and not child.config.runs_here:
            raise RequestError(f"Slurm cannot wait for {parent.name}, which runs outside it: submit when it has ended.")
        if status.is_live:
            awaited[parent] = status.slurm_job_id
    return awaited


def _request_of(run: RunFolder) -> dict[Path, str]:
    """Empty for a new run."""
    return {file: file.read_text(encoding="utf-8") for file in (run.config_file, run.script_file) if file.exists()}


def _roll_back(earlier: dict[RunFolder, dict[Path, str]], sweep: Sweep | None) -> None:
    """A request that is refused leaves nothing, except what Slurm has already taken."""
    for run, request in earlier.items():
        for file, text in request.items():
            with contextlib.suppress(OSError):  # the refusal may be that nothing can be written
                files.write_text(file, text)
        if not request and run.exists() and not run.attempts():
            shutil.rmtree(run.path)
    if sweep and sweep.exists() and not sweep.points():
        shutil.rmtree(sweep.path)


@contextlib.contextmanager
def _locked(runs_dir: Path) -> Iterator[None]:
    """So that two commands do not both submit one run. A file works on NFS and Lustre, where flock may not."""
    lock = runs_dir / ".submitting"
    with refusing_os_errors(f"write {runs_dir}", "choose another runs_dir="):
        runs_dir.mkdir(parents=True, exist_ok=True)
        while not _try_lock(lock):
            time.sleep(0.1)
    try:
        yield
    finally:
        lock.unlink(missing_ok=True)


def _try_lock(lock: Path) -> bool:
    try:
        files.write_json(lock, {"node": socket.gethostname(), "pid": os.getpid()}, exclusive=True)
    except FileExistsError:
        with contextlib.suppress(FileNotFoundError):
            if _is_abandoned(lock):
                lock.unlink()
        return False
    return True


def _is_abandoned(lock: Path) -> bool:
    if time.time() - lock.stat().st_mtime > _STALE_LOCK_S:
        return True
    holder = files.read_json(lock)
    return bool(holder) and holder["node"] == socket.gethostname() and not psutil.pid_exists(holder["pid"])
