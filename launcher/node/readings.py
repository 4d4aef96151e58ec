"""What Slurm, the driver and torch each say about this node's GPUs, and which card each means by its numbers."""

import dataclasses
import re
from collections.abc import Sequence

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


def resolve_visible(visible_devices: str | None, cards: Sequence[Card]) -> tuple[list[Card], str | None]:
    """The cards that the variable names, and any entry at which CUDA stops. Indices are in PCI order, as NVML's are."""
    if visible_devices is None:
        return list(cards), None
    named: list[Card] = []
    for entry in visible_devices.split(",") if visible_devices else ():
        card = _find_entry(entry.strip(), cards)
        if card is None:
            return named, entry
        if card in named:
            return [], entry  # CUDA takes a repeat to void the whole list
        named.append(card)
    return named, None


def _find_entry(entry: str, cards: Sequence[Card]) -> Card | None:
    if number := re.match(r"\+?([0-9]+)", entry):  # CUDA ignores whatever follows the digits
        indices = sorted({card.index for card in cards})
        position = int(number[1])
        found = [card for card in cards if position < len(indices) and card.index == indices[position]]
    elif entry.startswith("GPU-"):
        found = [card for card in cards if (card.parent_uuid or card.uuid).startswith(entry)]
    elif entry.startswith("MIG-"):
        found = [card for card in cards if card.uuid.startswith(entry) or card.instance_path == entry]
        return found[0] if len(found) == 1 else None
    else:
        return None
    # A GPU in MIG mode stands for its first instance. A prefix of two GPUs' UUIDs stands for neither.
    return found[0] if len({card.index for card in found}) == 1 else None


def find_card(uuid: str, visible_devices: str | None, cards: Sequence[Card]) -> Card | None:
    """The card with torch's UUID, which has no prefix, and for a MIG instance may be its parent's."""
    named_first = [*resolve_visible(visible_devices, cards)[0], *cards]
    names = {f"GPU-{uuid}", f"MIG-{uuid}"}
    return next((card for card in named_first if names & {card.uuid, card.parent_uuid}), None)


def reaches_outside_allocation(readings: Readings) -> bool:
    """Whether CUDA shows this job, or would show it, a GPU that Slurm did not give it."""
    allocated, cards = readings.allocated, readings.driver.cards
    if allocated is None:
        return False
    if len(readings.gpus) > allocated.count:
        return True
    if len(cards) <= allocated.count:
        return False  # a device cgroup hides the others and renumbers these, or the job has them all
    named = resolve_visible(readings.visible_devices, cards)[0]
    if len(named) > allocated.count:
        return True
    if not allocated.indices or any(card.parent_uuid for card in cards):
        return False  # Slurm numbers MIG instances in an order of its own
    seen = [*named, *(gpu.card for gpu in readings.gpus if gpu.card)]
    return any(card.index not in allocated.indices for card in seen)
