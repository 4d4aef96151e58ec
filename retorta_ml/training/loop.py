"""The training loop of every task."""

import contextlib
import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from launcher.api import Config, JobError, Stopped, Train
from retorta_ml.context import Allocation, Reporter
from retorta_ml.distributed import ranks
from retorta_ml.distributed.gradients import Replicas, add_up_gradients
from retorta_ml.distributed.shards import is_sharded
from retorta_ml.memory.allocator import keep_freed_memory
from retorta_ml.tasks.task import Better, Task
from retorta_ml.training.checkpoints import Checkpoints
from retorta_ml.training.compiling import settle_compiling
from retorta_ml.training.meter import Meter
from retorta_ml.training.micro_batching import LocalBatch, MicroBatcher
from retorta_ml.training.optimizer import SGD_LR, Updater
from retorta_ml.training.refit import Refit
from retorta_ml.training.schedule import indices_of_step, lr_factor, plan_schedule, should_save
from retorta_ml.training.validation import evaluate

_MOST_SKIPPED_IN_A_ROW = 20  # more than fp16's loss scale needs to come down from its start
_AMPLE_BYTES = 2 * 2**30
_AMPLE_BYTES_PER_PARAMETER = 64  # four times what weights, gradients and AdamW take
_DEBUG_EXAMPLES = 8


class Answers(Protocol):
    """Judges a model by what it answers. Its methods may raise `Stopped`."""

    @property
    def figures(self) -> Mapping[str, Better]: ...
    def validate(self) -> dict[str, float]: ...
    def after_training(self, *, has_new_weights: bool) -> None: ...


class Trainer:
    """Every rank has one. Whatever one rank could see differently, such as a stop or the time, they agree on."""

    def __init__(
        self,
        batcher: MicroBatcher,
        config: Config,
        checkpoints_dir: Path,
        allocation: Allocation,
        reporter: Reporter,
        refit: Refit | None = None,
        answers: Answers | None = None,
    ) -> None:
        self._batcher, self._config, self._settings, self._refit = batcher, config, config.train, refit
        self._allocation, self._reporter = allocation, reporter
        self._task = task = batcher.task
        self._answers, self._followed = answers, _followed_figure(config.train, task, answers)
        self._network = network = task.network
        self._weights = list(network.trained_weights().values())
        self._schedule = plan_schedule(config.train, len(task.data["train"]))
        self._peak_lr = config.train.lr or (SGD_LR if config.train.optimizer.startswith("sgd") else task.default_lr)
        self._updater = Updater(self._weights, config.train, network.dtype, reporter.warn, network.embeddings())
        self._checkpoints = Checkpoints(checkpoints_dir, network, self._updater, allocation, reporter)
        self._state = self._checkpoints.restore()
        if refit:
            refit.catch_up(self._state.step)
        self._match_first_rank()
        steps_left = self._schedule.total_steps - self._state.step
        wanted = config.train.compile or (None if config.train.compile is None and not config.debug else False)
        # Always on the first step's examples, whose sizes tune the kernels, and so their rounding.
        settle_compiling(batcher, wanted, lambda: self._local_batch(1), steps_left, allocation, reporter)
        self._replicas, self._summed_later = self._replicate()
        ample = _AMPLE_BYTES + _AMPLE_BYTES_PER_PARAMETER * network.size()
        if allocation.device == "cpu" and not network.is_sharded and allocation.memory().free > ample:
            keep_freed_memory()

    def train(self, *, saves_last_step: bool = False) -> None:
        """Leave the network with its final weights, or with its best where a figure is followed, and test those."""
        first_step = self._state.step
        try:
            self._take_steps()
            if saves_last_step or ranks.from_first(lambda: self._should_save(is_its_step=True, is_last=True)):
                self._save()
        except Exception:
            with contextlib.suppress(Exception):  # a checkpoint that is under way may well be the last good one
                self._checkpoints.wait()
            raise
        last, best = self._state.step, self._state.best_step
        if best is not None and best != last:
            self._reporter.event("early_stop", f"at step {last}; keeping step {best}", step=last, best_step=best)
            self._checkpoints.restore_weights(best)
            self._reporter.report(**{f"valid_{name}": value for name, value in self._evaluate("valid", best).items()})
            if best == 0:
                self._reporter.warn(
                    "No step bettered the untrained model, so that is the result: try another train.lr."
                )
        self._checkpoints.wait()
        if "test" in self._task.data:
            self._evaluate("test", last if best is None else best)
        if self._answers:
            self._network.module.zero_grad()
            try:
                self._answers.after_training(has_new_weights=last > first_step)
            except Stopped:
                self._stop()

    def _take_steps(self) -> None:
        state, total_steps = self._state, self._schedule.total_steps
        meter, upcoming = self._announce(), None
        self._validate_if_due()
        while state.step < total_steps and state.validations_since_best < (self._settings.patience or math.inf):
            self._save_or_stop_if_due()
            if self._refit and self._refit.after_step(state.step):
                self._match_first_rank()
                upcoming = None

            step = state.step + 1
            local = upcoming or self._local_batch(step)
            lr = self._peak_lr * lr_factor(step, total_steps, self._settings)
            meter.start_step()
            loss, grad_norm = self._take_step(step, local, lr)
            # While a GPU is still at work: `item` is the one wait.
            upcoming = self._local_batch(step + 1) if step < total_steps else None
            if math.isfinite(norm := grad_norm.item()):
                state.skipped_in_a_row = 0
                meter.end_step(step, loss.item(), norm, lr, local.global_size)
            else:
                meter.skip_step(step)
                self._count_skipped_step()

            state.step = step
            self._validate_if_due()

    def _local_batch(self, step: int) -> LocalBatch:
        return self._batcher.local_batch(batch_of_step(self._task, step, self._config))

    def _take_step(self, step: int, local: LocalBatch, lr: float) -> tuple[Tensor, Tensor]:
        network, replicas = self._network, self._replicas

        def backward() -> Tensor:
            seed_torch(self._config.seed, step, ranks.own())
            return self._batcher.backward(local, self._updater.loss_scale(), replicas.begin if replicas else list)

        network.module.train()
        loss = self._batcher.run(local, backward, replicas.finish if replicas else bool)
        self._batcher.report_changes(step, self._reporter)
        if ranks.count() > 1:
            ranks.copy_from_first(list(network.buffers().values()))
        with network.new_rows.updating() if network.new_rows else contextlib.nullcontext():
            add_up_gradients(self._summed_later, loss)
            return loss, self._updater.update(lr, loss)

    def _match_first_rank(self) -> None:
        """New rows are means, which another kind of GPU or number of threads may round differently."""
        ranks.copy_from_first([weight for weight in self._weights if not is_sharded(weight)])
        if self._network.new_rows:
            self._network.new_rows.write_to_tables()

    def _replicate(self) -> tuple[Replicas | None, list[nn.Parameter]]:
        """DDP, if ranks have whole weights; and the weights whose gradients it does not sum."""
        network = self._network
        if ranks.count() == 1 or network.is_sharded:
            return None, self._weights
        # Under LoRA, new rows get their gradients from the tables', once the backward pass has ended.
        new_rows = list(network.new_rows.parameters.values()) if network.new_rows else []
        in_module = [weight for weight in self._weights if all(weight is not rows for rows in new_rows)]
        return Replicas(in_module, network.tables()), new_rows

    def _count_skipped_step(self) -> None:
        self._state.skipped_in_a_row += 1
        if self._state.skipped_in_a_row >= min(_MOST_SKIPPED_IN_A_ROW, self._schedule.total_steps):
            raise JobError(
                f"The loss or gradient was not finite in {self._state.skipped_in_a_row} steps in a row: "
                "lower train.lr, or use train.precision=bf16 or fp32."
            )

    def _validate_if_due(self) -> None:
        state, step = self._state, self._state.step
        is_due = step % self._schedule.eval_steps == 0 or step == self._schedule.total_steps
        if not is_due or state.validated_step == step or "valid" not in self._task.data:
            return
        figures = self._evaluate("valid", step)
        state.validated_step = step
        if not self._followed:
            return
        name, better = self._followed
        loss = figures[name] if better == "lower" else -figures[name]
        is_gain = state.best_loss is None or loss < state.best_loss
        state.validations_since_best = 0 if is_gain else state.validations_since_best + 1
        if is_gain or loss == state.best_loss:  # a share may stay at 0 for long, while the model does learn
            state.best_step, state.best_loss = step, loss
            self._checkpoints.save(state)

    def _evaluate(self, split: str, step: int) -> dict[str, float]:
        reporter, most = self._reporter, _DEBUG_EXAMPLES if self._config.debug else None
        seed_torch(self._config.seed, 0, ranks.own())
        try:
            figures = evaluate(self._batcher, self._task.data[split], most, lambda: reporter.stop_requested)
            self._network.reshard_tables()
            if split == "valid" and self._answers and self._followed and self._followed[0] not in figures:
                figures = self._answers.validate() | figures
        except Stopped:
            self._stop()
        self._batcher.report_changes(step, reporter)
        if not all(map(math.isfinite, figures.values())):
            raise JobError(
                f"The {split} loss at step {step} is not finite: lower train.lr, or use train.precision=fp32."
            )
        described = "  ".join(f"{name} {value:.4g}" for name, value in figures.items())
        reporter.event("eval", f"{split} at step {step}: {described}", split=split, step=step, **figures)
        suffix = "_before" if split == "valid" and step == 0 else ""
        reporter.report(**{f"{split}_{name}{suffix}": value for name, value in figures.items()})
        return figures

    def _save(self) -> None:
        if self._state.step and self._checkpoints.saved_step != self._state.step:
            self._checkpoints.save(self._state)

    def _save_or_stop_if_due(self) -> None:
        is_due = self._should_save(is_its_step=self._state.step % self._schedule.save_steps == 0)
        should_stop, is_due = ranks.anyone(self._reporter.stop_requested, is_due)
        if should_stop:
            self._stop()
        if is_due:
            self._save()

    def _should_save(self, *, is_its_step: bool, is_last: bool = False) -> bool:
        """A save that can wait does not begin while the one before is being written."""
        checkpoints = self._checkpoints
        return (not checkpoints.is_writing() or bool(self._settings.save_steps)) and should_save(
            self._settings,
            is_its_step=is_its_step,
            unsaved_s=time.monotonic() - checkpoints.saved_at,
            pause_s=lambda: checkpoints.pause_s(until_written=is_last),
        )

    def _stop(self) -> NoReturn:
        self._reporter.progress(self._state.step, self._schedule.total_steps)
        self._save()
        self._checkpoints.wait()
        raise Stopped

    def _announce(self) -> Meter:
        schedule, batch_size, optimizer = self._schedule, self._settings.batch_size, self._updater.name
        self._reporter.event(
            "train",
            f"{self._config.job['name']}: {schedule.total_steps:,} steps of {batch_size} examples "
            f"({schedule.epochs:.2g} epochs), {optimizer} at {self._peak_lr:g}",
            lr=self._peak_lr,
            optimizer=optimizer,
            **vars(schedule),
        )
        self._reporter.progress(self._state.step, schedule.total_steps)
        return Meter(self._task, schedule, batch_size, self._allocation, self._reporter)


def _followed_figure(train: Train, task: Task[Any], answers: Answers | None) -> tuple[str, Better] | None:
    """What the best checkpoint is chosen by. A training before the main one may lack `best_by`, and takes its first."""
    figures, asked = {**(answers.figures if answers else {}), **task.figures}, train.followed_figure
    if asked in figures:
        return asked, figures[asked]
    return next(iter(task.figures.items())) if train.patience else None


@torch.no_grad()
def batch_of_step(task: Task[Any], step: int, config: Config) -> Sequence[Any]:
    """It depends on the step and the weights alone, so a resumed run reads what an undisturbed one does."""
    examples = task.data["train"]
    seed_torch(config.seed, step, 0, 1)
    task.network.module.eval()  # for a task that runs it to generate the batch
    indices = indices_of_step(step, len(examples), config.train.batch_size, config.seed)
    return task.batch(step, [examples[index] for index in indices])


def seed_torch(*numbers: int) -> None:
    """Dropout depends on the seed, the step and the rank alone, so a resumed run needs no generator's state."""
    torch.manual_seed(int(np.random.SeedSequence(numbers).generate_state(1)[0]))
