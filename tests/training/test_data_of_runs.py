"""`data.train=run:NAME`, and what a run's model has seen."""

import json
import shutil
import types

import pytest

import tiny
from launcher import cli
from launcher.api import RequestError
from launcher.config.compose import compose
from launcher.requests.checker import Checker, locate
from launcher.submission.freeze import Freezer
from retorta_ml.data.examples import Example
from retorta_ml.stages.inputs import seen_by_model
from support import events_of, write_jsonl

PROMPTS = [row["prompt"] for row in tiny.sample_rows()[:12]]
TUNE = ("job=finetune", "job.model={gpt2}", "train.max_steps=1")
GENERATE = ("job=generate", "name=gen", "eval.examples=auto")
CLASSIFY = (*GENERATE, "job.model={bert-teacher}", "data.unlabeled=prompts.txt", "data.train=null")
CLEANING = """
def check(preflight):
    preflight.result = "clean.csv"

def run(job):
    (job.path / "clean.csv").write_text("text,label\\n" + "a,x\\nb,y\\n" * 5)
"""


@pytest.fixture
def queue(train, tmp_path, models):
    """Check and plan a run, and leave its folder as a submission does, without starting it."""
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS), encoding="utf-8")

    def prepare(*words):
        usual = ["device=cpu", "cpus=1", "train.max_steps=6", "train.lr=3e-3", "train.samples=0", "refit.mode=never"]
        checker = Checker(may_download=True)
        request = checker.check(compose([*usual, *(word.format_map(models) for word in words)]).config)
        if not (run := locate(request)).exists():
            Freezer().create(checker.plan(request, run), run)
        return request

    return prepare


def seen(run, prompts):
    job = types.SimpleNamespace(settings=types.SimpleNamespace(model=str(run / "model")))
    return seen_by_model(job, "model", map(Example, prompts))


def test_a_run_on_coming_predictions_is_the_same_before_and_after(queue, train, capsys):
    child = ("job=finetune", "name=child", "job.model={bert}", "data.train=run:gen", "eval.examples=0")
    queue(*CLASSIFY)
    before = queue(*child)
    assert any("yet to come from gen" in note for note in before.notes)
    with pytest.raises(RequestError, match=r"is a causal model.*text=prompt, label=prediction"):
        queue(*TUNE, "data.train=run:gen")
    with pytest.raises(RequestError, match="is data, not a model"):
        queue("job=finetune", "job.model=run:gen")
    assert cli.main(["data", "run:gen"]) == 2
    assert "gen has no result yet: wait" in capsys.readouterr().err

    file = train(*CLASSIFY) / "predictions.jsonl"
    # A random model may always choose one class.
    rows = [json.loads(line) | {"prediction": tiny.CLASSES[row % 2]} for row, line in enumerate(file.open())]
    write_jsonl(file, rows)
    assert queue(*child).identity == before.identity
    run = train(*child)
    assert json.loads((run / "run.json").read_text())["identity"] == before.identity
    assert events_of(run, "tokens")[0]["examples"] == len(PROMPTS) - 1
    capsys.readouterr()
    assert cli.main(["data", "run:gen", "--json"]) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[1]) == {"text": PROMPTS[1], "label": "pt"}


def test_coming_answers_are_checked_by_their_prompts_and_planned_at_their_longest(queue, tmp_path):
    queue("job=generate", "name=gen", "job.model={gpt2}", "data.unlabeled=prompts.txt", "generate.max_new_tokens=99")
    sample = queue(*TUNE, "name=a", "data.train=run:gen").preflight.found["data"]
    assert [(e.prompt, len(e.response.split())) for e in sample.examples] == [(prompt, 99) for prompt in PROMPTS]
    assert queue("job=generate", "name=b", "job.model=run:a", "data.unlabeled=run:gen").inputs["data.unlabeled"]
    with pytest.raises(RequestError, match="The prompts alone fill"):
        queue(*TUNE, "data.train=run:gen", "data.max_length=4")
    with pytest.raises(RequestError, match="give both the same columns"):
        queue(*TUNE, "data.train=run:gen", "data.valid=labelled.jsonl")
    with pytest.raises(RequestError, match=r"The result of a is a model.*job=generate job.model=run:a"):
        queue(*TUNE, "data.train=run:a")
    with pytest.raises(RequestError, match=r"has no answers to learn from.*job=generate"):
        queue(*TUNE, "data.unlabeled=prompts.txt")


def test_the_data_of_any_job_can_be_waited_for_and_resumed(queue, retorta):
    retorta.add_job("clean", CLEANING)
    queue("job=clean", "name=clean")
    assert "only the job can check it" in " ".join(
        queue("job=finetune", "job.model={bert}", "data.train=run:clean").notes
    )
    retorta("resume", "clean")
    words = ("job=script", "device=cpu", "name=b", "data.test=run:clean", "--", "sh", "-c", 'cat "$0" ../../../gate')
    retorta(*words, "{data.test}", expect=1)
    retorta.write("gate", "")
    assert "b,y" in retorta("resume", "b", "cpus=1").stdout
    assert "cannot wait" in retorta.refuses("script", "+cluster=carbono", "job=finetune", "data.train=run:clean")


def test_a_model_has_seen_what_its_run_and_its_parents_trained_on(queue, train, tmp_path, models):
    def pairs(name, prompts):
        return f"data.train={write_jsonl(tmp_path / name, [{'prompt': p, 'response': 'r'} for p in prompts])}"

    teacher = train(*TUNE, "name=teacher", pairs("a.jsonl", "abcd"), f"data.valid={tiny.SAMPLE}")
    asked = ("job.model=run:teacher", "data.unlabeled=prompts.txt", "generate.max_new_tokens=2")
    file = train(*GENERATE, *asked) / "predictions.jsonl"
    write_jsonl(file, [json.loads(line) | {"prediction": "r", "finished": True} for line in file.open()])
    student = train(*TUNE, "name=student", "data.train=run:gen")
    assert (seen(teacher, "abz"), seen(teacher, PROMPTS)) == (2, 0)
    assert (seen(student, "abz"), seen(student, PROMPTS)) == (2, len(PROMPTS) - 1)  # one was held out
    assert seen(shutil.copytree(student / "model", tmp_path / "copy/model").parent, "abz") is None
    pairs("a.jsonl", "xy")
    assert (seen(student, "abz"), seen(student, PROMPTS)) == (None, len(PROMPTS) - 1)
