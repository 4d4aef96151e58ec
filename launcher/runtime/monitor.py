"""Running one attempt: start its ranks, watch them, and gather the evidence of how they ended."""

import contextlib
import math
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path

from launcher import files
from launcher.config.schema import Config
from launcher.config.units import parse_seconds
from launcher.node.budget import sum_counters
from launcher.runs.folder import Attempt, RunFolder
from launcher.runs.state import HEARTBEAT_S
from launcher.runtime.diagnosis import Evidence
from launcher.runtime.log import LogGuard, log
from launcher.runtime.rank_processes import RankProcesses, rendezvous
from launcher.runtime.ranks import read_reports, stack_file
from launcher.slurm import current_job

_TICK_S = 0.05
_CHECK_RUN_S = 0.25  # less than it takes to submit another run of the same name
_EVIDENCE_BYTES = 65536
_STACKS_WAIT_S = 5
_REQUEUE_TAKES_S = 5
_END_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


class RunDeleted(Exception):
    """Its folder may be another run's by now, so nothing more is written there."""


class Signals:
    """What the supervisor is told by signal: to save and stop, to stop at once, or to pause."""

    def __init__(self, run: RunFolder) -> None:
        self.processes: RankProcesses | None = None
        self._run = run
        self.is_owner = False  # until it is, the stop file is another supervisor's
        self.terminated = self.impatient = False
        self.warned = False  # by Slurm, before the time limit and, at some sites, before a preemption
        for number in (*_END_SIGNALS, signal.SIGUSR1):
            if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # respect nohup
                signal.signal(number, self._request_stop)
        signal.signal(signal.SIGTSTP, self._pause)

    def ignore(self) -> None:
        """Children inherit this, so the SIGTERM of a requeue spares the scontrol that follows it."""
        for number in (*_END_SIGNALS, signal.SIGUSR1):
            signal.signal(number, signal.SIG_IGN)

    def _request_stop(self, number: int, _frame: object) -> None:
        self.terminated |= number != signal.SIGUSR1
        self.warned |= number == signal.SIGUSR1
        self.impatient |= number == signal.SIGQUIT
        with contextlib.suppress(OSError):
            if self.is_owner:
                self._run.stop_file.touch()  # a file, since NCCL and data loaders have their own uses for signals

    def _pause(self, _number: int, _frame: object) -> None:
        """Ctrl-Z does not reach the ranks, which have process groups of their own."""
        if processes := self.processes:
            processes.signal_groups(signal.SIGSTOP)
            os.kill(os.getpid(), signal.SIGSTOP)
            processes.signal_groups(signal.SIGCONT)


def run_attempt(run: RunFolder, birth: str, config: Config, attempt: Attempt, signals: Signals) -> Evidence:
    job_id, log_start, kills_before = attempt.slurm_job_id, run.log_size(), _kernel_memory_kills()
    with rendezvous(config, attempt.node) as variables:
        signals.processes = processes = RankProcesses(run, config, variables, on_slurm=job_id is not None)
        guard = LogGuard(run.log_file, log_start)

        def check_run() -> None:
            if run.was_deleted(birth):
                raise RunDeleted
            guard.look()

        try:
            hung = _watch(run, config, attempt, processes, signals, check_run)
            exit_code = processes.exit_code()
        finally:
            processes.kill(job_is_ending=signals.terminated)
        check_run()
    reports = read_reports(run, attempt.number)
    all_completed = [report.end for report in reports] == ["completed"] * config.world_size
    return Evidence(
        exit_code=-signal.SIGKILL if exit_code is None else exit_code,
        on_slurm=job_id is not None,
        reports=reports,
        world_size=config.world_size,
        terminated=signals.terminated,
        warned=signals.warned,
        stop_requested=signals.terminated or signals.warned or run.stop_file.exists(),
        silent_for=config.recovery.hang_after if hung else None,
        kernel_killed_for_memory=job_id is None and _kernel_memory_kills() > kills_before,
        job=current_job.describe(job_id) if job_id and not all_completed else None,
        log=files.read_tail(run.log_file, _EVIDENCE_BYTES, log_start),
    )


def _watch(
    run: RunFolder,
    config: Config,
    attempt: Attempt,
    processes: RankProcesses,
    signals: Signals,
    check_run: Callable[[], None],
) -> bool:
    """Return when the ranks have ended or must be killed, and tell whether they hang."""
    hang_after_s = parse_seconds(config.recovery.hang_after, "recovery.hang_after")
    gap_s = min(hang_after_s / 10, HEARTBEAT_S)
    relayed: set[Path] = set()
    next_check = 0.0
    signs, silent_looks, next_look, deadline = None, 0, time.monotonic() + gap_s, None
    while processes.exit_code() is None and not signals.impatient and time.monotonic() < (deadline or math.inf):
        time.sleep(_TICK_S)
        if time.monotonic() >= next_check:
            check_run()
            next_check = time.monotonic() + _CHECK_RUN_S
        if signals.terminated and deadline is None:
            deadline = time.monotonic() + _seconds_to_save(attempt.slurm_job_id)
        if time.monotonic() < next_look:
            continue
        next_look = time.monotonic() + gap_s
        with contextlib.suppress(OSError):  # a file server that is away must not end the supervisor
            run.attempt_file(attempt).touch()
            _relay_gpu_checks(run, attempt.number, relayed)
            latest = [run.log_size(), *(report.signs_of_life for report in read_reports(run, attempt.number))]
            # Looks are counted, not seconds, so that a suspended job is not taken for a hung one.
            signs, silent_looks = latest, silent_looks + 1 if latest == signs else 0
        if silent_looks * gap_s >= hang_after_s:
            _log_stacks(run, config, attempt, processes)
            break
    with contextlib.suppress(OSError):
        _relay_gpu_checks(run, attempt.number, relayed)
    return silent_looks * gap_s >= hang_after_s


def _seconds_to_save(job_id: str | None) -> float:
    """All the time there is, unless the supervisor must act before Slurm's SIGKILL takes it too."""
    job = current_job.describe(job_id) if job_id else None
    if job is None or job.was_requeued or job.is_running:
        return math.inf
    kill_wait_s = current_job.kill_wait_seconds()
    return max(kill_wait_s - _REQUEUE_TAKES_S, kill_wait_s / 2)


def _log_stacks(run: RunFolder, config: Config, attempt: Attempt, processes: RankProcesses) -> None:
    paths = [stack_file(run, attempt.number, rank) for rank in range(config.world_size)]
    processes.signal_ranks(signal.SIGUSR2)
    for _ in range(2 * _STACKS_WAIT_S):
        time.sleep(0.5)
        if all(stacks := [files.read_tail(path, _EVIDENCE_BYTES).strip() for path in paths]):
            break
    for rank, stack in enumerate(stacks):
        log(
            "hang", f"rank {rank}:\n{stack}" if stack else f"rank {rank} gave no stack: it is stopped, or in the kernel"
        )


def _kernel_memory_kills() -> int:
    """Of the whole machine: without root, nothing tells whom the kernel chose."""
    return sum_counters("vmstat", "oom_kill")


def _relay_gpu_checks(run: RunFolder, attempt: int, relayed: set[Path]) -> None:
    """Record the checks that the workers of other nodes have left, as those do not write to events.jsonl."""
    for file in sorted(set(run.ranks_dir(attempt).glob("gpus-[1-9]*.json")) - relayed):
        run.append_event("gpu_check", attempt=attempt, **files.read_object(file).get("details", {}))
        relayed.add(file)
