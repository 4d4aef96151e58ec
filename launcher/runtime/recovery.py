"""What to do about an attempt's end. See docs/recovery.md."""

import dataclasses
from collections.abc import Sequence

from launcher.config.units import format_mib
from launcher.runs.folder import Attempt, Outcome, Remedy
from launcher.runs.state import Ending

MEMORY_DOUBLINGS = 2  # what `recovery.max_mem=auto` allows
_SHRINKS_BEFORE_MORE_MEMORY = 2
_IDLE_TIME_LIMITS = 2  # the first may have gone on filling caches

_ADVICE = {
    "host_memory": "Ask for more with mem=, or lower train.micro_batch.",
    "gpu_memory": "Lower train.micro_batch or data.max_length, or choose a larger GPU.",
    "killed": "That is most often for lack of memory.",
    "time_limit": "Ask for more with time=.",
}


@dataclasses.dataclass(frozen=True)
class Situation:
    attempts: Sequence[Attempt]
    """Those since the run was last started by hand, ending with the one at issue."""
    retries: int = 5
    resumable: bool = True
    on_slurm: bool = True
    slurm_has_it: bool = False
    """Slurm has requeued the job itself, or is ending it for a reason that only the queue will tell."""
    must_leave: bool = False
    """The allocation is about to end."""
    can_shrink: bool = False
    more_mib: int | None = None
    """The next size of `mem`, if there is one below the ceiling."""
    has_other_nodes: bool = False


@dataclasses.dataclass(frozen=True)
class Decision:
    outcome: Outcome
    cause: str | None = None
    remedy: Remedy | None = None
    change: str | None = None


def decide(ending: Ending, situation: Situation) -> Decision:
    fault, cause = ending.fault, ending.cause
    if fault is None:
        return Decision("completed")
    if situation.slurm_has_it or fault == "slurm":
        return Decision("interrupted", cause)
    if fault == "cancel":
        return Decision("cancelled", cause)
    if fault == "error":
        return Decision("failed", cause)
    if not situation.resumable and fault != "node":  # a program behind a failed GPU check has not begun
        return _give_up(ending, "It is not restarted without job.resumable=true.")
    if bound := _bound_reached(situation):
        return _give_up(ending, bound)

    again: Outcome = "requeued" if situation.must_leave else "retried"
    if fault in ("host_memory", "gpu_memory"):
        more_mib = situation.more_mib if fault == "host_memory" else None
        has_shrunk_enough = count(situation.attempts, "shrink") >= _SHRINKS_BEFORE_MORE_MEMORY
        if situation.can_shrink and not (more_mib and has_shrunk_enough):
            return Decision(again, cause, "shrink", "halved the micro-batch")
        if more_mib:
            return Decision("requeued", cause, "more_memory", f"raised mem to {format_mib(more_mib)}")
        return _give_up(ending)
    if fault == "node":
        if situation.has_other_nodes:
            return Decision("requeued", cause, "avoid_node", f"excluded {', '.join(ending.nodes)}")
        return _give_up(ending, "No other node can take the job." if situation.on_slurm else None)
    return Decision("requeued" if fault in ("time_limit", "preemption", "launch") else again, cause)


def count(attempts: Sequence[Attempt], remedy: Remedy) -> int:
    return sum(attempt.remedy == remedy for attempt in attempts)


def without_progress(attempts: Sequence[Attempt]) -> list[Attempt]:
    """The latest attempts that saved nothing new. A preemption is no failing of the run's."""
    last_gain = max((index for index, attempt in enumerate(attempts) if attempt.advanced), default=-1)
    return [attempt for attempt in attempts[last_gain + 1 :] if attempt.fault != "preemption"]


def _bound_reached(situation: Situation) -> str | None:
    idle = without_progress(situation.attempts)
    # Only of a job that counts steps: another may have saved without saying so.
    time_limits = sum(attempt.fault == "time_limit" and attempt.last_step is not None for attempt in idle)
    if len(idle) >= situation.retries or time_limits >= _IDLE_TIME_LIMITS:
        return f"{len(idle)} attempt{'s in a row' if len(idle) > 1 else ''} saved no progress."
    return None


def _give_up(ending: Ending, why: str | None = None) -> Decision:
    return Decision("failed", " ".join(filter(None, [ending.cause, why, _ADVICE.get(ending.fault or "")])))
