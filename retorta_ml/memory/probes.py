"""Measuring what a model's passes take. Weights, gradients and random generators are left as they were."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator

import numpy as np
import torch

from launcher.api import is_out_of_gpu_memory
from retorta_ml.distributed.shards import own_part
from retorta_ml.models.batch import Batch
from retorta_ml.models.head import LABEL_LOSSES, ChunkedLoss
from retorta_ml.models.layers import layer_stacks
from retorta_ml.models.network import Network

# A GPU's attention pads what it keeps to multiples of 32 tokens, which would bend the fit.
_LENGTHS = {"cpu": (4, 12, 20), "cuda": (32, 64, 96)}
_BACKWARD_MARGIN = 1.1  # the backward pass has temporaries beside what the forward pass kept


@dataclasses.dataclass(frozen=True)
class Activations:
    """Bytes kept for the backward pass: some whatever the input, some per token, some per pair of tokens."""

    fixed: float
    per_token: float
    per_pair: float
    layers: int
    """Those that can be recomputed."""
    hidden: int

    def bytes_for(self, tokens: int, longest: int, *, recomputes: bool) -> float:
        per_token = self.per_token + self.per_pair * longest
        if recomputes and self.layers:
            # Each layer's input is kept. One layer at a time is rebuilt, and its gradients take as much again.
            per_token = 4 * self.hidden * self.layers + 2 * per_token / self.layers
        return self.fixed + tokens * per_token * _BACKWARD_MARGIN


def measure_activations(network: Network) -> Activations:
    """From three tiny forward passes: on the CPU, a probe that went over the limit would kill the job."""
    model, lengths = network.module, _LENGTHS[network.device.type]
    with _probing(network):
        sizes = [_saved_bytes(network, length) for length in lengths]
    per_pair, per_token, fixed = np.polyfit(lengths, sizes, 2).clip(min=0).tolist()
    layers = sum(map(len, layer_stacks(model))) if model.supports_gradient_checkpointing else 0
    return Activations(fixed, per_token, per_pair, layers, model.get_input_embeddings().weight.shape[1])


def rehearse(network: Network, tokens: int, longest: int) -> None:
    """Two micro-batches of the longest examples, since only the second finds all the gradients in place."""
    example = network.example(longest, seed=0)
    with _probing(network):
        batch = network.collate([example] * max(tokens // example.size(network.family), 1))
        for _ in range(2):
            _forward_and_backward(network, batch)


def _forward_and_backward(network: Network, batch: Batch) -> None:
    of_logits = LABEL_LOSSES[network.label_kind]
    loss = ChunkedLoss(network.head, network.features(batch), of_logits, lambda rows: (batch.targets[rows],))
    _, gradient = loss.differentiate(torch.ones((), device=network.device) / len(batch.targets))
    torch.autograd.backward(loss.features, gradient)


def rehearse_on_gpu(network: Network, tokens: int, longest: int, ballast_bytes: int) -> float:
    """The peak beyond what was in use, or infinity. The ballast stands for the optimizer's state."""
    device = network.device
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    try:
        ballast = torch.empty(ballast_bytes, dtype=torch.uint8, device=device)
        rehearse(network, tokens, longest)
        del ballast
    except RuntimeError as error:
        if not is_out_of_gpu_memory(error):
            raise
        return math.inf
    return torch.cuda.max_memory_allocated(device) - before


@contextlib.contextmanager
def _probing(network: Network) -> Iterator[None]:
    model, was_training = network.module, network.module.training
    with torch.random.fork_rng([network.device] if network.device.type == "cuda" else []):
        try:
            model.train()
            yield
        finally:
            model.train(was_training).zero_grad()
            network.take_router_loss()


def _saved_bytes(network: Network, length: int) -> int:
    saved: dict[int, torch.UntypedStorage] = {}

    def keep(tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        saved[storage.data_ptr()] = storage  # held, or the next tensor would take its address; FSDP empties its own

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda _: torch.empty(0)):
        network.features(network.collate([network.example(length, seed=0)]))
    weights = {own_part(parameter).untyped_storage().data_ptr() for parameter in network.module.parameters()}
    return sum(storage.nbytes() for address, storage in saved.items() if address not in weights)
