"""Training the rows that a grown vocabulary has added to a model's tables, or that it has never learned."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from retorta_ml.distributed.shards import own_rows_from

_USUAL_SIZE = 0.15  # the standard deviation of GPT-2's embeddings, which are among the larger
_ALIKE = 0.1  # a distance between rows, as a share of the usual one
_ROWS_AT_ONCE = 8192


@torch.no_grad()
def never_learned(output: Tensor, tokens: Sequence[int]) -> list[int]:
    """Those whose row of the output layer is next to another one. No adapter could make a model choose them."""
    if not tokens:
        return []
    own = output.index_select(0, torch.tensor(tokens).to(output.device)).float()
    distances = torch.cat([torch.cdist(own, rows.float()) for rows in output.split(_ROWS_AT_ONCE)], 1)
    is_alike = distances.topk(2, largest=False).values[:, 1] < _ALIKE * distances.median(1).values
    return [token for token, alike in zip(tokens, is_alike.tolist(), strict=True) if alike]


class NewRows:
    """Training the rows from `first` on. With `alone`, as under LoRA, the rest of each table stays frozen,
    and the optimizer sees fp32 copies of these rows, and of the `earlier` ones."""

    def __init__(
        self, tables: Callable[[], list[nn.Parameter]], first: int, *, alone: bool, earlier: Sequence[int] = ()
    ) -> None:
        self.earlier = list(earlier)
        self._tables, self._first = tables, first  # asked each time, as sharding replaces them
        # T5's embeddings are some 200 times as large as others'. At the common rate, a new row would stay
        # too close to its parts for the model ever to tell "ã" from "a".
        self._speeds = [max(table[:1024].detach().float().std().item() / _USUAL_SIZE, 1) for table in self._tables()]
        self.parameters: dict[str, nn.Parameter] = {}
        table = self._tables()[0]
        self._rows = torch.tensor([*earlier, *range(first, len(table))], dtype=torch.int64).to(table.device)
        for index, table in enumerate(self._tables() if alone else ()):
            self.parameters[f"new_rows.{index}"] = nn.Parameter(table.detach().index_select(0, self._rows).float())
            table.requires_grad_(True)

    def stands_for(self, parameter: Tensor) -> bool:
        return bool(self.parameters) and any(parameter is table for table in self._tables())

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Around the optimizer's step."""
        for table, rows in zip(self._tables(), self.parameters.values(), strict=False):
            if table.grad is not None:  # none on a rank without examples
                rows.grad = table.grad.index_select(0, self._rows).float()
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
            table.index_copy_(0, self._rows, rows.to(table.dtype))

    @torch.no_grad()
    def read_from_tables(self, start: int) -> None:
        for table, rows in zip(self._tables(), self.parameters.values(), strict=False):
            rows[len(self.earlier) + start - self._first :] = table[start:]
