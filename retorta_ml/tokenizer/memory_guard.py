"""Whether the refit may run in the memory that the job has left. Going over the limit is a kill, not an error."""

from launcher.api import Job, Memory, format_bytes
from retorta_ml.memory.readings import free_caches

_COLLECT_ABOVE, _SKIP_ABOVE, _ABORT_ABOVE = 0.70, 0.85, 0.92


def read_after_collecting(job: Job) -> Memory:
    if (memory := job.memory()).used <= _COLLECT_ABOVE * memory.limit:
        return memory
    free_caches()
    return job.memory()


def reason_to_skip(memory: Memory, need: int) -> str | None:
    in_use = f"{format_bytes(memory.used)} of {format_bytes(memory.limit)} ({memory.source}) is in use"
    if memory.used > _SKIP_ABOVE * memory.limit:
        return f"memory is short: {in_use}, which is over {_SKIP_ABOVE:.0%}"
    if memory.used + need > _ABORT_ABOVE * memory.limit:
        return f"memory is short: {in_use}, and the refit needs about {format_bytes(need)}"
    return None


def is_short(job: Job) -> bool:
    """Asked while the refit runs."""
    job.alive()
    memory = job.memory()
    return memory.used > _ABORT_ABOVE * memory.limit
