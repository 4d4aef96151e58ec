"""The memory and CPUs that a job really has, which on a cluster are not the node's."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Mapping

import psutil

from launcher.node import cgroup


@dataclasses.dataclass(frozen=True)
class Memory:
    """In bytes. `source` names what sets the limit: `cgroup`, `Slurm`, `mem=` or `host`."""

    limit: int
    used: int
    source: str

    @property
    def free(self) -> int:
        return max(self.limit - self.used, 0)


def read_memory(requested: int | None = None) -> Memory:
    """The limit that leaves the least room."""
    own = _own_memory()
    limits = [Memory(limit, used, "cgroup") for limit, used in cgroup.memory_limits()]
    if allocated := slurm_memory(os.environ):
        limits.append(Memory(allocated, own, "Slurm"))
    if requested:
        limits.append(Memory(requested, own, "mem="))
    limits.append(Memory(psutil.virtual_memory().available + own, own, "host"))
    return min(limits, key=lambda memory: memory.limit - memory.used)


def slurm_memory(environment: Mapping[str, str]) -> int | None:
    """The bytes that Slurm allocated on this node. Without a cgroup, it enforces them by polling, if at all."""

    def number(name: str) -> int:
        return int(text) if (text := environment.get(name, "")).isdigit() else 0

    mib = (
        number("SLURM_MEM_PER_NODE")
        or number("SLURM_MEM_PER_CPU") * number("SLURM_CPUS_ON_NODE")
        or number("SLURM_MEM_PER_GPU") * number("SLURM_GPUS_ON_NODE")
    )
    return mib * 2**20 or None


def read_cpus() -> int:
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    if quota := cgroup.cpu_quota():
        counts.append(math.ceil(quota))
    allocated = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE", "")
    if allocated.isdigit():
        counts.append(int(allocated))
    return min(counts)


def _own_memory() -> int:
    """Resident bytes of this process and its children, which is what Slurm's polling counts."""
    this = psutil.Process()
    total = 0
    for process in (this, *this.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss
    return total
