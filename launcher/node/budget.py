"""The memory and CPUs that a job really has, which on a cluster are not the node's."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence

import psutil

from launcher.node import allocation, cgroup
from launcher.node.footprint import Footprint, read_footprint


@dataclasses.dataclass(frozen=True)
class Memory:
    """One rank's share, in bytes. `source` names what sets the limit: `cgroup`, `Slurm`, `mem=` or `host`."""

    limit: int
    used: int
    source: str

    @property
    def free(self) -> int:
        return max(self.limit - self.used, 0)


def read_memory(requested: int | None = None) -> Memory:
    """`requested` is the bytes that `mem=` asks for on this node."""
    available = psutil.virtual_memory().available
    return tightest_memory(cgroup.memory_limits(), os.environ, requested, available, read_footprint())


def tightest_memory(
    cgroups: Sequence[cgroup.Limit],
    environment: Mapping[str, str],
    requested: int | None,
    host_available: int,
    own: Footprint,
) -> Memory:
    """The limit that leaves the least room, such that all ranks can fill their room at once."""
    ranks = allocation.ranks_on_node(environment)
    limits = [Memory(limit // ranks, used // ranks, "cgroup") for limit, used in cgroups]
    allocated = allocation.memory_bytes(environment)
    if allocated and not any(limit <= allocated for limit, _ in cgroups):
        # With no cgroup to push mapped files out, they stay resident, and Slurm's polling kills for them.
        limits.append(Memory(allocated // ranks, own.resident, "Slurm"))
    if requested:
        limits.append(Memory(requested // ranks, own.held, "mem="))
    limits.append(Memory(host_available // ranks + own.held, own.held, "host"))
    return min(limits, key=lambda memory: memory.limit - memory.used)


def read_cpus() -> int:
    affinity = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return usable_cpus(affinity, cgroup.cpu_quota(), os.environ)


def usable_cpus(affinity: int, quota: float | None, environment: Mapping[str, str]) -> int:
    """One rank's share, and at least 1."""
    ranks = allocation.ranks_on_node(environment)
    # srun gives each task its own CPUs, while the ranks that one task starts share that task's.
    ranks_per_task = max(ranks // allocation.tasks_on_node(environment), 1)
    of_task = (affinity, allocation.cpus_per_task(environment))
    of_node = (math.ceil(quota or 0), allocation.cpus_on_node(environment))
    shares = [cpus // ranks_per_task for cpus in of_task if cpus]
    shares += [cpus // ranks for cpus in of_node if cpus]
    return max(min(shares), 1)
