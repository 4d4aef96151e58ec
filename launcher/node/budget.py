"""The memory and CPUs that a job really has, which on a cluster are not the node's, and the memory that it occupies."""

import contextlib
import dataclasses
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from launcher.node import allocation, cgroup


@dataclasses.dataclass(frozen=True)
class Memory:
    """One rank's share, in bytes. `source` names what sets the limit: `cgroup`, `Slurm`, `mem=` or `host`."""

    limit: int
    used: int
    source: str

    @property
    def free(self) -> int:
        return max(self.limit - self.used, 0)


class Footprint(NamedTuple):
    resident: int
    """The bytes that Slurm's polling counts: mapped files too, and shared pages once for each process."""
    held: int
    """The bytes that the kernel cannot take back, which leaves out mapped files."""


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
    of_task = (affinity, allocation.number(environment, "SLURM_CPUS_PER_TASK"))
    of_node = (math.ceil(quota or 0), allocation.number(environment, "SLURM_CPUS_ON_NODE"))
    shares = [cpus // ranks_per_task for cpus in of_task if cpus]
    shares += [cpus // ranks for cpus in of_node if cpus]
    return max(min(shares), 1)


def read_footprint() -> Footprint:
    this = psutil.Process()
    children = this.children(recursive=True)
    resident = held = 0
    for process in (this, *children):
        with contextlib.suppress(psutil.Error):
            rss = process.memory_info().rss
            # Forked loader workers share their parent's pages. Only the slower smaps_rollup splits them.
            share = 1024 * sum_counters(f"{process.pid}/smaps_rollup", "Pss_Anon|Pss_Shmem") if children else 0
            resident += rss
            held += share or 1024 * sum_counters(f"{process.pid}/status", "RssAnon|RssShmem") or rss
    return Footprint(resident, held)


def sum_counters(proc_file: str, names: str) -> int:
    """Of a file under /proc, in its own unit; 0 where the system has no such file or counters."""
    try:
        text = Path(f"/proc/{proc_file}").read_text(errors="replace")
    except OSError:
        return 0
    return sum(map(int, re.findall(rf"^(?:{names}):?\s+(\d+)", text, re.MULTILINE)))
