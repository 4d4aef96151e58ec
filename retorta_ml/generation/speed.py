"""How fast a model answers one prompt."""

import statistics
import time

import torch

from retorta_ml.generation.decoder import SDPA_WITHOUT_WAITS, Decoder
from retorta_ml.models.loading import Model

_PROMPT_TOKENS, _TIMED_PASSES = 16, 12


@torch.no_grad()
def measure_speed(model: Model) -> float:
    """Tokens written a second, or by a classifier read. All models get one length, and none may stop early."""
    network = model.network
    network.module.eval()
    prompt, seconds = network.example(_PROMPT_TOKENS, seed=0), []
    with network.unpacked(sdpa=SDPA_WITHOUT_WAITS), network.autocast():
        decoder = None if model.labels else Decoder(network, [prompt.inputs.tolist()])
        for _ in range(_TIMED_PASSES):
            started = time.perf_counter()
            chosen = (decoder.logits() if decoder else network.features(network.collate([prompt]))).argmax(-1)
            if decoder:
                decoder.append(chosen)
            chosen.tolist()  # waits for a GPU
            seconds.append(time.perf_counter() - started)
    network.reshard_tables()
    return (1 if decoder else _PROMPT_TOKENS) / statistics.median(seconds)
