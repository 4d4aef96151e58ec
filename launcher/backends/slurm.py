"""Asking Slurm, through its command-line tools, in formats that old and new versions share."""

import dataclasses
import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from launcher.config.site import Cluster, Partition
from launcher.config.units import format_mib, format_minutes

_TIMEOUT_S = 20
_CONF_FILES = ("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf")
_WAITING = {"PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT"}
_RUNNING = {
    "RUNNING",
    "CONFIGURING",
    "COMPLETING",
    "SUSPENDED",
    "STOPPED",
    "SIGNALING",
    "STAGE_OUT",
    "RESIZING",
}


@dataclasses.dataclass(frozen=True)
class JobState:
    state: str
    reason: str | None = None

    @property
    def is_waiting(self) -> bool:
        return self.state in _WAITING

    @property
    def is_running(self) -> bool:
        return self.state in _RUNNING


UNREACHABLE = JobState("UNREACHABLE")
FORGOTTEN = JobState("no longer known to Slurm")


def is_configured() -> bool:
    """Whether this machine belongs to a cluster. Slurm's packages alone do not make it so."""
    if not (sbatch := shutil.which("sbatch")):
        return False
    if os.environ.get("SLURM_CONF") or os.environ.get("SLURM_CONF_SERVER"):
        return True
    beside_install = Path(sbatch).resolve().parent.parent / "etc" / "slurm.conf"
    return any(Path(path).is_file() for path in (*_CONF_FILES, beside_install))


def on_compute_node() -> bool:
    # Not SLURM_JOB_ID: salloc sets that in a shell on the login node.
    return "SLURMD_NODENAME" in os.environ


def call(*command: str) -> subprocess.CompletedProcess[str]:
    """Run a Slurm tool. One that is missing or hangs fails like any other."""
    # Such variables would filter the answer or change its format.
    environment = {k: v for k, v in os.environ.items() if not re.match("SQUEUE_|SINFO_|SACCT_|SCANCEL_", k)}
    try:
        return subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_S, env=environment
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))


def query_jobs(job_ids: Sequence[str]) -> dict[str, JobState]:
    """One `squeue`, and one `sacct` for the jobs that have left the queue. Empty if Slurm does not answer."""
    if not job_ids or not is_configured():
        return {}
    queue = call("squeue", "--noheader", "--states=all", f"--jobs={','.join(job_ids)}", "--format=%i|%T|%r")
    if queue.returncode and "Invalid job id" not in queue.stderr:
        return {}
    jobs = {}
    for line in queue.stdout.splitlines():
        job_id, state, reason = line.split("|", 2)
        jobs[job_id] = JobState(state, None if reason == "None" else reason)
    if left := [job_id for job_id in job_ids if job_id not in jobs]:
        jobs |= dict.fromkeys(left, FORGOTTEN)
        history = call("sacct", "-nXP", f"--jobs={','.join(left)}", "--format=JobID,State")
        for job_id, state in re.findall(r"^(\S+)\|(\w+)", history.stdout, re.MULTILINE):
            if state not in _WAITING | _RUNNING:  # accounting can lag; the queue cannot
                jobs[job_id] = JobState(state)
    return jobs


def query_own_scripts() -> dict[Path, set[str]]:
    """The ids of this user's live jobs, by the script that each was submitted with."""
    if not is_configured():
        return {}
    queue = call("squeue", "--noheader", "--me", "--states=PENDING,CONFIGURING,RUNNING", "--format=%i\t%Z\t%o")
    scripts: dict[Path, set[str]] = {}
    for job_id, folder, script in re.findall(r"^(\S+)\t(.*)\t(.*)$", queue.stdout, re.MULTILINE):
        scripts.setdefault(Path(folder, script).resolve(), set()).add(job_id)
    return scripts


def query_partitions() -> dict[str, Partition] | None:
    """Each partition's limits, or None where Slurm cannot be asked."""
    if not is_configured():
        return None
    answer = call("sinfo", "--noheader", "--all", "--exact", "--format=%R|%l|%D|%c|%m|%G")
    return None if answer.returncode else parse_partitions(answer.stdout)


def query_partitions_of(cluster: Cluster) -> dict[str, Partition] | None:
    """For verbs that also run far from their cluster: None if the Slurm that answers is another one."""
    live = query_partitions() if cluster.scheduler == "slurm" else None
    return live if live and set(live) & set(cluster.partitions) else None


def parse_partitions(text: str) -> dict[str, Partition]:
    """A partition with several kinds of node has a line for each, and gets the largest of every figure."""
    lines: dict[str, list[list[str]]] = {}
    for line in text.splitlines():
        name, *figures = line.strip().split("|")
        if len(figures) == 5:
            lines.setdefault(name, []).append(figures)
    partitions = {}
    for name, rows in lines.items():
        times, nodes, cpus, mib, gres = zip(*rows, strict=True)
        minutes = _minutes(times[0])
        partitions[name] = Partition(
            gpus_per_node=max(map(_count_gpus, gres)),
            cpus_per_node=max(map(_leading_number, cpus)) or None,
            # A site that does not schedule memory leaves it at 1 MiB.
            mem_per_node=format_mib(most) if (most := max(map(_leading_number, mib))) > 1 else None,
            max_nodes=sum(map(_leading_number, nodes)) or None,
            max_time=format_minutes(minutes) if minutes else None,
        )
    return partitions


def _leading_number(text: str) -> int:
    return int(match[0]) if (match := re.match(r"\d+", text)) else 0


def _count_gpus(gres: str) -> int:
    """As in `gpu:a30:2(S:0-1),gpu:a40:1,shard:8`."""
    entries = (entry.split(":") for entry in re.sub(r"\(.*?\)", "", gres).split(","))
    return sum(int(parts[-1]) if parts[-1].isdigit() else 1 for parts in entries if parts[0] == "gpu")


def _minutes(limit: str) -> int | None:
    """As in `7-00:00:00`, `2:00:00` or `30:00`; None for `infinite`."""
    match = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):\d+", limit)
    return int(match[1] or 0) * 1440 + int(match[2] or 0) * 60 + int(match[3]) if match else None


def without_inherited_allocation(environment: Mapping[str, str]) -> dict[str, str]:
    """The environment for sbatch: SBATCH_* would override the script, and SLURM_* describes another job."""
    inherited = re.compile("SLURM|SRUN_|SBATCH_|SUBMITIT_|CUDA_VISIBLE_DEVICES$")
    kept = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
    return {key: value for key, value in environment.items() if key in kept or not inherited.match(key)}
