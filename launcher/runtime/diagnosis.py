"""From the evidence of how an attempt ended, to its outcome and a cause in plain words."""

import dataclasses
import re
import signal

from launcher.runs.folder import Outcome

STOPPED_EXIT = 75  # EX_TEMPFAIL: the job saved and left because it was asked to

_OUT_OF_MEMORY = re.compile(r"exceeded memory limit|oom[-_]kill|Out Of Memory")
_SLURM_NOTICE = re.compile(r"\*\*\* (?:JOB|STEP) .* CANCELLED AT \S+(?: DUE TO ([A-Z ]+?))?(?:,.*)? \*\*\*")
_MEMORY_CAUSE = "The job ran out of host memory: ask for more with mem=, or lower train.micro_batch."
_NOTICE_CAUSES = {
    "TIME LIMIT": "The time limit was reached: ask for more with time=.",
    "PREEMPTION": "The job was preempted.",
    "NODE FAILURE": "The node failed.",
    "JOB REQUEUE": "The job was requeued.",
}


@dataclasses.dataclass(frozen=True)
class Evidence:
    exit_code: int
    on_slurm: bool
    terminated: bool = False  # the supervisor was told to end
    warned_of_time: bool = False
    saved_progress: bool = False
    error: str | None = None  # the worker's own last word
    log: str = ""


def diagnose(evidence: Evidence) -> tuple[Outcome, str | None]:
    if evidence.exit_code == 0:
        return "completed", None
    if evidence.terminated and not evidence.on_slurm:
        return "cancelled", "It was asked to stop."
    if evidence.terminated:
        # Slurm sends the same signal to cancel and to preempt. What it does next, the queue will tell.
        return "interrupted", _slurm_notice(evidence.log) or "Slurm ended the job."
    if evidence.error:
        return "failed", evidence.error
    if evidence.exit_code == STOPPED_EXIT:
        if not evidence.warned_of_time:
            return "failed", "The job was told to stop from outside, and saved first."
        if evidence.saved_progress:
            return "requeued", "The time limit was near, so it saved and went back to the queue."
        return "failed", "The time limit came before any progress could be saved: ask for more with time=."
    if _OUT_OF_MEMORY.search(evidence.log):
        return "failed", _MEMORY_CAUSE
    return "failed", _describe_exit(evidence.exit_code)


def cause_in_log(log: str) -> str | None:
    """For a job that ended with no supervisor to say why."""
    if said := re.findall(r"^retorta: (.+)$", log, re.MULTILINE):
        return str(said[-1])
    if _OUT_OF_MEMORY.search(log):
        return _MEMORY_CAUSE
    last_line = log.strip().rpartition("\n")[2]
    return _slurm_notice(log) or (f"Its log ends with: {last_line}" if last_line else None)


def _slurm_notice(log: str) -> str | None:
    notices = _SLURM_NOTICE.findall(log)
    return _NOTICE_CAUSES.get(notices[-1], "The job was cancelled.") if notices else None


def _describe_exit(code: int) -> str:
    number = -code if code < 0 else code - 128  # srun reports a signal as a shell does
    if number == signal.SIGKILL:
        return "The job was killed (SIGKILL), most often for lack of memory: give it more, or lower train.micro_batch."
    if number in signal.valid_signals() and number < signal.NSIG // 2:
        return f"The job crashed with {signal.Signals(number).name}: its log shows where."
    return f"The job exited with status {code}: its log shows why."
