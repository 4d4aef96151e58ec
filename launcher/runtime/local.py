"""Running on this machine, in the foreground."""

import os
import signal
import subprocess
import sys
from typing import TextIO

from launcher.runs.folder import RunFolder
from launcher.runs.follow import follow
from launcher.runtime import supervisor, worker
from launcher.runtime.frozen import frozen_command, frozen_environment


def run_frozen(run: RunFolder, out: TextIO) -> None:
    """Start the supervisor that Slurm would start, and show its log until it ends."""
    start = run.log_size()
    with run.log_file.open("ab") as log:
        process = subprocess.Popen(
            frozen_command("supervisor", run),
            cwd=run.code_dir,
            env=frozen_environment(os.environ),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
    interrupts = 0

    def pass_on(number: int, _frame: object) -> None:
        nonlocal interrupts
        interrupts += number == signal.SIGINT
        if interrupts > 1:
            process.send_signal(signal.SIGQUIT)
            return
        process.send_signal(number)
        if number == signal.SIGINT:
            print("\nSaving before the run stops. Ctrl-C again stops it at once.", file=sys.stderr)

    previous = {number: signal.signal(number, pass_on) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        follow(run, lambda: process.poll() is not None, start, out)
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def run_in_process(run: RunFolder) -> None:
    """For `debug=true`: no frozen copy and no child process, so breakpoints work and exceptions propagate."""
    with supervisor.attempt_in_process(run):
        worker.execute(run)
