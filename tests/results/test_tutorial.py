"""The tutorial's own commands, on a real Slurm, with tiny models on the CPU."""

import json
import re
import shlex
import sys

import pytest

from support import ON_CARBONO, ROOT, events_of, wait_until

PAGE = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
pytestmark = [pytest.mark.slurm, pytest.mark.slow, pytest.mark.warm_workers]


def blocks(language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL))


def at_small_size(line, model):
    """One student at a time, so that it is known which of them an urgent job evicts."""
    program, *words = shlex.split(line)
    assert program == "retorta"
    words = [re.sub(r"[\w/]+/SmolLM2-\d+M-Instruct", str(model), word) for word in words]
    if "-m" in words:
        words += ["train.max_steps=80", "throttle=1"]
    return [*words, *ON_CARBONO[1:]] if ON_CARBONO[0] in words else words


def preempt_a_student(cluster):
    """A slow disk keeps it from finishing meanwhile, however quick this machine is."""

    def training():
        return next((run for run in cluster.folder.glob("runs/students?*") if events_of(run, "step")), None)

    run = wait_until(training, 600)
    slow_disk = cluster.write("slow-progress", "2")
    assert cluster.call("srun", "--partition=urgente", "--nodelist=grafeno1", "-c16", "true").returncode == 0
    slow_disk.unlink()
    return run.name


def test_the_tutorial(cluster, models):
    printed = {}
    cluster.environment["MISHAPS"] = str(cluster.folder)
    for line in blocks("sh").replace("\\\n", "").splitlines():
        words = at_small_size(line, models["llama"])
        if words[0] == "resume":
            preempted = preempt_a_student(cluster)
        printed[words[0]] = cluster(*words).stdout

    assert printed["status"].count("It waits for teacher.") == 4
    rows = [json.loads(line) for line in cluster("compare", "students", "--json").stdout.splitlines()]
    assert [row["rank"] for row in rows] == [1, 2, 3, 4]
    assert {tuple(row["settings"].items()) for row in rows} == {
        (("job.alpha", alpha), ("train.lr", lr)) for alpha in (0.5, 0.9) for lr in (1e-4, 3e-4)
    }
    for name in (row["name"] for row in rows):
        causes = [attempt["cause"] for attempt in cluster.status(name)["attempts"]]
        assert causes == ["The job was preempted."] * (name == preempted) + [None]
    assert cluster.events(preempted, "resumed")[0]["step"] > 0

    report = (cluster.folder / "students.html").read_text(encoding="utf-8")
    assert "The job was preempted." in report
    assert report.count("<dt>Teacher</dt>") == 4 * 3

    best = rows[0]["name"]
    assert rows[0]["figures"]["valid_rouge_l"] == max(row["figures"]["valid_rouge_l"] for row in rows)
    assert printed["compare"].splitlines()[1].split()[:2] == ["1", best]
    assert cluster.status(f"export-{best}")["slurm_job_id"]
    weights = "model.safetensors"
    assert (cluster.folder / "best" / weights).read_bytes() == (
        cluster.folder / "runs" / best / "model" / weights
    ).read_bytes()
    assert "'role': 'assistant'" in cluster.call(sys.executable, "-c", blocks("python")).stdout

    assert re.search(r"would do +time=\w+ mem=\w+ cpus=1", printed["show"])
    assert list(cluster.folder.glob("runs/*/checkpoints/*")) == []


def test_an_export_waits_in_the_queue_for_its_run_and_takes_its_environment(cluster, models):
    cluster(
        *ON_CARBONO,
        "job=finetune",
        "name=a",
        f"job.model={models['t5']}",
        "train.lora_rank=2",
        "train.max_steps=2",
        "refit.mode=never",
    )
    queued = json.loads(cluster("export", "a", ON_CARBONO[0], "--json").stdout)
    assert (queued["state"], queued["cause"]) == ("pending", "It waits for a.")
    assert cluster.wait("export-a")["metrics"]["logit_difference"] < 1e-4
    assert "--gres" not in (cluster.folder / "runs/export-a/job.sbatch").read_text()
    assert (cluster.folder / "exports/a/model.safetensors").exists()
