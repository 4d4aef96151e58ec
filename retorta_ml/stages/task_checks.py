"""Mistakes in a user's task that would spoil the result in silence, or fail far from their cause."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from launcher.api import Config, JobError, is_out_of_gpu_memory, suggest
from retorta_ml.models.head import LABEL_LOSSES
from retorta_ml.tasks.supervised import Supervised, TokenTask
from retorta_ml.tasks.task import Task
from retorta_ml.training.loop import batch_of_step

_SPLITS = ("train", "valid", "test")
_COPIES, _TRIES = 4, 32


def check_task(task: Task[Any], config: Config) -> None:
    """What can be seen without running it."""
    if not isinstance(task, Task) or not hasattr(task, "network"):
        raise JobError("`train` takes a Task, whose `__init__` must call `super().__init__(module, data)`.")
    kind = type(task).__name__
    if not task.figures or set(task.figures.values()) - {"lower", "higher"}:
        raise JobError(f'The `figures` of {kind} are {task.figures}: give each as "lower" or "higher".')
    if not isinstance(task.network.module, torch.nn.Module) or not task.network.trained_weights():
        raise JobError(
            f"{kind} has no weights to train: give it one torch module, such as an nn.ModuleDict of several."
        )
    if isinstance(task, TokenTask):
        return
    if not isinstance(task.data, Mapping):
        raise JobError(f'The data of {kind} must be given by split, as in {{"train": examples}}.')
    for split in dict.fromkeys([*task.data, "train", *["valid"] * bool(config.train.patience or config.train.best_by)]):
        if split not in _SPLITS:
            raise JobError(f"{kind} has a split {split!r}, which would not be used: {suggest(str(split), _SPLITS)}")
        try:
            task.data[split][len(task.data[split]) - 1]
        except (TypeError, LookupError):
            raise JobError(
                f"The split {split!r} of {kind} has no examples by index: give a list or a Dataset."
            ) from None


def try_loss(task: Task[Any], config: Config) -> None:
    """Run a user's loss on a few examples. Weights and gradients are left as they were."""
    device = task.network.device
    if isinstance(task, Supervised) and task.loss_of_logits not in LABEL_LOSSES.values():
        logits = torch.linspace(1, -1, task.network.logits_width, device=device)
        loss, target = task.loss_of_logits, torch.ones(1, dtype=torch.int64, device=device)
        target = target if task.network.label_kind == "class" else torch.full_like(logits, 0.5)[None]
        _check_loss(task, lambda copies: loss(logits.repeat(copies, 1), torch.cat([target] * copies)))
    elif not isinstance(task, TokenTask):
        examples = batch_of_step(task, 1, config)[:2]
        try:
            _check_loss(task, functools.partial(_run, task, task.loss, examples))
            for split in task.data.keys() - {"train"}:
                examples = [task.data[split][index] for index in range(min(len(task.data[split]), 4))]
                _refuse_means(functools.partial(_run, task, task.measure, examples))
        except RuntimeError as error:
            if not is_out_of_gpu_memory(error):  # the loop may yet fit one example at a time
                raise


def _run(task: Task[Any], method: Callable[[Any], Any], examples: Sequence[Any], copies: int) -> Any:
    with task.network.autocast():
        return method(task.collate([*examples] * copies))


def _check_loss(task: Task[Any], loss_of: Callable[[int], Any]) -> None:
    if not isinstance(loss := loss_of(1), Tensor):
        raise JobError(f"The loss is a {type(loss).__name__}: return one tensor, without `.item()`.")
    # A leaf that two calls share is a weight, and not an input that was given a gradient.
    if strays := (_leaves(loss) & _leaves(loss_of(1))) - set(task.network.trained_weights().values()):
        raise JobError(
            f"The loss depends on {len(strays)} weight(s) outside the task's module, which would never be trained: "
            "put them in that module, or freeze them with `requires_grad_(False)`."
        )
    _refuse_means(lambda copies: {"the loss": loss_of(copies)})


def _leaves(loss: Tensor) -> set[Tensor]:
    nodes, unseen = set(), [loss.grad_fn]
    while unseen:
        if (node := unseen.pop()) is not None and node not in nodes:
            nodes.add(node)
            unseen += [earlier for earlier, _ in node.next_functions]
    return {node.variable for node in nodes if hasattr(node, "variable")}


@torch.no_grad()
def _refuse_means(sums_of: Callable[[int], Mapping[str, Any]]) -> None:
    """A sum grows with the copies of its examples. A mean would weigh them by how a step happens to be cut."""

    def sizes(copies: int) -> dict[str, float]:
        return {name: abs(float(torch.as_tensor(value).sum())) for name, value in sums_of(copies).items()}

    tries = []
    for _ in range(_TRIES):  # a loss with noise may look like a mean by chance, but not for long
        tries.append((sizes(1), sizes(_COPIES)))
        means = [name for name in tries[0][0] if sum(many[name] - 1.5 * few[name] for few, many in tries) < 0]
        if not means:
            return
    raise JobError(f'The loop needs a sum, which it divides itself, but {means[0]} is a mean: use reduction="sum".')
