"""Checkpoints: each written whole, the last two kept, and a damaged one passed over."""

import dataclasses
import shutil
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from launcher.api import JobError, remove_drafts
from retorta_ml.context import Allocation, Reporter
from retorta_ml.distributed import ranks
from retorta_ml.distributed.shards import is_sharded, own_part, sharded_like
from retorta_ml.memory.allocator import return_freed_memory
from retorta_ml.models.trainable import Trainable
from retorta_ml.training.checkpoint_files import Stored, open_checkpoint, state_key, weight_key, write_checkpoint
from retorta_ml.training.checkpoint_format_1 import is_format_1, open_format_1
from retorta_ml.training.optimizer import Updater

_KEPT = 2
_ROOM_FOR_A_COPY = 1.15
# Until a save has been timed: a copy from the GPU into new pages of the host, and a cluster's busy disk.
_COPIED_BYTES_PER_S, _WRITTEN_BYTES_PER_S = 2e9, 3e8


@dataclasses.dataclass
class TrainerState:
    """How far a run has come. Data order, dropout and learning rate all follow from `step`."""

    step: int = 0
    validated_step: int | None = None
    best_step: int | None = None
    best_loss: float | None = None
    """The figure that is followed, negated if higher is better."""
    validations_since_best: int = 0
    skipped_in_a_row: int = 0


class Checkpoints:
    """Every rank calls each method. Only rank 0 lists and removes folders.

    A job on a GPU copies its tensors to the host and trains on, while a thread writes them.
    """

    def __init__(
        self, folder: Path, network: Trainable, updater: Updater, allocation: Allocation, reporter: Reporter
    ) -> None:
        self._root, self._network, self._parameters, self._updater = folder, network, network.trained_weights(), updater
        self._allocation, self._reporter = allocation, reporter
        self._best_steps: dict[int, int | None] = {}
        self._writing: tuple[int, Future[None]] | None = None
        self._pause_s: float | None = None
        self.saved_step: int | None = None
        self.saved_at = time.monotonic()

    def restore(self) -> TrainerState:
        """From the newest checkpoint that is whole, or else the start."""
        ranks.from_first(lambda: remove_drafts(self._root))
        steps = ranks.from_first(self._steps)
        while steps:
            step = steps.pop()
            if stored := self._open(step):
                return self._restore(stored)
            instead = "the one before is used" if steps else "training starts over"
            self._reporter.warn(f"The checkpoint of step {step} is damaged, so {instead}.", damaged_step=step)
            self._remove({step})
        return TrainerState()

    def restore_weights(self, step: int) -> None:
        self.wait()
        ranks.wait_for_all()
        if not (stored := self._open(step)):
            raise JobError(f"The best checkpoint, of step {step}, is gone or damaged: start a new run.")
        self._load_weights(stored)

    def save(self, trainer: TrainerState) -> None:
        """The checkpoint may be on disk only after `wait`."""
        started = time.monotonic()
        self.wait()
        self._refuse_unless_finite(trainer.step)
        tensors, numbers = self._gather_state()
        record = {"position": dataclasses.asdict(trainer), "updater": self._updater.settings(), "numbers": numbers}
        own, folder = _own_share(tensors), self._folder(trainer.step)
        self._best_steps[trainer.step] = trainer.best_step
        if ranks.anyone(not self._has_room_to_copy(tensors))[0]:
            write_checkpoint(folder, own, record)
            self._announce(trainer.step, time.monotonic() - started, in_background=False)
        else:
            copies = {key: tensor.to("cpu", copy=True) for key, tensor in own.items()}
            writer = ThreadPoolExecutor(1, "checkpoint")
            self._writing = trainer.step, writer.submit(write_checkpoint, folder, copies, record)
            writer.shutdown(wait=False)
        self.saved_step, self.saved_at = trainer.step, time.monotonic()
        self._pause_s = self.saved_at - started

    def is_writing(self) -> bool:
        """Also takes note of a checkpoint that has been finished, and raises the error of one that has failed."""
        if self._writing and self._writing[1].done():
            self.wait()
        return self._writing is not None

    def wait(self) -> None:
        if self._writing:
            (step, written), self._writing = self._writing, None
            written.result()
            return_freed_memory()
            self._announce(step, self._pause_s, in_background=True)

    def pause_s(self, *, until_written: bool = False) -> float:
        """How long training is expected to stand still for a save."""
        if self._pause_s is not None and not until_written:
            return self._pause_s
        tensors = self._gather_state()[0]
        is_copied = not until_written and self._has_room_to_copy(tensors)
        size = sum(tensor.nbytes for tensor in tensors.values())
        return size / (_COPIED_BYTES_PER_S * ranks.count() if is_copied else _WRITTEN_BYTES_PER_S)

    def _has_room_to_copy(self, tensors: dict[str, Tensor]) -> bool:
        """On the CPU, a copy would take memory that the plan has given to the step, and the thread its cores."""
        of_this_node = sum(tensor.nbytes for tensor in tensors.values()) / self._allocation.nodes
        return self._allocation.device != "cpu" and self._allocation.memory().free > _ROOM_FOR_A_COPY * of_this_node

    def _announce(self, step: int, paused_s: float | None, *, in_background: bool) -> None:
        self._reporter.event("checkpoint", f"step {step}", step=step, paused_s=paused_s, in_background=in_background)
        steps = self._steps() if ranks.own() == 0 else []
        self._remove(set(steps) - {*steps[-_KEPT:], *map(self._best_steps.get, steps[-_KEPT:])})

    def _gather_state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """By key: the weights and the optimizer's tensors, and the numbers that some optimizers keep instead."""
        tensors, numbers = self._weights(), {}
        for (name, parameter), state in zip(self._parameters.items(), self._updater.states(), strict=True):
            for part, value in state.items():
                if not torch.is_tensor(value):
                    numbers[state_key(name, part)] = value
                else:
                    tensors[state_key(name, part)] = sharded_like(parameter, value) if value.ndim else value
        return tensors, numbers

    def _refuse_unless_finite(self, step: int) -> None:
        """A finite gradient can still carry a weight out of range."""
        weights = (own_part(parameter).detach() for parameter in self._parameters.values())
        extremes = [extreme for weight in weights if weight.numel() for extreme in torch.aminmax(weight)]
        if ranks.anyone(bool(extremes) and not torch.stack(extremes).isfinite().all())[0]:
            raise JobError(
                f"The weights are not finite after step {step}, so they were not saved: "
                "start a run with a lower train.lr, or with train.precision=fp32."
            )

    def _restore(self, stored: Stored) -> TrainerState:
        self._load_weights(stored)
        self._updater.restore_settings(stored.record["updater"])
        states = dict(zip(self._parameters, self._updater.states(), strict=True))
        tensors = {}
        for key, value in (stored.forms | stored.record["numbers"]).items():
            if not key.startswith("optimizer."):
                continue
            name, _, part = key.removeprefix("optimizer.").rpartition(".")
            states[name][part] = value
            if torch.is_tensor(value):
                parameter = self._parameters[name]
                has_rows = is_sharded(parameter) and value.ndim > 0
                own = torch.empty_like(own_part(parameter) if has_rows else value, device=self._allocation.device)
                states[name][part], tensors[key] = own, sharded_like(parameter, own) if has_rows else own
        stored.load(tensors)
        trainer = TrainerState(**stored.record["position"])
        self._reporter.event("resumed", f"from step {trainer.step}", step=trainer.step)
        self.saved_step, self._best_steps[trainer.step] = trainer.step, trainer.best_step
        return trainer

    def _weights(self) -> dict[str, Tensor]:
        named = self._network.buffers() | self._parameters
        return {weight_key(name): tensor.detach() for name, tensor in named.items()}

    def _load_weights(self, stored: Stored) -> None:
        stored.load(self._weights())
        if self._network.new_rows:
            self._network.new_rows.write_to_tables()

    def _open(self, step: int) -> Stored | None:
        folder, names = self._folder(step), list(self._parameters)
        if is_format_1(folder):
            return open_format_1(folder, [names[index] for index in self._updater.order])
        return open_checkpoint(folder)

    def _remove(self, steps: set[int]) -> None:
        for step in steps if ranks.own() == 0 else ():
            shutil.rmtree(self._folder(step), ignore_errors=True)  # NFS keeps a file that some rank has open

    def _folder(self, step: int) -> Path:
        return self._root / f"step-{step:07}"

    def _steps(self) -> list[int]:
        names = (path.name.removeprefix("step-") for path in self._root.glob("step-*"))
        return sorted(int(name) for name in names if name.isdigit())


def _own_share(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Its rows of the sharded ones, and its part of those that every rank has, so that none is copied twice."""
    whole = sorted(key for key, tensor in tensors.items() if not is_sharded(tensor))
    own = {whole[index] for index in ranks.balance([tensors[key].nbytes for key in whole], ranks.count())[ranks.own()]}
    return {key: tensor for key, tensor in tensors.items() if key in own or is_sharded(tensor)}
