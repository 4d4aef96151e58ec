"""What the loop needs to be told in order to train anything."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from retorta_ml.evaluation.own_metric import Better as Better
from retorta_ml.models.batch import to_device
from retorta_ml.models.head import ChunkedLoss
from retorta_ml.models.trainable import Trainable

E = TypeVar("E")
Example_co = TypeVar("Example_co", covariant=True)


class Dataset(Protocol[Example_co]):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Example_co: ...


class Task(Generic[E]):
    """Extend it with a `loss`. The loop owns steps, ranks, precision, memory, checkpoints and stops."""

    figures: Mapping[str, Better] = {"loss": "lower"}
    """What an evaluation gives, and which way is better. Early stopping goes by the first, or by `train.best_by`."""
    default_lr = 1e-3
    unit = "examples"
    """What `size` counts."""

    def __init__(self, module: nn.Module | Trainable, data: Mapping[str, Dataset[E]]) -> None:
        """`module` is what is trained. `data` has the split `train`, and may have `valid` and `test`."""
        self.network = module if isinstance(module, Trainable) else Trainable(module)
        self.data = data
        self.frozen: list[Trainable] = []
        """Other networks that `loss` runs, if they are sharded or should be compiled."""

    def batch(self, step: int, examples: list[E]) -> Sequence[E]:
        """What a step reads, given its draw from the training split. Every rank must return the same."""
        return examples

    def collate(self, examples: Sequence[E]) -> Any:
        """A micro-batch, as `loss` and `measure` take it."""
        return _on_device(default_collate(list(examples)), self.network.device)

    def loss(self, batch: Any) -> Tensor | ChunkedLoss:
        """Summed over the micro-batch. The loop divides it by the `count` of the whole step."""
        raise NotImplementedError(f"{type(self).__name__} has no loss: add `def loss(self, batch)`.")

    def count(self, example: E) -> int:
        """How many terms the example adds to the loss."""
        return 1

    def size(self, example: E) -> int:
        """The example's cost, by which a step is dealt to ranks and cut into micro-batches."""
        return 1

    def measure(self, batch: Any) -> Mapping[str, Any]:
        """Sums over a micro-batch of held-out examples, as tensors or numbers."""
        return {"loss": self.loss(batch)}

    def summarize(self, sums: Mapping[str, Tensor], count: int) -> dict[str, float]:
        """The figures, from what `measure` and `count` add up to over a split."""
        return {name: float(total.sum()) / count for name, total in sums.items()}


def add_up(measures: Iterable[Mapping[str, Any]]) -> dict[str, Tensor]:
    """By name, in float64 and without waiting for a GPU."""
    sums: dict[str, Tensor] = {}
    for measure in measures:
        for name, value in measure.items():
            sums[name] = torch.as_tensor(value, dtype=torch.float64) + sums.get(name, 0)
    return sums


def _on_device(value: Any, device: torch.device) -> Any:
    if isinstance(value, Mapping):
        return {key: _on_device(item, device) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_on_device(item, device) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else items
    return to_device(value, device) if isinstance(value, Tensor) and value.is_cpu else value
