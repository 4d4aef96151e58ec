"""Submitting and inspecting runs from Python, as in a notebook. `launcher.api` exports these names.

What changes a run goes through the command, in a process of its own. So it sees code as it is on disk and not
as the notebook once imported it, and it leaves the notebook's modules and signal handlers alone.
"""

import dataclasses
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from launcher import files
from launcher.config.schema import Config
from launcher.errors import RequestError
from launcher.locations import IMPORT_ROOT
from launcher.runs import events, folder, sweeps
from launcher.runs.follow import watch
from launcher.runs.status import Status, read_status

_ENTRY = """\
import sys
root = sys.argv.pop(1)
if root not in sys.path:
    sys.path.insert(0, root)
from launcher.__main__ import main
sys.exit(main())
"""


@dataclasses.dataclass(frozen=True)
class Run:
    """A run, by its folder. Every method reads it afresh."""

    path: Path

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def model_dir(self) -> Path:
        return self._folder.model_dir

    def status(self) -> Status:
        """What `retorta status NAME --json` prints, with `state`, `step`, `cause` and `metrics`."""
        self._folder.manifest()  # refuses a run that is gone, or of a newer format
        return read_status(self._folder)

    def config(self) -> Config:
        return self._folder.config()

    def events(self, event: str | None = None, *, most: int | None = None) -> list[dict[str, Any]]:
        """All, or those of one kind, such as `step` or `eval`. With `most`, about so many of a kind, evenly spaced."""
        if most:
            return list(self._folder.spaced_events(most, (event,) if event else None))
        return list(events.stream(self._folder.events_file, event))

    def log(self) -> str:
        return files.read_tail(self._folder.log_file, self._folder.log_size())

    def wait(self, timeout: float | None = None) -> Status:
        """Until it has completed, failed or been cancelled. After `timeout` seconds, raise TimeoutError."""
        began = time.monotonic()
        for (status,) in watch([self._folder]):
            if status.is_live and timeout is not None and time.monotonic() - began >= timeout:
                raise TimeoutError(f"{self.name} is still {status.state}.")
        return status

    def cancel(self) -> None:
        _call(["cancel", str(self.path)])

    def resume(self, *changes: str, refreeze: bool = False) -> None:
        """As `retorta resume`, with changes such as "mem=64G"."""
        _call(["resume", str(self.path), *changes, "--json", *["--refreeze"] * refreeze])

    @property
    def _folder(self) -> folder.RunFolder:
        return folder.RunFolder(self.path)


def submit(*settings: str, command: Sequence[str] = ()) -> Run:
    """As the command does, with words such as "job=finetune". A local run has ended when this returns."""
    return Run(Path(json.loads(_call(_words(settings, command)))["path"]))


def sweep(*settings: str, command: Sequence[str] = ()) -> list[Run]:
    """As the command does with `-m`, with words such as "train.lr=1e-4,3e-4"."""
    points = json.loads(_call(["-m", *_words(settings, command)]))["points"]
    return [Run(Path(point["path"])) for point in points]


def get_run(name: str, runs_dir: str | os.PathLike[str] = "runs") -> Run:
    return Run(folder.find_run(Path(runs_dir).expanduser(), name).path)


def list_runs(name: str | None = None, runs_dir: str | os.PathLike[str] = "runs") -> list[Run]:
    """The points of the sweep of that name, or else all runs, oldest first."""
    path = Path(runs_dir).expanduser().resolve()
    return [Run(run.path) for run in (sweeps.find_runs(path, name) if name else folder.list_runs(path))]


def _words(settings: Sequence[str], command: Sequence[str]) -> list[str]:
    if odd := [word for word in settings if not isinstance(word, str) or word.startswith("-") or "=" not in word]:
        raise RequestError(f'Cannot read {odd[0]!r}: give each setting as a string of its own, as in "train.lr=1e-4".')
    if isinstance(command, str):
        raise RequestError('Give the command as a list of words, as in ["python", "train.py"].')
    return [*settings, "--json", "--", *map(str, command)]


def _call(words: list[str]) -> str:
    """The command's output. What it says on the way is printed, and a refusal is raised."""
    with tempfile.TemporaryFile("w+", encoding="utf-8") as output:
        process = subprocess.Popen(
            [sys.executable, "-P", "-X", "utf8", "-c", _ENTRY, str(IMPORT_ROOT), *words],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            process_group=0,  # so that an interrupt reaches it once, from here
        )
        with process:
            try:
                last_line = _relay(process)
            except KeyboardInterrupt:
                process.send_signal(signal.SIGINT)
                _relay(process)
                raise
        output.seek(0)
        printed = output.read()
    if process.returncode == 2:
        raise RequestError(last_line.removeprefix("retorta: "))
    if process.returncode and not printed:
        raise RuntimeError(f"retorta ended with status {process.returncode}: {last_line}")
    return printed


def _relay(process: subprocess.Popen[str]) -> str:
    line = ""
    for line in process.stderr or ():
        if not line.startswith("retorta: "):
            print(line, end="", flush=True)
    return line.strip()
