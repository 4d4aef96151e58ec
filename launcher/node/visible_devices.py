"""Which card is meant: by CUDA_VISIBLE_DEVICES, by torch, and by Slurm. Each numbers them in its own way."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from launcher.node.readings import Card, Readings


class Visible(NamedTuple):
    cards: list[Card]
    bad_entry: str | None = None  # where CUDA stops reading


def resolve_visible(visible_devices: str | None, cards: Sequence[Card]) -> Visible:
    """The cards that the variable names, taking indices to be in PCI order, as NVML's are."""
    if visible_devices is None:
        return Visible(list(cards))
    named: list[Card] = []
    for entry in visible_devices.split(",") if visible_devices else ():
        card = _find_entry(entry.strip(), cards)
        if card is None:
            return Visible(named, entry)
        if card in named:
            return Visible([], entry)  # CUDA takes a repeat to void the whole list
        named.append(card)
    return Visible(named)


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
    named_first = [*resolve_visible(visible_devices, cards).cards, *cards]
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
    named = resolve_visible(readings.visible_devices, cards).cards
    if len(named) > allocated.count:
        return True
    if not allocated.indices or any(card.parent_uuid for card in cards):
        return False  # Slurm numbers MIG instances in an order of its own
    seen = [*named, *(gpu.card for gpu in readings.gpus if gpu.card)]
    return any(card.index not in allocated.indices for card in seen)
