"""job.lm_eval, against the harness run by itself."""

import itertools
import json
import shutil
import sys
from pathlib import Path

import pytest
import yaml

import tiny
from cluster.hub_server import serve_hub
from launcher.config.compose import compose
from launcher.errors import MissingInput, RequestError
from launcher.requests.request import make_request
from launcher.results.significance import paired_test
from launcher.runs.folder import RunFolder
from launcher.runtime import supervisor, worker
from retorta_ml.evaluation.harness.loading import load_suite
from retorta_ml.stages import lm_eval as stage
from support import events_of, write_jsonl

pytestmark = pytest.mark.slow

CHOICE = dict(
    output_type="multiple_choice",
    test_split="test",
    doc_to_choice="choices",
    doc_to_target="gold",
    metric_list=[{"metric": "acc"}, {"metric": "acc_norm"}],
)


def local(file):
    return dict(dataset_path="json", dataset_kwargs={"data_files": {"test": file}})


def questions(count):
    rows = tiny.sample_rows()
    choices = [row["response"][:12] for row in rows]
    return [dict(text=row["prompt"][:30], choices=choices[i : i + 3], gold=i % 3) for i, row in enumerate(rows[:count])]


@pytest.fixture(autouse=True)
def tasks(tmp_path, monkeypatch):
    """A group of two tasks, which share a template and a function, and a third by itself."""
    import datasets

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))
    (folder := Path("tarefas")).mkdir()
    write_jsonl(Path("a.jsonl"), questions(12))
    write_jsonl(Path("b.jsonl"), questions(20)[12:])
    (folder / "utils.py").write_text("def ask(doc): return doc['text'] + '?'")
    (folder / "_comum").write_text(yaml.dump(CHOICE) + "doc_to_text: !function utils.ask")
    aggregate = [dict(metric="acc", weight_by_size=True)]
    scored = dict(output_type="loglikelihood_rolling", test_split="test", doc_to_text="", doc_to_target="text")
    for name, config in {
        "um": dict(task="um", include="_comum", num_fewshot=1, **local("a.jsonl")),
        "dois": dict(task="dois", include="_comum", **local("b.jsonl")),
        "prova": dict(group="prova", task=["um", "dois"], aggregate_metric_list=aggregate),
        "texto": dict(task="texto", metric_list=[{"metric": "bits_per_byte"}], **scored, **local("a.jsonl")),
    }.items():
        (folder / f"{name}.yaml").write_text(yaml.dump(config))


@pytest.fixture
def unfetched(monkeypatch):
    """Local data needs no fetching, whose process takes seconds to start."""
    monkeypatch.setattr(stage, "fetch_suite", lambda *_, **__: None)


def request(models, tasks, kind="gpt2", *, may_download=False):
    words = ["job=evaluate", f"job.model={models[kind]}", f"job.lm_eval={tasks}", "device=cpu"]
    return make_request(compose(words).config, may_download=may_download)


def results(run):
    return json.loads((run / "lm_eval.json").read_text())["results"]


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, figures in expected.items():
        assert found[name].get("acc,none") == figures.get("acc,none")
        assert found[name].get("bits_per_byte,none", 0) == pytest.approx(figures.get("bits_per_byte,none", 0))


@pytest.mark.usefixtures("unfetched")
def test_figures_are_the_harnesss_own_and_survive_a_stop_and_the_loss_of_their_files(train, models, monkeypatch):
    import lm_eval
    from lm_eval.tasks import TaskManager

    expected = lm_eval.simple_evaluate(
        "hf",
        {"pretrained": str(models["gpt2"])},
        ["prova", "texto"],
        device="cpu",
        task_manager=TaskManager(include_path="tarefas", include_defaults=False),
    )["results"]
    ran, run_task = [], stage.run_task

    def run_and_ask_to_stop(wrapped, name, *arguments, **options):
        result = run_task(wrapped, name, *arguments, **options)
        ran.append(name)
        if name == "um":
            run.stop_file.touch()
            for path in ("a.jsonl", "b.jsonl", "tarefas"):
                shutil.move(run.path.parents[1] / path, run.path.parents[1] / f"gone-{path}")
        return result

    run = RunFolder(Path("runs/a").absolute())
    monkeypatch.setattr(stage, "run_task", run_and_ask_to_stop)
    monkeypatch.setattr(stage, "_STOP_CHECK_GAP_S", 0)
    train("job=evaluate", "job.model={gpt2}", "job.lm_eval=tarefas", "eval.examples=auto", "name=a", stop_at=-1)
    assert ran == ["um"]
    assert events_of(run.path, "checkpoint")
    with supervisor.attempt_in_process(run):
        worker.execute(run)

    assert ran == ["um", "dois", "texto"]
    assert_same(results(run.path), expected)
    figures = {name: value for name, value in run.metrics().items() if name.startswith("test_")}
    assert figures == pytest.approx(
        dict(
            test_prova_acc=expected["prova"]["acc,none"],
            test_texto_bits_per_byte=expected["texto"]["bits_per_byte,none"],
        )
    )
    described = [
        (event["name"], event["better"], event["is_share"]) for event in events_of(run.path, "figure_described")
    ]
    assert described == [("test_prova_acc", "higher", True), ("test_texto_bits_per_byte", "lower", False)]
    interval = json.loads((run.path / "evaluation.json").read_text())["lm_eval"]["figures"]["prova_acc"]
    assert 0 < interval["low"] < figures["test_prova_acc"] < interval["high"] < 1
    assert paired_test(run, run, "test_prova_acc").rows == 20


@pytest.mark.usefixtures("unfetched")
def test_ranks_share_the_tasks_beside_a_test_file(train):
    write_jsonl(Path("prova.jsonl"), tiny.sample_rows()[:4])
    words = "job=evaluate", "job.model={llama}", "job.lm_eval=tarefas", "eval.examples=auto"
    alone = train(*words, "name=alone")
    shared = train(*words, "name=shared", "data.test=prova.jsonl", "generate.max_new_tokens=4", "ranks=2", ranks=2)
    assert_same(results(shared), results(alone))
    assert {"test_rouge_l", "test_prova_acc"} <= RunFolder(shared).metrics().keys()


def test_all_that_a_task_reads_counts_in_the_identity(models, tmp_path):
    Path("perto").mkdir()
    Path("perto/longe.yaml").write_text(yaml.dump(dict(task="longe", **local(str(tmp_path / "b.jsonl")))))
    identities = [request(models, "tarefas/um.yaml,perto").identity]
    for file in ("a.jsonl", "b.jsonl", "tarefas/_comum", "tarefas/utils.py", "tarefas/um.yaml", "tarefas/dois.yaml"):
        Path(file).write_text(Path(file).read_text() + "\n")
        identities.append(request(models, "tarefas/um.yaml,perto").identity)
    assert [first != second for first, second in itertools.pairwise(identities)] == [True] * 5 + [False]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "x.yaml, which does not exist"),
        ("task: [x", "x.yaml, line 1"),
        ("", "defines no task"),
        ("group: x\ntask: [um]", "name the folder"),
        ("task: x\ninclude: outro", "Cannot read outro"),
        (yaml.dump(dict(task="x", **local("c.jsonl"))), "reads c.jsonl, which does not exist"),
    ],
)
def test_a_task_file_that_cannot_work_is_refused(models, text, message):
    if text is not None:
        Path("x.yaml").write_text(text)
    with pytest.raises(RequestError, match=message):
        request(models, "x.yaml")


def test_a_classifier_and_a_missing_harness_are_refused(models, monkeypatch):
    with pytest.raises(RequestError, match="is a classifier"):
        request(models, "tarefas", "bert-teacher")
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    with pytest.raises(MissingInput, match="pip install lm-eval"):
        request(models, "tarefas")


def test_names_are_looked_up_and_a_mistyped_one_gets_the_nearest(monkeypatch):
    from lm_eval.tasks import manager

    # Reading all of the harness's tasks would take 20 s.
    monkeypatch.setattr(manager, "__file__", str(Path(manager.__file__).parent / "hellaswag/manager.py"))
    load_suite(["arc_easy", "gsm8k"], names_only=True)
    with pytest.raises(RequestError, match="did you mean hellaswag"):
        load_suite(["helaswag"])


def test_data_from_the_hub_is_fetched_before_the_queue_and_the_job_needs_no_hub(train, models, tmp_path, monkeypatch):
    (repo := tmp_path / "repo").mkdir()
    write_jsonl(repo / "test.jsonl", questions(6))
    task = dict(task="hub", doc_to_text="text", **CHOICE, **local("test.jsonl") | {"dataset_path": "escola/prova"})
    Path("hub.yaml").write_text(yaml.dump(task))
    load_in_job = stage.load_suite

    def load_without_the_hub(entries):
        hub.requests.clear()
        return load_in_job(entries)

    monkeypatch.setattr(stage, "load_suite", load_without_the_hub)
    with serve_hub({"escola/prova": repo}) as hub:
        for name, value in (hub.variables | {"HF_HOME": str(tmp_path / "hf")}).items():
            monkeypatch.setenv(name, value)
        request(models, "hub.yaml")
        assert not hub.requests
        run = train("job=evaluate", "job.model={t5}", "job.lm_eval=hub.yaml", "eval.examples=auto")
        assert not hub.requests
        hub.repos.clear()
        Path("hub.yaml").write_text(yaml.dump(task | {"dataset_path": "escola/outra"}))
        with pytest.raises(MissingInput, match=r"data of the task hub\.yaml .* does not download"):
            request(models, "hub.yaml", may_download=True)
    assert results(run)["hub"]["sample_len"] == 6
