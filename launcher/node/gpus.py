"""Taking the GPU readings, in an order that touches no GPU which the job will not use."""

import contextlib
import os
from dataclasses import replace

from launcher.node import allocation, cuda
from launcher.node.faults import gpu_fault
from launcher.node.probe import Probe, ProbeError
from launcher.node.readings import Driver, Gpu, Readings, Torch
from launcher.node.visible_devices import find_card, reaches_outside_allocation

CALL_LIMIT_S = 60.0  # without persistence mode, a healthy driver takes seconds to wake each card
IMPORT_LIMIT_S = 600.0  # torch is gigabytes, often on a cold network file system


def read_environment() -> Readings:
    return Readings(allocation.gpus(os.environ), os.environ.get("CUDA_VISIBLE_DEVICES"))


def read_gpus(readings: Readings, needed: int, ranks: int, *, with_bitsandbytes: bool) -> Readings:
    """Add what the driver and torch say. However few are `needed`, one is looked for for each rank."""
    if readings.allocated and readings.allocated.count < max(needed, 1):
        return readings  # without device cgroups, what such a job can see is other people's
    with contextlib.closing(Probe()) as probe:
        readings = replace(readings, driver=_ask_driver(probe))
        is_worth_asking_torch = needed or readings.driver.cards
        if not probe.is_open or not is_worth_asking_torch or reaches_outside_allocation(readings):
            return readings
        readings = _ask_torch(probe, readings)
        if reaches_outside_allocation(readings):
            return readings
        readings = _try_kernels(probe, readings, max(needed, ranks))
        working = [gpu for gpu in most_free_first(readings.gpus) if gpu.works]
        if with_bitsandbytes and working and probe.is_open:
            readings = replace(readings, bitsandbytes_error=_try_bitsandbytes(probe, working[0]))
    return readings


def most_free_first(gpus: tuple[Gpu, ...]) -> list[Gpu]:
    return sorted(gpus, key=lambda gpu: -(gpu.free_bytes or 0))


def _ask_driver(probe: Probe) -> Driver:
    from launcher.node import nvml  # a job on the CPU need not load pynvml

    try:
        return probe.call(nvml.read_driver, limit_s=CALL_LIMIT_S)
    except ProbeError as error:
        return Driver(error=str(error))


def _ask_torch(probe: Probe, readings: Readings) -> Readings:
    try:
        torch = probe.call(cuda.load_torch, limit_s=IMPORT_LIMIT_S)
    except ProbeError as error:
        return replace(readings, torch=Torch(import_error=str(error)))
    try:
        listed = probe.call(cuda.list_gpus, limit_s=CALL_LIMIT_S)
    except ProbeError as error:
        return replace(readings, torch=replace(torch, cuda_error=str(error)))
    gpus = []
    for gpu in listed:
        card = find_card(gpu.uuid, readings.visible_devices, readings.driver.cards)
        gpus.append(replace(gpu, card=card, free_bytes=card.free_bytes if card else None))
    return replace(readings, torch=torch, gpus=tuple(gpus))


def _try_kernels(probe: Probe, readings: Readings, wanted: int) -> Readings:
    gpus = list(readings.gpus)
    for gpu in most_free_first(readings.gpus):
        if probe.is_open and sum(other.works for other in gpus) < wanted and not gpu_fault(gpu, readings):
            gpus[gpu.index] = _try_kernel(probe, gpu)
    return replace(readings, gpus=tuple(gpus))


def _try_kernel(probe: Probe, gpu: Gpu) -> Gpu:
    try:
        free = probe.call(cuda.run_kernel, gpu.device, limit_s=CALL_LIMIT_S)
    except ProbeError as error:
        return replace(gpu, was_tried=True, kernel_error=str(error))
    # NVML's figure is from before any context, and so compares fairly with the GPUs that were not tried.
    return replace(gpu, was_tried=True, free_bytes=free if gpu.free_bytes is None else gpu.free_bytes)


def _try_bitsandbytes(probe: Probe, gpu: Gpu) -> str | None:
    try:
        probe.call(cuda.load_bitsandbytes, limit_s=IMPORT_LIMIT_S)
        probe.call(cuda.run_bitsandbytes, gpu.device, limit_s=CALL_LIMIT_S)
    except ProbeError as error:
        return str(error)
    return None
