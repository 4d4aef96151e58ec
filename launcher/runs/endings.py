"""How an attempt ended, and what Slurm's lines in a log tell of that."""

import dataclasses
import re

from launcher.runs.folder import Fault

OUT_OF_MEMORY = re.compile(r"exceeded memory limit \(\d|Detected \d+ oom[-_]kill event|\d: Out Of Memory")
_SLURM_NOTICE = re.compile(r"\*\*\* JOB .* CANCELLED AT \S+(?: DUE TO ([A-Z ]+?)(?:,.*)?| DUE to .*)? \*\*\*")


@dataclasses.dataclass(frozen=True)
class Ending:
    fault: Fault | None
    cause: str | None = None
    nodes: tuple[str, ...] = ()
    """Those at fault."""


HOST_MEMORY = Ending("host_memory", "The job ran out of host memory.")
PREEMPTED = Ending("preemption", "The job was preempted.")
TIME_LIMIT = Ending("time_limit", "The time limit was reached.")
_CANCELLED = Ending("cancel", "The job was cancelled.")
_NOTICES = {
    "TIME LIMIT": TIME_LIMIT,
    "PREEMPTION": PREEMPTED,
    "NODE FAILURE": Ending("slurm", "A node failed."),
    "JOB REQUEUE": Ending("slurm", "The job was requeued from outside."),
}


def notice_in(log: str) -> Ending | None:
    notices = _SLURM_NOTICE.findall(log)
    return _NOTICES.get(notices[-1], _CANCELLED) if notices else None


def cause_in_log(log: str) -> str | None:
    """For a job that ended with no supervisor to say why."""
    if said := re.findall(r"^retorta: (.+)$", log, re.MULTILINE):
        return str(said[-1])
    if ending := HOST_MEMORY if OUT_OF_MEMORY.search(log) else notice_in(log):
        return ending.cause
    last_line = log.strip().rpartition("\n")[2]
    return f"Its log ends with: {last_line}" if last_line else None
