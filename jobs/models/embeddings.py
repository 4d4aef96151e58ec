"""The tables that have a row for each token: adding rows, and training only those."""

import torch
from torch import Tensor, nn

from jobs.models.network import Network


def tables(network: Network) -> list[nn.Parameter]:
    """Input embeddings, and the output layer's weight and bias unless they are tied or absent."""
    layers = network.model.get_input_embeddings(), network.model.get_output_embeddings()
    found = (getattr(layer, name, None) for layer in layers for name in ("weight", "bias"))
    return list({id(table): table for table in found if table is not None}.values())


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
    for table in tables(network):
        table[before:] = table[:used].mean(0)


@torch.no_grad()
def start_as_mean_of_parts(network: Network, first: int, parts: list[list[int]]) -> None:
    for table in tables(network) if parts else ():
        table[first : first + len(parts)] = torch.stack([table[run].float().mean(0) for run in parts])


class NewRows:
    """Under LoRA the tables are frozen but for their new rows, which the optimizer sees as fp32 copies."""

    def __init__(self, network: Network, first: int) -> None:
        self._tables, self._first = tables(network), first
        self.parameters = {
            f"new_rows.{index}": nn.Parameter(table[first:].detach().to(torch.float32, copy=True))
            for index, table in enumerate(self._tables)
        }
        for table in self._tables:
            table.requires_grad_(True)

    def owns(self, parameter: Tensor) -> bool:
        return any(parameter is table for table in self._tables)

    def take_gradients(self) -> None:
        for table, rows in zip(self._tables, self.parameters.values(), strict=True):
            assert table.grad is not None
            rows.grad = table.grad[self._first :].to(torch.float32, copy=True)
            table.grad.zero_()

    @torch.no_grad()
    def write_to_tables(self) -> None:
        for table, rows in zip(self._tables, self.parameters.values(), strict=True):
            table[self._first :] = rows

    @torch.no_grad()
    def read_from_tables(self, start: int) -> None:
        for table, rows in zip(self._tables, self.parameters.values(), strict=True):
            rows[start - self._first :] = table[start:]
