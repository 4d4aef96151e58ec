"""The tables that have a row for each token: adding rows, and training only those."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from retorta_ml.distributed.sharding import editing, own_rows_from
from retorta_ml.models.network import Network

_USUAL_SIZE = 0.15  # the standard deviation of GPT-2's embeddings, which are among the larger


def row_count(network: Network) -> int:
    return len(network.model.get_input_embeddings().weight)


def resize(network: Network, rows: int) -> None:
    if rows != row_count(network):
        network.model.resize_token_embeddings(rows, mean_resizing=False)
        network.find_head()


@torch.no_grad()
def reserve(network: Network, used: int, rows: int) -> None:
    """Have at least `rows` rows. The new ones are the average of those in use, so the model all but ignores them."""
    before = row_count(network)
    resize(network, max(rows, before))
    for table in network.tables() if rows > before else ():
        table[before:] = table[:used].mean(0)


@torch.no_grad()
def start_as_mean_of_parts(network: Network, first: int, parts: list[list[int]]) -> None:
    for table in network.tables() if parts else ():
        with editing(table) as whole:
            whole[first : first + len(parts)] = torch.stack([whole[run].float().mean(0) for run in parts])


class NewRows:
    """Training the rows from `first` on. With `alone`, as under LoRA, the rest of each table stays frozen,
    and the optimizer sees fp32 copies of these rows."""

    def __init__(self, network: Network, first: int, *, alone: bool) -> None:
        self._network, self._first = network, first
        # T5's embeddings are some 200 times as large as others'. At the common rate, a new row would stay
        # too close to its parts for the model ever to tell "ã" from "a".
        self._speeds = [max(table[:1024].detach().float().std().item() / _USUAL_SIZE, 1) for table in self._tables]
        self.parameters: dict[str, nn.Parameter] = {}
        for index, table in enumerate(self._tables if alone else ()):
            self.parameters[f"new_rows.{index}"] = nn.Parameter(table[first:].detach().to(torch.float32, copy=True))
            table.requires_grad_(True)

    @property
    def _tables(self) -> list[nn.Parameter]:
        return self._network.tables()  # which sharding replaces

    def stands_for(self, parameter: Tensor) -> bool:
        return bool(self.parameters) and any(parameter is table for table in self._tables)

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Around the optimizer's step."""
        for table, rows in zip(self._tables, self.parameters.values(), strict=False):
            if table.grad is not None:  # none on a rank without examples
                rows.grad = table.grad[self._first :].to(torch.float32, copy=True)
                table.grad.zero_()
        trained = [rows.data for rows in self.parameters.values()]
        trained = trained or [own_rows_from(table, self._first) for table in self._tables]
        hastened = [(rows, rows.clone(), speed) for rows, speed in zip(trained, self._speeds, strict=True) if speed > 1]
        yield
        for moved, before, speed in hastened:
            moved.copy_(before.lerp(moved, speed))
        self.write_to_tables()

    @torch.no_grad()
    def write_to_tables(self) -> None:
        for table, rows in zip(self._tables, self.parameters.values(), strict=False):
            table[self._first :] = rows

    @torch.no_grad()
    def read_from_tables(self, start: int) -> None:
        for table, rows in zip(self._tables, self.parameters.values(), strict=False):
            rows[start - self._first :] = table[start:]
