"""What Slurm says of its partitions, in formats that versions 20.11 to 25 share."""

import re

from launcher.backends.slurm import call, is_configured
from launcher.config.site import Cluster, Partition
from launcher.config.units import format_mib, format_minutes


def query_partitions() -> dict[str, Partition] | None:
    """Each partition's limits, or None where Slurm cannot be asked."""
    if not is_configured():
        return None
    answer = call("sinfo", "--noheader", "--all", "--exact", "--format=%R|%l|%D|%c|%m|%G")
    return None if answer.returncode else parse_partitions(answer.stdout)


def query_partitions_of(cluster: Cluster) -> dict[str, Partition] | None:
    """For verbs that also run far from their cluster: None if the Slurm that answers is another one."""
    live = query_partitions() if cluster.scheduler == "slurm" else None
    return live if live and set(live) & set(cluster.partitions) else None


def parse_partitions(text: str) -> dict[str, Partition]:
    """A partition with several kinds of node has a line for each, and gets the largest of every figure."""
    lines: dict[str, list[list[str]]] = {}
    for line in text.splitlines():
        name, *figures = line.strip().split("|")
        if len(figures) == 5:
            lines.setdefault(name, []).append(figures)
    partitions = {}
    for name, rows in lines.items():
        times, nodes, cpus, mib, gres = zip(*rows, strict=True)
        minutes = _minutes(times[0])
        partitions[name] = Partition(
            gpus_per_node=max(map(_count_gpus, gres)),
            cpus_per_node=max(map(_leading_number, cpus)) or None,
            # A site that does not schedule memory leaves it at 1 MiB.
            mem_per_node=format_mib(most) if (most := max(map(_leading_number, mib))) > 1 else None,
            max_nodes=sum(map(_leading_number, nodes)) or None,
            max_time=format_minutes(minutes) if minutes else None,
        )
    return partitions


def _leading_number(text: str) -> int:
    return int(match[0]) if (match := re.match(r"\d+", text)) else 0


def _count_gpus(gres: str) -> int:
    """As in `gpu:a30:2(S:0-1),gpu:a40:1,shard:8`."""
    entries = (entry.split(":") for entry in re.sub(r"\(.*?\)", "", gres).split(","))
    return sum(int(parts[-1]) if parts[-1].isdigit() else 1 for parts in entries if parts[0] == "gpu")


def _minutes(limit: str) -> int | None:
    """As in `7-00:00:00`, `2:00:00` or `30:00`; None for `infinite`."""
    match = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):\d+", limit)
    return int(match[1] or 0) * 1440 + int(match[2] or 0) * 60 + int(match[3]) if match else None
