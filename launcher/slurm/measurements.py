"""What `doctor` has measured of each partition's GPUs, kept in the user's home for the memory plan."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from launcher import files
from launcher.config.units import format_mib, parse_mib
from launcher.slurm.tools import cluster_state


@dataclasses.dataclass(frozen=True)
class Measurement:
    gpu: str
    gpu_memory: str
    replaces: str | None
    """The `gpu_memory` that the cluster file had then. Once the user gives another, theirs counts."""


def measurement_file(slurm_cluster: str, partition: str) -> Path:
    return cluster_state("gpus", slurm_cluster) / f"{quote(partition, safe='')}.json"


def keep_measurement(question: dict[str, Any], answer: dict[str, Any]) -> None:
    """Of what the doctor asked of a node, and what the node answered."""
    if not (gpus := answer["gpu_check"]["gpus"]):
        return
    gpu = min(gpus, key=lambda gpu: gpu["total_bytes"])
    mib, described = gpu["total_bytes"] // 2**20, question["gpu_memory"]
    if question["has_several_gpus"] and (not described or parse_mib(described) < mib):
        return  # a run may land on a smaller one than this job did
    file = Path(question["measurement_file"])
    file.parent.mkdir(parents=True, exist_ok=True)
    files.write_json(file, dataclasses.asdict(Measurement(gpu["name"], format_mib(mib), described)))


def read_measurements(slurm_cluster: str) -> dict[str, Measurement]:
    found = {}
    for file in cluster_state("gpus", slurm_cluster).glob("*.json"):
        with contextlib.suppress(OSError, TypeError, ValueError):  # the next `doctor` writes it anew
            found[unquote(file.stem)] = Measurement(**files.read_json(file))
    return found
