"""Recovery on a laptop, with real processes and jobs that need no torch."""

import os
import signal

import psutil
import pytest

from support import wait_until

pytestmark = pytest.mark.slow

OWN = ("job=count", "device=cpu", "name=a")
DIE = "import os; os.kill(os.getpid(), 9)"


def attempts(retorta, key):
    return [attempt[key] for attempt in retorta.status("a")["attempts"]]


def test_attempts_without_progress_end_the_run_and_a_new_start_has_them_again(retorta):
    retorta.add_job(code=f"def run(job):\n    job.event('checkpoint', step=1)\n    {DIE}\n")
    for _ in range(2):
        assert "2 attempts in a row saved no progress" in retorta(*OWN, "recovery.retries=2", expect=1).stdout
    assert attempts(retorta, "outcome") == ["retried", "retried", "failed", "retried", "failed"]


def test_a_run_restarts_as_often_as_it_advances(retorta):
    retorta.add_job(
        code=f"""
        def run(job):
            job.remember("step", step := (job.recall("step") or 0) + 1)
            job.event("checkpoint", step=step)
            if step < 4:
                {DIE}
        """
    )
    retorta(*OWN, "recovery.retries=1")
    assert attempts(retorta, "outcome") == ["retried"] * 3 + ["completed"]


def test_a_job_that_cannot_resume_is_not_restarted(retorta):
    retorta.add_job(code=f"def run(job):\n    {DIE}\n")
    assert "job.resumable=true" in retorta(*OWN, "job.resumable=false", expect=1).stdout
    assert attempts(retorta, "outcome") == ["failed"]


def test_a_job_shrinks_for_as_long_as_it_offers_to(retorta):
    retorta.add_job(
        code="""
        class OutOfMemoryError(RuntimeError): ...
        def run(job):
            if job.shrinks < 2:
                job.offer_to_shrink()
            raise OutOfMemoryError
        """
    )
    assert "choose a larger GPU" in retorta(*OWN, expect=1).stdout
    assert attempts(retorta, "remedy") == ["shrink", "shrink", None]


def test_one_ranks_error_is_the_cause_and_ends_the_others_and_their_children(retorta):
    retorta.add_job(
        code="""
        import subprocess, time
        def run(job):
            if job.rank == 0:
                job.remember("child", subprocess.Popen(["sleep", "600"]).pid)
                time.sleep(600)
            while not job.recall("child"):
                time.sleep(0.05)
            raise ValueError(job.recall("child"))
        """
    )
    retorta(*OWN, "ranks=2", expect=1)
    (cause,) = attempts(retorta, "cause")
    assert cause.startswith("On rank 1")
    child = int(cause.split("ValueError: ")[1].split()[0])
    wait_until(lambda: not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE)


def test_a_hang_logs_each_ranks_stack(retorta):
    retorta.add_job(code="import time\ndef run(job):\n    while not job.stop_requested:\n        time.sleep(0.2)\n")
    printed = retorta(*OWN, "ranks=2", "recovery.hang_after=3s", "recovery.retries=1", expect=1).stdout
    assert printed.count('count.py", line 4 in run') == 2
    assert attempts(retorta, "fault") == ["hang"]


@pytest.mark.parametrize(
    "work",
    [
        "job.progress(1, 2); [(time.sleep(0.1), job.alive()) for _ in range(80)]",
        "job.progress(1, 2); [(time.sleep(0.1), open('saved', 'ab').write(bytes(9000))) for _ in range(80)]",
        "job.progress(1, 2); subprocess.run('seq 80 | xargs -I_ sh -c \"sleep .1; seq 2000\" >got', shell=True)",
        "end = time.time() + 8; any(time.time() > end for _ in iter(int, 1))",
    ],
    ids=["evaluation", "save", "download", "preparing"],
)
def test_long_work_on_one_rank_is_no_hang(retorta, work):
    retorta.add_job(code=f"import subprocess, time\ndef run(job):\n    if job.rank:\n        {work}\n")
    retorta(*OWN, "ranks=2", "recovery.hang_after=4s", "recovery.retries=1")
    assert attempts(retorta, "outcome") == ["completed"]


def test_a_rank_that_may_spin_is_a_hang_before_its_first_step_too(retorta):
    retorta.add_job(code="def run(job):\n    job.may_spin()\n    while True: pass\n")
    retorta(*OWN, "recovery.hang_after=3s", "recovery.retries=1", expect=1)
    assert attempts(retorta, "fault") == ["hang"]


def test_a_rank_that_spins_between_steps_is_a_hang(retorta):
    retorta.add_job(code="def run(job):\n    job.progress(1, 2)\n    while True: ...\n")
    retorta(*OWN, "recovery.hang_after=3s", "recovery.retries=1", expect=1)
    assert attempts(retorta, "fault") == ["hang"]


def test_ctrl_z_pauses_the_ranks_too(retorta):
    retorta.add_job()
    process = retorta.start(*OWN, "job.steps=400", "job.pause=0.1")
    wait_until(lambda: retorta.events("a", "step"))
    supervisor, worker = psutil.Process(process.pid).children(recursive=True)
    supervisor.send_signal(signal.SIGTSTP)
    wait_until(lambda: worker.status() == supervisor.status() == psutil.STATUS_STOPPED)
    retorta.hurry("a")
    os.killpg(process.pid, signal.SIGCONT)
    assert process.wait(60) == 0


@pytest.mark.parametrize("leave", ["sys.exit(0)", "os._exit(0)"])
def test_a_job_that_exits_with_0_when_asked_to_stop_has_not_completed(retorta, leave):
    body = f"job.event('step', step=1)\n    while not job.stop_requested: time.sleep(0.05)\n    {leave}"
    retorta.add_job(code=f"import os, sys, time\ndef run(job):\n    {body}\n")
    process = retorta.start(*OWN)
    wait_until(lambda: retorta.events("a", "step"))
    retorta("cancel", "a")
    assert (process.wait(60), attempts(retorta, "outcome")) == (1, ["cancelled"])
