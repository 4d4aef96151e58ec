"""Calling functions in a child process, each under a time limit.

A thread would not do: torch holds the GIL while CUDA starts, a sick driver can crash its caller, and a
context stays on a GPU for as long as its process lives.
"""

import contextlib
import math
import multiprocessing
import signal
import subprocess
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, TypeVar, cast

from launcher.errors import first_line

T = TypeVar("T")

# With this process's import path, the child finds the same launcher and the same torch.
_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"
_EXIT_WAIT_S = 5


class ProbeError(Exception):
    """The call raised, crashed or hung. The message is a phrase that says which."""


class Probe:
    def __init__(self) -> None:
        self._pipe, far_end = multiprocessing.Pipe()
        with far_end:
            # It shares no stream with the job, or srun would wait for a child that is stuck in the driver.
            self._child = subprocess.Popen(
                [sys.executable, "-c", _START, str(far_end.fileno()), *sys.path],
                pass_fds=[far_end.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )

    @property
    def is_open(self) -> bool:
        """False after a hang or a crash."""
        return not self._pipe.closed

    def call(self, function: Callable[..., T], *arguments: Any, limit_s: float) -> T:
        try:
            self._pipe.send((function, arguments, limit_s))
            if not self._pipe.poll(limit_s):
                self.close()
                raise ProbeError(f"no answer in {limit_s:g} s")
            result, error = self._pipe.recv()
        except (EOFError, OSError):
            raise ProbeError(self._describe_crash()) from None
        if error:
            raise ProbeError(error)
        return cast(T, result)

    def close(self) -> None:
        """Waits, so that the child's contexts are gone when the job makes its own; but not for ever."""
        if self.is_open:
            self._pipe.close()
            self._child.kill()
            self._wait()

    def _describe_crash(self) -> str:
        code = self._wait()
        self.close()
        return f"a crash: {signal.strsignal(-code)}" if code and code < 0 else f"an exit with status {code}"

    def _wait(self) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):  # even SIGKILL waits for a call in the driver
            self._child.wait(_EXIT_WAIT_S)
        return self._child.returncode


def serve(descriptor: int) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)  # a job that is asked to stop must not blame its GPU
    with Connection(descriptor) as pipe, contextlib.suppress(EOFError):
        while True:
            function, arguments, limit_s = pipe.recv()
            signal.alarm(math.ceil(limit_s) + _EXIT_WAIT_S)  # ends a hung child whose parent was killed
            try:
                pipe.send((function(*arguments), None))
            except Exception as error:
                said = first_line(error)[:300].rstrip(". ")
                pipe.send((None, said or type(error).__name__))
            signal.alarm(0)
