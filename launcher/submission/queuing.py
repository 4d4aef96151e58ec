"""Handing frozen runs to Slurm, so that each has exactly one job whatever happens around sbatch.

Before the call, each run records the script and the jobs that this script already had. A job of it that is not among
those is the run's own, even if its id never comes back.
"""

import contextlib
import dataclasses
import itertools
import os
import shutil
import socket
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

import psutil

from launcher import files
from launcher.config.schema import Config
from launcher.errors import RequestError
from launcher.requests.chains import parents_of
from launcher.requests.request import Request
from launcher.requests.resources import describe_resources
from launcher.runs.folder import RunFolder, Submission
from launcher.runs.state import Waiter, read_record
from launcher.runs.sweeps import Points, Sweep, describe_point
from launcher.slurm.script import render
from launcher.slurm.tools import Queue, call, is_configured, largest_array, query_queue
from launcher.submission.freeze import birth_of

_LOOKS_FOR_LOST_JOB, _LOOK_GAP_S = 4, 1.0
_LONGEST_WAIT_S = 120


class OutcomeUnknown(RequestError):
    """Slurm may yet make the job, so its runs must stay."""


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

    def reserve(self, script: Path | None = None, task: int | None = None, earlier: Iterable[str] = ()) -> Submission:
        """Record that this command starts it, so that it shows as pending and no other does."""
        name = str(script) if script else None
        waiter = Waiter(socket.gethostname(), os.getpid(), time.time(), name, task, sorted(earlier))
        parents = [str(parent.path) for parent in self.awaited]
        submission = Submission(None, len(self.run.attempts()), self.run.log_size(), False, parents, vars(waiter))
        self.run.save_submission(submission)
        return submission


def group_for_slurm(starts: Sequence[Start]) -> list[list[Start]]:
    """The tasks of an array share their resources and the runs that they wait for. The site limits their number."""
    groups: dict[tuple[object, ...], list[Start]] = {}
    for one in starts:
        if not one.config.runs_here:
            shared = render("resources.sbatch.j2", one.config), one.config.throttle, *one.awaited
            groups.setdefault(shared, []).append(one)
    most = max(largest_array(), 1) if sum(map(len, groups.values())) > 1 and is_configured() else len(starts)
    return [group[first : first + most] for group in groups.values() for first in range(0, len(group), most)]


def await_running_sbatch(runs: Iterable[RunFolder]) -> None:
    """It outlives a command that was killed, and may not have reached Slurm yet."""
    scripts = {waiter.script for run in runs if (waiter := read_record(run).waiter) and waiter.script}
    processes = psutil.process_iter(["cmdline"]) if scripts else ()
    calls = [
        p for p in processes if (words := p.info["cmdline"]) and words[-1] in scripts and "sbatch" in str(words[:-1])
    ]
    psutil.wait_procs([process for process in calls if _is_at_work(process)], _LONGEST_WAIT_S)


def _is_at_work(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def end_stray_jobs(new_runs: Sequence[RunFolder], queue: Queue) -> None:
    """A job whose run was deleted could still write where a new run of its name is about to be."""
    if not (strays := {job_id for run in new_runs for job_id in queue.live_jobs_of(run.script_file)}):
        return
    print(f"Cancelling job {', '.join(sorted(strays))}, whose run of this name has been deleted.")
    call("scancel", *strays)
    deadline = time.monotonic() + _LONGEST_WAIT_S
    while time.monotonic() < deadline:
        jobs = query_queue((), ()).jobs
        if not any(job_id in jobs and jobs[job_id].is_running for job_id in strays):
            return
        time.sleep(_LOOK_GAP_S)


def queue_group(group: list[Start], sweep: Sweep | None, queue: Queue) -> None:
    """A sweep's points as an array, or else one run as a job. `queue` is from before this command submitted any."""
    from launcher.slurm.submit import Unanswered, submit  # submitit takes 0.15 s to import

    first = group[0]
    script = _write_array(sweep, group) if sweep else first.run.script_file
    # Slurm may have been silent when it was asked, so also those that the runs know of.
    known = filter(None, (read_record(one.run).slurm_job_id for one in group))
    earlier = {job_id.partition("_")[0] for job_id in (*queue.jobs_of(script), *known)}
    submissions = [one.reserve(script, task if sweep else None, earlier) for task, one in enumerate(group)]
    # A job keeps its id when it is requeued, so this holds until the parent really ends.
    parents = ":".join(filter(None, first.awaited.values()))
    flags = [f"--dependency=afterok:{parents}", "--kill-on-invalid-dep=yes"] if parents else []
    try:
        job_id = submit(script, first.config, *flags)
    except Unanswered as error:
        if not (found := _find_lost_job(Waiter(**submissions[0].waiter or {}))):
            raise OutcomeUnknown(
                f"Slurm may not have taken the job ({error}): repeat the command, which makes no second one."
            ) from None
        job_id = found
    except RequestError:
        if sweep:
            script.unlink()
            shutil.rmtree(script.with_suffix(""))
        raise
    for task, (one, submission) in enumerate(zip(group, submissions, strict=True)):
        own_id = f"{job_id}_{task}" if sweep else job_id
        with contextlib.suppress(OSError):  # the run finds its job all the same
            if one.run.submission() == submission:  # or it was cancelled already
                one.run.save_submission(dataclasses.replace(submission, slurm_job_id=own_id, waiter=None))
    what = f" {len(group)} point(s) as array {job_id}, {first.config.throttle} at a time," if sweep else ""
    print(f"Submitted{what} to {describe_resources(first.config)}")
    if first.awaited:
        print(f"It waits in the queue for {submissions[0].describe_parents()}.")


def _find_lost_job(waiter: Waiter) -> str | None:
    for _ in range(_LOOKS_FOR_LOST_JOB):
        if job_id := waiter.find_job(query_queue((), ())):
            return job_id.partition("_")[0]
        time.sleep(_LOOK_GAP_S)
    return None


def render_array(sweep: Sweep, logs: Path, group: list[Start], values: Points) -> str:
    points = [(one.run, describe_point(values[one.run.name]), birth_of(one.run)) for one in group]
    config = group[0].config
    return render("array.sbatch.j2", config, name=sweep.name, points=points, logs=logs, runs_dir=sweep.path.parent)


def _write_array(sweep: Sweep, group: list[Start]) -> Path:
    logs = next(path for n in itertools.count(1) if not (path := sweep.path / f"array-{n}").exists())
    logs.mkdir()
    for task, one in enumerate(group):
        # Slurm says why it ended a task only in the file that it opened itself.
        (logs / f"{task}.log").symlink_to(Path("../..", one.run.log_file.relative_to(sweep.path.parent)))
    files.write_text(script := logs.with_suffix(".sbatch"), render_array(sweep, logs, group, sweep.points()))
    return script
