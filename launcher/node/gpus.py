"""What Slurm, the driver and torch each say about this node's GPUs."""

import contextlib
import dataclasses
import importlib
import os
import warnings
from typing import Any

import pynvml


@dataclasses.dataclass(frozen=True)
class Gpu:
    """A GPU as torch sees it. `error` is what a real kernel on it raised."""

    index: int
    name: str = "unknown"
    total_bytes: int = 0
    free_bytes: int = 0
    error: str | None = None


@dataclasses.dataclass(frozen=True)
class Readings:
    allocated: int | None = None  # None outside Slurm
    visible_devices: str | None = None
    driver: str | None = None
    driver_cuda: str | None = None
    driver_error: str | None = None
    driver_gpus: int = 0
    torch: str | None = None  # None when it was not asked
    torch_cuda: str | None = None
    torch_warning: str | None = None
    gpus: tuple[Gpu, ...] = ()


def read_gpus(*, ask_torch: bool) -> Readings:
    return Readings(
        allocated=_allocated(),
        visible_devices=os.environ.get("CUDA_VISIBLE_DEVICES"),
        **_ask_driver(),
        **(_ask_torch() if ask_torch else {}),
    )


def _allocated() -> int | None:
    if "SLURM_JOB_ID" not in os.environ:
        return None
    if (count := os.environ.get("SLURM_GPUS_ON_NODE", "")).isdigit():
        return int(count)
    indices = os.environ.get("SLURM_STEP_GPUS") or os.environ.get("SLURM_JOB_GPUS")  # before Slurm 21.08
    return len(indices.split(",")) if indices else 0


def _ask_driver() -> dict[str, Any]:
    try:
        pynvml.nvmlInit()
        cuda = pynvml.nvmlSystemGetCudaDriverVersion()
        return {
            "driver": pynvml.nvmlSystemGetDriverVersion(),
            "driver_cuda": f"{cuda // 1000}.{cuda % 1000 // 10}",
            "driver_gpus": pynvml.nvmlDeviceGetCount(),
        }
    except pynvml.NVMLError as error:
        return {"driver_error": str(error)}
    finally:
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()


def _ask_torch() -> dict[str, Any]:
    torch = importlib.import_module("torch")  # by name: only a worker may load it
    # Without device cgroups, a job that was given no GPU can still see other people's.
    may_look = _allocated() != 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        count = torch.cuda.device_count() if may_look and torch.cuda.is_available() else 0
    return {
        "torch": str(torch.__version__),
        "torch_cuda": torch.version.cuda,
        "torch_warning": str(caught[0].message).partition("\n")[0] if caught else None,
        "gpus": tuple(_try_gpu(torch, index) for index in range(count)),
    }


def _try_gpu(torch: Any, index: int) -> Gpu:
    try:
        ones = torch.ones(64, 64, device=f"cuda:{index}")
        is_right = (ones @ ones).sum().item() == 64**3
        free, total = torch.cuda.mem_get_info(index)
        return Gpu(index, torch.cuda.get_device_name(index), total, free, None if is_right else "a wrong sum")
    except RuntimeError as error:
        return Gpu(index, error=str(error).partition("\n")[0])
