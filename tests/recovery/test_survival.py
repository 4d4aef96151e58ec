"""Real training of one rank on a real Slurm, through faults that come from outside."""

import pytest

from support import wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.slow]


def test_the_time_limit_costs_no_step(victim, cluster):
    victim.start("time=2m")
    (victim.mishaps / "slow-progress").write_text("8")
    (first,) = victim.finish()
    assert (first["outcome"], first["fault"], first["steps_lost"]) == ("requeued", "time_limit", 0)
    assert victim.steps() == list(range(1, 37))
    assert cluster.status("a")["slurm_job_id"] == victim.job_id


def test_a_memory_kill_by_polling_halves_the_micro_batch(victim, cluster):
    victim.start("train.dropout=0", "mem=2G")
    (victim.mishaps / "leak").write_text(str(2**31))
    (first,) = victim.finish(tolerance=1e-4)
    assert (first["fault"], first["change"]) == ("host_memory", "halved the micro-batch")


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


def test_a_second_start_leaves_the_run_to_the_first_which_scancel_stops_for_good_until_resume(victim, cluster):
    victim.start()
    assert cluster.sbatch("runs/a/job.sbatch") == 1
    assert "already running on grafeno1" in victim.log()
    step = victim.steps()[-1]
    wait_until(lambda: victim.steps()[-1] > step)

    cluster.call("scancel", victim.job_id)
    assert victim.waiting.wait(200) == 1
    status = cluster.status("a")
    assert (status["state"], len(status["attempts"])) == ("cancelled", 1)
    assert "retorta resume a" in cluster("status", "a").stdout
    victim.hurry()
    cluster("resume", "a", "mem=3G", "--wait")
    assert [attempt["steps_lost"] for attempt in victim.check_weights()] == [0]
