"""Where a run may land, and how much memory it would have there."""

import contextlib
import os

from launcher.config.schema import Config
from launcher.config.site import Partition
from launcher.config.units import parse_mib
from launcher.requests.hooks import Place
from launcher.requests.resources import known_partitions
from launcher.slurm.partitions import Live

_HERE = "this machine"
_DRIVER_LIMIT_S = 10


def find_places(config: Config, mem: str, live: Live) -> list[Place]:
    """`config` has its resources resolved, and `mem` is as it was asked."""
    requested = None if mem == "auto" else parse_mib(mem) * 2**20
    if config.runs_here:
        return [_gpu_here(config) or _cpu_here(requested)]
    known = known_partitions(config, live)
    names = ["the default partition"] if config.partition == "auto" else config.partition.split(",")
    return [partition_place(config, name, known.get(name, Partition()), requested) for name in names]


def partition_place(config: Config, name: str, partition: Partition, requested: int | None) -> Place:
    def in_bytes(size: str | None) -> int | None:
        return parse_mib(size) * 2**20 if size else None

    if config.wants_gpu:
        return Place(name, "cuda", in_bytes(partition.gpu_memory), partition.gpu)
    return Place(name, "cpu", requested or in_bytes(partition.mem_per_node))


def _cpu_here(requested: int | None) -> Place:
    from launcher.node.budget import read_memory

    return Place(_HERE, "cpu", read_memory(requested).limit)


def _gpu_here(config: Config) -> Place | None:
    """The GPU check gives the ranks the visible GPUs with the most free memory. This is the last of those."""
    if config.device == "cpu" or config.gpus == 0:
        return None
    from launcher.node import allocation, nvml, visible_devices
    from launcher.node.probe import Probe, ProbeError

    cards = []
    if (allocated := allocation.gpus(os.environ)) is None or allocated.count:
        with contextlib.closing(Probe()) as probe, contextlib.suppress(ProbeError):
            driver = probe.call(nvml.read_driver, limit_s=_DRIVER_LIMIT_S)
            cards = visible_devices.resolve_visible(os.environ.get("CUDA_VISIBLE_DEVICES"), driver.cards).cards
    freest = sorted((card for card in cards if not card.error), key=lambda card: -(card.free_bytes or 0))
    if taken := freest[: 1 if config.debug else config.ranks_per_node]:
        return Place(_HERE, "cuda", taken[-1].free_bytes, taken[-1].name)
    return Place(_HERE, "cuda", None) if config.device == "cuda" or config.gpus else None
