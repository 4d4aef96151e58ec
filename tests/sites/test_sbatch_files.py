"""A user's own sbatch script, run unchanged on a real Slurm."""

import json
import subprocess
import sys

import psutil
import pytest

from support import wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.slow]

HERE = "+cluster=carbono", "env=current", "job=script", "job.sbatch=job.slurm"
SAVES_WHEN_TOLD = """
    import pathlib, signal, sys, time

    saved = pathlib.Path("saved.txt")
    if saved.exists():
        sys.exit(print("resumed"))
    signal.signal(getattr(signal, sys.argv[1]), lambda *_: (time.sleep(1), saved.touch(), sys.exit(0)))
    print("training", flush=True)
    time.sleep(600)
"""


def write_script(cluster, directives, *lines):
    return cluster.write("job.slurm", "\n".join(["#!/bin/bash", f"#SBATCH -t 5 --mem=1G {directives}", *lines, ""]))


def log_of(cluster, name):
    return (cluster.folder / "runs" / name / "logs/run.log").read_text()


def test_the_body_runs_once_and_sees_what_it_sees_under_sbatch(cluster):
    names = "SLURM_JOB_NAME SLURM_NNODES SLURM_NTASKS SLURM_CPUS_PER_TASK SLURM_STEP_ID RANK MASTER_ADDR CUDA_HOME MINE"
    script = write_script(
        cluster,
        "-p metano -N 2 --ntasks-per-node=2 -c 3 -J treino -o own.out",
        "cd $SLURM_SUBMIT_DIR",
        f"for name in {names}; do echo $name=${{!name}}; done >>seen.txt",
        "module load cuda",
        "srun bash -c 'echo $SLURM_PROCID $SLURMD_NODENAME ${CUDA_HOME##*/} $(<word.sh)' | sort >>seen.txt",
    )
    cluster.write("word.sh", "frozen")
    cluster.environment["MINE"] = "olá 'a' $b"
    assert cluster.sbatch(script) == 0
    plain = (cluster.folder / "seen.txt").read_text()
    (cluster.folder / "seen.txt").unlink()
    script.write_bytes(script.read_bytes().replace(b"\n", b"\r\n"))

    result = cluster(*HERE, "env.modules=[cuda]", "--json")
    name = json.loads(result.stdout)["name"]
    cluster.write("word.sh", "edited")
    assert name.startswith("treino-")
    assert "Ignored in job.slurm: --output" in result.stderr
    assert cluster.wait(name)["state"] == "completed"
    assert (cluster.folder / "runs" / name / "work/seen.txt").read_text() == plain
    assert "3 metano2 cuda frozen" in plain
    assert not (cluster.folder / "seen.txt").exists()


def test_its_own_torchrun_starts_the_ranks(cluster):
    cluster.write("sum.py", "import os; print('rank', os.environ['RANK'] + '/' + os.environ['WORLD_SIZE'])")
    torchrun = f"{sys.executable} -m torch.distributed.run --master-addr=127.0.0.1 --master-port=0 --nproc-per-node=2"
    write_script(cluster, "-c 2 --mem=4G", f"srun {torchrun} sum.py")
    cluster(*HERE, "name=a", "--wait")
    assert [log_of(cluster, "a").count(f"{rank}/2") for rank in (0, 1)] == [1, 1]


def test_an_array_is_a_sweep_whose_points_fail_alone(cluster):
    line = "echo $SLURM_ARRAY_TASK_ID of $SLURM_ARRAY_TASK_COUNT to $SLURM_ARRAY_TASK_MAX >task.txt"
    write_script(cluster, "--array=2-6:2%2", line, "srun test $SLURM_ARRAY_TASK_ID != 4")
    shown = cluster(*HERE, "partition=grafeno,metano", "name=s", "--wait", expect=1).stdout
    assert "3 point(s) as array" in shown
    assert "2 at a time" in shown
    written = [(cluster.folder / f"runs/s-{point}/work/task.txt").read_text() for point in range(3)]
    assert written == [f"{task} of 3 to 6\n" for task in (2, 4, 6)]
    assert [cluster.status(f"s-{point}")["state"] for point in range(3)] == ["completed", "failed", "completed"]


@pytest.mark.parametrize(
    ("directives", "lines"),
    [
        ("--requeue", ["srun python train.py SIGTERM"]),
        ("--signal=SIGUSR1@90", ["srun python train.py SIGUSR1"]),
        ("--signal=B:USR1@90", ["trap 'kill -USR2 $!; wait' USR1", "python train.py SIGUSR2 &", "wait"]),
    ],
)
def test_it_is_warned_in_its_own_way_saves_and_goes_on(cluster, directives, lines):
    cluster.write("train.py", SAVES_WHEN_TOLD)
    write_script(cluster, directives, *lines)
    job_id = json.loads(cluster(*HERE, "name=a", "--json").stdout)["slurm_job_id"]
    wait_until(lambda: cluster.events("a", "command") and "training" in log_of(cluster, "a"))
    cluster.call("scancel", "--batch", "--signal=USR1", job_id)  # as Slurm does before the time limit
    status = cluster.wait("a")
    assert [attempt["outcome"] for attempt in status["attempts"]] == ["requeued", "completed"]
    assert "resumed" in log_of(cluster, "a")


@pytest.mark.parametrize("is_killed", [False, True], ids=["in time", "killed before it could record that"])
def test_a_preemption_is_survived_and_named(cluster, is_killed):
    cluster.write("train.py", SAVES_WHEN_TOLD)
    write_script(cluster, "-p grafeno --requeue", "srun python train.py SIGTERM")
    cluster(*HERE, "name=a")
    wait_until(lambda: cluster.events("a", "command") and "training" in log_of(cluster, "a"))
    with subprocess.Popen(["srun", "-p", "urgente", "-w", "grafeno1", "-c16", "true"], env=cluster.environment):
        if is_killed:
            wait_until(lambda: "DUE TO PREEMPTION" in log_of(cluster, "a"))
            (cluster.folder / "runs/a/work/saved.txt").touch()
            for process in psutil.process_iter(["cmdline"]):
                if "launcher.runtime.supervisor" in (words := process.info["cmdline"]) and str(cluster.folder) in str(
                    words
                ):
                    process.kill()
    assert [attempt["cause"] for attempt in cluster.wait("a")["attempts"]] == ["The job was preempted.", None]


@pytest.mark.parametrize("nodes", [1, 2])
def test_the_gpus_are_checked_before_the_body_begins(cluster, nodes):
    write_script(cluster, f"-p metano -N {nodes} --gres=gpu:1 --mem=4G", "touch begun")
    cluster(*HERE, "name=a", "--wait", expect=1)
    assert "GPU cannot be used" in cluster.status("a")["cause"]
    assert not (cluster.folder / "runs/a/work/begun").exists()


def test_what_can_be_known_is_told_before_the_queue(cluster):
    write_script(cluster, "-c 64", "true")
    assert "cpus=64 is more than" in cluster.refuses(*HERE)
    write_script(cluster, "", "if true; then")
    assert "job.slurm, line 4: syntax error" in cluster.refuses(*HERE)
    write_script(cluster, "-c 1", "")
    assert "has no command to run" in cluster.refuses(*HERE)
    write_script(cluster, "", "cd ~/project")
    assert "is not frozen" in cluster(*HERE, "--dry-run").stdout
    assert "job.sbatch=job.slurm" in cluster(*HERE[:3], "device=cpu", "--dry-run", "--", "bash", "job.slurm").stdout
    write_script(cluster, "", "srun true")
    assert "write job.sbatch=job.slurm" in cluster.refuses(*HERE[:3], "--", "bash", "job.slurm")
    assert "check the path" in cluster.refuses(*HERE[:3], "job.sbatch=other.sh")


def test_it_runs_on_a_laptop_too(retorta):
    write_script(retorta, "-p metano --gres=gpu:2 --chdir=inner", "cat word.txt")
    retorta.write("inner/word.txt", "from inside\n")
    assert "from inside" in retorta("job=script", "job.sbatch=job.slurm").stdout
