"""The precision of a run's arithmetic. Trained weights stay in fp32 whatever it is."""

import torch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_precision(capability: tuple[int, int] | None, *, overflows: bool) -> tuple[str, str]:
    """What `auto` means on a GPU of this compute capability, or on a CPU, and why."""
    if capability is None:
        return "fp32", "most CPUs are far slower in 16 bits"
    if capability >= (8, 0):
        return "bf16", "this GPU has bf16"
    if overflows:
        return "fp32", "this GPU lacks bf16, and T5 overflows fp16"
    return ("fp16", "this GPU lacks bf16") if capability >= (7, 0) else ("fp32", "this GPU has no tensor cores")
