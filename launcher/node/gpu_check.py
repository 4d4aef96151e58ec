"""The GPU check that opens every attempt. A job that was given a GPU never falls back to the CPU."""

import contextlib
import importlib.util
import os
from dataclasses import asdict, dataclass, replace
from typing import Any

from launcher.config.schema import Config
from launcher.config.units import format_bytes
from launcher.node import allocation, cuda
from launcher.node.faults import Fault, describe_visible, find_fault, gpu_fault, gpu_warnings
from launcher.node.probe import Probe, ProbeError
from launcher.node.readings import Driver, Gpu, Readings, Torch, find_card, reaches_outside_allocation

CALL_LIMIT_S = 60.0  # without persistence mode, a healthy driver takes seconds to wake each card
IMPORT_LIMIT_S = 600.0  # torch is gigabytes, often on a cold network file system


@dataclass(frozen=True)
class GpuCheck:
    device: str  # `none` when there is a problem
    summary: str
    problem: str | None
    details: dict[str, Any]
    working: list[tuple[str, str | None]]
    """The GPUs that passed, the freest first: torch's device and NVML's UUID."""

    def share_of(self, local_rank: int, ranks: int) -> tuple[str, str | None]:
        """Several ranks take the GPUs in torch's order, so that LOCAL_RANK names a rank's own."""
        if not self.working:
            return self.device, None
        gpus = sorted(self.working[:ranks], key=lambda gpu: int(gpu[0].removeprefix("cuda:")))
        return gpus[local_rank % len(gpus)]


def check_gpus(config: Config) -> GpuCheck:
    readings = read_environment()
    uses_bitsandbytes = bool(_quantize_settings(config)) or _has_8bit_optimizer(config)
    if uses_bitsandbytes and importlib.util.find_spec("bitsandbytes") is None:
        readings = replace(readings, bitsandbytes_error="it is not installed")
    if not _wants_cpu(config):
        number_gpus_as_slurm_does()
        needed = _gpus_needed(config, readings)
        readings = read_gpus(readings, needed, config.ranks_per_node, with_bitsandbytes=uses_bitsandbytes)
    return judge(readings, config)


def number_gpus_as_slurm_does() -> None:
    """Slurm's indices are in PCI order and CUDA's fastest first: on a mixed node, another job's GPU."""
    if read_environment().allocated:
        os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")


def judge(readings: Readings, config: Config) -> GpuCheck:
    needed = _gpus_needed(config, readings)
    working = [gpu for gpu in most_free_first(readings.gpus) if gpu.works]
    warnings = [warning for gpu in working for warning in gpu_warnings(gpu)]
    if _has_8bit_optimizer(config) and (error := readings.bitsandbytes_error):
        warnings.append(f"bitsandbytes does not work ({error}), so the optimizer's state will take 32 bits")

    problem = None
    if fault := find_fault(readings, needed):
        is_allocated = readings.allocated and readings.allocated.count
        which = "The allocated GPU" if is_allocated else "The GPU that was asked for"
        problem = f"{which} cannot be used: {fault}; or train on the CPU with device=cpu."
    elif fault := _quantization_fault(readings, config):
        problem = f"Weights cannot be quantized: {fault}."

    if fault:
        device, headline = "none", f"failed, by the {fault.owner}'s fault"
    elif working:
        device, headline = (
            working[0].device,
            f"using {', '.join(gpu.device for gpu in working[: config.ranks_per_node])}",
        )
    else:
        device, headline = "cpu", _why_cpu(readings, config)
    lines = [headline, *_describe(readings), *(f"warning: {warning}" for warning in warnings)]
    details = {
        "ok": fault is None,
        "device": device,
        "cause": problem,
        "fault": fault.owner if fault else None,
        "warnings": warnings,
        **asdict(readings),
    }
    passed = [(gpu.device, gpu.card.uuid if gpu.card else None) for gpu in working]
    return GpuCheck(device, "\n  ".join(lines), problem, details, passed)


def _wants_cpu(config: Config) -> bool:
    return config.device == "cpu" or config.gpus == 0


def _gpus_needed(config: Config, readings: Readings) -> int:
    """0 also where a GPU is welcome but none was asked for, as on a laptop."""
    allocated = readings.allocated.count if readings.allocated else 0
    return 0 if _wants_cpu(config) else max(config.gpus or 0, allocated, int(config.device == "cuda"))


def _has_8bit_optimizer(config: Config) -> bool:
    return config.train.optimizer.endswith("_8bit")


def _quantize_settings(config: Config) -> list[str]:
    """A job's own keys count too, if they are named and set as `train.quantize` is."""
    settings = {"train.quantize": config.train.quantize} | {f"job.{key}": value for key, value in config.job.items()}
    return [key for key, value in settings.items() if key.endswith("quantize") and value in ("8bit", "4bit")]


def _quantization_fault(readings: Readings, config: Config) -> Fault | None:
    keys = _quantize_settings(config)
    if not keys or not readings.bitsandbytes_error:
        return None
    without = " ".join(f"{key}=none" for key in keys)
    fix = f"install a bitsandbytes that suits this torch, or set {without}"
    return Fault("environment", f"bitsandbytes does not work ({readings.bitsandbytes_error})", fix)


def _why_cpu(readings: Readings, config: Config) -> str:
    if _wants_cpu(config):
        idle = readings.allocated.count if readings.allocated else 0
        return "using the CPU, as asked" + (f"; {idle} allocated GPU(s) stay idle" if idle else "")
    driver = readings.driver
    if readings.allocated or driver.cards or (driver.error and driver.is_installed):
        return f"using the CPU: {find_fault(readings, 1)}"
    return "no GPU; using the CPU"


def _describe(readings: Readings) -> list[str]:
    driver, torch = readings.driver, readings.torch
    if not driver.version and not torch.version:
        return []
    views = [f"Slurm allocated {readings.allocated.count}"] if readings.allocated else []
    views.append(describe_visible(readings))
    if driver.version:
        views.append(f"driver {driver.version} (CUDA {driver.cuda or 'unknown'}) sees {len(driver.cards)}")
    else:
        views.append(f"no driver answers ({driver.error})")
    if torch.version:
        views.append(f"torch {torch.version} (CUDA {torch.cuda or 'none'}) sees {len(readings.gpus)}")
    lines = [
        f"{gpu.device} {gpu.name}: {_availability(gpu, readings)}, {_memory(gpu.free_bytes, gpu.total_bytes)}"
        for gpu in readings.gpus
    ]
    lines += [
        f"GPU {card.index} {card.name}: {card.error or 'not seen by torch'}, "
        + _memory(card.free_bytes, card.total_bytes)
        for card in driver.cards
        if not any(gpu.card == card for gpu in readings.gpus)
    ]
    return ["; ".join(views), *lines]


def _availability(gpu: Gpu, readings: Readings) -> str:
    return "available" if gpu.works else "unusable" if gpu_fault(gpu, readings) else "not tried"


def _memory(free: int | None, total: int | None) -> str:
    if total is None:
        return "memory unknown"
    # NVML and CUDA differ on whether the driver's own reserve is part of the total.
    return format_bytes(total) if free is None else f"{format_bytes(min(free, total))} free of {format_bytes(total)}"


def read_environment() -> Readings:
    return Readings(allocation.gpus(os.environ), os.environ.get("CUDA_VISIBLE_DEVICES"))


def read_gpus(readings: Readings, needed: int, ranks: int, *, with_bitsandbytes: bool) -> Readings:
    """Add what the driver and torch say, in an order that touches no GPU which the job will not use.

    However few are `needed`, one is looked for for each rank.
    """
    if readings.allocated and readings.allocated.count < max(needed, 1):
        return readings  # without device cgroups, what such a job can see is other people's
    with contextlib.closing(Probe()) as probe:
        readings = replace(readings, driver=ask_driver(probe, CALL_LIMIT_S))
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


def ask_driver(probe: Probe, limit_s: float) -> Driver:
    from launcher.node import nvml  # a job on the CPU need not load pynvml

    try:
        return probe.call(nvml.read_driver, limit_s=limit_s)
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
