"""The supervisor's pure decisions."""

import typing

import pytest
from hypothesis import given, strategies as st

from launcher.runs.folder import Attempt, Fault
from launcher.runs.state import Ending
from launcher.runtime.diagnosis import Evidence, diagnose, diagnose_error
from launcher.runtime.ranks import Report
from launcher.runtime.recovery import Situation, decide
from launcher.slurm.current_job import CurrentJob

NOTICE = "slurmstepd: error: *** JOB 7 ON metano1 CANCELLED AT 2026-01-01T00:00:00{} ***"
TASK = "srun: error: metano1: task {}: {}\n"
STANDING, ENDING = CurrentJob(), CurrentJob(is_running=False)
STOPPED = [Report(0, "metano1", end="stopped")]
LOST_PEER = Report(0, "metano1", end="raised", fault="lost_contact", cause="Lost.")
MISTAKE = Report(1, "metano2", end="raised", fault="error", cause="Boom.")


@pytest.mark.parametrize(
    ("evidence", "fault", "said"),
    [
        (Evidence(0, True, STOPPED, stop_requested=True, warned=True, job=STANDING), "time_limit", "near"),
        (
            Evidence(0, True, STOPPED, stop_requested=True, warned=True, job=CurrentJob(is_preempted=True)),
            "preemption",
            "preempted",
        ),
        (Evidence(0, True, STOPPED, stop_requested=True, job=STANDING), "preemption", "signal"),
        (Evidence(0, True, STOPPED, job=ENDING, log=NOTICE.format("")), "cancel", "cancelled"),
        (Evidence(0, True, STOPPED, job=ENDING, log=NOTICE.format(" DUE to SIGNAL Terminated")), "cancel", "cancelled"),
        (Evidence(137, True, terminated=True, log=NOTICE.format(" DUE TO PREEMPTION")), "preemption", "preempted"),
        (Evidence(1, True, log="Detected 1 oom-kill event(s) in StepId=2.0"), "host_memory", "memory"),
        (Evidence(1, True, [MISTAKE], log="Detected 1 oom_kill event in StepId=2.0"), "host_memory", "memory"),
        (Evidence(-9, False, kernel_killed_for_memory=True), "host_memory", "memory"),
        (Evidence(139, True), "error", "SIGSEGV"),
        (
            Evidence(137, True, [LOST_PEER], 2, log="\nFatal Python error: Segmentation fault\n"),
            "error",
            "Segmentation",
        ),
        (Evidence(137, True, [LOST_PEER, MISTAKE], 2, warned=True), "error", "On rank 1 (metano2): Boom."),
        (Evidence(137, True, [LOST_PEER], 2), "killed", "SIGKILL"),
        (Evidence(1, True, [LOST_PEER], 2), "lost_contact", "Lost."),
        (Evidence(134, True, log="Watchdog caught collective operation timeout"), "lost_contact", "NCCL"),
        (Evidence(1, True, log="srun: error: Unable to confirm allocation for job 7"), "launch", "Slurm"),
        (Evidence(143, True, log=TASK.format(1, "Killed") + TASK.format(0, "Terminated")), "killed", "SIGKILL"),
        (Evidence(137, True, log=TASK.format(1, "Exited with exit code 3") + TASK.format(0, "Killed")), "error", "3"),
        (Evidence(137, True, log=TASK.format(1, "Aborted (core dumped)")), "error", "SIGABRT"),
        (Evidence(0, True, STOPPED, job=STANDING), "error", "no stop was requested"),
        (
            Evidence(0, True, stop_requested=True, job=CurrentJob(is_running=False, timed_out=True)),
            "time_limit",
            "reached",
        ),
        (Evidence(74, True), "error", "disk or quota"),
    ],
)
def test_an_attempts_end(evidence, fault, said):
    ending = diagnose(evidence)
    assert (ending.fault, said in ending.cause) == (fault, True)


def test_a_job_that_outlived_a_childs_memory_kill_has_completed():
    evidence = Evidence(1, True, [Report(0, "metano1", end="completed")], log="task 0: Out Of Memory")
    assert diagnose(evidence).fault is None


@pytest.mark.parametrize(
    ("error", "ranks", "fault"),
    [
        (RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer"), 2, "lost_contact"),
        (RuntimeError("Connection reset by peer"), 1, "error"),
        (ConnectionResetError("Connection reset by peer"), 2, "error"),
        (RuntimeError("CUDA error: uncorrectable ECC error encountered"), 1, "lost_contact"),
        (RuntimeError("CUDA error: device-side assert triggered"), 1, "error"),
        (MemoryError(), 1, "host_memory"),
    ],
)
def test_what_a_job_raised(error, ranks, fault):
    assert diagnose_error(error, ranks).fault == fault


faults = st.sampled_from([fault for fault in typing.get_args(Fault) if fault not in ("preemption", "slurm")])


@given(st.lists(st.tuples(faults, st.booleans(), st.booleans()), min_size=6, max_size=6), st.integers(1, 6))
def test_no_run_of_faults_without_progress_outlasts_its_retries(ends, retries):
    attempts = []
    for fault, has_remedies, must_leave in ends:
        attempts.append(Attempt(len(attempts) + 1, "metano1", "7", 1, 0.0, fault=fault))
        remedies = dict(can_shrink=True, more_mib=2048, has_other_nodes=True) if has_remedies else {}
        decision = decide(Ending(fault, "So."), Situation(attempts, retries, must_leave=must_leave, **remedies))
        attempts[-1].remedy = decision.remedy
        if decision.outcome in ("failed", "cancelled"):
            break
        assert fault not in ("error", "cancel")
        assert not (must_leave and decision.outcome == "retried")
    assert decision.outcome in ("failed", "cancelled")
    assert len(attempts) <= retries
