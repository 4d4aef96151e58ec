"""A job that changes its own request on a real Slurm. These jobs need no torch, and start in a moment."""

import json
import os
import shutil
import subprocess

import pytest

from support import ON_CARBONO, ROOT, python_path, wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.slow]
OWN = (*ON_CARBONO, "job=count", "name=a")
STAND_INS = ROOT / "tests/node/stand_ins"
GREEDY = """
    import time
    def run(job):
        held = b"x" * job.settings.steps * 2**20
        time.sleep(4)
"""


def slurm_says(cluster, job_id, field):
    return cluster.call("squeue", "-h", "-t", "all", "-j", job_id, "-o", field).stdout.strip()


def story(cluster, *keys):
    return [tuple(attempt[key] for key in keys) for attempt in cluster.status("a")["attempts"]]


def test_memory_is_doubled_and_kept_for_later_starts(cluster):
    cluster.add_job(code=GREEDY)
    status = json.loads(cluster(*OWN, "mem=200M", "job.steps=250", "--wait", "--json").stdout)
    assert story(cluster, "slurm_job_id", "change") == [
        (status["slurm_job_id"], "raised mem to 400M"),
        (status["slurm_job_id"], None),
    ]
    assert "#SBATCH --mem=400M\n" in (cluster.folder / "runs/a/job.sbatch").read_text()
    assert "\nmem: 400M\n" in (cluster.folder / "runs/a/config.yaml").read_text()


def test_memory_stops_at_its_ceiling_and_slurm_shows_a_failure(cluster):
    cluster.add_job(code=GREEDY)
    assert (
        "more with mem="
        in cluster(*OWN, "mem=200M", "recovery.max_mem=300M", "job.steps=500", "--wait", expect=1).stdout
    )
    assert story(cluster, "outcome", "change") == [("requeued", "raised mem to 300M"), ("failed", None)]
    wait_until(lambda: slurm_says(cluster, cluster.status("a")["slurm_job_id"], "%T") == "FAILED")


def test_a_site_that_forbids_requeueing_gets_a_successor_which_keeps_the_dependents(cluster):
    cluster.add_job()
    waiting = cluster.start(*OWN, "job.steps=400", "job.pause=0.2", "--wait")
    wait_until(lambda: cluster.events("a", "step"))
    old = cluster.status("a")["slurm_job_id"]
    behind = f"--dependency=afterok:{old}", "--kill-on-invalid-dep=yes", "--wrap=cp runs/a/metrics.json seen"
    cluster.call("sbatch", *behind)
    cluster(*ON_CARBONO, "job=count", "name=children", "after=a", "-m", "seed=1,2")
    cluster.call("scontrol", "update", f"JobId={old}", "Requeue=0")
    cluster.call("scancel", "--batch", "--signal=USR1", old)
    wait_until(lambda: cluster.events("a", "checkpoint"))
    cluster.hurry("a")
    assert waiting.wait(200) == 0
    new = cluster.status("a")["slurm_job_id"]
    assert (story(cluster, "slurm_job_id", "successor"), new != old) == ([(old, new), (new, None)], True)
    assert [event["step"] for event in cluster.events("a", "step")] == list(range(1, 401))
    wait_until((cluster.folder / "seen").exists)
    assert [cluster.wait(f"children-{number}")["state"] for number in (0, 1)] == ["completed"] * 2


def test_a_site_that_forbids_changing_a_job_gets_a_successor_and_no_held_job(cluster):
    cluster.add_job(code=GREEDY)
    filtered = f"""\
        #!/bin/sh
        [ "$1" != update ] || {{ echo Access denied >&2; exit 1; }}
        exec {shutil.which("scontrol")} "$@"
    """
    cluster.write("bin/scontrol", filtered).chmod(0o755)
    cluster.environment["PATH"] = f"{cluster.folder}/bin:{os.environ['PATH']}"
    cluster(*OWN, "mem=200M", "job.steps=250", "--wait")
    (old,), (new,) = story(cluster, "slurm_job_id")
    assert (slurm_says(cluster, old, "%T"), slurm_says(cluster, new, "%m")) == ("CANCELLED", "400M")


def test_a_job_that_overstays_its_time_limit_is_requeued_all_the_same(cluster):
    cluster.add_job(
        code="""
        import time
        def run(job):
            if not job.recall("again"):
                job.remember("again", True)
                time.sleep(600)
        """
    )
    cluster(*OWN, "time=1m", "--wait")
    assert story(cluster, "outcome", "cause") == [("requeued", "The time limit was reached."), ("completed", None)]


def test_a_run_submitted_from_inside_another_job_gets_its_own_resources(cluster):
    cluster.add_job(
        code="""
        from os import getenv
        def run(job):
            job.report(cpus=getenv("SLURM_CPUS_PER_TASK"), gpus=getenv("CUDA_VISIBLE_DEVICES"), mem=job.memory().limit)
        """
    )
    outer = "srun", "--partition=etileno", "--gres=gpu:1", "-c3", "--mem-per-cpu=500M", "env", "SBATCH_GRES=gpu:2"
    assert cluster.call(*outer, *cluster.command, *OWN, "mem=700M").returncode == 0
    assert cluster.wait("a")["metrics"] == {"cpus": "1", "mem": 700 * 2**20, "gpus": None}


def test_two_jobs_on_a_node_have_their_own_ports_and_each_rank_its_cpus(cluster):
    cluster.add_job(
        code="""
        import json, os, time
        def run(job):
            names = "RANK", "LOCAL_RANK", "WORLD_SIZE", "SLURM_CPUS_PER_TASK", "SLURMD_NODENAME", "MASTER_PORT"
            (job.path / f"seen-{job.rank}").write_text(json.dumps([os.environ[name] for name in names]))
            while len(list(job.path.parent.glob("*/seen-*"))) < 8:
                time.sleep(0.1)
        """
    )
    for name in "ab":
        cluster(*OWN, f"name={name}", "partition=metano", "gpus=0", "nodes=2", "ranks=2", "cpus=3")
    ports = set()
    for name in "ab":
        assert cluster.wait(name)["state"] == "completed"
        seen = [json.loads(file.read_text()) for file in sorted(cluster.folder.glob(f"runs/{name}/seen-*"))]
        assert [rank[:5] for rank in seen] == [[str(n), str(n % 2), "4", "3", f"metano{n // 2 + 1}"] for n in range(4)]
        ports |= {rank[5] for rank in seen}
    assert len(ports) == 2


@pytest.fixture
def gpus(cluster):
    """Stand-ins for the driver and torch, with uncorrected ECC errors on the nodes that are named."""
    compiler = ["cc", "-shared", "-fPIC", "-o", cluster.folder / "libnvidia-ml.so.1", STAND_INS / "nvml.c"]
    subprocess.run(compiler, check=True)
    path = python_path(STAND_INS, ROOT)
    cluster.environment |= {"MISHAPS": str(cluster.folder), "PYTHONPATH": path, "LD_LIBRARY_PATH": str(cluster.folder)}
    cluster.add_job(
        code="import time\ndef run(job):\n    open(f'rank-{job.rank}', 'w').write(job.device)\n    time.sleep(3)\n"
    )
    uuids = [f"GPU-{digit * 8}-d72c-4106-c12f-20bd9faed9f6" for digit in "01"]

    def install(*broken, count=1):
        seen = [dict(uuid=uuid, name="NVIDIA A30", total=2**34, free=2**34, kernel=None) for uuid in uuids[:count]]
        torch = dict.fromkeys(["warning", "init", "on_import"]) | {"cuda": "12.8", "gpus": seen, "log": os.devnull}
        for node in ("metano1", "metano2", "etileno1"):
            cards = [
                f"-1 0 0 0 0 0 0 0 {3 * (node in broken)} {2**34} {2**34 - 2**29} {uuid} NVIDIA A30" for uuid in uuids
            ]
            driver = "\n".join(["0 535.104.05 12020", *cards])
            cluster.write(f"{node}.json", json.dumps({"STAND_IN_NVML": driver, "STAND_IN_TORCH": json.dumps(torch)}))

    return install


def test_a_bad_node_is_left_and_avoided_for_a_day(cluster, gpus):
    gpus("metano1")
    on_gpu = *OWN, "device=auto", "partition=metano", "--wait"
    cluster(*on_gpu)
    assert story(cluster, "node", "change") == [("metano1", "excluded metano1"), ("metano2", None)]
    assert "Avoiding metano1" in cluster(*on_gpu, "name=b").stderr
    assert [attempt["node"] for attempt in cluster.status("b")["attempts"]] == ["metano2"]

    gpus()
    (mark,) = cluster.folder.glob(".state/retorta/bad-nodes/*/metano1")
    os.utime(mark, (0, mark.stat().st_mtime - 86401))
    cluster(*on_gpu, "name=c")
    assert [attempt["node"] for attempt in cluster.status("c")["attempts"]] == ["metano1"]


def test_a_bad_node_with_no_other_ends_the_run_rather_than_leave_it_pending(cluster, gpus):
    gpus("metano2")
    printed = cluster(*OWN, "device=auto", "partition=metano", "nodes=2", "job.resumable=false", "--wait", expect=1)
    printed = printed.stdout
    assert not list(cluster.folder.glob("runs/a/rank-*"))  # nor did it begin on the sound node
    assert "On rank 1 (metano2)" in printed
    assert "No other node can take the job" in printed


def test_each_rank_has_its_own_gpu_and_their_use_is_recorded(cluster, gpus):
    gpus(count=2)
    cluster(*OWN, "device=auto", "partition=etileno", "gpus=2", "recovery.hang_after=10s", "--wait")
    assert [file.read_text() for file in sorted(cluster.folder.glob("runs/a/rank-*"))] == ["cuda:0", "cuda:1"]
    (ended,) = cluster.events("a", "attempt_ended")
    assert (len(cluster.events("a", "gpu_check")), ended["gpu_peak_bytes"], ended["gpu_busy"]) == (1, 2**29, 0.8)
