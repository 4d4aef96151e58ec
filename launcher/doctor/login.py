"""What a check finds, and the checks that need only the login node."""

import dataclasses
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from launcher import shared_disk
from launcher.config.schema import Config
from launcher.config.site import Partition
from launcher.config.units import format_bytes
from launcher.doctor import hub
from launcher.environments.inspection import inspect_usual_packages, judge_environment, load_modules
from launcher.errors import RequestError, suggest
from launcher.quotas import room_in
from launcher.slurm.limits import why_closed
from launcher.slurm.partitions import LivePartition
from launcher.slurm.tools import call, is_configured, parse_version

_OLDEST_SLURM, _NEWEST_SLURM = (20, 11), (25, 99)
# A small model's checkpoints, with the optimizer's state, take several gigabytes.
_LITTLE_SPACE = 20 * 2**30
Level = Literal["ok", "warning", "problem"]


@dataclasses.dataclass(frozen=True)
class Finding:
    level: Level
    check: str
    found: str
    fix: str | None = None
    """Every warning and problem has one."""
    partition: str | None = None
    """None on the login node."""

    def describe(self) -> str:
        fix = f"\n  {'':<8} {'fix':<14} {self.fix}" if self.fix else ""
        return f"  {self.level:<8} {self.check:<14} {self.found}{fix}"


def from_refusal(check: str, sentence: str, partition: str | None = None, level: Level = "problem") -> Finding:
    """Retorta's errors give the cause, a colon and the fix."""
    found, _, fix = sentence.rpartition(": ")
    return Finding(level, check, found or sentence, fix.rstrip(".") if found else "see docs/clusters.md", partition)


def check_slurm(live: dict[str, LivePartition] | None) -> Finding:
    if live is None:
        said = call("sinfo", "--noheader").stderr.strip().rpartition("\n")[2] if is_configured() else ""
        fix = "run this on the cluster's login node, or add --remote; if you are there, try `sinfo`"
        return Finding("problem", "slurm", f"Slurm does not answer ({said or 'it is not set up here'})", fix)
    version = call("sinfo", "--version").stdout.strip()
    if not _OLDEST_SLURM <= (parse_version(version) or (0, 0)) <= _NEWEST_SLURM:
        found = f"{version or 'This Slurm'} is outside 20.11 to 25, whose output Retorta reads"
        return Finding("warning", "slurm", found, "try a short job with --wait before a long one")
    return Finding("ok", "slurm", version)


def check_partitions(config: Config, live: dict[str, LivePartition]) -> Iterator[Finding]:
    file, described = f"conf/cluster/{config.cluster.name}.yaml", config.cluster.partitions
    if not described:
        yield Finding("warning", "partitions", f"{file} lists none", "`retorta init NAME` writes a file with all")
    for name, expected in described.items():
        if name in live:
            yield _compare(config, name, expected, live[name], file)
        else:
            fix = f"mend {file}, or write a new one with `retorta init NAME`; {suggest(name, live).rstrip('.')}"
            yield Finding("problem", "partitions", f"Slurm has no partition {name}", fix)
    if others := [name for name in live if name not in described]:
        yield Finding("ok", "partitions", f"used only when partition= names them: {', '.join(others)}")


def _compare(config: Config, name: str, expected: Partition, actual: LivePartition, file: str) -> Finding:
    if closed := why_closed(config.cluster, name, actual):
        return from_refusal("partitions", closed, level="warning")
    if actual.rules.get("State") == "DOWN":
        return Finding("warning", "partitions", f"{name} is down: its jobs wait", "choose another with partition=")
    if expected.gpus_per_node != actual.gpus_per_node:
        found = f"{name} has {actual.gpus_per_node} GPU(s) a node, and {file} says {expected.gpus_per_node}"
        return Finding("warning", "partitions", found, f"write gpus_per_node: {actual.gpus_per_node} there")
    return Finding("ok", "partitions", f"{name}: {describe_partition(actual)}")


def describe_partition(partition: LivePartition) -> str:
    gpus = f"{partition.gpus_per_node} {'/'.join(partition.gpu_types)} GPU(s)".replace("  ", " ")
    sizes = [partition.gpus_per_node and gpus, f"{partition.cpus_per_node} CPUs", partition.mem_per_node]
    time = f"up to {partition.max_time}" if partition.max_time else "no time limit"
    return f"{partition.max_nodes} node(s) with {', '.join(size for size in sizes if size)}; {time}"


def check_software(config: Config) -> Iterator[Finding]:
    modules = ([] if config.env.is_current else config.cluster.modules) + config.env.modules
    try:
        load_modules(config)
    except RequestError as error:
        yield from_refusal("modules", str(error))
        return
    yield Finding("ok", "modules", ", ".join(modules) or "none are needed")
    try:
        contents = inspect_usual_packages(config)
        judge_environment(config, contents, contents.packages)
    except RequestError as error:
        yield from_refusal("environment", str(error))
        return
    python = ".".join(map(str, contents.python))
    yield Finding("ok", "environment", f"{contents.prefix}: Python {python}, torch {contents.packages.get('torch')}")


def check_folder(check: str, folder: Path, elsewhere: str) -> Finding:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, buffering=0) as trial:
            trial.write(bytes(4096))  # over a quota, an empty file can still be made
    except OSError as error:
        return Finding("problem", check, f"{folder} cannot be written ({error.strerror})", elsewhere)
    free, limited_by = room_in(folder)
    kind = shared_disk.mount_of(folder)[1] or "an unknown disk"
    found = f"{folder}, on {kind}, where {limited_by} has {format_bytes(free)} free"
    if free < _LITTLE_SPACE:
        return Finding("warning", check, found, f"free some with `retorta clean`, or {elsewhere}")
    return Finding("ok", check, found)


def check_hub() -> Finding:
    if reason := hub.why_unreachable():
        fix = "set HTTPS_PROXY if the site has a proxy; else `retorta fetch` elsewhere, and copy the model cache here"
        return Finding("warning", "hub", f"not reached ({reason}), so only cached models and folders work", fix)
    return Finding("ok", "hub", "reached")
