"""The GPU check that opens every attempt. A job that was given a GPU never falls back to the CPU."""

import dataclasses
from typing import Any

from launcher.config.schema import Config
from launcher.config.units import format_bytes
from launcher.node.gpus import Readings, read_gpus


@dataclasses.dataclass(frozen=True)
class GpuCheck:
    device: str
    summary: str
    problem: str | None
    details: dict[str, Any]


def check_gpus(config: Config) -> GpuCheck:
    wants_cpu = config.device == "cpu" or config.gpus == 0
    return judge(read_gpus(ask_torch=not wants_cpu), config.device, config.gpus)


def judge(readings: Readings, device: str, gpus: int | None) -> GpuCheck:
    """`gpus` is None where any GPU is welcome and none is needed, as on a laptop."""
    needed = max(gpus or 0, readings.allocated or 0, device == "cuda")
    problem = None
    if device == "cpu" or gpus == 0:
        chosen, summary = "cpu", "using the CPU, as asked"
        if readings.allocated:
            summary += f"; {readings.allocated} allocated GPU(s) stay idle"
    elif (fault := _find_fault(readings, needed)) is None:
        best = max((gpu for gpu in readings.gpus if not gpu.error), key=lambda gpu: gpu.free_bytes)
        chosen = f"cuda:{best.index}"
        cards = "; ".join(
            f"cuda:{gpu.index} {gpu.name}, {format_bytes(gpu.free_bytes)} free of {format_bytes(gpu.total_bytes)}"
            for gpu in readings.gpus
        )
        summary = f"using {chosen} ({cards}; driver {readings.driver}, torch {readings.torch})"
    elif needed:
        chosen, summary = "none", f"{needed} GPU(s) needed; {_describe(readings)}"
        which = "The allocated GPU" if readings.allocated else "The GPU that was asked for"
        problem = f"{which} cannot be used: {fault}; or train on the CPU with device=cpu."
    else:
        chosen = "cpu"
        summary = (
            f"using the CPU, though there is a GPU: {fault}"
            if readings.driver_gpus
            else "no GPU; using the CPU"
        )
    details = {"ok": problem is None, "device": chosen, "cause": problem, **dataclasses.asdict(readings)}
    return GpuCheck(chosen, summary, problem, details)


def _find_fault(readings: Readings, needed: int) -> str | None:
    """Why there are not `needed` working GPUs, and at least one, with the fix."""
    working = [gpu for gpu in readings.gpus if not gpu.error]
    if len(working) >= max(needed, 1):
        return None
    if readings.allocated == 0:
        return "Slurm gave this job no GPU, so ask for one with gpus=1"
    if readings.torch_cuda is None:
        return f"torch {readings.torch} is a CPU build, so install a CUDA build in the job's environment"
    if readings.driver_cuda is None:
        return f"the NVIDIA driver does not answer ({readings.driver_error}), so try a node that has one"
    if _major(readings.torch_cuda) > _major(readings.driver_cuda):
        return (
            f"torch is built for CUDA {readings.torch_cuda} and driver {readings.driver} goes up to "
            f"{readings.driver_cuda}, so install a torch built for CUDA {_major(readings.driver_cuda)}"
        )
    if broken := [gpu for gpu in readings.gpus if gpu.error]:
        return f"a test kernel on cuda:{broken[0].index} gave {broken[0].error}, so try another GPU or node"
    if readings.visible_devices in ("", "-1", "NoDevFiles"):
        return "CUDA_VISIBLE_DEVICES hides every GPU, so do not set it yourself"
    detail = f" ({readings.torch_warning})" if readings.torch_warning else ""
    return (
        f"torch sees {len(working)} GPU(s) and the driver {readings.driver_gpus}{detail}, so try another node"
    )


def _describe(readings: Readings) -> str:
    allocated = "" if readings.allocated is None else f"Slurm allocated {readings.allocated}, "
    visible = "unset" if readings.visible_devices is None else repr(readings.visible_devices)
    return (
        f"{allocated}CUDA_VISIBLE_DEVICES is {visible}, the driver sees {readings.driver_gpus}, "
        f"torch {readings.torch} sees {len(readings.gpus)}"
    )


def _major(version: str) -> int:
    return int(version.partition(".")[0])
