"""A job works only for the run that submitted it, and every job belongs to a run."""

import contextlib
import json
import os
import shutil
import signal

import pytest

from support import ON_CARBONO, Retorta, slurm_sandbox, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.slurm]

SCRIPT = ("job=script", *ON_CARBONO)
TIMED_OUT = "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation"


@pytest.fixture(scope="module")
def sandbox():
    with slurm_sandbox("--set", "MaxArraySize=3") as variables:
        yield variables


@contextlib.contextmanager
def queue_closed(cluster):
    def set_all(state):
        for partition in set(cluster.call("sinfo", "-h", "-o", "%R").stdout.split()):
            assert cluster.call("scontrol", "update", f"PartitionName={partition}", f"State={state}").returncode == 0

    set_all("DOWN")
    try:
        yield
    finally:
        set_all("UP")


def with_sbatch(cluster, body):
    """`real` is the real one."""
    wrapper = cluster.write(".bin/sbatch", f'#!/bin/bash\nreal() {{ {shutil.which("sbatch")} "$@"; }}\n{body}\n')
    wrapper.chmod(0o755)
    return Retorta(cluster.folder, cluster.environment | {"PATH": f"{wrapper.parent}:{os.environ['PATH']}"})


def queued(cluster):
    return cluster.call("squeue", "--noheader", "--array", "--format=%i").stdout.split()


def reporting(value, pause=0):
    return "--", "sh", "-c", f"""sleep {pause}; echo '{{"v": {value}}}' > $RETORTA_RUN_DIR/metrics.json"""


@pytest.mark.parametrize("sweep", [(), ("-m", "seed=0,1")], ids=["run", "sweep"])
@pytest.mark.parametrize(
    ("body", "number"),
    [
        ('real "$@"; touch called; sleep 60', signal.SIGINT),
        ('real "$@"; touch called; sleep 3', signal.SIGKILL),
        ('touch called; sleep 3; real "$@"', signal.SIGKILL),
        ("touch called; sleep 60", signal.SIGINT),
    ],
    ids=["interrupted after", "killed after", "killed before", "interrupted before"],
)
def test_asking_again_after_an_interruption_leaves_one_job(cluster, body, number, sweep):
    words = *SCRIPT, "name=a", *sweep, "--", "true"
    with queue_closed(cluster):
        process = with_sbatch(cluster, body).start(*words)
        wait_until((cluster.folder / "called").exists)
        (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
        process.wait(60)
        if body.startswith("real"):
            shown = [json.loads(line) for line in cluster("status", "a", "--json").stdout.splitlines()]
            assert sorted(status["slurm_job_id"] for status in shown) == sorted(queued(cluster))
        cluster(*words)
        assert len(queued(cluster)) == (2 if sweep else 1)
        cluster("cancel", "a")
        assert not queued(cluster)


def test_a_job_whose_answer_was_lost_is_found(cluster):
    with queue_closed(cluster):
        with_sbatch(cluster, f'real "$@" >/dev/null; echo "{TIMED_OUT}" >&2; exit 1')(*SCRIPT, "name=a", "--", "true")
        assert queued(cluster) == [cluster.status("a")["slurm_job_id"]]


def test_a_request_that_timed_out_on_its_way_is_told_and_can_be_repeated(cluster):
    words = *SCRIPT, "name=a", "--", "true"
    with queue_closed(cluster):
        assert "repeat the command" in with_sbatch(cluster, f'echo "{TIMED_OUT}" >&2; exit 1')(*words, expect=2).stderr
        cluster(*words)
        assert len(queued(cluster)) == 1


@pytest.mark.parametrize("sweep", [(), ("-m", "seed=0")], ids=["run", "sweep"])
def test_a_deleted_runs_queued_job_does_nothing_for_the_next_of_its_name(cluster, sweep):
    name = "a-0" if sweep else "a"
    with queue_closed(cluster):
        cluster(*SCRIPT, "name=a", *sweep, *reporting(1))
        shutil.rmtree(cluster.folder / "runs")
        cluster(*SCRIPT, "name=a", *sweep, *reporting(2))
        own = cluster.status(name)["slurm_job_id"]
    status = cluster.wait(name)
    assert (status["metrics"], [attempt["slurm_job_id"] for attempt in status["attempts"]]) == ({"v": 2}, [own])


@pytest.mark.parametrize("where", [ON_CARBONO, ("cluster=local", "device=cpu")], ids=["slurm", "here"])
def test_a_deleted_runs_running_job_ends(cluster, where):
    first = cluster.start("job=script", *where, "name=a", *reporting(1, pause=4))
    wait_until(lambda: cluster.events("a", "command"))
    (cluster.folder / "runs/a").rename(cluster.folder / ".deleted")
    cluster("job=script", *where, "name=a", "--wait", *reporting(2))
    first.wait(60)
    wait_until(lambda: not queued(cluster))
    status = cluster.status("a")
    assert (status["metrics"], len(status["attempts"])) == ({"v": 2}, 1)


def test_a_sweep_over_the_sites_largest_array_is_split(cluster):
    with queue_closed(cluster):
        cluster(*SCRIPT, "name=s", "-m", "seed=range(7)", "--", "true")
        assert len({job.partition("_")[0] for job in queued(cluster)}) == 3
        assert len(queued(cluster)) == 7


def test_resume_straight_after_cancel_goes_on(cluster):
    line = 'trap "sleep 2; touch saved; exit" TERM; [ -e saved ] || { touch begun; sleep 300 & wait; }'
    cluster(*SCRIPT, "name=a", "--", "sh", "-c", line)
    wait_until((cluster.folder / "runs/a/work/begun").exists)
    cluster("cancel", "a")
    cluster("resume", "a", "--wait")
    assert cluster.status("a")["state"] == "completed"


def test_a_refused_refreeze_leaves_the_run_as_it_was(cluster):
    def files():
        return {path: path.read_bytes() for path in (cluster.folder / "runs/a").rglob("*") if path.is_file()}

    cluster.write("go.sh", "exit 1")
    with queue_closed(cluster):
        cluster(*SCRIPT, "name=a", "--", "sh", "go.sh")
        cluster("cancel", "a")
    before = files()
    cluster.write("go.sh", "exit 0")
    cluster.write("lib/new.py", "")
    refusing = with_sbatch(cluster, 'echo "sbatch: error: Invalid account" >&2; exit 1')
    assert "Invalid account" in refusing.refuses("resume", "a", "--refreeze", "mem=2G")
    assert files() == before


def test_a_queued_child_keeps_its_parent_whole_and_a_change_that_is_not_applied_is_named(cluster):
    save = "cd $RETORTA_RUN_DIR; mkdir model; echo w | tee model/w checkpoints/last.pt"
    cluster("job=script", "cluster=local", "device=cpu", "name=p", "--", "sh", "-c", save)
    with queue_closed(cluster):
        words = *SCRIPT, "name=c", "after=runs/p", "runs_dir=elsewhere"
        cluster(*words, "--", "true")
        assert "mem=2G was not applied" in cluster(*words, "mem=2G", "--", "true").stdout
        cluster("clean", "--yes")
        assert (cluster.folder / "runs/p/checkpoints/last.pt").exists()
        assert "the pending run c" in cluster.refuses("rm", "p", "--yes")
        assert "retorta cancel c" in cluster.refuses("rm", "elsewhere/c", "--yes")
        cluster("cancel", "elsewhere/c")
        cluster("rm", "p", "elsewhere/c", "--yes")
    assert not list(cluster.folder.glob("*/[!.]*/run.json"))
