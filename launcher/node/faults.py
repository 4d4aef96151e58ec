"""From readings to why a job cannot have its GPUs, whose fault that is, and the fix."""

import dataclasses
import re
from typing import Literal

from launcher.config.units import format_bytes
from launcher.node.readings import Gpu, Readings, reaches_outside_allocation, resolve_visible

_OCCUPIED_SHARE = 0.5
_NOTABLE_SHARE = 0.1  # well above what the driver reserves for itself
_BUILD_ERROR = re.compile(r"no kernel image|PTX|symbol|cannot open shared|CUBLAS_STATUS_(NOT_SUP|ARCH|INVALID)")
_BUSY_ERROR = re.compile(r"out of memory|busy or unavailable|ALLOC_FAILED")
_HIDES_ALL = ("", "-1", "NoDevFiles")


@dataclasses.dataclass(frozen=True)
class Fault:
    """Another node may cure the node's fault. The environment's would follow the job there."""

    owner: Literal["environment", "node"]
    cause: str
    fix: str

    def __str__(self) -> str:
        return f"{self.cause}, so {self.fix}"


def find_fault(readings: Readings, needed: int) -> Fault | None:
    """Why there are not `needed` working GPUs. What no other node would cure comes first."""
    if sum(gpu.works for gpu in readings.gpus) >= needed:
        return None
    return (
        _request_fault(readings, needed)
        or _software_fault(readings)
        or _outside_allocation_fault(readings)
        or next(filter(None, (gpu_fault(gpu, readings) for gpu in readings.gpus)), None)
        or _visibility_fault(readings, needed)
        or _lost_card_fault(readings)
        or _shortage_fault(readings, needed)
    )


def gpu_fault(gpu: Gpu, readings: Readings) -> Fault | None:
    which, card = f"{gpu.device} ({gpu.name})", gpu.card
    if card and card.remap_failed:
        return _broken(f"{which} has failed to remap a bad row of its memory", readings)
    if card and card.uncorrected_errors:
        return _broken(f"{which} has had {card.uncorrected_errors} uncorrected ECC error(s)", readings)
    if card and card.is_prohibited:
        return _broken(f"{which} is in the compute mode Prohibited", readings)
    if readings.allocated and not readings.allocated.are_shared and _share_taken(gpu) > _OCCUPIED_SHARE:
        return _occupied(_describe_taken(gpu), readings)
    if gpu.kernel_error is None:
        return None
    cause = f"a test kernel on {which} failed ({gpu.kernel_error})"
    if _BUILD_ERROR.search(gpu.kernel_error):
        fix = (
            f"install a torch built for compute capability {gpu.capability}, "
            "and keep other CUDA libraries out of LD_LIBRARY_PATH"
        )
        return Fault("environment", cause, fix)
    return _occupied(cause, readings) if _BUSY_ERROR.search(gpu.kernel_error) else _broken(cause, readings)


def gpu_warnings(gpu: Gpu) -> list[str]:
    """What is worth knowing about a GPU that passed."""
    warnings = []
    if gpu.card and gpu.card.remap_pending:
        warnings.append(f"{gpu.device} will remap a row at its next reset, which does not harm this run")
    if _share_taken(gpu) > _NOTABLE_SHARE:
        warnings.append(_describe_taken(gpu))
    return warnings


def _request_fault(readings: Readings, needed: int) -> Fault | None:
    if readings.allocated is None or readings.allocated.count >= needed:
        return None
    count = readings.allocated.count
    cause = f"Slurm gave this job {count} of {needed} GPUs" if count else "Slurm gave this job no GPU"
    return Fault("environment", cause, f"submit it with gpus={needed} (to Slurm, --gres=gpu:{needed})")


def _software_fault(readings: Readings) -> Fault | None:
    torch, driver = readings.torch, readings.driver
    install = "install a CUDA build of torch in the job's environment"
    if torch.import_error:
        return Fault("environment", f"torch cannot be imported ({torch.import_error})", install)
    if torch.version and torch.cuda is None:
        return Fault("environment", f"torch {torch.version} is a CPU build", install)
    if readings.gpus:
        return None  # CUDA can work without NVML, and on an old driver through a compatibility package
    if not driver.is_installed:
        return Fault("node", "this machine has no NVIDIA driver", "use one that has")
    if driver.error:
        return _broken(f"the NVIDIA driver does not work ({driver.error})", readings)
    if torch.cuda and driver.cuda and _major(torch.cuda) > _major(driver.cuda):
        cause = f"torch is built for CUDA {torch.cuda} and driver {driver.version} goes up to {driver.cuda}"
        return Fault("environment", cause, f"install a torch built for CUDA {_major(driver.cuda)}")
    return None


def _outside_allocation_fault(readings: Readings) -> Fault | None:
    if not reaches_outside_allocation(readings):
        return None
    cause = f"{describe_visible(readings)}, which shows GPUs that Slurm did not give this job"
    fix = "leave it and CUDA_DEVICE_ORDER as Slurm sets them"
    # CUDA does not count a lost card, so Slurm's indices come to mean its neighbours.
    return _lost_card_fault(readings) or Fault("environment", cause, fix)


def _visibility_fault(readings: Readings, needed: int) -> Fault | None:
    cards, allocated = readings.driver.cards, readings.allocated
    named, bad_entry = resolve_visible(readings.visible_devices, cards)
    fix = "leave it as Slurm sets it" if allocated else "correct or unset it"
    if readings.visible_devices in _HIDES_ALL:
        return Fault("environment", f"{describe_visible(readings)}, which hides every GPU", fix)
    if len(named) >= needed or len(cards) < needed:
        return None
    if bad_entry is None:
        return Fault("environment", f"{describe_visible(readings)}, which names too few GPUs", fix)
    if allocated and readings.visible_devices == ",".join(map(str, allocated.indices)):
        return _broken(f"Slurm allocated GPU {bad_entry}, which the driver does not find", readings)
    cause = f"{describe_visible(readings)}, where {bad_entry!r} is repeated or names no single GPU"
    return Fault("environment", cause, fix)


def _lost_card_fault(readings: Readings) -> Fault | None:
    for card in readings.driver.cards:
        if card.error:
            return _broken(f"the driver cannot use GPU {card.index} ({card.error})", readings)
    return None


def _shortage_fault(readings: Readings, needed: int) -> Fault:
    cards, seen = readings.driver.cards, len(readings.gpus)
    found = seen if readings.driver.error else len(cards)
    if found < needed and readings.allocated:
        return _broken(f"Slurm allocated {needed} GPU(s) and the driver finds {found}", readings)
    if not found:
        return _broken("the driver finds no GPU", readings)
    if found < needed:
        return Fault("environment", f"this machine has {found} GPU(s), not {needed}", f"set gpus={found}")
    if any(gpu.card and gpu.card.parent_uuid for gpu in readings.gpus):
        cause = f"CUDA shows one process {seen} of the {needed} MIG instances"
        return Fault("environment", cause, f"set gpus={seen} or ask for whole GPUs")
    reason = f" ({readings.torch.cuda_error})" if readings.torch.cuda_error else ""
    return _broken(f"the driver finds {found} GPU(s) and torch {seen}{reason}", readings)


def describe_visible(readings: Readings) -> str:
    value = readings.visible_devices
    return f"CUDA_VISIBLE_DEVICES is {'unset' if value is None else repr(value)}"


def _broken(cause: str, readings: Readings) -> Fault:
    on_cluster = "run on another node and tell the cluster's administrators"
    return Fault("node", cause, on_cluster if readings.allocated else "check nvidia-smi and restart the machine")


def _occupied(cause: str, readings: Readings) -> Fault:
    if readings.allocated:
        return _broken(cause, readings)
    return Fault("node", cause, "wait for the processes that nvidia-smi lists to end")


def _share_taken(gpu: Gpu) -> float:
    card = gpu.card
    if card is None or not card.total_bytes or card.free_bytes is None:
        return 0
    return 1 - card.free_bytes / card.total_bytes


def _describe_taken(gpu: Gpu) -> str:
    left = format_bytes(gpu.free_bytes or 0)
    return f"other processes hold {_share_taken(gpu):.0%} of {gpu.device} ({gpu.name}) and leave {left}"


def _major(version: str) -> int:
    return int(version.partition(".")[0])
