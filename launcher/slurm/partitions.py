"""What Slurm says of its partitions, and what its accounting lets this user ask for there.

It is asked for text, as its JSON changes from version to version.
"""

import dataclasses
import getpass
import re
from collections.abc import Mapping

from launcher.config.site import Cluster, Partition
from launcher.config.units import format_mib, format_minutes
from launcher.slurm.budgets import Budgets, query_budgets
from launcher.slurm.measurements import Measurement, read_measurements
from launcher.slurm.tools import (
    call,
    is_configured,
    leading_number,
    parse_gpus,
    parse_limit_minutes,
    parse_list,
    parse_pairs,
    parse_table,
    parse_tres,
    query_settings,
)

_COLUMNS = {"name": "%R", "time": "%l", "nodes": "%D", "cpus": "%c", "mib": "%m", "gres": "%G", "features": "%f"}
Live = Mapping[str, Partition] | None
"""Slurm's word on its partitions; None where it cannot be asked."""
# The columns of sacctmgr that hold a limit which one job can break by itself.
QOS_LIMITS = ("MaxWall", "MaxTRES", "MaxTRESPerNode", "MaxTRESPerUser", "MaxTRESPerAccount", "GrpTRES", "MinTRES")
ASSOCIATION_LIMITS = ("MaxWall", "MaxTRES", "MaxTRESPerNode", "GrpTRES")
_MEMORY_RULES = ("MaxMemPerNode", "MaxMemPerCPU")  # a partition that has neither takes the cluster's
_QOS_COLUMNS = ("Name", "Flags", *QOS_LIMITS)
_ASSOCIATION_COLUMNS = ("Account", "Partition", "QOS", "DefaultQOS", *ASSOCIATION_LIMITS)

Limits = dict[tuple[str, str], int]
"""By column and resource: `cpu`, `mem` in MiB, `node`, `gres/gpu`, `gres/gpu:TYPE`, or `time` in minutes."""


@dataclasses.dataclass(frozen=True)
class Qos:
    name: str
    flags: list[str]
    limits: Limits


@dataclasses.dataclass(frozen=True)
class Association:
    account: str
    partition: str
    """Empty where it holds in every partition."""
    qos: list[str]
    default_qos: str
    limits: Limits


@dataclasses.dataclass(frozen=True)
class Accounting:
    default_account: str
    associations: list[Association]
    qos: dict[str, Qos]
    has_filter: bool = False
    """A plugin of the site's sees each job first, and may give it another QOS than the default."""
    budgets: Budgets = dataclasses.field(default_factory=Budgets)
    is_safe: bool = False
    """A job starts only if the budgets cover all of its time limit."""


@dataclasses.dataclass(frozen=True)
class NodeKind:
    count: int
    cpus: int
    mib: int | None
    """None where memory is not scheduled."""
    gpus: dict[str, int]
    features: list[str]
    shards: int = 0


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


def query_partitions() -> dict[str, LivePartition] | None:
    if not is_configured():
        return None
    answer = call("sinfo", "--noheader", "--all", "--exact", f"--format={'|'.join(_COLUMNS.values())}")
    if answer.returncode:
        return None
    shown = (call("scontrol", "--all", "--oneliner", "show", what).stdout for what in ("partition", "node"))
    partitions, settings = parse_partitions(answer.stdout, *shown), query_settings()
    accounting, measured = query_accounting(settings), read_measurements(settings.get("ClusterName", ""))
    for name, partition in partitions.items():
        partition.accounting, partition.measured = accounting, measured.get(name)
        if not any(leading_number(partition.rules.get(rule, "")) for rule in _MEMORY_RULES):
            partition.rules |= {rule: settings[rule] for rule in _MEMORY_RULES if rule in settings}
    return partitions


def query_partitions_of(cluster: Cluster) -> Live:
    """For verbs that also run far from their cluster: None if the Slurm that answers is another one."""
    live = query_partitions() if cluster.scheduler == "slurm" else None
    return live if live and set(live) & set(cluster.partitions) else None


def parse_partitions(sinfo: str, scontrol: str = "", nodes: str = "") -> dict[str, LivePartition]:
    """sinfo has a line for each kind of node in a partition."""
    rules = {pairs.get("PartitionName"): pairs for pairs in map(parse_pairs, scontrol.splitlines())}
    rows: dict[str, list[dict[str, str]]] = {}
    for row in parse_table(sinfo, list(_COLUMNS)):
        rows.setdefault(row["name"], []).append(row)
    partitions, reserved = {}, _parse_reserved(nodes)
    for name, lines in rows.items():
        kinds, minutes = [_node_kind(line, reserved) for line in lines], parse_limit_minutes(lines[0]["time"])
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


def _parse_reserved(nodes: str) -> dict[tuple[str, int, int], tuple[int, int]]:
    """The CPUs and MiB that the system keeps for itself, which sinfo does not tell. By partition, CPUs and MiB."""
    reserved: dict[tuple[str, int, int], tuple[int, int]] = {}
    for node in map(parse_pairs, nodes.splitlines()):
        cpus, mib, usable, kept = (
            leading_number(node.get(key, "")) for key in ("CPUTot", "RealMemory", "CPUEfctv", "MemSpecLimit")
        )
        for partition in parse_list(node.get("Partitions", "")):
            before = reserved.get((partition, cpus, mib), (0, 0))
            reserved[partition, cpus, mib] = max(before[0], cpus - (usable or cpus)), max(before[1], kept)
    return reserved


def _node_kind(row: dict[str, str], reserved: Mapping[tuple[str, int, int], tuple[int, int]]) -> NodeKind:
    count, cpus, mib = (leading_number(row[column]) for column in ("nodes", "cpus", "mib"))
    kept_cpus, kept_mib = reserved.get((row["name"], cpus, mib), (0, 0))
    usable_mib = mib - kept_mib if mib > 1 else None  # a site that does not schedule memory leaves it at 1
    shards = sum(parse_gpus(row["gres"], "shard").values())
    return NodeKind(count, cpus - kept_cpus, usable_mib, parse_gpus(row["gres"]), parse_list(row["features"]), shards)


def query_accounting(settings: dict[str, str]) -> Accounting | None:
    """None where nothing is enforced, or nothing can be told. `settings` are those of `scontrol show config`."""
    enforced = settings.get("AccountingStorageEnforce", "none").lower()
    if enforced in ("none", "(null)"):
        return None
    user, show = getpass.getuser(), ("sacctmgr", "--noheader", "--parsable2", "show")
    mine = ("where", f"user={user}", f"cluster={settings.get('ClusterName', '')}")
    associations = call(*show, "associations", *mine, f"format={','.join(_ASSOCIATION_COLUMNS)}").stdout
    if not associations.strip():
        return None
    with_limits = bool(re.search("limits|safe|all", enforced))
    accounting = parse_accounting(
        call(*show, "user", user, "format=DefaultAccount").stdout,
        associations,
        call(*show, "qos", f"format={','.join(_QOS_COLUMNS)}").stdout,
        with_limits=with_limits,
    )
    return dataclasses.replace(
        accounting,
        has_filter=settings.get("JobSubmitPlugins", "(null)") != "(null)",
        budgets=query_budgets({one.account for one in accounting.associations} if with_limits else ()),
        is_safe=bool(re.search("safe|all", enforced)),
    )


def parse_accounting(default_account: str, associations: str, qos: str, *, with_limits: bool = True) -> Accounting:
    def limits_in(row: dict[str, str]) -> Limits:
        if not with_limits:
            return {}
        limits = {(c, name): most for c in QOS_LIMITS[1:] for name, most in parse_tres(row.get(c, "")).items()}
        minutes = parse_limit_minutes(row["MaxWall"])
        return limits | ({("MaxWall", "time"): minutes} if minutes else {})

    return Accounting(
        default_account.strip().partition("\n")[0],
        [
            Association(row["Account"], row["Partition"], row["QOS"].split(","), row["DefaultQOS"], limits_in(row))
            for row in parse_table(associations, _ASSOCIATION_COLUMNS)
        ],
        {
            row["Name"]: Qos(row["Name"], row["Flags"].split(","), limits_in(row))
            for row in parse_table(qos, _QOS_COLUMNS)
        },
    )
