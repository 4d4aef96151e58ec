"""Running frozen runs on this machine, one after another, each once its parents have completed."""

import contextlib
import dataclasses
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator, Sequence

from launcher.errors import JobError, RequestError
from launcher.runs.folder import Submission
from launcher.runs.polling import watch
from launcher.submission.queueing import Ready, describe_parents


def take_place(ready: Ready) -> Submission:
    """Record that this command will start the run, so that it shows as pending and no other does."""
    submission = ready.submission()
    submission.waiter = {"node": socket.gethostname(), "pid": os.getpid(), "started": time.time()}
    ready.run.save_submission(submission)
    return submission


def run_in_turn(runs: Sequence[tuple[Ready, Submission]]) -> None:
    """A point that fails or is cancelled leaves the others to run; Ctrl-C stops them all."""
    started = set()
    try:
        for number, (ready, place) in enumerate(runs, 1):
            if not _await_turn(ready, place):
                continue
            started.add(ready.run)
            if len(runs) > 1:
                print(f"--- {ready.run.name} ({number} of {len(runs)})", flush=True)
            with _noting_signals() as was_signalled:
                _run(ready, place)
                if was_signalled():
                    return
    finally:
        for ready, place in runs:
            if ready.run not in started and ready.run.submission() == place:
                ready.run.save_submission(dataclasses.replace(place, cancelled=True))


def _await_turn(ready: Ready, place: Submission) -> bool:
    """False if a parent stops, or if the run is cancelled meanwhile."""
    if ready.awaited and ready.run.submission() == place:
        print(f"Waiting for {describe_parents(ready)}.", flush=True)
        for statuses in watch(list(ready.awaited)):
            if ready.run.submission() != place:
                return False
            if any(status.state in ("failed", "cancelled") for status in statuses):
                ready.run.save_submission(dataclasses.replace(place, waiter=None))  # its status names the parent
                return False
    return ready.run.submission() == place


def _run(ready: Ready, place: Submission) -> None:
    from launcher.runtime import local  # with the worker and the GPU check, which a submission does not need

    if ready.config.debug:
        with contextlib.suppress(JobError, RequestError):  # the status tells of these; others are for pdb
            local.run_in_process(ready.run)
    else:
        local.run_frozen(ready.run, sys.stdout)
    if ready.run.submission() == place and len(ready.run.attempts()) == place.attempts_before:
        ready.run.save_submission(dataclasses.replace(place, waiter=None))  # it could not start, and its log says why


@contextlib.contextmanager
def _noting_signals() -> Iterator[Callable[[], bool]]:
    """Tell whether a signal came, though the back end's own handler took it."""
    reader, writer = socket.socketpair()
    with reader, writer:
        reader.setblocking(False)
        writer.setblocking(False)
        previous = signal.set_wakeup_fd(writer.fileno())

        def was_signalled() -> bool:
            with contextlib.suppress(BlockingIOError):
                return bool({signal.SIGINT, signal.SIGTERM} & set(reader.recv(4096)))
            return False

        try:
            yield was_signalled
        finally:
            signal.set_wakeup_fd(previous)
