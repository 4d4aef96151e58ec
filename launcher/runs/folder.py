"""The folders of runs and of sweeps: the one record of what was asked and what happened. See docs/run-folder.md."""

import dataclasses
import json
import time
from pathlib import Path
from typing import Any, Literal

import yaml

from launcher import files
from launcher.config.fields import build
from launcher.config.schema import Config
from launcher.config.stored import load_yaml
from launcher.errors import RequestError, suggest

FORMAT_VERSION = 2
CACHE_FOLDER = ".retorta-cache"  # beside the runs
NOT_FIGURES = ("time", "attempt", "step")  # of the numbers in an event

Outcome = Literal["completed", "failed", "cancelled", "retried", "requeued", "interrupted"]
Fault = Literal[
    "error",
    "cancel",
    "time_limit",
    "preemption",
    "slurm",
    "launch",
    "node",
    "killed",
    "lost_contact",
    "hang",
    "host_memory",
    "gpu_memory",
]
Points = dict[str, dict[str, str]]
"""By the name of each point's run, the values of the swept keys as they were typed."""
Remedy = Literal["shrink", "more_memory", "avoid_node"]


@dataclasses.dataclass
class Attempt:
    """One start of the ranks. It has no outcome while it runs, or if its supervisor was killed."""

    number: int
    node: str
    slurm_job_id: str | None
    pid: int
    started: float
    ended: float | None = None
    outcome: Outcome | None = None
    fault: Fault | None = None
    cause: str | None = None
    remedy: Remedy | None = None
    change: str | None = None
    """The remedy, in words."""
    successor: str | None = None
    """The Slurm job that took over, where this one could not be requeued."""
    first_step: int | None = None
    """The step that it went on from."""
    last_step: int | None = None
    saved_step: int | None = None
    """The run's newest checkpoint at its end."""
    steps_lost: int | None = None
    """Those to be done again. Only `status` fills it in, since the next attempt may find a checkpoint damaged."""
    advanced: bool = False
    """It saved further than any attempt before."""

    @property
    def is_open(self) -> bool:
        """Its supervisor is still at work, unless it was killed."""
        return self.outcome in (None, "retried")


@dataclasses.dataclass
class Submission:
    """The latest request to run. Only commands write it, and only supervisors write attempts."""

    slurm_job_id: str | None = None
    attempts_before: int = 0
    log_offset: int = 0
    cancelled: bool = False
    parents: list[str] = dataclasses.field(default_factory=list)
    """The folders of the runs that it waits for."""
    waiter: dict[str, Any] | None = None
    """The `node`, `pid` and `started` of the command that will run it on its own machine."""

    def describe_parents(self) -> str:
        names = [Path(parent).name for parent in self.parents]
        return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


@dataclasses.dataclass(frozen=True)
class _Entry:
    """As an attribute of a run or a sweep, a path in its folder."""

    name: str

    def __get__(self, folder: "RunFolder | Sweep", _owner: object) -> Path:
        return folder.path / self.name


@dataclasses.dataclass(frozen=True)
class RunFolder:
    path: Path

    manifest_file = _Entry("run.json")
    config_file = _Entry("config.yaml")
    script_file = _Entry("job.sbatch")
    events_file = _Entry("events.jsonl")
    metrics_file = _Entry("metrics.json")
    log_file = _Entry("logs/run.log")
    code_dir = _Entry("code")
    work_dir = _Entry("work")
    checkpoints_dir = _Entry("checkpoints")
    model_dir = _Entry("model")
    state_dir = _Entry("state")
    progress_file = _Entry("state/progress.json")
    stop_file = _Entry("state/stop")
    reserve_file = _Entry("state/reserve")  # holds room on the disk for recording an attempt's end

    @property
    def name(self) -> str:
        return self.path.name

    def ranks_dir(self, attempt: int) -> Path:
        return self.state_dir / f"ranks-{attempt}"

    def exists(self) -> bool:
        return self.manifest_file.is_file()

    def manifest(self) -> dict[str, Any]:
        manifest: dict[str, Any] = files.read_json(self.manifest_file)
        if manifest["format"] > FORMAT_VERSION:
            raise RequestError(
                f"{self.path} was written by Retorta {manifest['retorta']}, in a newer format: upgrade Retorta."
            )
        return manifest

    def result(self) -> Path:
        """What `run:NAME` stands for, as the job's `check` declared."""
        return self.path / str(self.manifest().get("result", "model"))

    def config(self) -> Config:
        return build(Config, self.stored_config())

    def stored_config(self) -> dict[str, Any]:
        """As it was written: a run of another release may have keys that this one lacks."""
        try:
            return dict(load_yaml(self.config_file.read_text(encoding="utf-8")))
        except (FileNotFoundError, ValueError, TypeError, yaml.YAMLError):
            raise RequestError(f"{self.config_file} is missing or damaged: mend it, or move the run away.") from None

    def metrics(self) -> dict[str, Any]:
        """A user's program may write the file, and leave anything in it."""
        try:
            found = files.read_json(self.metrics_file)
        except ValueError:
            return {}
        return found if isinstance(found, dict) else {}

    def log_size(self) -> int:
        return self.log_file.stat().st_size if self.log_file.exists() else 0

    def submission(self) -> Submission:
        return Submission(**files.read_json(self.state_dir / "submission.json") or {})

    def save_submission(self, submission: Submission) -> None:
        files.write_json(self.state_dir / "submission.json", dataclasses.asdict(submission))

    def attempts(self) -> list[Attempt]:
        found = (Attempt(**files.read_json(path)) for path in self.state_dir.glob("attempt-*.json"))
        return sorted(found, key=lambda attempt: attempt.number)

    def has_completed(self) -> bool:
        return any(attempt.outcome == "completed" for attempt in self.attempts())

    def attempt_file(self, attempt: Attempt) -> Path:
        """Its modification time is the supervisor's heartbeat."""
        return self.state_dir / f"attempt-{attempt.number}.json"

    def save_attempt(self, attempt: Attempt, *, exclusive: bool = False) -> None:
        files.write_json(self.attempt_file(attempt), dataclasses.asdict(attempt), exclusive=exclusive)

    def append_event(self, event: str, **details: Any) -> None:
        line = json.dumps({"event": event, "time": round(time.time(), 3), **files.finite_or_null(details)})
        with self.events_file.open("a+b") as file:
            # A killed writer may have left half a line, which must not swallow this one.
            if file.tell():
                file.seek(-1, 2)
                line = line if file.read(1) == b"\n" else "\n" + line
            file.write(line.encode() + b"\n")

    def events(self, max_bytes: int = 2**40) -> list[dict[str, Any]]:
        """The events in the last `max_bytes` of the file, less any line that a crash cut short."""
        events = []
        for line in files.read_tail(self.events_file, max_bytes).splitlines():
            try:
                event = json.loads(line)
            except ValueError:
                continue
            if isinstance(event, dict) and "event" in event:
                events.append(event)
        return events


@dataclasses.dataclass(frozen=True)
class Sweep:
    """Its points are ordinary runs beside it, so it holds only their list and its array scripts."""

    path: Path

    file = _Entry("sweep.json")

    @property
    def name(self) -> str:
        return self.path.name

    def exists(self) -> bool:
        return self.file.is_file()

    def points(self) -> Points:
        """Less those whose folders were deleted."""
        stored = files.read_json(self.file) or {"format": FORMAT_VERSION, "points": {}}
        if stored["format"] > FORMAT_VERSION:
            raise RequestError(f"{self.path} was written in a newer format: upgrade Retorta.")
        return {name: values for name, values in stored["points"].items() if self._run(name).exists()}

    def runs(self) -> list[RunFolder]:
        return [self._run(name) for name in self.points()]

    def add(self, points: Points) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        files.write_json(self.file, {"format": FORMAT_VERSION, "points": self.points() | points})

    def _run(self, name: str) -> RunFolder:
        return RunFolder(self.path.with_name(name))


def list_runs(runs_dir: Path) -> list[RunFolder]:
    """Oldest first."""
    manifests = (path for path in runs_dir.glob("*/run.json") if not path.parent.name.startswith("."))
    return [RunFolder(path.parent) for path in sorted(manifests, key=lambda path: path.stat().st_mtime)]


def find_run(runs_dir: Path, name: str) -> RunFolder:
    """A run by its name, or by the path of its folder."""
    for path in (runs_dir / name, Path(name).expanduser()):
        if (run := RunFolder(path.resolve())).exists():
            return run
    if names := [run.name for run in list_runs(runs_dir)]:
        raise RequestError(f"There is no run {name} in {runs_dir}: {suggest(name, names[-20:])}")
    raise RequestError(f"There is no run in {runs_dir}: add runs_dir=FOLDER if {name} is elsewhere.")


def list_sweeps(runs_dir: Path) -> list[Sweep]:
    """Oldest first."""
    return [Sweep(file.parent) for file in sorted(runs_dir.glob("*/sweep.json"), key=lambda f: f.stat().st_mtime)]


def find_sweep(runs_dir: Path, name: str) -> Sweep | None:
    """By its name, or by the path of its folder."""
    if RunFolder(runs_dir / name).exists():
        return None
    candidates = (Sweep(path.resolve()) for path in (runs_dir / name, Path(name).expanduser()))
    return next((sweep for sweep in candidates if sweep.exists()), None)


def find_runs(runs_dir: Path, name: str) -> list[RunFolder]:
    """A sweep's points, or the one run of that name."""
    if not (sweep := find_sweep(runs_dir, name)):
        return [find_run(runs_dir, name)]
    if not (runs := sweep.runs()):
        raise RequestError(f"The runs of the sweep {sweep.name} were all deleted: submit it again.")
    return runs


def describe_point(values: dict[str, str]) -> str:
    """On one line, whatever the values hold."""
    return " ".join(f"{key}={text if text.isprintable() else repr(text)}" for key, text in values.items())
