"""What Slurm gave this job on this node, as its environment variables tell."""

import dataclasses
import os
import re
import socket
from collections.abc import Mapping


@dataclasses.dataclass(frozen=True)
class AllocatedGpus:
    count: int
    indices: tuple[int, ...] = ()  # the node's own, where Slurm tells them
    are_shared: bool = False  # it has shards, and other jobs may have the rest


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def gpus(environment: Mapping[str, str]) -> AllocatedGpus | None:
    """None outside Slurm."""
    if "SLURM_JOB_ID" not in environment:
        return None
    listed = environment.get("SLURM_STEP_GPUS") or environment.get("SLURM_JOB_GPUS", "")
    entries = listed.split(",") if listed else []
    count = number(environment, "SLURM_GPUS_ON_NODE") or len(entries)  # the variable came with Slurm 21.08
    indices = tuple(int(entry) for entry in entries if entry.isdecimal())
    return AllocatedGpus(count, indices, bool(number(environment, "SLURM_SHARDS_ON_NODE")))


def memory_bytes(environment: Mapping[str, str]) -> int | None:
    """None outside Slurm, and for `--mem=0`, which is the whole node."""
    allocated = gpus(environment)
    mib = (
        number(environment, "SLURM_MEM_PER_NODE")
        or number(environment, "SLURM_MEM_PER_CPU") * number(environment, "SLURM_CPUS_ON_NODE")
        or number(environment, "SLURM_MEM_PER_GPU") * (allocated.count if allocated else 0)
    )
    return mib * 2**20 or None


def tasks_on_node(environment: Mapping[str, str]) -> int:
    """The tasks that srun started here. `2(x3),1` is two on each of three nodes, and one on the fourth."""
    # Not SLURM_TASKS_PER_NODE: a script that asks for its CPUs with `--ntasks=32` is still one process.
    node = number(environment, "SLURM_NODEID")
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", environment.get("SLURM_STEP_TASKS_PER_NODE", "")):
        node -= int(nodes or 1)
        if node < 0:
            return max(int(tasks), 1)
    return 1


def ranks_on_node(environment: Mapping[str, str]) -> int:
    return number(environment, "LOCAL_WORLD_SIZE") or tasks_on_node(environment)


def number(environment: Mapping[str, str], name: str) -> int:
    """0 if the variable is not set."""
    return int(text) if (text := environment.get(name, "")).isdecimal() else 0
