"""The precision of a run's arithmetic. Trained weights stay in fp32 whatever it is."""

from typing import Any

import torch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_SAMPLED_ROWS = 1024


def choose_precision(capability: tuple[int, int] | None, *, overflows: bool) -> tuple[str, str]:
    """What `auto` means on a GPU of this compute capability, or on a CPU, and why."""
    if capability is None:
        return "fp32", "most CPUs are far slower in 16 bits"
    if capability >= (8, 0):
        return "bf16", "this GPU has bf16"
    if overflows:
        return "fp32", "this GPU lacks bf16, and T5 overflows fp16"
    return ("fp16", "this GPU lacks bf16") if capability >= (7, 0) else ("fp32", "this GPU has no tensor cores")


@torch.no_grad()
def centre_logits(model: Any) -> None:
    """Take from the output layer what all its rows share, if that is most of them. No probability changes.

    Pythia's logits all lie near 1,000, where bf16 has steps of 4 or 8: that took its loss from 3.7 to 5.1.
    """
    layer = model.get_output_embeddings()
    is_own = type(layer) is torch.nn.Linear and layer.weight is not model.get_input_embeddings().weight
    if not is_own or getattr(model.config, "final_logit_softcapping", None):
        return
    rows = layer.weight[:: max(len(layer.weight) // _SAMPLED_ROWS, 1)].float()
    if (shared := rows.mean(0)).norm() > (rows - shared).norm(dim=1).mean():
        layer.weight -= shared.to(layer.weight.dtype)
