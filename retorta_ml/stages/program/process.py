"""Running the user's program as a child of the worker: it hears the stop request, and its end is passed on."""

import contextlib
import ctypes
import itertools
import json
import os
import re
import resource
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

import psutil

from launcher.api import Job, JobError, Stopped, refresh_folder
from retorta_ml.stages.program.command import fill_in, search_path
from retorta_ml.stages.program.mirror import Mirror
from retorta_ml.stages.program.sbatch import BatchScript, named_paths

_POLL_S = 0.2
_FIRST_GAP_S, _LONGEST_GAP_S = 2.0, 120.0
_PR_SET_CHILD_SUBREAPER = 36
# A program writes these even when it gets nowhere.
_LOGS = re.compile(r".*\.(log|out|err|csv|tsv|jsonl)|.*tfevents.*|core(\.\d+)?|logs?(\.txt)?|wandb|mlruns|__pycache__")
_RESERVED_EXIT = 74  # the supervisor takes it for a full disk


def run_program(job: Job, command: list[str], stop_signal: str = "TERM") -> None:
    """In the run's `work/`, with each `{key}` filled in. The job ends as the program does."""
    source = Path(json.loads((job.path / "run.json").read_bytes())["source"])
    (work := job.path / "work").mkdir(exist_ok=True)
    script = BatchScript(job, work, source) if job.config.job.get("sbatch") else None
    command = script.prepare() if script else fill_in(command, job.config, job.path)
    with _own_copies(job, source, work, named_paths(script.text) if script else command):
        status = _run(job, work, command, stop_signal, script)
    if status is None:
        raise Stopped
    if status:
        _end_like(job, status)


@contextlib.contextmanager
def _own_copies(job: Job, source: Path, work: Path, command: list[str]) -> Iterator[None]:
    """Rank 0 makes them while the others wait, and the last rank to leave takes them back."""
    meeting = job.path / "state" / f"ranks-{job.attempt}"
    if job.rank == 0:
        earlier = Mirror(source, work, **job.recall("mirror") or {})
        # What was lent as data may have been refrozen as code.
        with contextlib.suppress(OSError, ValueError, TypeError):
            for name in json.loads((job.path / "state/work.json").read_bytes()):
                earlier.copies.pop(name, None)
        earlier.take_back()  # an attempt that was killed could not
        inputs = [Path(path) for path in vars(job.config.data).values() if isinstance(path, str)]
        (mirror := Mirror(source, work)).plan(command, job.config.job.get("exclude") or [], inputs)
        job.remember("mirror", {key: value for key, value in vars(mirror).items() if isinstance(value, dict)})
        mirror.lend()
        (meeting / "lent").touch()
    while not any(meeting.glob("lent*")):  # a listing is never out of date on NFS
        time.sleep(_POLL_S)
    refresh_folder(work)
    try:
        yield
    finally:
        (meeting / f"left-{job.rank}").touch()
        mirror = Mirror(source, work, **job.recall("mirror") or {})
        for original in mirror.changed_originals() if job.rank == 0 else ():
            job.warn(
                f"{original} changed while the program ran. It is too large to be copied, so if the program wrote "
                "to it, it wrote to your own: give its output a new name.",
                inputs="changed",
            )
        if len(list(meeting.glob("left-*"))) == job.world_size:
            mirror.take_back()


def _run(job: Job, work: Path, command: list[str], stop_signal: str, script: BatchScript | None) -> int | None:
    """Its exit status. None if it was asked to stop, since a program that has saved commonly exits with 0."""
    job.event("command", shlex.join(command), command=command)
    saves = _Saves(job, [job.checkpoints_dir, work])
    if not job.config.debug:
        _adopt_orphans()
        signal.signal(signal.SIGUSR1, lambda *_: None)  # `scancel --signal` reaches the program, and this process too
    is_on_slurm = job.config.cluster.scheduler == "slurm" and not job.config.debug
    guard = _start_guard() if is_on_slurm else None  # locally, the supervisor ends the worker's process group
    try:
        folder, variables = (script.folder, script.environment()) if script else (work, _environment_of_rank(job))
        variables |= _own_variables(job) | {"PWD": str(folder)}
        program = subprocess.Popen(command, cwd=folder, env=variables, process_group=guard)
    except OSError as error:
        raise JobError(f"Cannot start {command[0]} ({error.strerror}): is it in the job's environment?") from None

    while program.poll() is None and not job.stop_requested:
        with contextlib.suppress(subprocess.TimeoutExpired):
            program.wait(_POLL_S)
        saves.note_if_due()
        if script:  # the work of its steps cannot be seen from here, so it is never taken for hung
            job.alive()
    if was_stopped := job.stop_requested:
        number = signal.Signals[f"SIG{stop_signal}"]
        if processes := _descendants(guard):
            job.log("stop", f"sending {number.name} to the program")
        script.signal(number, program.pid, processes) if script else _signal_all(number, processes)
        _await_end(guard, program if script and script.ends_with_its_shell else None)
    saves.note()
    return None if was_stopped else program.returncode


def _own_variables(job: Job) -> dict[str, str]:
    own = {
        "RETORTA_RUN_DIR": job.path,
        "RETORTA_CHECKPOINTS": job.checkpoints_dir,
        "RETORTA_DEVICE": job.device,
        "RETORTA_SEED": job.config.seed,
        "RETORTA_CPUS": job.cpus,
    }
    return {name: str(value) for name, value in own.items()}


def _environment_of_rank(job: Job) -> dict[str, str]:
    own = {"RANK": job.rank, "LOCAL_RANK": job.local_rank, "WORLD_SIZE": job.world_size, "PATH": search_path()}
    return {"OMP_NUM_THREADS": str(job.cpus)} | dict(os.environ) | {name: str(value) for name, value in own.items()}


def _adopt_orphans() -> None:
    """A signal ends a wrapping shell at once, and the program under it must still be waited for."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _start_guard() -> int:
    """The leader of a process group, which kills it when this process ends, however that is.

    Without cgroups Slurm loses track of orphans, and the program would run on beside its next attempt.
    """
    reader, _kept_open = os.pipe()
    line = 'trap "" TERM INT HUP USR1 USR2; read -r _; kill -KILL 0'
    return os.posix_spawn(
        "/bin/sh", ["sh", "-c", line], {}, file_actions=[(os.POSIX_SPAWN_DUP2, reader, 0)], setpgroup=0
    )


def _signal_all(number: signal.Signals, processes: list[psutil.Process]) -> None:
    """Every process gets the signal, as under Slurm."""
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def _await_end(guard: int | None, shell: "subprocess.Popen[bytes] | None") -> None:
    """Of every process, or only of the `shell`. How long they may take is for the supervisor to say."""
    while shell.poll() is None if shell else _descendants(guard):
        time.sleep(_POLL_S / 4)


def _descendants(guard: int | None) -> list[psutil.Process]:
    running = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.pid != guard and process.status() != psutil.STATUS_ZOMBIE:
                running.append(process)
    return running


def _end_like(job: Job, status: int) -> NoReturn:
    """So that the supervisor tells a kill, which it may retry, from an error, which it never does."""
    if job.config.debug or status == _RESERVED_EXIT:
        raise JobError(f"The program exited with status {status}: its log shows why.")
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the core worth having is the program's
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    raise SystemExit(status)


class _Saves:
    """A file that a resumable program writes in its run is progress, which entitles it to another restart."""

    def __init__(self, job: Job, folders: list[Path]) -> None:
        self._job, self._folders = job, folders if job.settings.resumable and job.rank == 0 else []
        self._newest, self._due, self._gap_s = self._newest_file(), time.monotonic(), _FIRST_GAP_S

    def note_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self.note()

    def note(self) -> None:
        """Once in an attempt is enough."""
        if self._newest_file() > self._newest:
            self._job.event("checkpoint")
            self._folders = []
        self._gap_s = min(2 * self._gap_s, _LONGEST_GAP_S)  # each look walks over all of its files
        self._due = time.monotonic() + self._gap_s

    def _newest_file(self) -> int:
        newest = 0
        for parent, folders, names in (found for folder in self._folders for found in os.walk(folder)):
            folders[:] = [name for name in folders if not _LOGS.fullmatch(name)]
            for name in itertools.filterfalse(_LOGS.fullmatch, names):
                with contextlib.suppress(OSError):
                    newest = max(newest, Path(parent, name).lstat().st_mtime_ns)
        return newest
