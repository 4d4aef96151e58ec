"""A rank's place among the others, and the report through which it speaks to the supervisor."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from launcher import files, shared_disk
from launcher.runs.folder import Fault, RunFolder
from launcher.runs.records import as_record

CHECK_ONLY = "--check-only"
"""With it, a worker ends once its node has passed the GPU check."""


@dataclasses.dataclass(frozen=True)
class Rank:
    number: int = 0
    local_number: int = 0
    world_size: int = 1
    local_world_size: int = 1

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> "Rank":
        """The supervisor numbers the ranks that it starts itself, and srun numbers its own."""
        number = environment.get("RANK") or environment["SLURM_PROCID"]
        local_number = environment.get("LOCAL_RANK") or environment["SLURM_LOCALID"]
        return cls(int(number), int(local_number), int(environment["WORLD_SIZE"]), int(environment["LOCAL_WORLD_SIZE"]))

    @property
    def node_number(self) -> int:
        return self.number // self.local_world_size


@dataclasses.dataclass
class Report:
    """Each rank has a file of its own, as appends from several nodes garble one on NFS."""

    rank: int
    node: str
    signs_of_life: int = 0
    device: str | None = None
    offers_to_shrink: bool = False
    end: Literal["completed", "stopped", "raised"] | None = None
    fault: Fault | None = None
    cause: str | None = None
    host_peak_bytes: int = 0
    cpu_seconds: float = 0.0
    gpu_peak_bytes: int | None = None
    gpu_busy: float | None = None


def report_file(run: RunFolder, attempt: int, rank: int) -> Path:
    return run.ranks_dir(attempt) / f"rank-{rank}.json"


def stack_file(run: RunFolder, attempt: int, rank: int) -> Path:
    return run.ranks_dir(attempt) / f"stack-{rank}.txt"


def read_reports(run: RunFolder, attempt: int) -> list[Report]:
    """Of the ranks that have started, in order."""
    shared_disk.refresh_folder(run.ranks_dir(attempt))  # a glob first asks whether its folder exists
    found = (as_record(Report, files.read_object(path)) for path in run.ranks_dir(attempt).glob("rank-*.json"))
    return sorted(filter(None, found), key=lambda report: report.rank)
