"""Asking the NVIDIA driver about its cards. NVML ignores CUDA_VISIBLE_DEVICES, and creates no context."""

import dataclasses
from collections.abc import Callable
from typing import Any

import pynvml

from launcher.node.readings import Card, Driver

_BROKEN = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)


def read_driver() -> Driver:
    try:
        pynvml.nvmlInit()
        try:
            version = pynvml.nvmlSystemGetDriverVersion()
            cuda = _optional(pynvml.nvmlSystemGetCudaDriverVersion)
            cards = [card for index in range(pynvml.nvmlDeviceGetCount()) for card in _read_cards(index)]
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        return Driver(error=str(error), is_installed=error.value != pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    return Driver(version, f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None, tuple(cards))


def read_use(uuid: str) -> tuple[int | None, float | None]:
    """The bytes in use on a card, and the share of the last moment in which it ran a kernel."""
    try:
        pynvml.nvmlInit()
        try:
            handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
            memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
            rates = _optional(pynvml.nvmlDeviceGetUtilizationRates, handle)  # not for a MIG instance
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return None, None
    return memory.used if memory else None, rates.gpu / 100 if rates else None


def _read_cards(index: int) -> list[Card]:
    """The GPU, or else its MIG instances; nothing if it is fenced off for another job."""
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        whole = _read_card(index, handle)
        current_mode, _pending = _optional(pynvml.nvmlDeviceGetMigMode, handle) or (None, None)
        if current_mode != pynvml.NVML_DEVICE_MIG_ENABLE:
            return [whole]
        slots = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle))
        handles = [_optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot) for slot in slots]
        instances = [_read_instance(whole, instance) for instance in handles if instance is not None]
        return instances or [dataclasses.replace(whole, error="MIG is on, with no instance")]
    except pynvml.NVMLError as error:
        return [] if error.value == pynvml.NVML_ERROR_NO_PERMISSION else [Card(index, error=str(error))]


def _read_instance(parent: Card, handle: Any) -> Card:
    ids = pynvml.nvmlDeviceGetGpuInstanceId(handle), pynvml.nvmlDeviceGetComputeInstanceId(handle)
    path = f"MIG-{parent.uuid}/{ids[0]}/{ids[1]}"
    return dataclasses.replace(_read_card(parent.index, handle), parent_uuid=parent.uuid, instance_path=path)


def _read_card(index: int, handle: Any) -> Card:
    memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
    rows = _optional(pynvml.nvmlDeviceGetRemappedRows, handle)
    uncorrected = (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC)
    mode = _optional(pynvml.nvmlDeviceGetComputeMode, handle)
    return Card(
        index=index,
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        name=pynvml.nvmlDeviceGetName(handle),
        total_bytes=memory.total if memory else None,
        free_bytes=memory.free if memory else None,
        is_prohibited=mode == pynvml.NVML_COMPUTEMODE_PROHIBITED,
        uncorrected_errors=_optional(pynvml.nvmlDeviceGetTotalEccErrors, handle, *uncorrected),
        remap_pending=bool(rows[2]) if rows else None,
        remap_failed=bool(rows[3]) if rows else None,
    )


def _optional(query: Callable[..., Any], *arguments: Any) -> Any:
    """None for what a healthy card may lack: ECC can be off, MIG hides figures, old drivers miss calls."""
    try:
        return query(*arguments)
    except pynvml.NVMLError as error:
        if error.value in _BROKEN:
            raise
        return None
