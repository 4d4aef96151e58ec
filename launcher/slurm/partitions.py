"""What Slurm says of its partitions. It is asked for text, as its JSON changes from version to version."""

import dataclasses
import re
from collections.abc import Mapping

from launcher.config.site import Cluster, Partition
from launcher.config.units import format_mib, format_minutes
from launcher.slurm.accounting import Accounting, query_accounting
from launcher.slurm.measurements import Measurement, read_measurements
from launcher.slurm.parsing import (
    leading_number,
    parse_gpus,
    parse_limit_minutes,
    parse_list,
    parse_pairs,
    parse_table,
)
from launcher.slurm.tools import call, is_configured

_COLUMNS = {"name": "%R", "time": "%l", "nodes": "%D", "cpus": "%c", "mib": "%m", "gres": "%G", "features": "%f"}


@dataclasses.dataclass(frozen=True)
class NodeKind:
    count: int
    cpus: int
    mib: int | None
    """None where memory is not scheduled."""
    gpus: dict[str, int]
    features: list[str]


@dataclasses.dataclass
class LivePartition(Partition):
    """Its figures are the largest of any node. The rest tells what one job may have."""

    kinds: list[NodeKind] = dataclasses.field(default_factory=list)
    rules: dict[str, str] = dataclasses.field(default_factory=dict)
    """As `scontrol show partition` names them."""
    accounting: Accounting | None = None
    measured: Measurement | None = None

    @property
    def gpu_types(self) -> list[str]:
        return sorted({name for kind in self.kinds for name in kind.gpus if name})


Live = Mapping[str, Partition] | None
"""Slurm's word on its partitions; None where it cannot be asked."""


def query_settings() -> dict[str, str]:
    return dict(re.findall(r"^(\w+) += (.*?) *$", call("scontrol", "show", "config").stdout, re.MULTILINE))


def query_partitions() -> dict[str, LivePartition] | None:
    if not is_configured():
        return None
    answer = call("sinfo", "--noheader", "--all", "--exact", f"--format={'|'.join(_COLUMNS.values())}")
    if answer.returncode:
        return None
    partitions = parse_partitions(answer.stdout, call("scontrol", "--all", "--oneliner", "show", "partition").stdout)
    settings = query_settings()
    accounting, measured = query_accounting(settings), read_measurements(settings.get("ClusterName", ""))
    for name, partition in partitions.items():
        partition.accounting, partition.measured = accounting, measured.get(name)
    return partitions


def query_partitions_of(cluster: Cluster) -> Live:
    """For verbs that also run far from their cluster: None if the Slurm that answers is another one."""
    live = query_partitions() if cluster.scheduler == "slurm" else None
    return live if live and set(live) & set(cluster.partitions) else None


def parse_partitions(sinfo: str, scontrol: str = "") -> dict[str, LivePartition]:
    """sinfo has a line for each kind of node in a partition."""
    rules = {pairs.get("PartitionName"): pairs for pairs in map(parse_pairs, scontrol.splitlines())}
    rows: dict[str, list[dict[str, str]]] = {}
    for row in parse_table(sinfo, list(_COLUMNS)):
        rows.setdefault(row["name"], []).append(row)
    partitions = {}
    for name, lines in rows.items():
        kinds, minutes = [_node_kind(line) for line in lines], parse_limit_minutes(lines[0]["time"])
        partitions[name] = LivePartition(
            gpus_per_node=max(sum(kind.gpus.values()) for kind in kinds),
            cpus_per_node=max(kind.cpus for kind in kinds) or None,
            mem_per_node=format_mib(mib) if (mib := max(kind.mib or 0 for kind in kinds)) else None,
            max_nodes=sum(kind.count for kind in kinds) or None,
            max_time=format_minutes(minutes) if minutes else None,
            kinds=kinds,
            rules=rules.get(name, {}),
        )
    return partitions


def _node_kind(row: dict[str, str]) -> NodeKind:
    mib = leading_number(row["mib"])  # a site that does not schedule memory leaves it at 1
    count, cpus = leading_number(row["nodes"]), leading_number(row["cpus"])
    return NodeKind(count, cpus, mib if mib > 1 else None, parse_gpus(row["gres"]), parse_list(row["features"]))
