"""A site with no accounting, a small disk, and preemptions that warn first and then cancel."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

import pytest

from support import ON_CARBONO, missing, slurm_sandbox, wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.slow]


@pytest.fixture(scope="module")
def small_disk(tmp_path_factory):
    folder = tmp_path_factory.mktemp("disk")
    is_mounted = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=40m", "tmpfs", folder]).returncode == 0
    yield folder if is_mounted else None
    if is_mounted:
        subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture(scope="module")
def sandbox(small_disk):
    """After the disk, since the nodes see only the mounts that are older than they."""
    settings = "KillWait=30", "MinJobAge=2", "SlurmctldParameters=preempt_send_user_signal", "SlurmdTimeout=300"
    with slurm_sandbox("--no-accounting", *(word for setting in settings for word in ("--set", setting))) as variables:
        yield variables


@contextlib.contextmanager
def grafeno_with(cluster, setting):
    assert cluster.call("scontrol", "update", "PartitionName=grafeno", setting).returncode == 0
    try:
        yield
    finally:
        cluster.call("scontrol", "update", "PartitionName=grafeno", "GraceTime=0", "PreemptMode=REQUEUE")


@pytest.mark.parametrize("setting", ["GraceTime=60", "PreemptMode=CANCEL"])
def test_a_preemption_with_a_warning_costs_no_step(victim, cluster, setting):
    with grafeno_with(cluster, setting):
        victim.start()
        cluster.call("srun", "--partition=urgente", "--nodelist=grafeno1", "-c16", "true")
        (first,) = victim.finish()
    assert (first["cause"], first["steps_lost"]) == ("The job was preempted.", 0)


def test_a_full_disk_keeps_the_last_checkpoint_and_resume_goes_on(victim, cluster, small_disk):
    if not small_disk:
        missing("a small disk cannot be mounted without root")
    (cluster.folder / "runs").symlink_to(small_disk)
    victim.start()
    with contextlib.suppress(OSError), (small_disk / "hog").open("wb", buffering=0) as hog:
        while True:
            hog.write(bytes(4096))
    victim.hurry()
    assert victim.waiting.wait(200) == 1
    status = cluster.status("a")
    assert ("disk or quota is full" in status["cause"], len(status["attempts"])) == (True, 1)
    (small_disk / "hog").unlink()
    cluster("resume", "a", "--wait")
    assert cluster.events("a", "resumed")[0]["step"] >= 4
    victim.check_weights()


def test_status_and_wait_stay_right_while_the_controller_is_away_and_after_it_forgets(cluster):
    cluster.add_job()
    controller = int((Path(cluster.environment["SLURM_CONF"]).parent.parent / "pid/slurmctld").read_text())
    waiting = cluster.start(*ON_CARBONO, "job=count", "name=a", "job.steps=9999", "job.pause=0.2", "--wait")
    wait_until(lambda: cluster.events("a", "step"))
    os.kill(controller, signal.SIGSTOP)
    try:
        assert cluster.status("a")["state"] == "running"
        assert waiting.poll() is None
    finally:
        os.kill(controller, signal.SIGCONT)
    job_id = cluster.status("a")["slurm_job_id"]
    cluster.call("scancel", job_id)
    assert waiting.wait(120) == 1
    wait_until(lambda: cluster.call("scontrol", "show", "job", job_id).returncode, seconds=200)
    assert cluster.status("a")["state"] == "cancelled"
