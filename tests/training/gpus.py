"""What the tests that need CUDA share. `make gpu` runs them on a card, and `make cuda` on the stand-in."""

import sys

import pytest
import torch

from support import events_of

ON_STAND_IN = "stand_in.values" in sys.modules
NEEDS_CUDA = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU, or `make cuda`"),
]
needs_card = pytest.mark.skipif(ON_STAND_IN, reason="the stand-in runs no compiled kernel")
needs_stand_in = pytest.mark.skipif(not ON_STAND_IN, reason="needs the stand-in: `make cuda`")


def losses(run):
    return [event["loss"] for event in events_of(run, "step")]
