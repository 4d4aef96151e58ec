"""Deciding what to ask Slurm for, and refusing what it would reject or leave pending for ever."""

import dataclasses
import re

from launcher.config.schema import Config
from launcher.config.site import Partition
from launcher.config.units import format_mib, format_minutes, parse_mib, parse_minutes
from launcher.errors import RequestError, suggest
from launcher.slurm.limits import (
    Bound,
    affordable,
    bounds_of,
    find_obstacle,
    has_qos_flag,
    of_one_association,
    shards_per_gpu,
    suitable_nodes,
    within,
)
from launcher.slurm.partitions import Live, LivePartition


def resolve_resources(config: Config, live: Live, needed_mem: str | None = None) -> Config:
    """The config with no `auto` left among its resources."""
    config = _with_shards_of_directive(config)
    if config.device == "cuda" and config.gpus == 0:
        raise RequestError("device=cuda needs a GPU, but gpus=0: drop one of the two.")
    if config.cluster.scheduler == "local":
        return _check_local(config)
    candidates = _candidates(config, live)
    gpus = config.gpus
    if gpus is None:
        is_undescribed = config.partition == "auto" and not config.cluster.partitions
        has_gpus = is_undescribed or any(partition.gpus_per_node for partition in candidates.values())
        gpus = int(config.device == "cuda" or (config.device == "auto" and has_gpus))
    if gpus > 1 and config.cluster.gpu_flag == "shard":
        raise RequestError(f"Shards are of one GPU, but gpus={gpus}: drop that, or set cluster.gpu_flag=gres.")
    config = dataclasses.replace(config, gpus=gpus)
    if config.partition == "auto":
        # A job without GPUs stays off the GPU nodes, where there are others.
        alike = {name: p for name, p in candidates.items() if bool(p.gpus_per_node) == bool(gpus)} or candidates
        candidates = {name: p for name, p in alike.items() if not _shortfall(config, name, p)} or alike
    _refuse_shortfalls(config, candidates)

    cluster = config.cluster
    bounds = [bound for name, p in candidates.items() for bound in _sizes(config, p) + bounds_of(config, name, p)]
    mib = within(bounds, "mem", parse_mib(needed_mem or cluster.default_mem))
    minutes = within(bounds, "time", parse_minutes(cluster.default_time))
    asked_of_slurm = [partition for partition in candidates.values() if isinstance(partition, LivePartition)]
    if "--mem=0" in cluster.directives or not all(partition.mem_per_node for partition in asked_of_slurm):
        cluster = dataclasses.replace(cluster, mem_flag=False)  # sbatch would refuse any amount
    if cluster.gpu_flag == "shard" and not cluster.shards_per_gpu:
        cluster = dataclasses.replace(
            cluster, shards_per_gpu=max(map(shards_per_gpu, asked_of_slurm), default=0) or None
        )
    config = dataclasses.replace(
        config,
        cluster=cluster,
        partition=",".join(candidates) or "auto",
        cpus=config.cpus or within(bounds, "cpus", cluster.default_cpus),
        mem=format_mib(mib if config.mem == "auto" else parse_mib(config.mem)),
        time=format_minutes(minutes if config.time == "auto" else parse_minutes(config.time)),
    )
    _refuse_shortfalls(config, candidates)  # the partitions' limits may leave no value for an `auto`
    return config


def _with_shards_of_directive(config: Config) -> Config:
    """A shard that is asked for by hand is meant to be used."""
    cluster = config.cluster
    for directive in cluster.directives if config.device != "cpu" else ():
        if shards := re.fullmatch(r"--gres=shard:(\d+)", directive):
            others = [other for other in cluster.directives if other != directive]
            cluster = dataclasses.replace(cluster, gpu_flag="shard", shards=int(shards[1]), directives=others)
            return dataclasses.replace(config, cluster=cluster, gpus=config.gpus or 1)
    return config


def settle_partitions(config: Config, asked: Config, live: Live) -> tuple[Config, list[str]]:
    """Once the plan has left out those where the run does not fit. With it, what to tell the user."""
    if live is None or config.partition == "auto" or config.runs_here:
        return config, []
    names = config.partition.split(",")
    kept, notes = of_one_association(config.cluster, names, live), []
    if others := ", ".join(name for name in names if name not in kept):
        cause = (
            f"Slurm keeps your account apart for each partition, so one job cannot wait in both {kept[0]} and {others}"
        )
        if asked.partition != "auto":
            raise RequestError(f"{cause}: name one of them.")
        notes.append(f"{cause}. It takes the first.")
    minutes, source = min(
        (one for name in kept if name in live for one in affordable(config, name, live[name])), default=(0, "")
    )
    if source and minutes < parse_minutes(config.time):
        notes.append(f"time={config.time} is more than {source}, so Slurm may end the job after {minutes} minutes.")
    return dataclasses.replace(config, partition=",".join(kept)), notes


def describe_resources(config: Config) -> str:
    if config.cluster.scheduler == "local":
        return "this machine"
    where = "the default partition" if config.partition == "auto" else config.partition
    ranks = f"{config.ranks_per_node} ranks of " if config.ranks_per_node > 1 else ""
    is_shared = config.gpus and config.cluster.gpu_flag == "shard"
    gpus = f"{config.cluster.shards} shard(s) of a GPU" if is_shared else f"{config.gpus} GPU(s)"
    mem = "all its memory" if "--mem=0" in config.cluster.directives else config.mem
    return (
        f"{where} on {config.cluster.name}: {config.nodes} node(s), each with {gpus}, "
        f"{ranks}{config.cpus} CPU(s) and {mem}, for up to {config.time}"
    )


def known_partitions(config: Config, live: Live) -> dict[str, Partition]:
    described = config.cluster.partitions
    return described if live is None else {name: _merged(config, name, partition) for name, partition in live.items()}


def _check_local(config: Config) -> Config:
    if config.partition != "auto" or config.nodes > 1:
        key = f"partition={config.partition}" if config.partition != "auto" else f"nodes={config.nodes}"
        raise RequestError(f"{key} means nothing on this machine: name a cluster, as in +cluster=carbono.")
    return config


def _candidates(config: Config, live: Live) -> dict[str, Partition]:
    described, known = config.cluster.partitions, known_partitions(config, live)
    if config.partition == "auto":
        if described and not set(described) & set(known):
            raise RequestError(
                f"This Slurm has none of {config.cluster.name}'s partitions ({', '.join(described)}): "
                f"describe yours ({', '.join(known)}) in conf/cluster/NAME.yaml."
            )
        default = [
            name for name, p in known.items() if isinstance(p, LivePartition) and p.rules.get("Default") == "YES"
        ]
        return {name: known[name] for name in described or default if name in known}
    names = [name.strip() for name in config.partition.split(",")]
    for name in names:
        if name not in known and (known or not name):
            raise RequestError(f"{config.cluster.name} has no partition {name}: {suggest(name, known)}")
    return {name: known.get(name, Partition(gpus_per_node=config.gpus or 1)) for name in names}


def _merged(config: Config, name: str, live: Partition) -> Partition:
    """Slurm's figures, with what it does not know of the GPUs, and the file's time limit if that is tighter."""
    described = config.cluster.partitions.get(name, Partition())
    is_lifted = has_qos_flag(config.cluster, name, live, "PartitionTimeLimit")
    times = [time for time in (None if is_lifted else live.max_time, described.max_time) if time]
    measured = live.measured if isinstance(live, LivePartition) else None
    known = measured if measured and measured.replaces == described.gpu_memory else described
    max_time = min(times, key=parse_minutes, default=None)
    return dataclasses.replace(live, gpu=known.gpu, gpu_memory=known.gpu_memory, max_time=max_time)


def _sizes(config: Config, partition: Partition) -> list[Bound]:
    """What an `auto` may take, so that enough nodes of the partition can give all of it at once."""
    cpus, mib = partition.cpus_per_node, partition.mem_per_node and parse_mib(partition.mem_per_node)
    if isinstance(partition, LivePartition):
        kinds = sorted(suitable_nodes(config, partition), key=lambda kind: -(kind.mib or 0))
        nodes = [kind for kind in kinds for _ in range(kind.count)]
        if largest := nodes[: config.nodes]:
            cpus, mib = min(kind.cpus for kind in largest), largest[-1].mib
    sizes = {
        "cpus": cpus and cpus // config.ranks_per_node,
        "mem": mib,
        "time": partition.max_time and parse_minutes(partition.max_time),
    }
    return [Bound(key, size, is_least=False, source="") for key, size in sizes.items() if size]


def _refuse_shortfalls(config: Config, partitions: dict[str, Partition]) -> None:
    for name, partition in partitions.items():
        if shortfall := _shortfall(config, name, partition):
            raise RequestError(shortfall)


def _shortfall(config: Config, name: str, partition: Partition) -> str | None:
    """What the user asked for that this partition cannot give."""
    mem = None if config.mem == "auto" else config.mem
    time = None if config.time == "auto" else config.time
    ranks, cpus = config.ranks_per_node, partition.cpus_per_node
    cpus_scope = "CPU(s) a node" if ranks == 1 else f"CPU(s) for each of a node's {ranks} ranks"
    for key, asked, most, measure, scope in (
        ("gpus", config.gpus, partition.gpus_per_node, int, "GPU(s) a node"),
        ("nodes", config.nodes, partition.max_nodes, int, "node(s)"),
        ("ranks", ranks, cpus, int, "CPU(s) a node"),
        ("cpus", config.cpus, cpus and cpus // ranks, int, cpus_scope),
        ("mem", mem, partition.mem_per_node, parse_mib, "a node"),
        ("time", time, partition.max_time, parse_minutes, "a job"),
    ):
        if asked is not None and most is not None and measure(str(asked)) > measure(str(most)):
            fix = f"ask for {key}={most} or less" if most else "choose a partition that has some"
            return f"{key}={asked} is more than the partition {name} has, which is {most} {scope}: {fix}."
    return find_obstacle(config, name, partition)
