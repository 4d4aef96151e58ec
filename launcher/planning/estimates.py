"""What a job's `plan` is given, and what it answers."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class Place:
    """Where a run may land: a partition, or this machine."""

    name: str
    device: str
    """`cuda` or `cpu`."""
    memory_bytes: int | None
    """Of one GPU, or for the CPU of the host; None where it is not known."""
    gpu: str | None = None


@dataclasses.dataclass(frozen=True)
class Estimate:
    """One way to run at one place. A `plan` lists them from the least lossy to the most."""

    place: str
    method: str
    """Its name for people, the same at every place."""
    settings: dict[str, Any]
    """By config key. If one differs from a value that is not `auto`, this way is only ever suggested."""
    parts: dict[str, int]
    """Bytes on one GPU, or for the CPU on one node, by what takes them."""
    peak_bytes: int
    host_bytes: int
    """What `mem=auto` should ask for on each node, margin included."""
    disk_bytes: int
    is_guess: bool = False
    """Nothing is refused on a guess."""
    remark: str = ""
    is_sharded: bool = False
    """Whether the ranks divide the weights among them."""
    advice_on_gpus: str = ""
    """If several GPUs would not be faster than one: the run's own, or else two."""
    packages: tuple[str, ...] = ()
    """What this way needs in the environment, beyond `Preflight.packages`."""
