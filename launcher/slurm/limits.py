"""The limits that Slurm sets on one job, beyond the size of the nodes: those of partition, QOS and account."""

import dataclasses
import getpass
import re
from collections.abc import Mapping

from launcher.config.schema import Config
from launcher.config.site import Cluster, Partition
from launcher.config.units import format_mib, format_minutes, parse_mib, parse_minutes
from launcher.errors import suggest
from launcher.slurm.budgets import Budget
from launcher.slurm.partitions import Accounting, Association, Limits, LivePartition, NodeKind, Qos
from launcher.slurm.tools import leading_number, parse_list

_KEYS = {"cpu": "cpus", "mem": "mem", "gres/gpu": "gpus", "node": "nodes", "time": "time"}
_PARTITION_LIMITS = {"MaxNodes": "node", "MinNodes": "node", "MaxCPUsPerNode": "cpu", "MaxMemPerNode": "mem"}


@dataclasses.dataclass(frozen=True)
class Bound:
    key: str
    amount: int
    """In the key's own terms: CPUs of a rank, GPUs or MiB of a node, nodes, minutes."""
    is_least: bool
    source: str


def bounds_of(config: Config, name: str, partition: Partition) -> list[Bound]:
    if not isinstance(partition, LivePartition):
        return []
    own = {(c, what): n for c, what in _PARTITION_LIMITS.items() if (n := leading_number(partition.rules.get(c, "")))}
    if has_qos_flag(config.cluster, name, partition, "PartitionMaxNodes"):
        own.pop(("MaxNodes", "node"), None)
    # Of each limit, Slurm applies the first that is set, even where a later one is tighter.
    applied: dict[tuple[str, str], tuple[int, str]] = {}
    for owner, limits in [(f"the partition {name}", own), *_accounting_limits(config.cluster, name, partition)]:
        for which, amount in limits.items():
            applied.setdefault(which, (amount, owner))
    bounds = []
    for (column, what), (amount, owner) in applied.items():
        if what.startswith("gres/gpu") and config.cluster.gpu_flag == "shard":
            continue
        if key := "gpus" if what == f"gres/gpu:{config.cluster.gpu_type}" else _KEYS.get(what):
            nodes = 1 if column.endswith("PerNode") or key in ("nodes", "time") else config.nodes
            shares, is_least = nodes * (config.ranks_per_node if key == "cpus" else 1), column.startswith("Min")
            share = -(-amount // shares) if is_least else amount // shares
            bounds.append(Bound(key, share, is_least, f"{owner} allows ({column}: {what}={_shown(key, amount)})"))
    if partition.accounting and partition.accounting.is_safe:
        bounds += [Bound("time", minutes, False, source) for minutes, source in affordable(config, name, partition)]
    return bounds


def affordable(config: Config, name: str, partition: Partition) -> list[tuple[int, str]]:
    """For each budget that the job draws on at a known rate, the minutes that it lasts, and whose it is."""
    rates = {"time": 1, "node": config.nodes, "cpu": (config.cpus or config.cluster.default_cpus) * config.world_size}
    rates["gres/gpu"] = rates[f"gres/gpu:{config.cluster.gpu_type}"] = (config.gpus or 0) * config.nodes
    return [
        (left // rates[budget.resource], f"is left to {budget.owner} ({left:,} minutes of {budget.resource})")
        for budget in _budgets(config.cluster, name, partition)
        if rates.get(budget.resource) and (left := budget.minutes - budget.used) > 0
    ]


def _budgets(cluster: Cluster, name: str, partition: Partition) -> list[Budget]:
    if not (isinstance(partition, LivePartition) and partition.accounting):
        return []
    if not (association := _association(cluster, name, partition)):
        return []
    qos_names = partition.rules.get("QoS", ""), _qos_name(cluster, partition.accounting, association) or ""
    return partition.accounting.budgets.charged(
        association.account, getpass.getuser(), association.partition, qos_names
    )


def _why_spent(config: Config, name: str, partition: LivePartition) -> str | None:
    drawn = {"time", "node", "cpu", "mem", "billing"}
    drawn |= {"gres/gpu", f"gres/gpu:{config.cluster.gpu_type}"} if config.gpus else set()
    for budget in _budgets(config.cluster, name, partition):
        if budget.resource in drawn and budget.used >= budget.minutes:
            return (
                f"The allocation of {budget.owner} is spent ({budget.used:,} of {budget.minutes:,} minutes of "
                f"{budget.resource}): ask the administrators for more, or choose another cluster.account=."
            )
    return None


def most_mib(config: Config, name: str, partition: LivePartition) -> int:
    """The most memory a node with which a job of this shape could start. Its CPUs stay as they are."""
    kinds = suitable_nodes(dataclasses.replace(config, mem="auto"), partition)
    sizes = sorted((kind.mib or 0 for kind in kinds for _ in range(kind.count)), reverse=True)
    limits = [bound.amount for bound in bounds_of(config, name, partition) if bound.key == "mem" and not bound.is_least]
    if per_cpu := leading_number(partition.rules.get("MaxMemPerCPU", "")):
        limits.append(per_cpu * (config.cpus or 1) * config.ranks_per_node)
    return min([min(sizes[: config.nodes], default=0), *limits])


def of_one_association(cluster: Cluster, names: list[str], live: Mapping[str, Partition]) -> list[str]:
    """The first partition, and those that can be listed with it: Slurm charges a job to one association."""
    associations = [
        _association(cluster, name, partition) if isinstance(partition := live.get(name), LivePartition) else None
        for name in names
    ]
    return [name for name, association in zip(names, associations, strict=True) if association == associations[0]]


def within(bounds: list[Bound], key: str, wanted: int) -> int:
    """The nearest to `wanted` that the bounds allow, for a key that was left at `auto`."""
    least = max([wanted, *(bound.amount for bound in bounds if bound.key == key and bound.is_least)])
    return max(1, min([least, *(bound.amount for bound in bounds if bound.key == key and not bound.is_least)]))


def find_obstacle(config: Config, name: str, partition: Partition) -> str | None:
    """Why Slurm would refuse this job or never start it. Keys at `auto` are not judged."""
    if not isinstance(partition, LivePartition):
        return None
    if closed := why_closed(config.cluster, name, partition) or _why_spent(config, name, partition):
        return closed
    if (
        config.gpus
        and config.cluster.gpu_flag == "shard"
        and config.cluster.shards > (most := shards_per_gpu(partition))
    ):
        fix = f"ask for cluster.shards={most} or less" if most else "choose another, or set cluster.gpu_flag=gres"
        return f"A GPU of the partition {name} has {most or 'no'} shards: {fix}."
    asked = _asked(config)
    for bound in bounds_of(config, name, partition):
        value, allowed = asked[bound.key], f"{bound.key}={_shown(bound.key, bound.amount)}"
        if value is not None and (value < bound.amount if bound.is_least else value > bound.amount):
            side = "less" if bound.is_least else "more"
            fix = f"ask for {allowed} or {'more' if bound.is_least else 'less'}"
            fix = fix if bound.amount else "ask for fewer nodes, or choose another partition or cluster.qos"
            return f"{bound.key}={_shown(bound.key, value)} is {side} than {bound.source}: {fix}."
    return _lack_of_nodes(config, name, partition)


def shards_per_gpu(partition: LivePartition) -> int:
    return max((kind.shards // sum(kind.gpus.values()) for kind in partition.kinds if kind.gpus), default=0)


def why_closed(cluster: Cluster, name: str, partition: LivePartition) -> str | None:
    """Why this user may not use the partition at all."""
    rules, accounting = partition.rules, partition.accounting
    if rules.get("State") in ("DRAIN", "INACTIVE"):
        return f"The partition {name} takes no jobs now (it is {rules['State']}): choose another with partition=."
    account, qos = cluster.account, cluster.qos
    if accounting:
        accounts = {association.account for association in accounting.associations}
        if account and account.lower() not in accounts:
            return f"cluster.account={account} is not an account of yours: {suggest(account, accounts)}"
        if not (association := _association(cluster, name, partition)):
            return f"Your account may not use the partition {name}: choose another partition= or cluster.account=."
        if qos and qos.lower() not in association.qos:
            return f"The account {association.account} may not use cluster.qos={qos}: {suggest(qos, association.qos)}"
        account, qos = association.account, _qos_name(cluster, accounting, association)
    # AllowAccounts also admits the accounts below those that it lists, which sbatch alone can tell.
    for key, value, allowed, denied in (
        ("account", account, [], parse_list(rules.get("DenyAccounts", ""))),
        ("qos", qos, parse_list(rules.get("AllowQos", "")), parse_list(rules.get("DenyQos", ""))),
    ):
        if value and (value.lower() in denied or (allowed not in ([], ["ALL"]) and value.lower() not in allowed)):
            fix = f"set cluster.{key} to one of {', '.join(allowed)}" if not denied else "choose another partition="
            return f"The partition {name} does not admit the {key} {value}: {fix}."
    return None


def has_qos_flag(cluster: Cluster, name: str, partition: Partition, flag: str) -> bool:
    qos = _job_qos(cluster, name, partition) if isinstance(partition, LivePartition) else None
    return qos is not None and flag in qos.flags


def _association(cluster: Cluster, name: str, partition: LivePartition) -> Association | None:
    if not partition.accounting:
        return None
    account = (cluster.account or partition.accounting.default_account).lower()
    fitting = [a for a in partition.accounting.associations if a.account == account and a.partition in (name, "")]
    return max(fitting, key=lambda association: association.partition, default=None)


def _qos_name(cluster: Cluster, accounting: Accounting, association: Association) -> str | None:
    """None where it cannot be known before the job is submitted."""
    if cluster.qos or accounting.has_filter:
        return cluster.qos and cluster.qos.lower()
    return association.default_qos or (association.qos[0] if len(association.qos) == 1 else "normal")


def _job_qos(cluster: Cluster, name: str, partition: LivePartition) -> Qos | None:
    if partition.accounting and (association := _association(cluster, name, partition)):
        return partition.accounting.qos.get(_qos_name(cluster, partition.accounting, association) or "")
    return None


def _accounting_limits(cluster: Cluster, name: str, partition: LivePartition) -> list[tuple[str, Limits]]:
    """In the order of their precedence."""
    if not (partition.accounting and (association := _association(cluster, name, partition))):
        return []
    job_qos = _job_qos(cluster, name, partition)
    both = [partition.accounting.qos.get(partition.rules.get("QoS", "")), job_qos]
    if job_qos and "OverPartQOS" in job_qos.flags:
        both.reverse()
    limits = [(f"the QOS {qos.name}", qos.limits) for qos in both if qos]
    # A QOS that is not known could lift the account's limits.
    return [*limits, (f"the account {association.account}", association.limits)] if job_qos else limits


def _asked(config: Config) -> dict[str, int | None]:
    return {
        "gpus": config.gpus,
        "nodes": config.nodes,
        "cpus": config.cpus,
        "mem": None if config.mem == "auto" else parse_mib(config.mem),
        "time": None if config.time == "auto" else parse_minutes(config.time),
    }


def _shown(key: str, amount: int) -> str:
    return format_mib(amount) if key == "mem" else format_minutes(amount) if key == "time" else str(amount)


def suitable_nodes(config: Config, partition: LivePartition) -> list[NodeKind]:
    """The kinds that can give all that was asked for."""
    cluster, gpus = config.cluster, config.gpus or 0
    cpus, mib = (config.cpus or 1) * config.ranks_per_node, _asked(config)["mem"] or 0
    return [
        kind
        for kind in partition.kinds
        if _meets(cluster.constraint, kind.features)
        and (kind.gpus.get(cluster.gpu_type, 0) if cluster.gpu_type else sum(kind.gpus.values())) >= gpus
        and kind.cpus >= cpus
        and (kind.mib or mib) >= mib
    ]


def _meets(constraint: str | None, features: list[str]) -> bool:
    """Expressions with counts, brackets or both operators are left for sbatch to judge."""
    if not constraint or re.search(r"[][()*]", constraint) or ("|" in constraint and re.search("[&,]", constraint)):
        return True
    return (any if "|" in constraint else all)(feature in features for feature in re.split("[|&,]", constraint))


def _lack_of_nodes(config: Config, name: str, partition: LivePartition) -> str | None:
    """Each figure may fit some node, while too few nodes fit them all."""
    cluster = config.cluster
    if cluster.constraint and not any(_meets(cluster.constraint, kind.features) for kind in partition.kinds):
        features = {feature for kind in partition.kinds for feature in kind.features}
        fix = suggest(cluster.constraint, features) if features else "drop it, as its nodes have no features."
        return f"No node of the partition {name} meets cluster.constraint={cluster.constraint}: {fix}"
    if config.gpus and cluster.gpu_type and cluster.gpu_type not in partition.gpu_types:
        fix = (
            suggest(cluster.gpu_type, partition.gpu_types) if partition.gpu_types else "drop it, as they have no type."
        )
        return f"The partition {name} has no GPU of cluster.gpu_type={cluster.gpu_type}: {fix}"
    if (count := sum(kind.count for kind in suitable_nodes(config, partition))) >= config.nodes:
        return None
    together = f"gpus={config.gpus or 0}, cpus={config.cpus or 'auto'} and mem={config.mem}"
    sizes = "; ".join(
        f"{kind.count} with {sum(kind.gpus.values())} GPU(s), {kind.cpus} CPU(s), {format_mib(kind.mib or 0)}"
        for kind in partition.kinds
    )
    return (
        f"Only {count} of the {config.nodes} node(s) asked for in {name} can give {together} at once "
        f"(it has {sizes}): ask for less."
    )
