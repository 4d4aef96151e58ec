"""Comparing what two runs have learned."""

import torch
from safetensors.torch import load_file

from support import events_of

# Adam divides by the gradient's size, which turns the rounding of a zero gradient into a whole step.
COMPARABLE = ("train.dropout=0", "train.optimizer=sgd", "train.lr=0.1", "train.logging_steps=1")


def weights_of(run):
    return {
        (file.name, name): tensor
        for file in (run / "model").glob("*.safetensors")
        for name, tensor in load_file(file).items()
    }


def assert_same_bits(run, other):
    assert weights_of(run)
    torch.testing.assert_close(weights_of(run), weights_of(other), rtol=0, atol=0)


def assert_same_training(run, other, tolerance=1e-5):
    """Every step's loss and gradient norm, every evaluation, and the weights."""

    def figures(path):
        events = events_of(path, "step") + events_of(path, "eval")
        keys = ("loss", "grad_norm", "tokens", "kl", "agreement", "accuracy", "macro_f1", "bits_per_byte")
        return {(e["event"], e["step"], key): e[key] for e in events for key in keys if key in e}

    assert figures(run)
    torch.testing.assert_close(figures(run), figures(other), rtol=10 * tolerance, atol=tolerance / 10)
    torch.testing.assert_close(weights_of(run), weights_of(other), rtol=tolerance, atol=tolerance)
