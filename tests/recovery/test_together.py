"""Features that were built apart, used together on a Slurm without accounting, in paths with spaces and accents."""

import json
import shutil

import pytest

from support import ON_CARBONO, slurm_sandbox, write_sample_csv

pytestmark = [pytest.mark.slurm, pytest.mark.slow]


@pytest.fixture(scope="module")
def sandbox():
    with slurm_sandbox("--no-accounting", "--set", "KillWait=30", "--set", "MinJobAge=2") as variables:
        yield variables


def test_a_refit_with_lora_on_two_ranks_through_a_preemption(victim, cluster):
    victim.start("ranks=2", "train.lora_rank=4", "refit.mode=always", "refit.new_tokens=60", "refit.every_samples=32")
    cluster.call("srun", "--partition=urgente", "--nodelist=grafeno1", "-c16", "true")
    (first,) = victim.finish()
    assert (first["fault"], first["steps_lost"]) == ("preemption", 0)
    assert {event["attempt"] for event in cluster.events("a", "refit_done")} == {1, 2}


@pytest.mark.warm_workers
def test_a_sweep_of_grown_students_behind_a_quantized_teacher_ends_in_an_export(cluster, models):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    cluster.folder = cluster.folder / "área de João"
    write_sample_csv(cluster.folder / "meus dados/cardápio 1.csv")
    shutil.copytree(models["gpt2-teacher"], cluster.folder / "modelo grande")
    shutil.copytree(models["gpt2"], cluster.folder / "modelo miúdo")
    where = "runs_dir=execuções 2026"
    common = *ON_CARBONO, where, "data.train=meus dados/cardápio 1.csv", "train.max_steps=3", "train.samples=1"
    cluster(*common, "job=finetune", "name=o professor", "job.model=modelo grande", "refit.mode=never")
    students = "job.teacher=run:o professor", "job.teacher_quantize=8bit", "job.student=modelo miúdo", "name=alunos é"
    students += "job.tune_teacher=never", "job.alpha=0.5"
    cluster(*common, "job=distill", *students, "refit.mode=always", "-m", "train.lr=1e-5,3e-3", "--wait")

    assert "o professor" in cluster("status", where).stdout
    ranked = cluster("compare", "alunos é", where, "--by", "valid_loss").stdout
    assert ranked.index("alunos é-1") < ranked.index("alunos é-0")
    cluster("report", "alunos é", where, "--to", "relatório final.html")
    assert "alunos é-1" in (cluster.folder / "relatório final.html").read_text(encoding="utf-8")
    cluster("export", "alunos é-1", where, "--to", "saída boa", "cluster=local")
    exported = cluster.folder / "saída boa"
    rows = AutoModelForCausalLM.from_pretrained(exported).get_input_embeddings().num_embeddings
    assert rows >= len(AutoTokenizer.from_pretrained(exported)) > 400
    assert json.loads(cluster("show", "alunos é-1", where, "--json").stdout)["name"] == "alunos é-1"
