"""What a job's `run` is given."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from launcher import files
from launcher.config.schema import Config
from launcher.config.units import parse_mib
from launcher.node import budget
from launcher.runs.folder import RunFolder
from launcher.runs.follow import describe_progress
from launcher.runtime.log import log

_PROGRESS_GAP_S = 0.5


class Job:
    """A running job's view of its run and its node. The working folder is the run's folder."""

    config: Config
    settings: Any
    """The `job.` section, as the job's own `Settings`."""
    device: str
    """A torch device that has passed the GPU check, such as `cuda:0` or `cpu`."""
    inputs: dict[str, str]
    """What `check` pinned at submission, by config key."""

    def __init__(self, run: RunFolder, config: Config) -> None:
        self.config = config
        self.inputs = run.manifest()["inputs"]
        self._run = run
        # On Slurm the allocation counts, not the config: sbatch's own flags may have changed it.
        self._runs_locally = config.cluster.scheduler == "local" or config.debug
        self._attempt = len(run.attempts())
        self._first_progress: tuple[int, float] | None = None
        self._progress_written = 0.0

    @property
    def path(self) -> Path:
        return self._run.path

    @property
    def checkpoints_dir(self) -> Path:
        return self._run.checkpoints_dir

    @property
    def cache_dir(self) -> Path:
        """Shared by the runs of one `runs_dir`. Anything in it may be deleted while no run is live."""
        return self._run.path.parent / ".cache"

    @property
    def stop_requested(self) -> bool:
        """Once this is true, save, record a `checkpoint` event and raise `Stopped`."""
        return self._run.stop_file.exists()

    @property
    def cpus(self) -> int:
        """The CPUs that this job may use, which are seldom all of the node's."""
        return min(budget.read_cpus(), (self._runs_locally and self.config.cpus) or 2**31)

    def memory(self) -> budget.Memory:
        """The job's host memory: its tightest limit, and how much of that is in use now."""
        is_capped = self._runs_locally and self.config.mem != "auto"
        return budget.read_memory(parse_mib(self.config.mem) * 2**20 if is_capped else None)

    def log(self, topic: str, message: str) -> None:
        log(topic, message)

    def event(self, event: str, message: str | None = None, /, **details: Any) -> None:
        """Append to events.jsonl, and to the log if there is a message."""
        self._run.append_event(event, **{"attempt": self._attempt} | details)
        if message:
            log(event, message)

    def warn(self, message: str, **details: Any) -> None:
        self.event("warning", message, message=message, **details)

    def progress(
        self, step: int, total_steps: int, *, loss: float | None = None, tokens_per_s: float | None = None
    ) -> str:
        """Feed the progress bar and `status`, and return their text. Cheap enough for every step."""
        now = time.monotonic()
        first_step, first_time = self._first_progress = self._first_progress or (step, now)
        left = (now - first_time) / (step - first_step) * (total_steps - step) if step > first_step else None
        values = dict(step=step, total_steps=total_steps, loss=loss, tokens_per_s=tokens_per_s, seconds_left=left)
        if now - self._progress_written >= _PROGRESS_GAP_S or step == total_steps or self.stop_requested:
            files.write_json(self._run.progress_file, values)
            self._progress_written = now
        return describe_progress(values)

    def report(self, **metrics: Any) -> None:
        """Add to the figures that `status` shows."""
        files.write_json(self._run.metrics_file, (files.read_json(self._run.metrics_file) or {}) | metrics)

    def repin(self, key: str, value: str) -> None:
        """Correct the run's identity, for an input that changed while the job was queued."""
        manifest = self._run.manifest()
        self.inputs[key] = manifest["inputs"][key] = manifest["identity"][key] = value
        files.write_json(self._run.manifest_file, manifest)

    def remember(self, name: str, value: Any) -> None:
        """Keep a decision, as JSON, for the attempts that follow."""
        files.write_json(self._run.state_dir / f"decision-{name}.json", value)

    def recall(self, name: str) -> Any:
        """What an earlier attempt remembered under this name, or None."""
        return files.read_json(self._run.state_dir / f"decision-{name}.json")

    @contextmanager
    def saving_model(self) -> Iterator[Path]:
        """Yield a folder to write the result in. It becomes `model/` only once it is whole."""
        files.remove_drafts(self.path)
        with files.whole_folder(self._run.model_dir) as folder:
            yield folder
        self.event("model_saved", str(self._run.model_dir))
