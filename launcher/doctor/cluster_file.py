"""Writing a cluster file from what Slurm and the modules tell."""

import dataclasses
import json
import re

from launcher.config.site import Cluster
from launcher.config.units import parse_minutes
from launcher.doctor.login import describe_partition
from launcher.slurm.limits import why_closed
from launcher.slurm.partitions import LivePartition
from launcher.slurm.tools import leading_number, parse_list

_CONDA_MODULE = re.compile(r"(^|/)((ana|mini)?conda|(micro)?mamba(forge)?|miniforge)\d*(/|-\d|$)", re.IGNORECASE)
_USUAL_MINUTES = parse_minutes(Cluster().default_time)


@dataclasses.dataclass(frozen=True)
class Site:
    version: str
    host: str
    partitions: dict[str, LivePartition]
    groups: list[str]
    """The user's, which a partition may ask for."""
    loaded_modules: list[str]
    available_modules: list[str]
    has_conda: bool
    environment: str


def describe_site(name: str, site: Site) -> str:
    accounting = next((p.accounting for p in site.partitions.values()), None)
    associations = accounting.associations if accounting else []
    features = {feature for p in site.partitions.values() for kind in p.kinds for feature in kind.features}
    gpu_types = {gpu for p in site.partitions.values() for gpu in p.gpu_types}
    lines = [
        f"# Written by `retorta init` from {site.version}. Check it with `retorta doctor +cluster={name}`.",
        "scheduler: slurm",
        "",
        "# `partition=auto` asks for all of these that fit; any other can be named with partition=NAME.",
        "# Submission asks Slurm for sizes and limits again. `doctor` measures the GPUs' memory, or give gpu_memory.",
        "partitions:",
        *(line for partition in site.partitions for line in _partition_lines(partition, site)),
        "",
        *_module_lines(site),
        "# setup: [module purge]  # shell lines that run before the modules",
        "",
        "# What a job gets unless its command says otherwise. `retorta env list` shows the environments.",
        f"default_env: {_text(site.environment)}",
        *(f"{key}: {getattr(Cluster(), key)}" for key in ("default_cpus", "default_mem", "default_time")),
        "",
        "# Only if the site asks for them.",
        _optional("account", {association.account for association in associations}, "my-group"),
        _optional("qos", {qos for association in associations for qos in association.qos}, "normal"),
        _optional("constraint", features, "a100"),
        _optional("gpu_type", gpu_types, "a100"),
        "# gpu_flag: gpus-per-node  # or gpus, where --gres is refused",
        "# mail_user: me@example.org",
        "# directives: [--tmp=20G]",
        "# template: slurm_templates/mine.sbatch.j2",
        "",
        "# For --remote, in a copy of this file on your laptop.",
        f"# login: {site.host}",
        "# gate: gate.example.org",
    ]
    return "\n".join(lines) + "\n"


def _partition_lines(name: str, site: Site) -> list[str]:
    partition = site.partitions[name]
    figures = {
        "gpu": "/".join(partition.gpu_types),
        "gpus_per_node": partition.gpus_per_node,
        "cpus_per_node": partition.cpus_per_node,
        "mem_per_node": partition.mem_per_node,
        "max_nodes": partition.max_nodes,
    }
    values = ", ".join(f"{key}: {_text(str(value))}" for key, value in figures.items() if value)
    if reason := _why_not_automatic(name, site):
        return [f"  # {describe_partition(partition)}. Left out, as {reason}.", f"  # {_text(name)}: {{{values}}}"]
    return [f"  # {describe_partition(partition)}", f"  {_text(name)}: {{{values}}}"]


def _why_not_automatic(name: str, site: Site) -> str | None:
    partition = site.partitions[name]
    if barred := _why_barred(name, site):
        return barred
    peers = [
        other
        for other_name, other in site.partitions.items()
        if bool(other.gpus_per_node) == bool(partition.gpus_per_node) and not _why_barred(other_name, site)
    ]
    # A job that asks for several partitions is held to the shortest of their limits.
    lasting = [other for other in peers if _minutes(other) >= min(_USUAL_MINUTES, max(map(_minutes, peers)))]
    if not any(other is partition for other in lasting):
        return "its time limit is short"
    usual = next((_tier(p) for p in site.partitions.values() if p.rules.get("Default") == "YES"), 1)
    if _tier(partition) > max(usual, min(map(_tier, lasting))):
        return "its jobs go before, or preempt, those of the other partitions"
    return None


def _why_barred(name: str, site: Site) -> str | None:
    partition = site.partitions[name]
    rules, accounting = partition.rules, partition.accounting
    groups, accounts = (parse_list(rules.get(key, "ALL")) for key in ("AllowGroups", "AllowAccounts"))
    if rules.get("Hidden") == "YES" or "YES" in (rules.get("RootOnly"), rules.get("ReqResv")):
        return "it is hidden or reserved"
    if groups != ["ALL"] and not set(groups) & set(site.groups):
        return "it is for other groups"
    if accounting and accounts != ["ALL"] and accounting.default_account not in accounts:
        return f"it is for the accounts {', '.join(accounts)}"
    if not partition.max_nodes:
        return "it has no nodes"
    return "it is closed to your account or QOS" if why_closed(Cluster(), name, partition) else None


def _minutes(partition: LivePartition) -> float:
    return parse_minutes(partition.max_time) if partition.max_time else float("inf")


def _tier(partition: LivePartition) -> int:
    return leading_number(partition.rules.get("PriorityTier", "1"))


def _module_lines(site: Site) -> list[str]:
    loaded, offered = ([*filter(_CONDA_MODULE.search, m)] for m in (site.loaded_modules, site.available_modules))
    chosen = loaded or ([] if site.has_conda else offered[-1:])
    others = [module for module in offered if module not in chosen]
    return [
        "# Loaded before the environment is activated. torch brings its own CUDA, and needs no module for it.",
        *([f"# These have a conda too: {', '.join(others[:8])}"] if others else []),
        f"modules: [{', '.join(map(_text, chosen))}]",
    ]


def _optional(key: str, choices: set[str], example: str) -> str:
    first, *others = sorted(choices - {""}) or [example]
    return f"# {key}: {_text(first)}" + (f"  # or {', '.join(others[:12])}" if others else "")


def _text(value: str) -> str:
    is_plain = re.fullmatch(r"\w[\w./+-]*", value) and value.lower() != "null"
    return value if is_plain else json.dumps(value, ensure_ascii=False)
