"""A run's folder: the one record of what was asked and what happened. See docs/run-folder.md."""

import contextlib
import dataclasses
import json
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import yaml

from launcher import files, shared_disk
from launcher.config.fields import build
from launcher.config.schema import Config
from launcher.config.stored import load_yaml
from launcher.credentials import hide_secrets
from launcher.errors import Damaged, RequestError, suggest
from launcher.runs import events
from launcher.runs.events import Event
from launcher.runs.records import UnixTime, as_record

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
Remedy = Literal["shrink", "more_memory", "avoid_node"]


@dataclasses.dataclass
class Attempt:
    """One start of the ranks. It has no outcome while it runs, or if its supervisor was killed."""

    number: int
    node: str
    slurm_job_id: str | None
    pid: int
    started: UnixTime
    ended: UnixTime | None = None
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
    """The command that will run it on its own machine, or that is handing it to Slurm: see `state.Waiter`."""

    def describe_parents(self) -> str:
        names = [Path(parent).name for parent in self.parents]
        return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


@dataclasses.dataclass
class Progress:
    step: int
    total_steps: int
    loss: float | None = None
    tokens_per_s: float | None = None
    seconds_left: float | None = None
    attempt: int | None = None
    first_step: int = 0


@dataclasses.dataclass
class _Manifest:
    """What is relied on of `run.json`."""

    format: int
    retorta: str
    created: UnixTime
    identity: dict[str, Any]
    inputs: dict[str, Any]
    source: str = ""
    result: str = "model"
    packages: list[str] = dataclasses.field(default_factory=list)
    watched: dict[str, str] = dataclasses.field(default_factory=dict)
    variant: dict[str, str] = dataclasses.field(default_factory=dict)
    refrozen: list[Any] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class _StoredConfig:
    """What is relied on of `config.yaml`, before it is checked as a Config."""

    cluster: dict[str, Any]
    job: dict[str, Any]
    debug: bool
    planned: list[str]
    data: dict[str, Any]
    train: dict[str, Any]
    recovery: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class _Entry:
    """As an attribute of a run, a path in its folder."""

    name: str

    def __get__(self, folder: "RunFolder", _owner: object) -> Path:
        return folder.path / self.name


@dataclasses.dataclass(frozen=True)
class RunFolder:
    """Without `run.json` or `config.yaml` it is Damaged. A damaged file in `state/` is done without."""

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
    submission_file = _Entry("state/submission.json")
    events_index_file = _Entry("state/events-index.json")
    cached_dir = _Entry("state/cached")
    progress_file = _Entry("state/progress.json")
    stop_file = _Entry("state/stop")
    reserve_file = _Entry("state/reserve")  # holds room on the disk for recording an attempt's end

    @property
    def name(self) -> str:
        return self.path.name

    def ranks_dir(self, attempt: int) -> Path:
        return self.state_dir / f"ranks-{attempt}"

    def exists(self) -> bool:
        if self.manifest_file.is_file():
            return True
        shared_disk.refresh_folder(self.path)  # another login node may just have made it
        return self.manifest_file.is_file()

    def owner(self) -> int:
        try:
            return self.path.stat().st_uid
        except FileNotFoundError:  # deleted a moment ago
            return os.getuid()

    def manifest(self) -> dict[str, Any]:
        try:
            manifest = files.read_object(self.manifest_file)
        except OSError as error:
            raise Damaged(f"Cannot read {self.manifest_file} ({error.strerror}): check its permissions.") from None
        if isinstance(version := manifest.get("format"), int) and version > FORMAT_VERSION:
            raise Damaged(
                f"{self.path} was written by Retorta {manifest.get('retorta')}, in a newer format: upgrade Retorta."
            )
        if not manifest and not self.exists():
            raise Damaged(f"{self.path} has been deleted: submit it again.")
        if not as_record(_Manifest, manifest):
            raise self._damaged(self.manifest_file)
        return manifest

    def birth(self) -> str:
        """It tells this run from an earlier or a later one of its name."""
        return str(self.manifest()["created"])

    def was_deleted(self, birth: str) -> bool:
        """Or replaced. A file server that is away, or a damaged file, proves neither."""
        try:
            return str(json.loads(shared_disk.read_bytes(self.manifest_file))["created"]) != birth
        except FileNotFoundError:
            return True
        except (OSError, ValueError, LookupError, TypeError):
            return False

    def result(self) -> Path:
        """What `run:NAME` stands for, as the job's `check` declared."""
        return self.path / str(self.manifest().get("result", "model"))

    def config(self) -> Config:
        stored = self.stored_config()
        try:
            return build(Config, stored)
        except RequestError as error:
            raise Damaged(f"{self.config_file} cannot be used: {error}") from None

    def stored_config(self) -> dict[str, Any]:
        """As it was written: a run of another release may have keys that this one lacks."""
        with contextlib.suppress(OSError, ValueError, RecursionError, yaml.YAMLError):
            stored: dict[str, Any] = load_yaml(self.config_file.read_text(encoding="utf-8"))
            if as_record(_StoredConfig, stored) and isinstance(stored["job"].get("name"), str):
                return stored
        raise self._damaged(self.config_file)

    def _damaged(self, file: Path) -> Damaged:
        return Damaged(f"{file} is missing or damaged: restore it, or delete the run with `retorta rm {self.name}`.")

    def metrics(self) -> dict[str, Any]:
        """A user's program may write the file, and leave anything in it."""
        return files.read_object(self.metrics_file)

    def progress(self) -> Progress | None:
        return as_record(Progress, files.read_object(self.progress_file))

    def log_size(self) -> int:
        try:
            return shared_disk.stat(self.log_file).st_size
        except PermissionError:  # a colleague's, which holds a secret
            return self.log_file.stat().st_size
        except FileNotFoundError:
            return 0

    def is_asked_to_stop(self) -> bool:
        return shared_disk.exists(self.stop_file)

    def submission(self) -> Submission:
        return self._stored_submission() or Submission()

    def _stored_submission(self) -> Submission | None:
        return as_record(Submission, files.read_object(self.submission_file) or None)

    def save_submission(self, submission: Submission) -> None:
        files.write_json(self.submission_file, dataclasses.asdict(submission))

    def attempts(self) -> list[Attempt]:
        return [attempt or self._attempt_from_events(number) for number, attempt in self._stored_attempts().items()]

    def _stored_attempts(self) -> dict[int, Attempt | None]:
        names = (re.fullmatch(r"attempt-([1-9]\d*)\.json", path.name) for path in self.state_dir.glob("attempt-*"))
        numbers = sorted(int(name[1]) for name in names if name)
        return {
            number: as_record(
                Attempt, files.read_object(self.state_dir / f"attempt-{number}.json") | {"number": number}
            )
            for number in numbers
        }

    def _attempt_from_events(self, number: int) -> Attempt:
        """For one whose file is damaged."""
        own = {event["event"]: event for event in self.events() if event.get("attempt") == number}
        start, end = own.get("attempt_started", {}), own.get("attempt_ended", {})
        unknown = Attempt(number, "an unknown node", None, 0, self.state_dir.stat().st_mtime)
        told = {key: value for key, value in (start | end).items() if key in vars(unknown)}
        times = {key: event.get("time") for key, event in (("started", start), ("ended", end)) if event}
        return as_record(Attempt, vars(unknown) | told | times | {"number": number}) or unknown

    def damaged_state(self) -> list[Path]:
        """The files of `state/` that are being done without."""
        attempts = {self.state_dir / f"attempt-{number}.json": read for number, read in self._stored_attempts().items()}
        records = {self.submission_file: self._stored_submission(), self.progress_file: self.progress(), **attempts}
        return [file for file, record in records.items() if not record and file.exists()]

    def mend_state(self) -> None:
        """Before it goes on, perhaps with frozen code that could not do without them."""
        damaged = self.damaged_state()
        for attempt in self.attempts() if damaged else ():
            if self.attempt_file(attempt) in damaged:
                self.save_attempt(attempt)
        for file in {self.submission_file, self.progress_file}.intersection(damaged):
            file.unlink()

    def has_completed(self) -> bool:
        return any(attempt.outcome == "completed" for attempt in self.attempts())

    def attempt_file(self, attempt: Attempt) -> Path:
        """Its modification time is the supervisor's heartbeat."""
        return self.state_dir / f"attempt-{attempt.number}.json"

    def save_attempt(self, attempt: Attempt, *, exclusive: bool = False) -> None:
        files.write_json(self.attempt_file(attempt), dataclasses.asdict(attempt), exclusive=exclusive)

    def append_event(self, event: str, **details: Any) -> None:
        details = hide_secrets(files.finite_or_null(details))
        line = json.dumps({"event": event, "time": round(time.time(), 3), **details})
        with self.events_file.open("a+b") as file:
            # A killed writer may have left half a line, which must not swallow this one.
            if file.tell():
                file.seek(-1, 2)
                line = line if file.read(1) == b"\n" else "\n" + line
            file.write(line.encode() + b"\n")

    def events(self) -> list[Event]:
        """The latest of each kind, which of a short run are all."""
        return events.summary(self.events_file, self.events_index_file)

    def spaced_events(self, most: int, kinds: tuple[str, ...] | None = None) -> Iterator[Event]:
        """From first to last, and about `most` of a kind."""
        return events.thinned(self.events_file, self.events_index_file, most, kinds)


def list_runs(runs_dir: Path) -> list[RunFolder]:
    """Oldest first."""
    return [RunFolder(path) for path in folders_with(runs_dir, "run.json")]


def folders_with(runs_dir: Path, file_name: str) -> list[Path]:
    """By the age of that file."""
    times = {}
    for folder in runs_dir.glob("[!.]*"):
        with contextlib.suppress(OSError):  # neither, or being deleted, or closed to this user
            times[folder] = (folder / file_name).stat().st_mtime
    return sorted(times, key=times.__getitem__)


def find_run(runs_dir: Path, name: str) -> RunFolder:
    """A run by its name, or by the path of its folder."""
    for path in (runs_dir / name, Path(name).expanduser()):
        if (run := RunFolder(path.resolve())).exists():
            return run
    if names := [run.name for run in list_runs(runs_dir)]:
        raise RequestError(f"There is no run {name} in {runs_dir}: {suggest(name, names[-20:])}")
    raise RequestError(f"There is no run in {runs_dir}: add runs_dir=FOLDER if {name} is elsewhere.")
