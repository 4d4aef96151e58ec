"""Real training on a real Slurm, through faults that come from outside."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from support import ROOT, wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.slow]
TWO_NODES = ("nodes=2", "partition=metano", "gpus=0")


def test_the_time_limit_costs_no_step(victim, cluster):
    victim.start("time=2m")
    (victim.mishaps / "slow-progress").write_text("8")
    (first,) = victim.finish()
    assert (first["outcome"], first["fault"], first["steps_lost"]) == ("requeued", "time_limit", 0)
    assert victim.steps() == list(range(1, 25))
    assert cluster.status("a")["slurm_job_id"] == victim.job_id


def test_a_preemption_by_sigterm_alone_leaves_time_for_a_slow_save_on_two_ranks(victim, cluster):
    victim.start("ranks=2")
    (victim.mishaps / "slow-step").write_text("6")
    cluster.call("srun", "--partition=urgente", "--nodelist=grafeno1", "-c16", "true")
    (first,) = victim.finish()
    assert (first["cause"], first["steps_lost"]) == ("The job was preempted.", 0)
    assert victim.steps() == list(range(1, 25))


@pytest.mark.parametrize("node", ["metano1", "metano2"])
def test_a_crash_of_either_node(victim, cluster, node):
    victim.start(*TWO_NODES)
    sandbox = Path(cluster.environment["SLURM_CONF"]).parent.parent
    os.kill(int((sandbox / "pid" / node).read_text()), signal.SIGKILL)
    try:
        # Slurm finds out by itself, and `--wait` lives through the moment in which sacct says NODE_FAIL.
        wait_until(lambda: cluster.call("squeue", "-h", "-j", victim.job_id, "-o%T").stdout.strip() != "RUNNING", 200)
    finally:
        subprocess.run([ROOT / "tools/slurm-sandbox", "up", sandbox], check=True)
    first, *_ = victim.finish()
    assert first["steps_lost"] < 4
    assert {event["node"] for event in cluster.events("a", "gpu_check")} == {"metano1", "metano2"}


def test_a_killed_rank_restarts_within_the_allocation_and_status_tells_the_story(victim, cluster):
    victim.start(*TWO_NODES)
    victim.kill_rank(1)
    (first,) = victim.finish()
    assert (first["outcome"], first["fault"]) == ("retried", "killed")
    assert first["steps_lost"] == first["last_step"] - cluster.events("a", "resumed")[0]["step"]
    story = cluster("status", "a").stdout
    assert "attempt 1 on metano1" in story
    assert "A rank was killed (SIGKILL)." in story


def test_a_memory_kill_by_polling_halves_the_micro_batch(victim, cluster):
    victim.start("train.dropout=0", "mem=2G")
    (victim.mishaps / "leak").write_text(str(2**31))
    (first,) = victim.finish(tolerance=1e-4)
    assert (first["fault"], first["change"]) == ("host_memory", "halved the micro-batch")


def test_a_hang_is_noticed_with_the_stack_of_the_rank_that_waits(victim):
    victim.start("ranks=2", "recovery.hang_after=15s")
    victim.ranks()[1].suspend()
    (first,) = victim.finish()
    assert first["fault"] == "hang"
    stacks = victim.log().partition("rank 0:\n")[2]
    assert "retorta_ml/training/loop.py" in stacks
    assert "rank 1 gave no stack" in stacks


def test_a_kill_while_saving_and_a_damaged_checkpoint_fall_back_to_the_one_before(victim, cluster):
    victim.start()
    (victim.mishaps / "slow-progress").write_text("0.6")
    wait_until(lambda: len(cluster.events("a", "checkpoint")) >= 2)
    (victim.mishaps / "slow-step").write_text("600")
    wait_until((victim.mishaps / "met-slow-step").exists)
    before, newest = sorted(victim.path.glob("checkpoints/step-*"))
    with max(newest.iterdir(), key=lambda file: file.stat().st_size).open("r+b") as file:
        file.seek(20_000)
        file.write(b"damage")
    victim.kill_rank(0)
    (first,) = victim.finish()
    assert [event["step"] for event in cluster.events("a", "resumed")] == [int(before.name[5:])]
    assert first["steps_lost"] == 8
    assert not list(victim.path.glob("checkpoints/.*"))


def test_scancel_stops_it_for_good_and_resume_goes_on(victim, cluster):
    victim.start()
    cluster.call("scancel", victim.job_id)
    assert victim.waiting.wait(200) == 1
    status = cluster.status("a")
    assert (status["state"], len(status["attempts"])) == ("cancelled", 1)
    assert "retorta resume a" in cluster("status", "a").stdout
    victim.hurry()
    cluster("resume", "a", "mem=3G", "--wait")
    assert [attempt["steps_lost"] for attempt in victim.check_weights()] == [0]


def test_a_second_start_leaves_the_run_to_the_first(victim, cluster):
    victim.start()
    assert cluster.sbatch("runs/a/job.sbatch") == 1
    assert "already running on grafeno1" in victim.log()
    victim.hurry()
    assert victim.waiting.wait(300) == 0
    assert victim.check_weights() == []
