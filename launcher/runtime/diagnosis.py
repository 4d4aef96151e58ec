"""From the evidence of how an attempt ended, to its fault and a cause in plain words."""

import dataclasses
import errno
import re
import signal
from collections.abc import Sequence

from launcher.errors import JobError, RequestError, Transient, is_out_of_gpu_memory
from launcher.runs.state import HOST_MEMORY, OUT_OF_MEMORY, PREEMPTED, TIME_LIMIT, Ending, notice_in
from launcher.runtime.ranks import Report
from launcher.slurm.current_job import CurrentJob

DISK_FULL = "The disk or quota is full: free some space, then continue the run."
DISK_FULL_EXIT = 74  # EX_IOERR, since a full disk may take no report

_SRUN_FAILED = re.compile(
    r"srun: error: (Task launch .* failed|Unable to (create step|confirm allocation)|Node failure|Application launch).*"
)
_TASK_END = re.compile(r"srun: error: \S+ tasks? [\d,-]+: (?:Exited with exit code (\d+)|([A-Z][\w ]*\w))")
_NCCL_GAVE_UP = re.compile(r"Watchdog caught collective|NCCL watchdog|ProcessGroupNCCL's watchdog")
_LOST_PEER = re.compile(r"Connection (closed|reset) by peer|gloo/transport|NCCL (error|communicator)|Broken pipe")
_GPU_FAILED = re.compile(r"CUDA error: (uncorrectable|unspecified launch failure|unknown error|CUDA-capable device)")


@dataclasses.dataclass(frozen=True)
class Evidence:
    exit_code: int
    on_slurm: bool
    reports: Sequence[Report] = ()
    world_size: int = 1
    terminated: bool = False  # the supervisor was told to end
    warned: bool = False
    stop_requested: bool = False  # by either of those, or by a signal to a rank
    silent_for: str | None = None  # set if it was killed as hung
    kernel_killed_for_memory: bool = False
    job: CurrentJob | None = None  # Slurm's word on the job afterwards, if it answers
    log: str = ""


def diagnose(evidence: Evidence) -> Ending:
    """What came from outside first, since it brings errors of its own; then the ranks' own word."""
    ends = [report.end for report in evidence.reports]
    # A rank may leave without a word, or its last word may be late on a network file system.
    left_quietly = evidence.exit_code == 0 and set(ends) <= {"completed", None}
    is_done = left_quietly and ("completed" in ends or not evidence.stop_requested)
    if is_done or ends == ["completed"] * evidence.world_size:
        return Ending(None)
    if evidence.on_slurm and (ending := _ended_by_slurm(evidence)):
        return ending
    if evidence.terminated and not evidence.on_slurm:
        return Ending("cancel", "It was asked to stop.")
    if evidence.silent_for:
        return Ending("hang", f"No rank gave a sign of life for {evidence.silent_for}: the log has their stacks.")
    if OUT_OF_MEMORY.search(evidence.log) or (evidence.kernel_killed_for_memory and evidence.exit_code == -9):
        return HOST_MEMORY
    if ending := _raised(evidence):
        return ending
    if evidence.exit_code == 0:
        return _stopped(evidence)
    return _died(evidence)


def _ended_by_slurm(evidence: Evidence) -> Ending | None:
    job = evidence.job
    if (job and job.is_running) or not (job or evidence.terminated):
        return None
    if notice := notice_in(evidence.log):
        return notice
    if job and job.timed_out:
        return TIME_LIMIT
    return PREEMPTED if job and job.is_preempted else Ending("slurm", "Slurm ended the job.")


def _raised(evidence: Evidence) -> Ending | None:
    """The first error that does not merely follow from another rank's end."""
    causes = [report for report in evidence.reports if report.fault not in (None, "lost_contact")]
    if not causes:
        return None
    first = min(causes, key=lambda report: report.fault != "node")
    nodes = tuple(sorted({report.node for report in causes if report.fault == "node"}))
    is_shared = sum(report.cause == first.cause for report in causes) == evidence.world_size
    where = "" if is_shared or first.rank == 0 else f"On rank {first.rank} ({first.node}): "
    return Ending(first.fault, f"{where}{first.cause}", nodes)


def _stopped(evidence: Evidence) -> Ending:
    """The ranks saved and left, and the job still stands."""
    if not evidence.stop_requested:
        return Ending("error", "The job raised Stopped though no stop was requested: return from `run` to end early.")
    if not evidence.on_slurm:
        return Ending("cancel", "It was asked to stop.")
    if evidence.job and evidence.job.is_preempted:
        return PREEMPTED
    if evidence.warned:
        return Ending("time_limit", "The time limit was near.")
    return Ending("preemption", "The job was told to stop by a signal, as before a preemption.")


def _died(evidence: Evidence) -> Ending:
    status = _first_status(evidence)
    number = _signal(status)
    lost = [report for report in evidence.reports if report.fault == "lost_contact"]
    if status == DISK_FULL_EXIT:
        return Ending("error", DISK_FULL)
    if said := _SRUN_FAILED.search(evidence.log):
        return Ending("launch", f"Slurm could not reach the ranks ({said[0].removeprefix('srun: error: ')}).")
    if _NCCL_GAVE_UP.search(evidence.log):
        return Ending("lost_contact", "A collective timed out, and NCCL ended its rank.")
    if crash := re.search(r"^Fatal Python error: (.+)$", evidence.log, re.MULTILINE):
        named = signal.Signals(number).name if number and number != signal.SIGKILL else crash[1]
        return Ending("error", f"The job crashed with {named}: its log shows where.")
    if number == signal.SIGKILL and (not lost or len(lost) < evidence.world_size):
        return Ending("killed", f"{'A rank' if evidence.world_size > 1 else 'The job'} was killed (SIGKILL).")
    if lost:
        return Ending("lost_contact", lost[0].cause)
    if number:
        return Ending("error", f"The job was ended by {signal.Signals(number).name}: its log shows where.")
    return Ending("error", f"The job exited with status {status}: its log shows why.")


def _first_status(evidence: Evidence) -> int:
    """srun exits with the highest of its tasks' statuses, which may be that of one it ended for another's sake."""
    has_lost_contact = any(report.fault == "lost_contact" for report in evidence.reports)
    by_name = {signal.strsignal(number): -number for number in range(1, 32) if number != signal.SIGTERM}
    for code, name in _TASK_END.findall(evidence.log):
        status = int(code) if code else by_name.get(name)
        if status and not (status == 1 and has_lost_contact):
            return status
    return evidence.exit_code


def _signal(status: int) -> int | None:
    number = -status if status < 0 else status - 128  # as a shell reports it
    return number if 0 < number < 32 else None


def diagnose_error(error: BaseException, world_size: int = 1) -> Ending:
    """In the worker, for what a job raised. torch's errors are known by name, since torch is not imported."""
    kinds = {kind.__name__ for kind in type(error).__mro__}
    text = str(error).strip()
    said = f"{type(error).__name__}: {text.partition(chr(10))[0][:400]}"
    if is_disk_full(error):
        return Ending("error", DISK_FULL)
    if isinstance(error, JobError | RequestError):
        return Ending("lost_contact" if isinstance(error, Transient) else "error", text)
    if isinstance(error, ModuleNotFoundError):
        fix = "install it there, or choose another with env=."
        return Ending("error", f"The job's environment lacks {error.name}: {fix}")
    if isinstance(error, MemoryError) or "DefaultCPUAllocator" in text:
        return HOST_MEMORY
    if isinstance(error, RuntimeError):
        if is_out_of_gpu_memory(error):
            return Ending("gpu_memory", "The GPU ran out of memory.")
        if _GPU_FAILED.search(text):  # the next attempt's GPU check tells whether the card is broken
            return Ending("lost_contact", f"The GPU failed ({said}).")
        if world_size > 1 and ("DistError" in kinds or _LOST_PEER.search(text)):
            return Ending("lost_contact", f"The ranks lost contact ({said}).")
    return Ending("error", f"{said} (the log has the traceback)")


def is_disk_full(error: BaseException | None) -> bool:
    """Also as the cause of another error, or in the words of a library written in Rust."""
    if error is None or isinstance(error, JobError):
        return False
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return True
    return bool(re.search("No space left on device|Disk quota exceeded", str(error))) or is_disk_full(error.__cause__)
