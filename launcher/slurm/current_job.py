"""What a running job can learn about itself from Slurm, and change, as an ordinary user."""

import dataclasses
import os
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path

from launcher.config.schema import Config
from launcher.slurm.limits import most_mib
from launcher.slurm.partitions import query_partitions
from launcher.slurm.tools import (
    call,
    expand_nodes,
    is_unreachable,
    leading_number,
    query_queue,
    query_settings,
    sbatch_command,
)

_RETRY_FOR_S = 600  # for a controller that is being restarted
_DEFAULT_KILL_WAIT = "30 sec"


class Refused(Exception):
    """Slurm's own words."""


@dataclasses.dataclass(frozen=True)
class CurrentJob:
    is_running: bool = True
    was_requeued: bool = False
    is_preempted: bool = False
    timed_out: bool = False
    is_held: bool = False
    excluded: str = ""


@dataclasses.dataclass(frozen=True)
class Change:
    mib: int | None = None
    excluded: tuple[str, ...] = ()


def job_id() -> str:
    """An array's last task has the whole array's number, so a task goes by its index."""
    if "SLURM_ARRAY_TASK_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ["SLURM_JOB_ID"]


def describe(job_id: str) -> CurrentJob | None:
    """None if Slurm does not answer."""
    # The first line has the job's name, which could look like a field.
    _, _, text = call("scontrol", "show", "job", job_id).stdout.partition("\n")
    fields = dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", text)))
    if "JobState" not in fields:
        return None
    was_requeued = int(fields.get("Restarts", 0)) > int(os.environ.get("SLURM_RESTART_COUNT", 0))
    return CurrentJob(
        is_running=fields["JobState"] in ("RUNNING", "SUSPENDED") and not was_requeued,
        was_requeued=was_requeued,
        is_preempted=fields.get("PreemptTime", "None") != "None",
        timed_out=fields.get("Reason") == "TimeLimit",
        is_held=fields.get("Priority") == "0",
        excluded=fields.get("ExcNodeList", "").replace("(null)", ""),
    )


def kill_wait_seconds() -> int:
    """From the SIGTERM that ends a job to its SIGKILL."""
    return int(query_settings().get("KillWait", _DEFAULT_KILL_WAIT).split()[0])


def most_memory_mib(config: Config) -> int | None:
    """With more, this job would never start again. None if Slurm does not answer."""
    name = os.environ.get("SLURM_JOB_PARTITION", "")
    if not (partition := (query_partitions() or {}).get(name)):
        return None
    account, qos = os.environ.get("SLURM_JOB_ACCOUNT"), os.environ.get("SLURM_JOB_QOS")
    cluster = dataclasses.replace(
        config.cluster, account=account or config.cluster.account, qos=qos or config.cluster.qos
    )
    return most_mib(dataclasses.replace(config, cluster=cluster), name, partition)


def first_node() -> str | None:
    """Where srun puts rank 0. The batch script may run on another."""
    return next(iter(expand_nodes(os.environ.get("SLURM_JOB_NODELIST", ""))), None)


def free_port_on(node: str) -> int | None:
    finding = "import socket; s = socket.socket(); s.bind(('', 0)); print(s.getsockname()[1])"
    one_task = "--nodes=1", "--ntasks=1", "--ntasks-per-node=1", f"--nodelist={node}", "--input=none"
    return leading_number(call("srun", *one_task, sys.executable, "-S", "-c", finding).stdout.strip()) or None


def requeue(job_id: str, change: Change) -> None:
    """Only a pending job can be changed, so it is held meanwhile. The caller must ignore SIGTERM."""
    fields = [f"MinMemoryNode={change.mib}"] if change.mib else []
    fields += [f"ExcNodeList={','.join(change.excluded)}"] if change.excluded else []
    if not fields:
        _call_with_retries("scontrol", "requeue", job_id)
        return
    _call_with_retries("scontrol", "requeuehold", job_id)
    _call_with_retries("scontrol", "update", f"JobId={job_id}", *fields)
    _call_with_retries("scontrol", "release", job_id)


def drop_if_held(job_id: str) -> None:
    """For a job whose change was refused halfway, and which would wait for ever."""
    if (job := describe(job_id)) and job.is_held:
        call("scancel", job_id)


def submit_successor(script: Path, change: Change) -> str:
    flags = [f"--mem={change.mib}M"] if change.mib else []
    flags += [f"--exclude={','.join(change.excluded)}"] if change.excluded else []
    earlier = query_queue((), ()).jobs_of(script) | {job_id()}

    def unanswered() -> str | None:
        """The job of an sbatch whose answer was lost."""
        return min(query_queue((), ()).live_jobs_of(script) - earlier, default=None)

    command = *sbatch_command(), "--parsable", f"--chdir={script.parent}", *flags, str(script)
    return _call_with_retries(*command, has_done=unanswered).strip().rpartition("\n")[2].partition(";")[0]


def hand_over_dependents(old_id: str, new_id: str) -> list[str]:
    """Make the jobs that wait for one job wait for another, and return those that Slurm would not change."""
    old = re.compile(rf"(?<=:)({re.escape(old_id)}|{os.environ['SLURM_JOB_ID']})(?![\d_])")
    waiting = call("squeue", "--noheader", "--me", "--states=PENDING", "--format=%i|%E").stdout
    stranded = []
    for job, dependency in re.findall(r"^(\d+(?:_\d+)?)\S*?\|(.*)$", waiting, re.MULTILINE):
        if old.search(dependency):
            wanted = old.sub(new_id, re.sub(r"\(\w+\)", "", dependency))
            if call("scontrol", "update", f"JobId={job}", f"Dependency={wanted}").returncode:
                stranded.append(job)
    return stranded


def _call_with_retries(*command: str, has_done: Callable[[], str | None] = lambda: None) -> str:
    deadline = time.monotonic() + _RETRY_FOR_S
    while (answer := call(*command)).returncode:
        if not is_unreachable(answer) or time.monotonic() > deadline:
            raise Refused("; ".join(answer.stderr.strip().splitlines()))
        time.sleep(5)
        if done := has_done():
            return done
    return answer.stdout
