"""Whether more GPUs would be faster, by a model of a step's arithmetic and of its traffic over PCIe. No torch."""

import dataclasses

from retorta_ml.memory.estimate import Method, Workload, trained_parameters

# An A30 or A40, and what an all-reduce gets of PCIe 4 when it passes through the host.
_FLOPS_PER_S, _MEMORY_BYTES_PER_S, _LINK_BYTES_PER_S = 90e12, 580e9, 10e9
_UPDATE_BYTES = 32  # that AdamW moves for each parameter
_WORTHWHILE = 1.25
_BATCH_SIZES = [2**power for power in range(1, 13)]


def advise_on_gpus(work: Workload, method: Method, gpus: int) -> str:
    """Nothing if `gpus` with whole weights are a quarter faster than one. `work` has the whole step's batch."""
    if (gain := speed_up(work, method, gpus)) >= _WORTHWHILE:
        return ""
    larger = (dataclasses.replace(work, batch_size=size) for size in _BATCH_SIZES if size > work.batch_size)
    enough = next((other.batch_size for other in larger if speed_up(other, method, gpus) >= _WORTHWHILE), None)
    verdict = "would not be faster than one" if gain < 1.05 else "would be little faster than one"
    fix = f"from train.batch_size={enough} they are a quarter faster" if enough else "no batch size changes that"
    return f"{gpus} GPUs over PCIe {verdict} at this batch size ({gain:.1f} times its speed, modelled): {fix}"


def speed_up(work: Workload, method: Method, gpus: int) -> float:
    return _step_seconds(work, method, 1) / _step_seconds(work, method, gpus)


def _step_seconds(work: Workload, method: Method, gpus: int) -> float:
    shape, lengths, trained = work.shape, work.lengths, trained_parameters(work, method)
    tokens = -(-work.batch_size // gpus) * lengths.mean
    heads = 0 if shape.family == "classifier" else lengths.target_share
    shapes = shape, work.frozen and work.frozen.shape
    own, frozen = (each.layer_parameters - each.idle + heads * each.table if each else 0 for each in shapes)
    forward = 2 * tokens * (own + frozen) / _FLOPS_PER_S
    backward = (2 if method.lora_rank else 4) * tokens * own / _FLOPS_PER_S
    exchange = 2 * (gpus - 1) / gpus * 4 * trained / _LINK_BYTES_PER_S
    # Gradients travel during the backward pass, but that of the embeddings is whole only at its end.
    late = 0 if method.lora_rank else exchange * shape.table / trained
    return forward + max(backward, exchange - late) + late + trained * _UPDATE_BYTES / _MEMORY_BYTES_PER_S
