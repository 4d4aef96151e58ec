"""What `doctor` has measured of each partition's GPUs, kept in the user's home for the memory plan."""

import contextlib
import dataclasses
import os
from pathlib import Path
from urllib.parse import quote, unquote

from launcher import files


@dataclasses.dataclass(frozen=True)
class Measurement:
    gpu: str
    gpu_memory: str
    replaces: str | None
    """The `gpu_memory` that the cluster file had then. Once the user gives another, theirs counts."""


def measurement_file(slurm_cluster: str, partition: str) -> Path:
    return _folder(slurm_cluster) / f"{quote(partition, safe='')}.json"


def save_measurement(file: Path, measurement: Measurement) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    files.write_json(file, dataclasses.asdict(measurement))


def read_measurements(slurm_cluster: str) -> dict[str, Measurement]:
    found = {}
    for file in _folder(slurm_cluster).glob("*.json"):
        with contextlib.suppress(OSError, TypeError, ValueError):  # the next `doctor` writes it anew
            found[unquote(file.stem)] = Measurement(**files.read_json(file))
    return found


def _folder(slurm_cluster: str) -> Path:
    """By Slurm's own name of the cluster, as several clusters may share a home."""
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    return state / "retorta" / "gpus" / quote(slurm_cluster, safe="")
