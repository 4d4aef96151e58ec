"""What the supervisor is told by signal: to save and stop, to stop at once, or to pause."""

import contextlib
import os
import signal

from launcher.runs.folder import RunFolder
from launcher.runtime.rank_processes import RankProcesses

_END_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


class Signals:
    def __init__(self, run: RunFolder) -> None:
        self.processes: RankProcesses | None = None
        self._run = run
        self._received: set[int] = set()
        for number in (*_END_SIGNALS, signal.SIGUSR1):
            if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # respect nohup
                signal.signal(number, self._request_stop)
        signal.signal(signal.SIGTSTP, self._pause)

    @property
    def terminated(self) -> bool:
        return bool(self._received - {signal.SIGUSR1})

    @property
    def warned(self) -> bool:
        """Slurm sends this before the time limit and, at some sites, before a preemption."""
        return signal.SIGUSR1 in self._received

    @property
    def impatient(self) -> bool:
        return signal.SIGQUIT in self._received

    def ignore(self) -> None:
        """Children inherit this, so the SIGTERM of a requeue spares the scontrol that follows it."""
        for number in (*_END_SIGNALS, signal.SIGUSR1):
            signal.signal(number, signal.SIG_IGN)

    def _request_stop(self, number: int, _frame: object) -> None:
        self._received.add(number)
        with contextlib.suppress(OSError):
            self._run.stop_file.touch()  # a file, since NCCL and data loaders have their own uses for signals

    def _pause(self, _number: int, _frame: object) -> None:
        """Ctrl-Z does not reach the ranks, which have process groups of their own."""
        if processes := self.processes:
            processes.signal_groups(signal.SIGSTOP)
            os.kill(os.getpid(), signal.SIGSTOP)
            processes.signal_groups(signal.SIGCONT)
