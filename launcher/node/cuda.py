"""Asking torch and bitsandbytes. These calls can hang or crash, so they are made in a `Probe`."""

import importlib
import warnings
from typing import Any

from launcher.node.libraries import set_library_defaults
from launcher.node.readings import Gpu, Torch


def load_torch() -> Torch:
    torch = _torch()
    return Torch(str(torch.__version__), torch.version.cuda)


def list_gpus() -> tuple[Gpu, ...]:
    """Creates no context."""
    torch = _torch()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        is_available = torch.cuda.is_available()
    if not is_available:
        if caught:  # torch gives its reason only as a warning
            raise RuntimeError(str(caught[-1].message))
        return ()
    torch.cuda.init()  # until then, device_count repeats what NVML says
    found = (torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count()))
    return tuple(
        Gpu(index, str(gpu.uuid), gpu.name, f"{gpu.major}.{gpu.minor}", gpu.total_memory)
        for index, gpu in enumerate(found)
    )


def run_kernel(device: str) -> int:
    """The bytes that are then free. A matrix product, since that needs cuBLAS as well as torch's kernels."""
    torch = _torch()
    torch.cuda.set_device(device)  # or CUDA may create a context on the first GPU too
    ones = torch.ones(64, 64, device=device)
    if (total := (ones @ ones).sum().item()) != 64**3:
        raise ArithmeticError(f"a sum came to {total} instead of {64**3}")
    return int(torch.cuda.mem_get_info(device)[0])


def load_bitsandbytes() -> None:
    set_library_defaults()
    importlib.import_module("bitsandbytes")


def run_bitsandbytes(device: str) -> None:
    """Its import succeeds even with no library for this CUDA version: only a call tells."""
    functional = importlib.import_module("bitsandbytes.functional")
    values = _torch().linspace(-1, 1, 4096, device=device)
    restored = functional.dequantize_blockwise(*functional.quantize_blockwise(values))
    if not abs(restored - values).max().item() < 0.05:  # written so that NaN fails
        raise ArithmeticError("values came back changed from 8 bits")


def _torch() -> Any:
    return importlib.import_module("torch")  # by name, so that the launcher does not depend on it
