"""Deciding what to ask Slurm for, and refusing what it would reject or leave pending for ever."""

import dataclasses

from launcher.config.schema import Config
from launcher.config.site import Partition
from launcher.config.units import format_mib, format_minutes, parse_mib, parse_minutes
from launcher.errors import RequestError, suggest


def resolve_resources(config: Config, live: dict[str, Partition] | None, needed_mem: str | None = None) -> Config:
    """The config with no `auto` left among its resources. `live` is Slurm's word on its partitions, if any."""
    if config.device == "cuda" and config.gpus == 0:
        raise RequestError("device=cuda needs a GPU, but gpus=0: drop one of the two.")
    if config.cluster.scheduler == "local":
        return _check_local(config)
    candidates = _candidates(config, live)
    gpus = config.gpus
    if gpus is None:
        has_gpus = not candidates or any(partition.gpus_per_node for partition in candidates.values())
        gpus = int(config.device == "cuda" or (config.device == "auto" and has_gpus))
    config = dataclasses.replace(config, gpus=gpus)
    if config.partition == "auto":
        # A job without GPUs stays off the GPU nodes, where there are others.
        alike = {name: p for name, p in candidates.items() if bool(p.gpus_per_node) == bool(gpus)} or candidates
        candidates = {name: p for name, p in alike.items() if not _shortfall(config, name, p)} or alike
    for name, partition in candidates.items():
        if shortfall := _shortfall(config, name, partition):
            raise RequestError(shortfall)

    cluster, limits = config.cluster, candidates.values()
    cpus = min([cluster.default_cpus, *(p.cpus_per_node // config.ranks_per_node for p in limits if p.cpus_per_node)])
    mib = min(map(parse_mib, [needed_mem or cluster.default_mem, *(p.mem_per_node for p in limits if p.mem_per_node)]))
    minutes = min(map(parse_minutes, [cluster.default_time, *(p.max_time for p in limits if p.max_time)]))
    return dataclasses.replace(
        config,
        partition=",".join(candidates) or "auto",
        cpus=config.cpus or cpus,
        mem=format_mib(mib if config.mem == "auto" else parse_mib(config.mem)),
        time=format_minutes(minutes if config.time == "auto" else parse_minutes(config.time)),
    )


def describe_resources(config: Config) -> str:
    if config.cluster.scheduler == "local":
        return "this machine"
    where = "the default partition" if config.partition == "auto" else config.partition
    ranks = f"{config.ranks_per_node} ranks of " if config.ranks_per_node > 1 else ""
    return (
        f"{where} on {config.cluster.name}: {config.nodes} node(s), each with {config.gpus} GPU(s), "
        f"{ranks}{config.cpus} CPU(s) and {config.mem}, for up to {config.time}"
    )


def known_partitions(config: Config, live: dict[str, Partition] | None) -> dict[str, Partition]:
    described = config.cluster.partitions
    return described if live is None else {n: _tighter(p, described.get(n)) for n, p in live.items()}


def _check_local(config: Config) -> Config:
    if config.partition != "auto" or config.nodes > 1:
        key = f"partition={config.partition}" if config.partition != "auto" else f"nodes={config.nodes}"
        raise RequestError(f"{key} means nothing on this machine: name a cluster, as in +cluster=carbono.")
    return config


def _candidates(config: Config, live: dict[str, Partition] | None) -> dict[str, Partition]:
    described, known = config.cluster.partitions, known_partitions(config, live)
    if config.partition == "auto":
        if described and not set(described) & set(known):
            raise RequestError(
                f"This Slurm has none of {config.cluster.name}'s partitions ({', '.join(described)}): "
                f"describe yours ({', '.join(known)}) in conf/cluster/NAME.yaml."
            )
        return {name: known[name] for name in described if name in known}
    names = [name.strip() for name in config.partition.split(",")]
    for name in names:
        if name not in known and (known or not name):
            raise RequestError(f"{config.cluster.name} has no partition {name}: {suggest(name, known)}")
    return {name: known.get(name, Partition(gpus_per_node=config.gpus or 1)) for name in names}


def _tighter(live: Partition, described: Partition | None) -> Partition:
    """Slurm's figures, except that a file knows what sinfo does not show: the GPU's memory, a QOS's limit."""
    if described is None:
        return live
    times = [time for time in (live.max_time, described.max_time) if time]
    max_time = min(times, key=parse_minutes, default=None)
    return dataclasses.replace(live, gpu=described.gpu, gpu_memory=described.gpu_memory, max_time=max_time)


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
    return None
