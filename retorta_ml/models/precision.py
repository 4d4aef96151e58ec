"""The precision of a run's arithmetic. Trained weights stay in fp32 whatever it is."""

import torch

from launcher.api import Job, JobError
from retorta_ml.distributed import ranks
from retorta_ml.models.locate import ModelFiles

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


def lossless_precision(job: Job, files: ModelFiles) -> torch.dtype:
    """For a job that must save the weights as they were. Only a GPU needs, and is quick with, 16 bits."""
    stored = getattr(torch, files.config.get("dtype") or files.config.get("torch_dtype") or "float32")
    return stored if job.device != "cpu" and not files.base else torch.float32


def settle_precision(job: Job, *models: ModelFiles) -> torch.dtype:
    """Chosen by the first attempt and kept by the others, since it changes the result. The oldest GPU decides."""
    is_cuda = job.device.startswith("cuda")
    capability = min(ranks.gather(torch.cuda.get_device_capability(job.device))) if is_cuda else None
    name = job.config.train.precision
    if name == "auto" and not (name := ranks.from_first(lambda: job.recall("precision"))):
        name, reason = choose_precision(capability, overflows=any(m.overflows_fp16 for m in models))
        job.remember("precision", name)
        job.event("precision", f"{name}, as {reason}", precision=name, reason=reason)
    if name == "bf16" and capability and capability < (8, 0):
        raise JobError("This GPU lacks bf16: choose a newer one, or start a run with train.precision=fp16.")
    return DTYPES[name]
