"""A wrong request ends in one sentence and exit status 2, and leaves no run."""

import pytest

import tiny
from launcher import cli
from support import write_jsonl


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["seed=1"], "add job=NAME"),
        (["stauts"], "did you mean status?"),
        (["job=distill", "--dryrun"], "--help"),
        (["job=distill", "+cluster=carbono"], "retorta script"),
        (["job=distill", "partition=metano"], "name a cluster"),
        (["job=distill", "env=basetorch"], "drop env="),
        (["job=distill", "data.train=absent.jsonl"], "does not exist"),
        (["job=distill", "name=a/b"], "no slash"),
        (["job=distill", "name=a\nb"], "line break"),
        (["job=distill", "runs_dir=a\nb"], "line break"),
        (["job=distill", "job.teacher=./absent"], "not a folder"),
        (["job=distill", "train.quantize=4bit", "train.lora_rank=0"], "train.lora_rank"),
        (["job=distill", "job.model=gpt2"], "job.teacher, job.student"),
        (["job=distill", "job.name=null"], "job=NAME"),
        (["job=distill", "train.patience=2", "refit.every_samples=100"], "drop one"),
        (["job=refit", "gpus=2", "ranks=3"], "cannot share"),
        (["script", "job=distill"], "name one"),
        (["status", "absent"], "no run"),
        (["cancel"], "Name the run"),
    ],
)
def test_wrong_request(retorta, words, said):
    assert said in retorta.refuses(*words)


def test_missing_column(retorta):
    data = write_jsonl(retorta.folder / "d.jsonl", tiny.sample_rows())
    assert "promt" in retorta.refuses(
        "job=distill", f"data.train={data}", "data.prompt=promt", "data.response=response"
    )


def test_models_that_do_not_suit_each_other_or_the_data(retorta, models):
    other = retorta.folder / "other"
    tiny.make_model("gpt2").save_pretrained(other)
    tokenizer = tiny.make_tokenizer(size=300)
    tokenizer.add_tokens(["novo"])
    tokenizer.save_pretrained(other)
    student = f"job.student={models['gpt2']}"
    assert "drop job.loss" in retorta.refuses("job=distill", f"job.teacher={other}", student, "job.loss=mse")
    assert "two classifiers" in retorta.refuses("job=distill", f"job.teacher={models['bert-teacher']}", student)
    assert "has 2 layers" in retorta.refuses("job=distill", f"job.teacher={other}", "job.student_layers=3")
    assert "texts and labels" in retorta.refuses("job=finetune", f"job.model={models['bert']}")
    assert "overflows" in retorta.refuses("job=finetune", f"job.model={models['t5']}", "train.precision=fp16")
    assert "max_length=1024" in retorta.refuses("job=finetune", f"job.model={other}", "data.max_length=2000")


def test_an_uncached_model_without_network(retorta):
    retorta.environment |= {"HF_HUB_OFFLINE": "1", "HF_HOME": str(retorta.folder / "hub")}
    assert "job.model=nobody/nothing" in retorta.refuses("job=finetune", "job.model=nobody/nothing")


def test_a_job_whose_code_cannot_run(retorta):
    retorta.add_job(code="def run(job:\n")
    assert "line 1" in retorta.refuses("job=count")
    retorta.add_job(code="def run(job): ...\ndef check(preflight): ...\nmistyped\n")
    assert "count.py, line 3: NameError" in retorta.refuses("job=count")
    retorta.add_job(code="def main(job): ...\n")
    assert "def run(job)" in retorta.refuses("job=count")


def test_a_folder_that_is_not_a_run_is_left_alone(retorta):
    retorta.add_job()
    kept = retorta.write("runs/thesis/chapter.txt", "mine")
    assert "is not a run" in retorta.refuses("job=count", "name=thesis")
    assert kept.read_text() == "mine"


def test_ctrl_c_gives_no_traceback_where_a_library_fails_in_its_clean_up(monkeypatch):
    def interrupted(_words):
        try:
            raise KeyboardInterrupt
        finally:
            raise AttributeError from None

    monkeypatch.setattr(cli, "_dispatch", interrupted)
    assert cli.main(["job=distill"]) == 130
    monkeypatch.setattr(cli, "_dispatch", lambda words: words.absent)
    with pytest.raises(AttributeError):
        cli.main(["job=distill"])
