"""Asking Slurm, through its command-line tools, in formats that old and new versions share."""

import dataclasses
import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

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


def without_inherited_allocation(environment: Mapping[str, str]) -> dict[str, str]:
    """The environment for sbatch: SBATCH_* would override the script, and SLURM_* describes another job."""
    inherited = re.compile("SLURM|SRUN_|SBATCH_|SUBMITIT_|CUDA_VISIBLE_DEVICES$")
    kept = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
    return {key: value for key, value in environment.items() if key in kept or not inherited.match(key)}
