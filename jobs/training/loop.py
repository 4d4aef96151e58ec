"""The training loop of every job."""

import time

import numpy as np
import torch

from jobs.data.token_cache import Tokens
from jobs.models.loading import Model
from jobs.training.batches import indices_of_step
from jobs.training.cadence import SAVE_SECONDS, plan_cadence
from jobs.training.checkpoints import Checkpoints
from jobs.training.evaluation import evaluate, evaluated_indices, record_evaluation
from jobs.training.meter import Meter
from jobs.training.objective import MicroBatch, Objective
from jobs.training.optimizer import Updater, default_lr, lr_factor
from launcher.api import Job, Stopped


class Trainer:
    def __init__(self, job: Job, model: Model, objective: Objective, data: dict[str, Tokens]) -> None:
        self.job, self.model, self.objective, self.data = job, model, objective, data
        self.settings = job.config.train
        self.cadence = plan_cadence(self.settings, len(data["train"]))
        self.peak_lr = self.settings.lr or default_lr(self.settings, model.network.family)
        parameters = model.trainable()
        self.updater = Updater(list(parameters.values()), self.settings, model.network.dtype, self._warn)
        self.checkpoints = Checkpoints(job, parameters, self.updater)
        self.position = self.checkpoints.restore()

    def train(self) -> None:
        """Leave the model with its final weights, or under early stopping with its best."""
        position, cadence = self.position, self.cadence
        meter = self._announce()
        self._validate_if_due()
        upcoming = self._prepare(position.step + 1)
        while position.step < cadence.total_steps and not self._is_out_of_patience():
            self._stop_if_asked()
            meter.start_step()
            step, micro_batches = position.step + 1, upcoming
            lr = self.peak_lr * lr_factor(step, cadence.total_steps, self.settings)

            self.model.network.model.train()
            torch.manual_seed(_step_seed(self.job.config.seed, step))
            loss = self.objective.backward(micro_batches, self.updater.loss_scale())
            grad_norm = self.updater.update(lr)
            upcoming = self._prepare(step + 1)  # while a GPU is still at work: `item` is the step's one wait
            meter.end_step(step, loss.item(), grad_norm.item(), lr, sum(m.tokens for m in micro_batches))

            position.step = step
            self._validate_if_due()
            if step % cadence.save_steps == 0 or time.monotonic() - self.checkpoints.saved_at > SAVE_SECONDS:
                self._save()
        self._save()
        self._keep_best()

    def test(self) -> None:
        if "test" in self.data:
            self._evaluate("test", self._result_step())

    def _prepare(self, step: int) -> list[MicroBatch]:
        tokens = self.data["train"]
        indices = indices_of_step(step, len(tokens), self.settings.batch_size, self.job.config.seed)
        return self.objective.prepare(tokens, indices)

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
        tokens = self.data[split]
        indices = evaluated_indices(self.job, tokens)
        figures = evaluate(self.objective, tokens, self.model.tokenizer, indices, self._stop_if_asked)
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

    def _stop_if_asked(self) -> None:
        if self.job.stop_requested:
            self.job.progress(self.position.step, self.cadence.total_steps)
            self._save()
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

    def _warn(self, message: str) -> None:
        self.job.event("warning", message, message=message)


def _step_seed(seed: int, step: int) -> int:
    """Dropout depends on the step alone, so a resumed run needs no generator's state."""
    return int(np.random.SeedSequence([seed, step]).generate_state(1)[0])
