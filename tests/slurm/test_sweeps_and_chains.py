"""Sweeps, chains, `resume` and `job=script` on a real Slurm."""

import json
import shutil
import sys

import pytest

import tiny
from support import ON_CARBONO, missing, wait_until, write_jsonl

pytestmark = [pytest.mark.slurm, pytest.mark.slow]

SCRIPT = (*ON_CARBONO, "job=script", "mem=500M")
# It runs until the test lets it go, notes each signal that it hears, and ends with the status that the test gives.
GATED = """
    import os, pathlib, signal, sys, time

    gate, run = pathlib.Path(sys.argv[1]), pathlib.Path(os.environ["RETORTA_RUN_DIR"])

    def hear(number, frame):
        (run / "checkpoints" / signal.Signals(number).name).touch()
        if number == signal.SIGTERM:
            sys.exit(0)

    signal.signal(signal.SIGTERM, hear)
    signal.signal(signal.SIGUSR1, hear)
    (run / "checkpoints/started").touch()
    while not (gate.exists() and gate.read_text()):
        time.sleep(0.05)
    (run / "model").mkdir(exist_ok=True)
    (run / "model/weights").write_text("pesos")
    sys.exit(int(gate.read_text()))
"""


def gated(cluster, gate="gate"):
    cluster.write("gated.py", GATED)
    return "--", "python", "gated.py", cluster.folder / gate


def wait_for_file(cluster, name, file="started"):
    wait_until((cluster.folder / "runs" / name / "checkpoints" / file).exists)


def statuses(cluster, name):
    return [json.loads(line) for line in cluster("status", name, "--json").stdout.splitlines()]


def preempt(cluster, cpus=16):
    cluster.call("srun", "--partition=urgente", "--nodelist=grafeno1", f"-c{cpus}", "true")


def test_a_sweep_is_a_throttled_array_for_each_request(cluster):
    runs_dir = "runs_dir=minhas 100%a $x"
    words = (*SCRIPT, "name=é \"$y' %j", runs_dir, "throttle=1", "-m", "mem=400M,600M", "seed=0,1", "--json")
    sweep = json.loads(cluster(*words, *gated(cluster)).stdout)
    ids = [point["slurm_job_id"] for point in sweep["points"]]
    small, large = ids[0].removesuffix("_0"), ids[2].removesuffix("_0")
    assert ids == [f"{small}_0", f"{small}_1", f"{large}_0", f"{large}_1"]

    def queue():
        return sorted(cluster.call("squeue", "-hr", "-o%i %m %T %r").stdout.splitlines())

    wait_until(lambda: sum("RUNNING" in line for line in queue()) == 2)
    assert queue() == sorted(
        f"{job}_{task} {mem} {state}"
        for job, mem in ((small, "400M"), (large, "600M"))
        for task, state in enumerate(["RUNNING None", "PENDING JobArrayTaskLimit"])
    )
    assert [p["slurm_job_id"] for p in json.loads(cluster(*words, *gated(cluster)).stdout)["points"]] == ids
    cluster.write("gate", "0")
    ended = json.loads(cluster(*words, "--wait", *gated(cluster)).stdout)["points"]
    assert [(point["state"], point["slurm_job_id"]) for point in ended] == [("completed", job) for job in ids]
    assert "gated.py" in cluster("logs", ended[3]["name"], runs_dir).stdout
    if not shutil.which("shellcheck"):
        missing("shellcheck is not installed")
    checked = cluster.call("shellcheck", f"{sweep['path']}/array-1.sbatch")
    assert checked.returncode == 0, checked.stdout


def test_a_preempted_point_recovers_alone_and_resume_reruns_only_the_failed_one(cluster):
    cluster.write("gate-0", "3")
    cluster(*SCRIPT, "name=s", "job.resumable=true", "-m", "seed=0,1", *gated(cluster, "gate-{seed}"))
    wait_for_file(cluster, "s-1")
    assert cluster.wait("s-0")["state"] == "failed"
    preempt(cluster)
    wait_for_file(cluster, "s-1", "SIGTERM")
    cluster.write("gate-0", "0")
    cluster.write("gate-1", "0")
    first, second = json.loads(cluster("resume", "s", "mem=700M", "--json").stdout)["points"]
    assert cluster.call("squeue", "-h", "-tall", "-o%m", "-j", first["slurm_job_id"]).stdout.split() == ["700M"]
    cluster("resume", "s", "--wait")
    causes = [attempt["cause"] for attempt in cluster.status("s-1")["attempts"]]
    assert causes == ["The job was preempted.", None]
    assert cluster.status("s-1")["slurm_job_id"] == second["slurm_job_id"]


def test_a_sweep_waits_through_its_parents_requeues_and_runs_the_code_as_it_was(cluster):
    cluster(*SCRIPT, "name=parent", "job.resumable=true", *gated(cluster))
    cluster.write("child.sh", 'cat "$1/weights"')
    words = (*SCRIPT, "name=s", "job.model=run:parent", "-m", "seed=0,1")
    command = "--", "sh", "child.sh", "{job.model}"
    assert "waits in the queue for parent" in cluster(*words, *command).stdout
    cluster(*SCRIPT, "name=last", "after=s", "--", "true")
    cluster.write("child.sh", "exit 1")
    wait_for_file(cluster, "parent")
    preempt(cluster)
    wait_until(lambda: len(cluster.events("parent", "command")) == 2)
    cluster.call("scancel", "--batch", "--signal=USR1", cluster.status("parent")["slurm_job_id"])  # as at a time limit
    wait_until(lambda: len(cluster.events("parent", "command")) == 3)
    assert [(status["state"], status["attempts"]) for status in statuses(cluster, "s")] == [("pending", [])] * 2
    cluster.write("gate", "0")
    last = cluster.wait("last")
    assert last["state"] == "completed"
    assert last["attempts"][0]["started"] >= max(point["attempts"][0]["ended"] for point in statuses(cluster, "s"))
    assert "pesos" in cluster("logs", "s-1").stdout


def test_a_parents_failure_cancels_its_children_with_its_cause_and_all_can_be_resumed(cluster):
    cluster(*SCRIPT, "name=parent", *gated(cluster))
    cluster(*SCRIPT, "name=s", "after=parent", "-m", "seed=0,1", "--", "true")
    cluster.write("gate", "5")
    wait_until(lambda: all(status["state"] == "cancelled" for status in statuses(cluster, "s")))
    for status in statuses(cluster, "s"):
        assert "parent" in status["cause"]
        assert "status 5" in status["cause"]
    cluster.sbatch("runs/s-0/job.sbatch")
    assert "It needs parent" in cluster.status("s-0")["cause"]
    cluster.write("gate", "0")
    cluster("resume", "parent", "s", "--wait")
    assert [status["state"] for status in statuses(cluster, "s")] == ["completed"] * 2


def test_signals_reach_a_program_and_one_that_cannot_resume_is_not_restarted(cluster):
    job_id = json.loads(cluster(*SCRIPT, "name=a", "--json", *gated(cluster)).stdout)["slurm_job_id"]
    wait_for_file(cluster, "a")
    cluster.call("scancel", "--signal=USR1", job_id)
    wait_for_file(cluster, "a", "SIGUSR1")
    assert cluster.status("a")["state"] == "running"
    preempt(cluster)
    wait_for_file(cluster, "a", "SIGTERM")
    status = cluster.wait("a")
    assert (status["state"] in ("failed", "cancelled"), len(status["attempts"])) == (True, 1)
    assert "preempted" in status["cause"]


def test_a_program_runs_on_every_node_and_is_restarted_after_a_kill(cluster):
    line = (
        'echo "$SLURMD_NODENAME $WORLD_SIZE" > "rank-$RANK"; [ "$RANK" = 0 ] || [ -e killed ] || '
        "{ until [ -e rank-0 ]; do sleep 0.05; done; touch killed; kill -9 $$; }"
    )
    words = "name=a", "partition=metano", "nodes=2", "job.resumable=true", "--wait"
    cluster(*SCRIPT, *words, "--", "sh", "-c", line)
    assert [(cluster.folder / f"runs/a/work/rank-{rank}").read_text() for rank in (0, 1)] == [
        "metano1 2\n",
        "metano2 2\n",
    ]
    assert "SIGKILL" in cluster.status("a")["attempts"][0]["cause"]


def test_a_program_does_not_outlive_its_killed_worker(cluster):
    line = "exec 9>lock; flock -n 9 || exit 7; [ -e killed ] || { touch killed; kill -9 $PPID; sleep 100; }"
    cluster(*SCRIPT, "name=a", "job.resumable=true", "--wait", "--", "sh", "-c", line)
    assert len(cluster.status("a")["attempts"]) == 2


def test_the_python_api_submits_waits_and_cancels(cluster):
    notebook = f"""
        import pytest
        from launcher import api

        first, second = api.sweep(*{SCRIPT}, "seed=0,1", "throttle=1", command=["sleep", "300"])
        child = api.submit(*{SCRIPT}, f"after={{second.name}}", command=["true"])
        with pytest.raises(TimeoutError):
            first.wait(0.1)
        second.cancel()
        assert second.name in child.wait().cause
        assert first.status().is_live
    """
    result = cluster.call(sys.executable, cluster.write("notebook.py", notebook))
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_run_that_was_moved_resumes_where_it_is(cluster):
    cluster(*SCRIPT, "name=a", "--wait", "--", "test", "-e", cluster.folder / "mended", expect=1)
    (cluster.folder / "runs/a").rename(cluster.folder / "runs/b")
    cluster.write("mended", "")
    wait_until(lambda: not cluster.call("squeue", "-h").stdout)
    cluster("resume", "b", "--wait")


def test_a_sweep_that_slurm_refuses_leaves_nothing(cluster):
    assert "Slurm refused" in cluster.refuses(*SCRIPT, "cluster.directives=[--bogus]", "-m", "seed=0,1", "--", "true")


def test_commands_at_the_same_moment_submit_one_job(cluster):
    processes = [cluster.start(*SCRIPT, *gated(cluster)) for _ in range(3)]
    assert [process.wait(120) for process in processes] == [0] * 3
    assert (
        len(cluster.call("squeue", "-h", "-o%i", "-n", next(cluster.folder.glob("runs/s*")).name).stdout.split()) == 1
    )


@pytest.mark.warm_workers
def test_a_student_is_checked_by_its_teachers_base_and_learns_from_the_result(cluster, models):
    quick = (
        *ON_CARBONO,
        "train.max_steps=2",
        "train.samples=0",
        "eval.examples=0",
        "refit.mode=never",
        "data.max_length=128",
    )
    cluster(*SCRIPT, "name=first", *gated(cluster))
    cluster(*quick, "job=finetune", "name=teacher", "after=first", f"job.model={models['gpt2-teacher']}")
    student = (*quick, "job=distill", "name=student", "job.teacher=run:teacher", "job.tune_teacher=never")
    assert "two classifiers" in cluster.refuses(*student, f"job.student={models['bert']}")
    assert "has 4 layers" in cluster.refuses(*student, "job.student_layers=5")
    assert "names no job.model" in cluster.refuses(*quick, "job=finetune", "job.model=run:first")
    cluster(*student, f"job.student={models['gpt2']}")
    cluster.write("gate", "0")
    assert cluster.wait("student")["state"] == "completed"
    assert cluster.events("student", "teacher")[0]["name"] == str(cluster.folder / "runs/teacher/model")
    assert "already completed" in cluster(*student, f"job.student={models['gpt2']}").stdout


def test_an_unfinished_parent_is_taken_for_what_it_will_be(cluster, models):
    cluster(*SCRIPT, "name=first", *gated(cluster))
    data = write_jsonl(cluster.folder / "labels.jsonl", tiny.labelled_rows())
    other = write_jsonl(cluster.folder / "other.jsonl", [*tiny.labelled_rows(), {"text": "hola", "label": "es"}])
    common = (*ON_CARBONO, f"data.train={data}")
    cluster(*common, "job=finetune", "name=a", "after=first", f"job.model={models['bert']}", "train.lora_rank=4")
    cluster(*common, "job=distill", "name=b", "job.teacher=run:a", "job.student_layers=1")
    grandchild = (*common, "job=distill", "job.teacher=run:b")
    assert "has 1 layers" in cluster.refuses(*grandchild, "job.student_layers=2")
    assert "label 'es'" in cluster.refuses(*grandchild, "job.student_layers=1", f"data.train={other}")
    assert "adapter merged" in cluster.refuses(*common, "job=finetune", "job.model=run:a", "train.quantize=4bit")
    assert "fits" in cluster("plan", *grandchild, "job.student_layers=1").stdout
