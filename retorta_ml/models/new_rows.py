"""Training the rows that a grown vocabulary has added to a model's tables."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from retorta_ml.distributed.shards import own_rows_from

_USUAL_SIZE = 0.15  # the standard deviation of GPT-2's embeddings, which are among the larger


class NewRows:
    """Training the rows from `first` on. With `alone`, as under LoRA, the rest of each table stays frozen,
    and the optimizer sees fp32 copies of these rows."""

    def __init__(self, tables: Callable[[], list[nn.Parameter]], first: int, *, alone: bool) -> None:
        self._tables, self._first = tables, first  # asked each time, as sharding replaces them
        # T5's embeddings are some 200 times as large as others'. At the common rate, a new row would stay
        # too close to its parts for the model ever to tell "ã" from "a".
        self._speeds = [max(table[:1024].detach().float().std().item() / _USUAL_SIZE, 1) for table in self._tables()]
        self.parameters: dict[str, nn.Parameter] = {}
        for index, table in enumerate(self._tables() if alone else ()):
            self.parameters[f"new_rows.{index}"] = nn.Parameter(table[first:].detach().to(torch.float32, copy=True))
            table.requires_grad_(True)

    def stands_for(self, parameter: Tensor) -> bool:
        return bool(self.parameters) and any(parameter is table for table in self._tables())

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Around the optimizer's step."""
        for table, rows in zip(self._tables(), self.parameters.values(), strict=False):
            if table.grad is not None:  # none on a rank without examples
                rows.grad = table.grad[self._first :].to(torch.float32, copy=True)
                table.grad.zero_()
        trained = [rows.data for rows in self.parameters.values()]
        trained = trained or [own_rows_from(table, self._first) for table in self._tables()]
        hastened = [(rows, rows.clone(), speed) for rows, speed in zip(trained, self._speeds, strict=True) if speed > 1]
        yield
        for moved, before, speed in hastened:
            moved.copy_(before.lerp(moved, speed))
        self.write_to_tables()

    @torch.no_grad()
    def write_to_tables(self) -> None:
        for table, rows in zip(self._tables(), self.parameters.values(), strict=False):
            table[self._first :] = rows

    @torch.no_grad()
    def read_from_tables(self, start: int) -> None:
        for table, rows in zip(self._tables(), self.parameters.values(), strict=False):
            rows[start - self._first :] = table[start:]
