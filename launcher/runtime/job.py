"""What a job's `run` is given."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal

from launcher import files, shared_disk
from launcher.config.schema import Config
from launcher.config.units import parse_mib
from launcher.credentials import hide_secrets
from launcher.errors import JobError
from launcher.node import budget
from launcher.runs.folder import CACHE_FOLDER, NOT_FIGURES, Progress, RunFolder
from launcher.runs.follow import describe_progress
from launcher.runtime.attempts import since_started_by_hand
from launcher.runtime.heartbeat import Heartbeat
from launcher.runtime.log import log
from launcher.runtime.ranks import Rank
from launcher.runtime.recovery import count

_STOP_GAP_S, _LONGEST_GAP_S = 1.0, 10.0
_LARGEST_FLOAT32 = 3.4e38


class Job:
    """A running job's view of its run and its node. The working folder is the run's folder.

    Every rank may call every method, but only rank 0 writes to the run's records.
    """

    config: Config
    settings: Any
    """The `job.` section, as the job's own `Settings`."""
    device: str
    """A torch device that has passed the GPU check, such as `cuda:0` or `cpu`."""
    inputs: dict[str, str]
    """What `check` pinned at submission, by config key."""
    path: Path
    checkpoints_dir: Path
    cache_dir: Path
    """Shared by the runs of one `runs_dir`. Anything in it may be deleted while no run is live; see `use_cached`."""
    attempt: int
    """The number of this start of the run, from 1."""
    rank: int
    local_rank: int
    world_size: int
    shrinks: int
    """How often to halve the micro-batch, after attempts that called `offer_to_shrink` ran out of memory."""

    def __init__(self, run: RunFolder, config: Config, rank: Rank, heartbeat: Heartbeat, cleanup: ExitStack) -> None:
        self.config = config
        self.rank, self.local_rank, self.world_size = rank.number, rank.local_number, rank.world_size
        self.shrinks = count(since_started_by_hand(run), "shrink")
        self._heartbeat, self._cleanup = heartbeat, cleanup
        self._tensorboard: Any = None
        self.inputs = run.manifest()["inputs"]
        self.path, self.checkpoints_dir, self.cache_dir = run.path, run.checkpoints_dir, run.path.parent / CACHE_FOLDER
        self._run = run
        # On Slurm the allocation counts, not the config: sbatch's own flags may have changed it.
        self._runs_locally = config.runs_here
        self.attempt = len(run.attempts())
        self._first_progress: tuple[int, float] | None = None
        self._progress_due, self._last_step = 0.0, 0
        self._resumed_step: int | None = None
        self._progress_gap_s = shared_disk.pause_s(run.path, local=0.5, networked=10.0)
        self._stop_due = 0.0

    @property
    def stop_requested(self) -> bool:
        """Once this is true, save, record a `checkpoint` event and raise `Stopped`."""
        if (now := time.monotonic()) >= self._stop_due:  # a request made on this node is seen at once, without this
            self._stop_due = now + _STOP_GAP_S
            shared_disk.refresh_folder(self._run.state_dir)
        return self._run.stop_file.exists()

    @property
    def cpus(self) -> int:
        """The CPUs that this job may use, which are seldom all of the node's."""
        return min(budget.read_cpus(), (self._runs_locally and self.config.cpus) or 2**31)

    def memory(self) -> budget.Memory:
        """The job's host memory: its tightest limit, and how much of that is in use now."""
        is_capped = self._runs_locally and self.config.mem != "auto"
        return budget.read_memory(parse_mib(self.config.mem) * 2**20 if is_capped else None)

    def alive(self) -> None:
        """Say that this is no hang, in long work that neither reports progress nor reads or writes."""
        self._heartbeat.beat()

    def may_spin(self) -> None:
        """Say that CPU time is no sign of life from now on, as a rank that waits for NCCL keeps a core busy."""
        self._heartbeat.may_spin = True

    def offer_to_shrink(self) -> None:
        """Say that, should memory run out, an attempt with one more of `shrinks` would need less."""
        if not self._heartbeat.report.offers_to_shrink:
            self._heartbeat.update(offers_to_shrink=True)

    def log(self, topic: str, message: str) -> None:
        self.alive()
        if self.rank == 0:
            log(topic, message)

    def event(self, event: str, message: str | None = None, /, **details: Any) -> None:
        """Append to events.jsonl, and to the log if there is a message."""
        self.alive()
        details = {"attempt": self.attempt} | details
        if event == "resumed":
            self._resumed_step = details.get("step")
        if self.rank == 0:
            self._run.append_event(event, **details)
            if self.config.tensorboard and event in ("step", "eval"):
                self._add_scalars(details.get("split", "valid") if event == "eval" else "train", details)
        if message:
            self.log(event, message)

    def warn(self, message: str, **details: Any) -> None:
        self.event("warning", message, message=message, **details)

    def progress(
        self, step: int, total_steps: int, *, loss: float | None = None, tokens_per_s: float | None = None
    ) -> str:
        """Feed the progress bar and `status`, and return their text. Cheap enough for every step."""
        self.alive()
        self._heartbeat.counts_cpu = step >= total_steps
        now = time.monotonic()
        if step < self._last_step:  # a further training has begun, at a pace of its own
            self._first_progress = None
        first_step, first_time = self._first_progress = self._first_progress or (step, now)
        self._last_step = step
        left = (now - first_time) / (step - first_step) * (total_steps - step) if step > first_step else None
        start = max(first_step - 1, 0) if self._resumed_step is None else self._resumed_step
        figures = (None if figure is None else float(figure) for figure in (loss, tokens_per_s))
        progress = Progress(int(step), int(total_steps), next(figures), next(figures), left, self.attempt, int(start))
        if now >= self._progress_due or step == total_steps or self.stop_requested:
            self._write(self._run.progress_file, vars(progress))
            # On a busy disk, waiting for the write must stay a small part of the training's time.
            self._progress_due = now + min(max(100 * (time.monotonic() - now), self._progress_gap_s), _LONGEST_GAP_S)
        return describe_progress(progress)

    def report(self, **metrics: Any) -> None:
        """Add to the figures that `status` shows."""
        self._write(self._run.metrics_file, self._run.metrics() | hide_secrets(metrics))

    def describe_figure(
        self, name: str, *, better: Literal["lower", "higher"], label: str | None = None, is_share: bool = False
    ) -> None:
        """Say which way a figure such as `valid_accuracy` is better, for `compare`, `report` and `export`.

        Runs are ranked by the first described figure that all of them have. One with a `label` heads the report,
        and a share, from 0 to 1, is shown in percent.
        """
        if better not in ("lower", "higher"):
            raise JobError(f"The figure {name} cannot be better={better!r}: give 'lower' or 'higher'.")
        self.event("figure_described", name=name, better=better, label=label, is_share=is_share)

    def repin(self, key: str, value: str) -> None:
        """Correct the run's identity, for an input that changed while the job was queued."""
        manifest = self._run.manifest()
        self.inputs[key] = manifest["inputs"][key] = manifest["identity"][key] = value
        self._write(self._run.manifest_file, manifest)

    def remember(self, name: str, value: Any) -> None:
        """Keep a decision, as JSON, for the attempts that follow."""
        self._write(self._run.state_dir / f"decision-{name}.json", value)

    def recall(self, name: str) -> Any:
        """What an earlier attempt remembered under this name, or None."""
        file = self._run.state_dir / f"decision-{name}.json"
        try:
            return files.read_json(file)
        except ValueError:
            self.warn(f"{file} is damaged, so what it held is decided anew.")
            return None

    @contextmanager
    def saving_model(self) -> Iterator[Path]:
        """On rank 0, yield a folder to write the result in. It becomes `model/` only once it is whole."""
        files.remove_drafts(self.path)
        with files.whole_folder(self._run.model_dir) as folder:
            yield folder
        self.event("model_saved", str(self._run.model_dir))

    def _add_scalars(self, group: str, details: dict[str, Any]) -> None:
        from tensorboardX import SummaryWriter  # slow to import, and only such a run needs it

        if not self._tensorboard:  # a file for each attempt, so that a record cut short by a crash hides nothing
            writer = SummaryWriter(str(self.path / "tensorboard"), flush_secs=5, filename_suffix=f".{self.attempt:06}")
            self._tensorboard = self._cleanup.enter_context(writer)
        step = details.get("step")
        for name, value in details.items():
            is_figure = name not in NOT_FIGURES and isinstance(value, int | float) and abs(value) < _LARGEST_FLOAT32
            if is_figure and isinstance(step, int) and step >= 0:
                self._tensorboard.add_scalar(f"{group}/{name}", value, step)

    def _write(self, file: Path, value: Any) -> None:
        self.alive()
        if self.rank == 0:
            files.write_json(file, value)
