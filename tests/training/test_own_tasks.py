"""What users build on the library: a loss of their own, and a task with a plain torch module."""

import ast
import functools
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy

from faulty import faulty_gpt2
from launcher.api import JobError, RequestError
from launcher.runtime import worker
from own import plain
from results import COMPARABLE, assert_same_bits, assert_same_training, weights_of
from retorta_ml import api
from retorta_ml.training.schedule import indices_of_step
from support import ROOT, events_of

FOCAL = ("job=focal", "job.model={gpt2}")
SGD = ("train.optimizer=sgd", "train.lr=0.1", "train.logging_steps=1")


def _find_own_jobs(_rank=None, patch=setattr):
    """A worker looks for a job beside its own frozen package, but these run from the checkout."""
    patch(worker, "JobCode", lambda name, _package: worker.find_job(name))


@pytest.fixture
def train(train, monkeypatch):
    _find_own_jobs(patch=monkeypatch.setattr)
    yield functools.partial(train, before=_find_own_jobs)
    worker.find_job("finetune").load()  # so that `jobs` is the built-in package again


def metrics_of(run):
    return json.loads((run / "metrics.json").read_text())


def test_every_public_name_loads_and_is_known_to_type_checkers():
    nodes = ast.walk(ast.parse((ROOT / "retorta_ml/api.py").read_text()))
    typed = {alias.asname for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names} - {None}
    assert typed == set(api.__all__) == {getattr(api, name).__name__ for name in api.__all__}


class TestFocalLoss:
    @pytest.fixture(autouse=True)
    def _example(self, tmp_path):
        shutil.copytree(ROOT / "examples/focal", tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("runs"))

    def test_it_is_the_loss_that_is_trained_and_at_gamma_0_it_is_cross_entropy(self, train):
        built_in = train("job=finetune", "job.model={gpt2}", *COMPARABLE)
        assert_same_training(train(*FOCAL, *COMPARABLE, "job.gamma=0"), built_in)
        focal, usual = (
            events_of(run, "step")[0]["loss"] for run in (train(*FOCAL, *COMPARABLE, "job.gamma=200"), built_in)
        )
        assert focal < 0.9 * usual

    def test_it_resumes_bit_for_bit(self, train):
        train(*FOCAL, stop_at=3)
        resumed = train(*FOCAL)
        assert events_of(resumed, "resumed")[0]["step"] == 3
        assert_same_bits(resumed, train(*FOCAL, "name=whole"))

    @pytest.mark.slow
    def test_ranks_and_a_lack_of_memory_change_nothing(self, train, models, tmp_path):
        alone = train(*FOCAL, *COMPARABLE, "name=alone")
        assert_same_training(train(*FOCAL, *COMPARABLE, "train.parallel=fsdp", ranks=2), alone)
        cramped = train("job=focal", *faulty_gpt2(models, tmp_path / "faulty", holds=100)[1:], *COMPARABLE)
        assert events_of(cramped, "out_of_memory")
        assert_same_training(cramped, alone)


class TestPlainModule:
    @pytest.fixture
    def run(self, train, tmp_path):
        (tmp_path / "jobs").mkdir()
        (tmp_path / "conf/job").mkdir(parents=True)
        shutil.copy(plain.__file__, tmp_path / "jobs")
        (tmp_path / "conf/job/plain.yaml").write_text("options: none\n")
        return lambda options, *words, **how: train("job=plain", f"job.options={options}", *words, **how)

    def test_it_learns_what_a_loop_written_by_hand_does(self, run):
        trained = run("none", *SGD, "train.schedule=constant", "train.warmup=0", "train.micro_batch=3")
        torch.manual_seed(0)
        module, data = plain.make_module(noisy=False), torch.utils.data.default_collate(plain.make_data(30, 0))
        optimizer = torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9)
        for step in range(1, 7):
            rows = indices_of_step(step, 30, 8, 0)
            cross_entropy(module(data["point"][rows]), data["label"][rows]).backward()
            torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        torch.testing.assert_close(load_file(trained / "model/model.safetensors"), dict(module.state_dict()))
        valid = torch.utils.data.default_collate(plain.make_data(70, 1))
        logits, metrics = module(valid["point"]).detach(), metrics_of(trained)
        assert metrics["valid_loss"] == pytest.approx(cross_entropy(logits, valid["label"]).item(), rel=1e-5)
        assert metrics["valid_accuracy"] == (logits.argmax(-1) == valid["label"]).sum().item() / 70

    @pytest.mark.parametrize("stops", [[3], [7, 2]], ids=["in the first training", "in each"])
    def test_generated_batches_dropout_and_running_statistics_resume_bit_for_bit(self, run, stops):
        options = "noisy+generating+twice+unjudged"
        for step in stops:
            run(options, stop_at=step)
        resumed, whole = run(options), run(options, "name=whole")
        assert_same_bits(resumed, whole)
        assert any("running_mean" in name for _, name in weights_of(whole))
        assert metrics_of(resumed) == metrics_of(whole)
        assert [event["step"] for event in events_of(resumed, "first_resumed")] == [stops[0], 8][: len(stops)]
        assert "first_parameters" in metrics_of(whole)

    @pytest.mark.slow
    def test_ranks_and_a_lack_of_memory_change_nothing(self, run):
        alone = run("generating", *SGD, "name=alone")
        assert_same_training(run("generating", *SGD, ranks=2), alone)
        cramped = run("generating+cramped", *SGD)
        assert events_of(cramped, "out_of_memory")[-1]["change"] == "micro-batches of up to 2 examples"
        assert_same_training(cramped, alone)

    def test_early_stopping_and_ranking_go_by_the_first_figure_in_its_direction(self, run):
        trained = run("none", "train.patience=3", "train.eval_steps=1", "train.lr=0.2", "train.max_steps=60")
        *seen, kept = (event["accuracy"] for event in events_of(trained, "eval") if event["split"] == "valid")
        assert kept == max(seen) > seen[0]
        assert len(seen) == seen.index(kept) + 4
        first = events_of(trained, "figure_described")[0]
        assert (first["name"], first["better"]) == ("valid_accuracy", "higher")

    @pytest.mark.parametrize(
        ("options", "advice"),
        [
            ("mean+noisy", "the loss is a mean"),
            ("averaged", "accuracy is a mean"),
            ("misnamed", "its `figures` are accuracy, loss"),
            ("twice+unnamed", "a name of its own"),
            ("stray", "would never be trained"),
            ("val", "did you mean valid"),
            ("loader", "give a list or a Dataset"),
            ("outside", "inside `with in_allocation"),
        ],
    )
    def test_a_mistake_that_would_spoil_the_result_is_named(self, run, options, advice):
        with pytest.raises(JobError, match=advice):
            run(options)

    def test_what_a_job_forgot_is_told(self, run, tmp_path):
        assert "no model saved" in events_of(run("unsaved"), "warning")[-1]["message"]
        with pytest.raises(RequestError, match="is for transformers"):
            run("none", "train.lora_rank=8")
        unchecked = run("none", f"data.train={tmp_path / 'jobs/plain.py'}")
        assert '"data.train"' in (unchecked / "run.json").read_text().partition('"watched"')[2]
        (tmp_path / "conf/job/plain.yaml").unlink()
        with pytest.raises(RequestError, match="write conf/job/plain"):
            run("none")
        (tmp_path / "conf/job/plain.yaml").touch()
        assert metrics_of(run("none"))
