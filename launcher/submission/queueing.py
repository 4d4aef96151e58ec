"""Handing frozen runs to Slurm: one as a job, a sweep's as a job array for each distinct request."""

import dataclasses
import itertools
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from launcher import files
from launcher.config.schema import Config
from launcher.errors import RequestError
from launcher.requests.resources import describe_resources
from launcher.runs.folder import RunFolder, Submission
from launcher.runs.sweeps import Points, Sweep, describe_point
from launcher.slurm.script import render


@dataclasses.dataclass(frozen=True)
class Ready:
    """A run whose folder is written."""

    run: RunFolder
    config: Config
    awaited: dict[RunFolder, str | None]
    """Its unfinished parents, each with its Slurm job."""

    def submission(self, slurm_job_id: str | None = None) -> Submission:
        parents = [str(parent.path) for parent in self.awaited]
        return Submission(slurm_job_id, len(self.run.attempts()), self.run.log_size(), parents=parents)


def queue(runs: Sequence[Ready], sweep: Sweep | None) -> Iterator[Ready]:
    """Yield each run once Slurm has it."""
    for group in group_by_request(runs) if sweep else [[ready] for ready in runs]:
        from launcher.slurm.submit import submit  # submitit takes 0.15 s to import

        first = group[0]
        # Read before the job can start, and add an attempt.
        submissions = [ready.submission() for ready in group]
        script = _write_array(sweep, group) if sweep else first.run.script_file
        try:
            job_id = submit(script, first.config, *_dependency_flags(first))
        except RequestError:
            if sweep:
                script.unlink()
                shutil.rmtree(script.with_suffix(""))
            raise
        for task, (ready, submission) in enumerate(zip(group, submissions, strict=True)):
            submission.slurm_job_id = f"{job_id}_{task}" if sweep else job_id
            ready.run.save_submission(submission)
            yield ready
        what = f" {len(group)} point(s) as array {job_id}, {first.config.throttle} at a time," if sweep else ""
        print(f"Submitted{what} to {describe_resources(first.config)}")
        if first.awaited:
            print(f"It waits in the queue for {describe_parents(first)}.")


def describe_parents(ready: Ready) -> str:
    names = [parent.name for parent in ready.awaited]
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def group_by_request(runs: Sequence[Ready]) -> list[list[Ready]]:
    """The tasks of an array share their resources and the runs that they wait for."""
    groups: dict[tuple[object, ...], list[Ready]] = {}
    for ready in runs:
        request = render("resources.sbatch.j2", ready.config), ready.config.throttle, *ready.awaited
        groups.setdefault(request, []).append(ready)
    return list(groups.values())


def render_array(sweep: Sweep, logs: Path, group: list[Ready], values: Points) -> str:
    config, points = group[0].config, [(ready.run, describe_point(values[ready.run.name])) for ready in group]
    return render("array.sbatch.j2", config, name=sweep.name, points=points, logs=logs, runs_dir=sweep.path.parent)


def _dependency_flags(ready: Ready) -> list[str]:
    """A job keeps its id when it is requeued, so this holds until the parent really ends."""
    job_ids = ":".join(filter(None, ready.awaited.values()))
    return [f"--dependency=afterok:{job_ids}", "--kill-on-invalid-dep=yes"] if job_ids else []


def _write_array(sweep: Sweep, group: list[Ready]) -> Path:
    logs = next(path for n in itertools.count(1) if not (path := sweep.path / f"array-{n}").exists())
    logs.mkdir()
    for task, ready in enumerate(group):
        # Slurm says why it ended a task only in the file that it opened itself.
        (logs / f"{task}.log").symlink_to(Path("../..", ready.run.log_file.relative_to(sweep.path.parent)))
    files.write_text(script := logs.with_suffix(".sbatch"), render_array(sweep, logs, group, sweep.points()))
    return script
