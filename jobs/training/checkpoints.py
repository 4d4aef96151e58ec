"""Checkpoints: each written whole, the last two kept, and a damaged one passed over."""

import dataclasses
import shutil
import time
import zipfile
from pathlib import Path
from typing import Any

import torch

from jobs.models.loading import Model
from jobs.training.optimizer import Updater
from launcher.api import Job, JobError, remove_drafts, whole_folder

_KEPT = 2
_FILE = "state.pt"


@dataclasses.dataclass
class Position:
    """How far a run has come. Data order, dropout and learning rate all follow from `step`."""

    step: int = 0
    validated_step: int | None = None
    best_step: int | None = None
    best_loss: float | None = None
    validations_since_best: int = 0


class Checkpoints:
    def __init__(self, job: Job, model: Model, updater: Updater) -> None:
        self._job, self._model, self._parameters, self._updater = job, model, model.trainable(), updater
        self._best_steps: dict[int, int | None] = {}
        self.saved_step: int | None = None
        self.saved_at = time.monotonic()

    def restore(self) -> Position:
        """From the newest checkpoint that is whole, or else the start."""
        remove_drafts(self._job.checkpoints_dir)
        for step in reversed(self._steps()):
            if (state := self._read(step)) is None:
                self._job.warn(f"The checkpoint of step {step} is damaged, so the one before is used.")
                shutil.rmtree(self._folder(step))
                continue
            self._load_weights(state)
            self._updater.load_state_dict(state["updater"])
            self._job.event("resumed", f"from step {step}", step=step)
            position = Position(**state["position"])
            self.saved_step, self._best_steps[step] = step, position.best_step
            return position
        return Position()

    def restore_weights(self, step: int) -> None:
        if (state := self._read(step)) is None:
            raise JobError(f"The best checkpoint, of step {step}, is gone or damaged: start a new run.")
        self._load_weights(state)

    def save(self, position: Position) -> None:
        state = {
            "position": dataclasses.asdict(position),
            "weights": {name: parameter.detach() for name, parameter in self._parameters.items()},
            "updater": self._updater.state_dict(),
        }
        # Through a file object, a full disk is an OSError and not torch's "unexpected pos".
        with whole_folder(self._folder(position.step)) as folder, (folder / _FILE).open("wb") as file:
            try:
                torch.save(state, file)
            except RuntimeError as error:
                raise error.__context__ or error from None
        self._best_steps[position.step] = position.best_step
        latest = self._steps()[-_KEPT:]
        for step in set(self._steps()) - {*latest, *map(self._best_steps.get, latest)}:
            shutil.rmtree(self._folder(step))
        self.saved_step, self.saved_at = position.step, time.monotonic()
        self._job.event("checkpoint", f"step {position.step}", step=position.step)

    def _folder(self, step: int) -> Path:
        return self._job.checkpoints_dir / f"step-{step:07}"

    def _steps(self) -> list[int]:
        names = (path.name.removeprefix("step-") for path in self._job.checkpoints_dir.glob("step-*"))
        return sorted(int(name) for name in names if name.isdigit())

    def _read(self, step: int) -> Any:
        path = self._folder(step) / _FILE
        try:
            with zipfile.ZipFile(path) as archive:
                if archive.testzip():  # torch writes checksums, but does not verify them
                    return None
        except (FileNotFoundError, zipfile.BadZipFile):
            return None
        return torch.load(path, map_location="cpu", weights_only=True)

    @torch.no_grad()
    def _load_weights(self, state: dict[str, Any]) -> None:
        for name, parameter in self._parameters.items():
            parameter.copy_(state["weights"].pop(name))
        if self._model.new_rows:
            self._model.new_rows.write_to_tables()
