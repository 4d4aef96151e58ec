"""The ways to train, from the least lossy to the most."""

from launcher.api import Place, Train
from retorta_ml.memory.estimate import Method


def lora_rank_for(place: Place) -> int:
    """In decimal gigabytes, so that a card sold as 8 GB, of which torch sees under 8 GiB, counts as one."""
    if place.device == "cpu" or place.memory_bytes is None:
        return 16
    return 4 if place.memory_bytes < 4e9 else 8 if place.memory_bytes < 8e9 else 16


def list_methods(train: Train, rank: int, *, can_quantize: bool) -> dict[str, Method]:
    """By name. Those that the user's settings rule out are here too, so that a refusal can suggest them."""
    optimizer = train.optimizer
    plain = optimizer.removesuffix("_8bit")
    methods = {
        "full training": Method(0, "none", plain),
        "full training with 8-bit state": Method(0, "none", f"{plain}_8bit"),
        "LoRA": Method(rank, "none", optimizer),
    }
    if can_quantize:
        methods |= {f"LoRA on {bits}-bit weights": Method(rank, f"{bits}bit", optimizer) for bits in (8, 4)}
    return methods
