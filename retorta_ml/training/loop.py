"""The training loop of every job."""

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from launcher.api import Job, JobError, Stopped
from retorta_ml.distributed import ranks
from retorta_ml.distributed.gradients import Replicas, add_up_gradients
from retorta_ml.memory.allocator import keep_freed_memory
from retorta_ml.training.cadence import plan_cadence, should_save
from retorta_ml.training.checkpoints import Checkpoints
from retorta_ml.training.compiling import settle_compiling
from retorta_ml.training.course import Course
from retorta_ml.training.evaluation import evaluate, evaluated_indices, record_evaluation
from retorta_ml.training.meter import Meter
from retorta_ml.training.objective import MicroBatch, Share
from retorta_ml.training.optimizer import Updater, default_lr, lr_factor
from retorta_ml.training.shrinking import in_smaller_pieces, report_changes

_MOST_SKIPPED_IN_A_ROW = 20  # more than fp16's loss scale needs to come down from its start
_AMPLE_BYTES = 2 * 2**30
_AMPLE_BYTES_PER_PARAMETER = 64  # four times what weights, gradients and AdamW take


class Trainer:
    """Every rank has one. Whatever one rank could see differently, such as a stop or the time, they agree on."""

    def __init__(self, job: Job, course: Course, reshard_tables: Callable[[], None] = lambda: None) -> None:
        self._reshard_tables = reshard_tables
        self.job, self.course, self.model, self.settings = job, course, course.model, job.config.train
        network, self.parameters = self.model.network, list(self.model.trainable().values())
        self.cadence = plan_cadence(self.settings, len(course.data["train"]))
        self.peak_lr = self.settings.lr or default_lr(self.settings, network.family)
        self.updater = Updater(self.parameters, self.settings, network.dtype, job.warn, self.model.embeddings())
        self.checkpoints = Checkpoints(job, self.model, self.updater)
        self.position = self.checkpoints.restore()
        course.resume_at(self.position.step)
        # Always on the first step's examples, whose sizes tune the kernels, and so their rounding.
        settle_compiling(job, course.objective, course.prepare(1), self.cadence.total_steps - self.position.step)
        self._replicas, self._summed_later = self._replicate()
        ample = _AMPLE_BYTES + _AMPLE_BYTES_PER_PARAMETER * self.model.size()
        if job.device == "cpu" and not network.is_sharded and job.memory().free > ample:
            keep_freed_memory()

    def train(self) -> None:
        """Leave the model with its final weights, or under early stopping with its best."""
        try:
            self._train()
        except Exception:
            with contextlib.suppress(Exception):  # a checkpoint that is under way may well be the last good one
                self.checkpoints.wait()
            raise
        self._keep_best()
        self.checkpoints.wait()

    def _train(self) -> None:
        position, cadence = self.position, self.cadence
        meter = self._announce()
        self._validate_if_due()
        upcoming = self.course.prepare(position.step + 1)
        while position.step < cadence.total_steps and not self._is_out_of_patience():
            self._save_or_stop_if_due()
            if self.course.grow_after(position.step):
                upcoming = self.course.prepare(position.step + 1)

            meter.start_step()
            step, tokens = position.step + 1, upcoming.all_tokens
            lr = self.peak_lr * lr_factor(step, cadence.total_steps, self.settings)
            loss, grad_norm = self._take_step(step, upcoming, lr)
            upcoming = self.course.prepare(step + 1)  # while a GPU is still at work: `item` is the one wait
            if math.isfinite(norm := grad_norm.item()):
                position.skipped_in_a_row = 0
                meter.end_step(step, loss.item(), norm, lr, tokens)
            else:
                meter.skip_step(step)
                self._count_skipped_step()

            position.step = step
            self._validate_if_due()
        if ranks.from_first(lambda: self._should_save(is_its_step=True, is_last=True)):
            self._save()

    def test(self) -> None:
        if "test" in self.course.data:
            self._evaluate("test", self._result_step())

    def _replicate(self) -> tuple[Replicas | None, list[nn.Parameter]]:
        """DDP, if ranks have whole weights; and the weights whose gradients it does not sum."""
        if ranks.count() == 1 or self.model.network.is_sharded:
            return None, self.parameters
        # Under LoRA, new rows get their gradients from the tables', once the backward pass has ended.
        new_rows = list(self.model.new_rows.parameters.values()) if self.model.new_rows else []
        in_model = [parameter for parameter in self.parameters if all(parameter is not rows for rows in new_rows)]
        return Replicas(in_model, self.model.network.tables()), new_rows

    def _take_step(self, step: int, share: Share, lr: float) -> tuple[Tensor, Tensor]:
        objective, replicas = self.course.objective, self._replicas

        def backward(micro_batches: Sequence[MicroBatch]) -> Tensor:
            torch.manual_seed(_step_seed(self.job.config.seed, step, ranks.own()))
            last_roots = replicas.begin if replicas else list
            return objective.backward(micro_batches, self.updater.loss_scale(), share.all_targets, last_roots)

        self.model.network.model.train()
        loss = in_smaller_pieces(objective, share, backward, replicas.finish if replicas else bool)
        report_changes(self.job, objective, step)
        with self.model.new_rows.updating() if self.model.new_rows else contextlib.nullcontext():
            add_up_gradients(self._summed_later, loss)
            return loss, self.updater.update(lr, loss)

    def _count_skipped_step(self) -> None:
        self.position.skipped_in_a_row += 1
        if self.position.skipped_in_a_row >= min(_MOST_SKIPPED_IN_A_ROW, self.cadence.total_steps):
            raise JobError(
                f"The loss or gradient was not finite in {self.position.skipped_in_a_row} steps in a row: "
                "lower train.lr, or use train.precision=bf16 or fp32."
            )

    def _validate_if_due(self) -> None:
        position, step = self.position, self.position.step
        is_due = step % self.cadence.eval_steps == 0 or step == self.cadence.total_steps
        if not is_due or position.validated_step == step:
            return
        loss = self._evaluate("valid", step)["loss"]
        position.validated_step = step
        if self.settings.patience is None:
            return
        position.validations_since_best += 1
        if position.best_loss is None or loss < position.best_loss:
            position.best_step, position.best_loss, position.validations_since_best = step, loss, 0
            self.checkpoints.save(position)

    def _evaluate(self, split: str, step: int) -> dict[str, float]:
        tokens = self.course.data[split]
        indices = evaluated_indices(self.job, tokens)
        objective, tokenizer = self.course.objective, self.model.tokenizer
        try:
            figures = evaluate(objective, tokens, tokenizer, indices, lambda: self.job.stop_requested)
        except Stopped:
            self._stop()
        self._reshard_tables()
        report_changes(self.job, objective, step)
        record_evaluation(self.job, split, step, figures)
        return figures

    def _is_out_of_patience(self) -> bool:
        return self.settings.patience is not None and self.position.validations_since_best >= self.settings.patience

    def _result_step(self) -> int:
        return self.position.step if self.position.best_step is None else self.position.best_step

    def _keep_best(self) -> None:
        best, step = self._result_step(), self.position.step
        if best != step:
            self.job.event("early_stop", f"at step {step}; keeping step {best}", step=step, best_step=best)
            self.checkpoints.restore_weights(best)
            self.job.report(**{f"valid_{name}": value for name, value in self._evaluate("valid", best).items()})

    def _save(self) -> None:
        if self.position.step and self.checkpoints.saved_step != self.position.step:
            self.checkpoints.save(self.position)

    def _save_or_stop_if_due(self) -> None:
        is_due = self._should_save(is_its_step=self.position.step % self.cadence.save_steps == 0)
        should_stop, is_due = ranks.anyone(self.job.stop_requested, is_due)
        if should_stop:
            self._stop()
        if is_due:
            self._save()

    def _should_save(self, *, is_its_step: bool, is_last: bool = False) -> bool:
        """A save that can wait does not begin while the one before is being written."""
        checkpoints = self.checkpoints
        return (not checkpoints.is_writing() or bool(self.settings.save_steps)) and should_save(
            self.settings,
            is_its_step=is_its_step,
            unsaved_s=time.monotonic() - checkpoints.saved_at,
            pause_s=lambda: checkpoints.pause_s(until_written=is_last),
        )

    def _stop(self) -> NoReturn:
        self.job.progress(self.position.step, self.cadence.total_steps)
        self._save()
        self.checkpoints.wait()
        raise Stopped

    def _announce(self) -> Meter:
        cadence, settings = self.cadence, self.settings
        self.job.event(
            "train",
            f"{self.job.settings.name}: {cadence.total_steps:,} steps of {settings.batch_size} examples "
            f"({cadence.epochs:.2g} epochs), {self.updater.name} at {self.peak_lr:g}",
            lr=self.peak_lr,
            optimizer=self.updater.name,
            **vars(cadence),
        )
        recomputes = self.model.network.model.is_activation_checkpointing
        return Meter(self.job, cadence, self.position.step, self.model.size(), recomputes=recomputes)


def _step_seed(seed: int, step: int, rank: int) -> int:
    """Dropout depends on the step and the rank alone, so a resumed run needs no generator's state."""
    return int(np.random.SeedSequence([seed, step, rank]).generate_state(1)[0])
