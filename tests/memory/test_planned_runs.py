"""The plan's choice in the run folder. A job of the user's own stands in for training, as it starts at once."""

import json
from pathlib import Path

import pytest
import yaml

JOB = """
    from launcher.api import Estimate, JobError

    def plan(preflight, places):
        return [
            Estimate(place.name, name, {"train.lora_rank": rank}, {"weights": size}, size, 2 * size, 0)
            for place in places
            for name, rank, size in (("full", 0, 2**30), ("LoRA", 8, 2**28))
        ]

    def run(job):
        job.report(rank=job.config.train.lora_rank)
        if job.settings.word == "fail" and not job.recall("failed"):
            job.remember("failed", True)
            raise JobError("It failed once.")
"""
HERE = ("job=count", "device=cpu", "--json")


def stored(status):
    return yaml.safe_load(Path(status["path"], "config.yaml").read_text())


def test_the_choice_is_stored_but_is_not_part_of_the_identity(retorta):
    retorta.add_job(code=JOB)
    first = json.loads(retorta(*HERE, "mem=1G").stdout)
    train = stored(first)["train"]
    assert (train["lora_rank"], train["quantize"], train["optimizer"]) == (8, "none", "adamw")
    again = retorta(*HERE, "mem=100M")
    assert "already completed" in again.stderr
    assert json.loads(again.stdout)["name"] == first["name"]
    assert json.loads(retorta(*HERE, "mem=2G", "seed=1").stdout)["metrics"]["rank"] == 0


def test_a_continued_run_keeps_its_method_though_a_better_one_would_fit(retorta):
    retorta.add_job(code=JOB)
    retorta(*HERE, "job.word=fail", "mem=1G", expect=1)
    assert "would fit with mem=1G" in retorta.refuses(*HERE, "job.word=fail", "mem=100M")
    status = json.loads(retorta(*HERE, "job.word=fail", "mem=2G").stdout)
    assert (len(status["attempts"]), status["metrics"]["rank"]) == (2, 8)


@pytest.mark.slurm
@pytest.mark.parametrize("is_planned_at_once", [True, False])
def test_a_script_starts_the_run_that_a_submission_would(cluster, is_planned_at_once):
    missing_at_first = """
    def check(preflight):
        import os
        from launcher.api import MissingInput
        if not os.path.exists("input"):
            raise MissingInput("The input is not here.")
    """
    cluster.add_job(code=JOB + missing_at_first)
    words = "+cluster=carbono", "env=current", "job=count", "device=cpu", "cpus=1", "mem=1G"
    if is_planned_at_once:
        cluster.write("input", "")
    script = cluster.write("s.sbatch", cluster("script", *words).stdout)
    assert ("lora_rank: 8" in script.read_text()) == is_planned_at_once
    cluster.write("input", "")
    cluster.environment["PATH"] = f"{cluster.command[0].rpartition('/')[0]}:{cluster.environment['PATH']}"
    name = json.loads(cluster(*words, "--dry-run", "--json").stdout)["name"]
    assert cluster.sbatch(script) == 0
    assert cluster.status(name)["metrics"] == {"rank": 8}
