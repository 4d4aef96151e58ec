"""Checkpoints: each written whole, the last two kept, and a damaged one passed over."""

import dataclasses
import shutil
import time
from pathlib import Path

import torch

from jobs.models.loading import Model
from jobs.parallel import ranks
from jobs.parallel.sharding import is_sharded, own_part, own_rows
from jobs.training.checkpoint_files import State, read_states, write_states
from jobs.training.optimizer import Updater
from launcher.api import Job, JobError, remove_drafts

_KEPT = 2


@dataclasses.dataclass
class Position:
    """How far a run has come. Data order, dropout and learning rate all follow from `step`."""

    step: int = 0
    validated_step: int | None = None
    best_step: int | None = None
    best_loss: float | None = None
    validations_since_best: int = 0
    skipped_in_a_row: int = 0


class Checkpoints:
    """Every rank calls each method. Only rank 0 lists and removes folders."""

    def __init__(self, job: Job, model: Model, updater: Updater) -> None:
        self._job, self._model, self._parameters, self._updater = job, model, model.trainable(), updater
        self._sharded = [name for name, parameter in self._parameters.items() if is_sharded(parameter)]
        self._best_steps: dict[int, int | None] = {}
        self.saved_step: int | None = None
        self.saved_at = time.monotonic()

    def restore(self) -> Position:
        """From the newest checkpoint that is whole, or else the start."""
        ranks.from_first(lambda: remove_drafts(self._job.checkpoints_dir))
        steps = ranks.from_first(self._steps)
        while steps:
            step = steps.pop()
            if states := self._read(step):
                return self._restore(states)
            instead = "the one before is used" if steps else "training starts over"
            self._job.warn(f"The checkpoint of step {step} is damaged, so {instead}.", damaged_step=step)
            self._remove({step})
        return Position()

    def restore_weights(self, step: int) -> None:
        if not (states := self._read(step)):
            raise JobError(f"The best checkpoint, of step {step}, is gone or damaged: start a new run.")
        self._load_weights(states)

    def save(self, position: Position) -> None:
        weights = {name: own_part(parameter).detach() for name, parameter in self._parameters.items()}
        self._refuse_unless_finite(list(weights.values()), position.step)
        state: State = {
            "position": dataclasses.asdict(position),
            "sharded": self._sharded,
            "weights": weights,
            "updater": self._updater.state_dict(),
        }
        if ranks.own():
            kept = {number for number, name in enumerate(self._in_optimizer_order()) if name in self._sharded}
            moments = {number: held for number, held in _moments(state).items() if number in kept}
            state = {
                "weights": {name: weights[name] for name in self._sharded},
                "updater": {"optimizer": {"state": moments}},
            }
        write_states(self._folder(position.step), state, ranks.count() if self._sharded else 1)
        self._job.event("checkpoint", f"step {position.step}", step=position.step)
        self._best_steps[position.step] = position.best_step
        steps = ranks.from_first(self._steps)
        self._remove(set(steps) - {*steps[-_KEPT:], *map(self._best_steps.get, steps[-_KEPT:])})
        self.saved_step, self.saved_at = position.step, time.monotonic()

    def _refuse_unless_finite(self, weights: list[torch.Tensor], step: int) -> None:
        """A finite gradient can still carry a weight out of range."""
        extremes = [extreme for weight in weights if weight.numel() for extreme in torch.aminmax(weight)]
        if ranks.anyone(bool(extremes) and not torch.stack(extremes).isfinite().all())[0]:
            raise JobError(
                f"The weights are not finite after step {step}, so they were not saved: "
                "start a run with a lower train.lr, or with train.precision=fp32."
            )

    def _restore(self, states: list[State]) -> Position:
        self._load_weights(states)
        for number, name in enumerate(self._in_optimizer_order()):
            moments = _moments(states[0]).get(number, {})
            for key, value in moments.items():
                if torch.is_tensor(value) and value.ndim:
                    pieces = [_moments(state)[number][key] for state in _holders(states, name)]
                    moments[key] = self._own_rows(name, pieces).to(self._job.device)
                elif torch.is_tensor(value):
                    moments[key] = value.clone()  # or the file would stay mapped
        self._updater.load_state_dict(states[0]["updater"])
        position = Position(**states[0]["position"])
        self._job.event("resumed", f"from step {position.step}", step=position.step)
        self.saved_step, self._best_steps[position.step] = position.step, position.best_step
        return position

    @torch.no_grad()
    def _load_weights(self, states: list[State]) -> None:
        for name, parameter in self._parameters.items():
            pieces = [state["weights"].pop(name) for state in _holders(states, name)]
            own_part(parameter).copy_(self._own_rows(name, pieces))
        if self._model.new_rows:
            self._model.new_rows.write_to_tables()

    def _own_rows(self, name: str, pieces: list[torch.Tensor]) -> torch.Tensor:
        return own_rows(pieces, is_sharded=name in self._sharded) if pieces[0].ndim else pieces[0]

    def _in_optimizer_order(self) -> list[str]:
        names = list(self._parameters)
        return [names[index] for index in self._updater.order]

    def _read(self, step: int) -> list[State] | None:
        # On the CPU a mapped file would count twice, once the optimizer has its copy.
        return read_states(self._folder(step), mapped=self._job.device != "cpu" or bool(self._sharded))

    def _remove(self, steps: set[int]) -> None:
        for step in steps if ranks.own() == 0 else ():
            shutil.rmtree(self._folder(step), ignore_errors=True)  # NFS keeps a file that some rank has open

    def _folder(self, step: int) -> Path:
        return self._job.checkpoints_dir / f"step-{step:07}"

    def _steps(self) -> list[int]:
        names = (path.name.removeprefix("step-") for path in self._job.checkpoints_dir.glob("step-*"))
        return sorted(int(name) for name in names if name.isdigit())


def _holders(states: list[State], name: str) -> list[State]:
    return states if name in states[0].get("sharded", ()) else states[:1]


def _moments(state: State) -> dict[int, State]:
    """What the optimizer holds for each parameter, by its number."""
    moments: dict[int, State] = state["updater"]["optimizer"]["state"]
    return moments
