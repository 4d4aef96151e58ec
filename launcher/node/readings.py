"""What Slurm, the driver and torch each say about this node's GPUs, as plain values."""

import dataclasses

from launcher.node.allocation import AllocatedGpus


@dataclasses.dataclass(frozen=True)
class Card:
    """A whole GPU or one MIG instance, as NVML sees it. None is a figure that the card does not report."""

    index: int  # NVML's, which the instances of one GPU share
    uuid: str = ""
    name: str = "unknown"
    total_bytes: int | None = None
    free_bytes: int | None = None
    error: str | None = None  # why it does not answer
    is_prohibited: bool = False  # by its compute mode
    uncorrected_errors: int | None = None  # of ECC, since the driver was loaded
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    parent_uuid: str | None = None  # only for a MIG instance
    instance_path: str | None = None  # its other name: MIG-<parent's UUID>/<GPU instance>/<compute instance>


@dataclasses.dataclass(frozen=True)
class Driver:
    version: str | None = None
    cuda: str | None = None  # the newest that it supports
    cards: tuple[Card, ...] = ()  # less those that a device cgroup forbids
    error: str | None = None
    is_installed: bool = True


@dataclasses.dataclass(frozen=True)
class Torch:
    version: str | None = None
    cuda: str | None = None
    import_error: str | None = None
    cuda_error: str | None = None  # why it lists no GPU


@dataclasses.dataclass(frozen=True)
class Gpu:
    """A GPU as torch sees it, with the card that has its UUID."""

    index: int
    uuid: str
    name: str
    capability: str
    total_bytes: int
    free_bytes: int | None = None
    card: Card | None = None
    was_tried: bool = False
    kernel_error: str | None = None

    @property
    def device(self) -> str:
        return f"cuda:{self.index}"

    @property
    def works(self) -> bool:
        return self.was_tried and self.kernel_error is None


@dataclasses.dataclass(frozen=True)
class Readings:
    allocated: AllocatedGpus | None = None  # None outside Slurm
    visible_devices: str | None = None
    driver: Driver = dataclasses.field(default_factory=Driver)  # empty if it was not asked; torch likewise
    torch: Torch = dataclasses.field(default_factory=Torch)
    gpus: tuple[Gpu, ...] = ()
    bitsandbytes_error: str | None = None
