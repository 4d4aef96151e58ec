"""Training on several ranks as a user submits it, and the faults of a step, on a real Slurm."""

import pytest

from faulty import faulty_gpt2
from results import COMPARABLE, assert_same_training
from support import ON_CARBONO, events_of

pytestmark = [pytest.mark.slurm, pytest.mark.slow]

SHORT = ("train.max_steps=6", "train.samples=0", "eval.examples=0", "refit.mode=never", "train.save_steps=1")
GPT2 = ("job=finetune", "job.model={gpt2}")


@pytest.fixture
def submit(cluster, models, tmp_path):
    cluster.environment["HF_MODULES_CACHE"] = str(tmp_path / "modules")

    def submit_and_wait(*words, expect=0):
        words = (word.format_map(models) for word in words)
        cluster(*ON_CARBONO, *SHORT, *COMPARABLE, *words, "name=run", "--wait", expect=expect)
        return cluster.folder / "runs/run"

    return submit_and_wait


def test_two_nodes_distil_with_sharded_models(submit, train):
    words = "job=distill", "job.teacher={gpt2-teacher}", "job.student={gpt2}", "refit.mode=always"
    words += "job.tune_teacher=never", "job.alpha=0.5", "job.temperature=2"
    run = submit(*words, "nodes=2", "gpus=1", "train.parallel=fsdp")
    assert len({event["node"] for event in events_of(run, "gpu_check")}) == 2
    assert events_of(run, "teacher")[0]["sharded"]
    assert_same_training(run, train(*COMPARABLE, *words))


def test_one_of_two_ranks_runs_out_of_gpu_memory_and_redoes_its_share(submit, train, cluster, models, tmp_path):
    run = submit(*faulty_gpt2(models, tmp_path / "faulty", holds=90, rank=1), "gpus=2")
    assert [event["count"] for event in events_of(run, "ranks")] == [2]
    assert {event["rank"] for event in events_of(run, "out_of_memory")} == {1}
    assert len(cluster.status("run")["attempts"]) == 1
    assert_same_training(run, train(*COMPARABLE, *GPT2))


def test_sharded_ranks_that_run_out_of_gpu_memory_go_on_from_the_checkpoint(submit, train, cluster, models, tmp_path):
    words = faulty_gpt2(models, tmp_path / "faulty", holds=140, from_pass=3, rank=1)
    run = submit(*words, "gpus=2", "train.parallel=fsdp")
    attempts = cluster.status("run")["attempts"]
    assert "GPU ran out of memory" in attempts[0]["cause"]
    assert events_of(run, "resumed")[0]["step"] >= 2
    assert_same_training(run, train(*COMPARABLE, *GPT2))


def test_gradients_that_stay_not_finite_stop_the_run_with_that_cause(submit, cluster, models, tmp_path):
    words = faulty_gpt2(models, tmp_path / "faulty", spoiled_passes=(3, 999), rank=1)
    run = submit(*words, "gpus=2", "train.max_steps=40", expect=1)
    status = cluster.status("run")
    assert (status["state"], len(status["attempts"])) == ("failed", 1)
    assert "not finite in 20 steps in a row" in status["cause"]
    assert [event["step"] for event in events_of(run, "step_skipped")] == list(range(3, 23))
    assert not (run / "model").exists()
