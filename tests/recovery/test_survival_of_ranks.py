"""Real training of two ranks on a real Slurm. Starting ranks is most of the cost, so a run meets several faults."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from support import ROOT, wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.slow]


def test_a_preemption_by_sigterm_alone_leaves_time_for_a_slow_save_and_a_hang_is_noticed(victim, cluster):
    victim.start("ranks=2", "recovery.hang_after=20s")
    (victim.mishaps / "slow-step").write_text("6")
    cluster.call("srun", "--partition=urgente", "--nodelist=grafeno1", "-c16", "true")
    (victim.mishaps / "slow-step").unlink()
    preempted = victim.recover()
    assert (preempted["cause"], preempted["steps_lost"]) == ("The job was preempted.", 0)
    steps = victim.steps()
    assert steps == list(range(1, len(steps) + 1))

    victim.ranks()[1].suspend()
    _, hung = victim.finish()
    assert hung["fault"] == "hang"
    stacks = victim.log().partition("rank 0:\n")[2]
    assert "retorta_ml/training/loop.py" in stacks
    assert "rank 1 gave no stack" in stacks


def crash(node, victim, cluster):
    sandbox = Path(cluster.environment["SLURM_CONF"]).parent.parent
    os.kill(int((sandbox / "pid" / node).read_text()), signal.SIGKILL)
    try:
        # Slurm finds out by itself, and `--wait` lives through the moment in which sacct says NODE_FAIL.
        wait_until(lambda: cluster.call("squeue", "-h", "-j", victim.job_id, "-o%T").stdout.strip() != "RUNNING", 200)
    finally:
        subprocess.run([ROOT / "tools/slurm-sandbox", "up", sandbox], check=True)


def test_a_killed_rank_restarts_within_the_allocation_and_either_node_may_crash(victim, cluster):
    victim.start("nodes=2", "partition=metano", "gpus=0")
    victim.kill_rank(1)
    killed = victim.recover()
    assert (killed["outcome"], killed["fault"]) == ("retried", "killed")
    assert killed["steps_lost"] == killed["last_step"] - cluster.events("a", "resumed")[0]["step"]
    story = cluster("status", "a").stdout
    assert "attempt 1 on metano1" in story
    assert "A rank was killed (SIGKILL)." in story

    crash("metano1", victim, cluster)
    assert victim.recover()["steps_lost"] <= 4  # the steps between two checkpoints
    crash("metano2", victim, cluster)
    assert victim.finish()[victim.attempt - 1]["steps_lost"] <= 4
    assert {event["node"] for event in cluster.events("a", "gpu_check")} == {"metano1", "metano2"}
