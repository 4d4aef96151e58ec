"""Running one attempt: start its ranks, watch them, and gather the evidence of how they ended."""

import contextlib
import dataclasses
import math
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path

from launcher import files, shared_disk
from launcher.config.schema import Config
from launcher.config.units import parse_seconds
from launcher.node.budget import sum_counters
from launcher.runs.folder import Attempt, RunFolder
from launcher.runs.state import HEARTBEAT_S
from launcher.runtime.diagnosis import Evidence, diagnose
from launcher.runtime.log import LogGuard, log
from launcher.runtime.rank_processes import RankProcesses, rendezvous
from launcher.runtime.ranks import CHECK_ONLY, read_reports, report_file, stack_file
from launcher.slurm import current_job

_TICK_S = 0.05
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
    in_step = attempt.slurm_job_id is not None
    if not run.manifest().get("starts_own_ranks"):
        return _run_ranks(run, birth, config, attempt, signals, in_step=in_step)
    if config.nodes > 1 and config.wants_gpu:
        one_a_node = dataclasses.replace(config, ranks=1)
        evidence = _run_ranks(run, birth, one_a_node, attempt, signals, CHECK_ONLY, in_step=in_step)
        if diagnose(evidence).fault:
            return evidence
        for rank in range(config.nodes):
            report_file(run, attempt.number, rank).unlink()
        for check in run.ranks_dir(attempt.number).glob("gpus-*.json"):
            check.unlink()
    # Outside any step, or its own would wait for the CPUs that this one holds.
    return _run_ranks(run, birth, dataclasses.replace(config, nodes=1, ranks=1), attempt, signals, in_step=False)


def _run_ranks(
    run: RunFolder, birth: str, config: Config, attempt: Attempt, signals: Signals, *arguments: str, in_step: bool
) -> Evidence:
    job_id, log_start, kills_before = attempt.slurm_job_id, run.log_size(), _kernel_memory_kills()
    first_node = (config.nodes > 1 and current_job.first_node()) or attempt.node
    with rendezvous(config, attempt.node, first_node) as variables:
        signals.processes = processes = RankProcesses(run, config, variables, *arguments, on_slurm=in_step)
        guard = LogGuard(run.log_file, log_start)

        def check_run() -> None:
            if run.was_deleted(birth):
                raise RunDeleted
            guard.look()

        try:
            hung = _watch(run, config, attempt, processes, signals, check_run, may_append=first_node == attempt.node)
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
        stop_requested=signals.terminated or signals.warned or run.is_asked_to_stop(),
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
    *,
    may_append: bool,
) -> bool:
    """Return when the ranks have ended or must be killed, and tell whether they hang.

    Meanwhile only rank 0's node `may_append` to the events.
    """
    # Locally, less than it takes to submit another run of the same name. On Slurm, that first cancels this job.
    check_gap_s = shared_disk.pause_s(run.path, local=0.25, networked=5.0 if attempt.slurm_job_id else 0.5)
    hang_after_s = parse_seconds(config.recovery.hang_after, "recovery.hang_after")
    gap_s = min(hang_after_s / 10, HEARTBEAT_S)
    relayed: set[Path] = set()
    next_check = 0.0
    signs, silent_looks, next_look, deadline = None, 0, time.monotonic() + gap_s, None
    while processes.exit_code() is None and not signals.impatient and time.monotonic() < (deadline or math.inf):
        time.sleep(_TICK_S)
        if time.monotonic() >= next_check:
            check_run()
            next_check = time.monotonic() + check_gap_s
        if signals.terminated and deadline is None:
            deadline = time.monotonic() + _seconds_to_save(attempt.slurm_job_id)
        if time.monotonic() < next_look:
            continue
        next_look = time.monotonic() + gap_s
        with contextlib.suppress(OSError):  # a file server that is away must not end the supervisor
            run.attempt_file(attempt).touch()
            if may_append and len(relayed) < config.nodes - 1:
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
