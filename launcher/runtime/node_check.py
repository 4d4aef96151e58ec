"""One GPU check for each node: its first rank makes it, and every rank takes its own GPU from the result."""

import dataclasses
import time
from pathlib import Path

from launcher import files
from launcher.config.schema import Config
from launcher.errors import Stopped
from launcher.node.gpu_check import GpuCheck, check_gpus, number_gpus_as_slurm_does
from launcher.runs.folder import RunFolder
from launcher.runtime.log import log
from launcher.runtime.ranks import Rank, node_name

_POLL_S = 0.05


def check_node(run: RunFolder, attempt: int, config: Config, rank: Rank) -> GpuCheck:
    file = run.ranks_dir(attempt) / f"gpus-{rank.node_number}.json"
    if rank.local_number:
        number_gpus_as_slurm_does()
        while not (shared := files.read_json(file)):  # if the first rank dies, this one is ended too
            time.sleep(_POLL_S)
        return GpuCheck(**shared)
    check = check_gpus(config)
    check.details["node"] = node_name()
    files.write_json(file, dataclasses.asdict(check))
    log("gpu_check", f"{node_name()}: {check.summary}" if rank.world_size > rank.local_world_size else check.summary)
    if rank.number == 0:
        run.append_event("gpu_check", attempt=attempt, **check.details)
    return check


def wait_for_all_nodes(run: RunFolder, attempt: int, rank: Rank) -> None:
    """Until all have passed, for a job that may begin only once. If one fails, this rank is ended with it."""
    nodes = rank.world_size // rank.local_world_size
    while sum(not files.read_json(file)["problem"] for file in run.ranks_dir(attempt).glob("gpus-*.json")) < nodes:
        if run.stop_file.exists():
            raise Stopped
        time.sleep(_POLL_S)


def relay_checks(run: RunFolder, attempt: int, relayed: set[Path]) -> None:
    """Record the checks of the other nodes, which do not write to events.jsonl themselves."""
    for file in sorted(set(run.ranks_dir(attempt).glob("gpus-[1-9]*.json")) - relayed):
        run.append_event("gpu_check", attempt=attempt, **files.read_json(file)["details"])
        relayed.add(file)
