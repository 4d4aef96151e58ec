"""The ways a command or a job ends early. Each message is a sentence with the cause and the fix."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator


class RequestError(Exception):
    """The request is wrong. Nothing is queued, and the exit status is 2."""


class MissingInput(RequestError):
    """A file or model cannot be found from this machine, though another machine might have it."""


class Damaged(RequestError):
    """A run or a sweep cannot be read, which is no reason to refuse the others."""


class JobError(Exception):
    """A job cannot go on, for a cause that needs no traceback."""


class Transient(JobError):
    """A job cannot go on, but another attempt may well do better."""


class Stopped(Exception):
    """Raised by a job that was asked to stop, once it has saved what it needs to resume."""


def suggest(wrong: str, choices: Iterable[str]) -> str:
    """The end of an error message: the nearest choice, or else all of them."""
    known = sorted(choices)
    if nearest := difflib.get_close_matches(wrong, known, n=1, cutoff=0.7):
        return f"did you mean {nearest[0]}?"
    return f"choose from {', '.join(known)}."


def is_out_of_gpu_memory(error: BaseException) -> bool:
    """torch's errors are known by their names and words, since the launcher does not import it."""
    text = str(error)
    # On a MIG instance, the allocator fails an assertion as it asks NVML who holds the memory that it lacks.
    is_migs = text.startswith("NVML_SUCCESS ==") and "CUDACachingAllocator" in text
    is_named = any(kind.__name__ == "OutOfMemoryError" for kind in type(error).__mro__)
    is_said = "CUDA error: out of memory" in text or "CUBLAS_STATUS_ALLOC_FAILED" in text
    return isinstance(error, RuntimeError) and (is_named or is_said or is_migs)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


@contextlib.contextmanager
def refusing_os_errors(action: str, fix: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RequestError(f"Cannot {action} ({error.strerror}): {fix}.") from None
