"""Submitting to a real Slurm."""

import json
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from support import COUNTING_JOB, ON_CARBONO, ROOT, missing, wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.slow]
COUNT = (*ON_CARBONO, "job=count")
AWKWARD = "ação \"1\" 'b' $HOME `id` #2 100%j a:b"


@pytest.fixture(autouse=True)
def own_job(cluster):
    cluster.add_job()


def slurm_says(cluster, job_id, field):
    return cluster.call("squeue", "-h", "-t", "all", "-j", job_id, "-o", field).stdout.strip()


def fill_grafeno(cluster):
    """Keep later CPU jobs pending until the returned job is cancelled."""
    job_id = cluster.call("sbatch", "--parsable", "-c16", "-o/dev/null", "--wrap", "sleep 600").stdout.strip()
    wait_until(lambda: slurm_says(cluster, job_id, "%T") == "RUNNING")
    return job_id


def test_the_command_returns_with_name_job_id_and_log_and_the_job_gets_what_was_asked(cluster):
    cluster.environment |= {"SBATCH_TIMELIMIT": "1", "SBATCH_PARTITION": "urgente", "SLURM_MEM_PER_CPU": "5"}
    printed = cluster(*COUNT, "name=a", "time=2h").stdout
    status = cluster.wait("a")
    assert status["state"] == "completed"
    assert f"job id  {status['slurm_job_id']}" in printed
    assert "counted 2" in Path(printed.split("log     ")[1].splitlines()[0]).read_text()
    assert slurm_says(cluster, status["slurm_job_id"], "%j %P %l %m") == "a grafeno 2:00:00 4G"
    assert status["attempts"][0]["node"] == "grafeno1"


def test_awkward_names_and_paths_stay_text(cluster):
    runs_dir = f"runs_dir={AWKWARD}"
    status = json.loads(cluster(*COUNT, f"name={AWKWARD}", runs_dir, f"job.word={AWKWARD}", "--wait", "--json").stdout)
    assert (status["name"], status["metrics"]["word"]) == (AWKWARD, AWKWARD)
    assert slurm_says(cluster, status["slurm_job_id"], "%j") == AWKWARD
    assert "counted 2" in cluster("logs", AWKWARD, runs_dir).stdout


def test_edits_and_upgrades_do_not_reach_a_queued_job(cluster):
    installed = cluster.folder / "installed"
    for folder in ("launcher", "retorta_ml", "jobs", "conf", "slurm_templates"):
        shutil.copytree(ROOT / folder, installed / folder)
    cluster.environment["PYTHONPATH"] = str(installed)
    blocker = fill_grafeno(cluster)
    cluster(*COUNT, "name=own")
    cluster(*ON_CARBONO, "job=gpucheck")
    assert cluster.status("own")["state"] == "pending"

    cluster.write("jobs/count.py", COUNTING_JOB.replace("first", "second"))
    cluster.write("conf/job/count.yaml", "word: edited")
    for module in ("jobs/gpucheck.py", "launcher/runtime/worker.py", "launcher/runtime/supervisor.py"):
        (installed / module).write_text("raise SystemExit('upgraded')")
    cluster.call("scancel", blocker)
    assert cluster.wait("own")["metrics"] == {"word": "none", "edition": "first"}
    assert cluster.wait("gpucheck")["state"] == "completed"


def test_wait_exits_with_the_failure_and_slurm_shows_it_too(cluster):
    cluster.add_job(code="def run(job):\n    raise ValueError('no luck')\n")
    assert "ValueError: no luck" in cluster(*COUNT, "name=a", "--wait", expect=1).stdout
    job_id = cluster.status("a")["slurm_job_id"]
    wait_until(lambda: slurm_says(cluster, job_id, "%T") == "FAILED")


def test_an_unusable_gpu_ends_the_job_and_never_falls_back_to_the_cpu(cluster, models):
    words = "+cluster=carbono", "env=current", "job=finetune", f"job.model={models['gpt2']}", "name=a"
    if pytest.importorskip("torch").cuda.is_available():
        pytest.skip("this machine has a working GPU")
    assert "GPU cannot be used" in cluster(*words, "--wait", expect=1).stdout
    assert [event["ok"] for event in cluster.events("a", "gpu_check")] == [False]
    assert not cluster.events("a", "memory_tuning")


@pytest.mark.parametrize(
    ("word", "said"),
    [
        ("gpus=3", "gpus=2 or less"),
        ("time=8d", "time=7d or less"),
        ("cpus=17", "cpus=16 or less"),
        ("mem=64G", "mem=32000M or less"),
        ("partition=metan", "did you mean metano?"),
        ("runs_dir=a\\b", "backslash"),
        ("env=torch-cpu", "conda"),
        ("env=./absent", "does not activate"),
    ],
)
def test_a_wrong_request_is_never_queued(cluster, word, said):
    before = cluster.call("squeue", "-h", "-t", "all", "-o", "%i").stdout.split()
    assert said in cluster.refuses(*COUNT, word)
    assert set(cluster.call("squeue", "-h", "-t", "all", "-o", "%i").stdout.split()) <= set(before)


def test_slurms_own_refusal_is_one_sentence_and_leaves_no_run(cluster):
    cluster.write("conf/cluster/site.yaml", "partitions: {grafeno: {}}")
    assert "Slurm refused" in cluster.refuses("cluster=site", "job=count", "cluster.directives=[--reservation=none]")


def test_the_login_node_does_not_train_unless_told_to(cluster):
    assert "+cluster=carbono" in cluster.refuses("job=count")
    assert "srun" in cluster.refuses(*COUNT, "debug=true")
    cluster("job=count", "cluster=local", "device=cpu", "name=insisted")
    assert cluster.call("srun", *cluster.command, "job=count", "device=cpu", "name=inside").returncode == 0


def test_a_missing_module_or_package_is_caught_before_the_queue(cluster):
    venv.create(cluster.folder / "bare")
    assert "pip install pyyaml psutil" in cluster.refuses(*COUNT, "env=bare")
    assert "gone/1.0" in cluster.refuses(*COUNT, "env=bare", "env.modules=[gone/1.0]")


def test_a_failure_before_the_supervisor_is_explained(cluster):
    said = cluster(*COUNT, "env=./absent", "env.check=false", "--wait", expect=1).stdout
    assert "cause     The venv" in said


def test_a_venv_is_activated_after_the_clusters_modules(cluster):
    venv.create(cluster.folder / "meu venv")
    (site,) = cluster.folder.glob("meu venv/lib/*/site-packages")
    (site / "borrowed.pth").write_text("\n".join(path for path in sys.path if "site-packages" in path))
    cluster.add_job(
        code="import os, sys\ndef run(job):\n    job.report(prefix=sys.prefix, cuda=os.environ['CUDA_HOME'])\n"
    )
    metrics = json.loads(cluster(*COUNT, "env=meu venv", "--wait", "--json").stdout)["metrics"]
    assert (Path(metrics["prefix"]).name, Path(metrics["cuda"]).name) == ("meu venv", "cuda")


def test_basetorch_is_activated_by_a_real_conda(cluster):
    if not shutil.which("micromamba"):
        missing("micromamba is not installed: the sandbox needs it to make its conda")
    sandbox = Path(cluster.environment["SLURM_CONF"]).parent.parent
    subprocess.run([ROOT / "tools/slurm-sandbox", "up", sandbox, "--conda"], check=True)
    try:
        assert "lacks packages" in cluster.refuses(*COUNT, "env=basetorch")
        python = sandbox / "conda/envs/basetorch/bin/python"
        subprocess.run([python, "-m", "pip", "install", "-q", "pyyaml", "psutil", "nvidia-ml-py"], check=True)
        cluster.add_job(code="import sys\ndef run(job):\n    job.report(prefix=sys.prefix)\n")
        status = json.loads(cluster("+cluster=carbono", "job=count", "device=cpu", "--wait", "--json").stdout)
        assert status["metrics"]["prefix"].endswith("envs/basetorch")
    finally:
        shutil.rmtree(sandbox / "conda")


def test_cancel_while_pending(cluster):
    fill_grafeno(cluster)
    cluster(*COUNT, "name=a")
    assert "already pending" in cluster(*COUNT, "name=a").stdout
    cluster("cancel", "a")
    assert cluster.status("a")["state"] == "cancelled"


def test_a_script_submitted_by_hand_is_seen_and_cancelled_while_it_waits(cluster):
    cluster.add_job(code="def run(job):\n    1 / 0\n")
    cluster(*COUNT, "name=a", "--wait", expect=1)
    job_id = cluster.call("sbatch", "--parsable", "--begin=now+1hour", "runs/a/job.sbatch").stdout.strip()
    assert [cluster.status("a")[key] for key in ("state", "slurm_job_id")] == ["pending", job_id]
    cluster("cancel", "a")
    assert (cluster.status("a")["state"], slurm_says(cluster, job_id, "%T")) == ("cancelled", "CANCELLED")


def test_a_second_script_for_a_failed_run_brings_its_own_settings(cluster):
    cluster.add_job(
        code="def run(job):\n    assert job.config.train.micro_batch\n    job.report(limit=job.memory().limit)\n"
    )
    cluster.environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for words, flags in ((["mem=300M"], []), (["mem=300M", "train.micro_batch=1"], ["--mem=1G"])):
        cluster.write("run.sbatch", cluster("script", *COUNT, "name=a", *words).stdout)
        cluster.sbatch(*flags, "run.sbatch")
    assert (len(cluster.status("a")["attempts"]), cluster.status("a")["metrics"]) == (2, {"limit": 2**30})


def test_a_refit_near_the_memory_limit_is_skipped_and_the_job_completes(cluster, models):
    words = "job=finetune", f"job.model={models['gpt2']}", "train.max_steps=130", "refit.every_samples=1000"
    words += "refit.mode=always", "train.samples=0", "eval.examples=0"
    cluster(*ON_CARBONO, *words, "name=ample", "mem=1500M", "--wait")  # with more, it would keep what it frees
    _, at_the_mark = cluster.events("ample", "refit_done")
    # By hand, since the plan would not let a job be submitted this near to its limit.
    cluster.write("run.sbatch", cluster("script", *ON_CARBONO, *words, "name=tight").stdout)
    cluster.environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    cluster.sbatch(f"--mem={at_the_mark['memory']['used'] / 0.895 / 2**20:.0f}M", "run.sbatch")
    assert cluster.status("tight")["state"] == "completed"
    skipped = cluster.events("tight", "refit_skipped")[-1]
    assert (skipped["step"], "memory is short" in skipped["reason"]) == (125, True)


def test_a_cancelled_run_saves_and_its_script_continues_it(cluster):
    cluster(*COUNT, "name=a", "job.steps=400", "job.pause=0.1")
    wait_until(lambda: cluster.events("a", "step"))
    cluster("cancel", "a")
    assert cluster.wait("a")["state"] == "cancelled"
    cluster.hurry("a")
    assert cluster.sbatch("runs/a/job.sbatch") == 0
    assert cluster.status("a")["state"] == "completed"
    assert [event["step"] for event in cluster.events("a", "step")] == list(range(1, 401))


@pytest.mark.warm_workers
def test_a_script_made_without_slurm_trains_a_model_under_plain_sbatch(cluster, retorta, models):
    words = (
        "job=distill",
        "job.teacher=teacher",
        "job.student=student",
        "train.max_steps=4",
        f"name={AWKWARD}",
    )
    retorta.environment["HF_HUB_OFFLINE"] = "1"
    script = retorta("script", *ON_CARBONO, *words).stdout
    cluster.folder = cluster.folder / "elsewhere"
    cluster.write("run.sbatch", script)
    shutil.copytree(models["gpt2-teacher"], cluster.folder / "teacher")
    shutil.copytree(models["gpt2"], cluster.folder / "student")
    cluster.environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

    assert cluster.sbatch("run.sbatch") == 0
    assert cluster.status(AWKWARD)["state"] == "completed"
    run = cluster.folder / "runs" / AWKWARD
    assert all((run / name).exists() for name in ("model/model.safetensors", "code/launcher", "job.sbatch"))
    assert cluster.sbatch("run.sbatch") == 0
    assert len(cluster.status(AWKWARD)["attempts"]) == 1


def test_a_resume_that_slurm_refuses_leaves_the_run_as_it_was(cluster):
    cluster.add_job(code="def run(job):\n    1 / 0\n")
    cluster(*COUNT, "name=a", "--wait", expect=1)
    stored = [cluster.folder / "runs/a" / name for name in ("config.yaml", "job.sbatch")]
    before = [file.read_text() for file in stored]
    assert "Slurm refused" in cluster("resume", "a", "cluster.directives=[--licenses=absent]", expect=2).stderr
    assert [file.read_text() for file in stored] == before
