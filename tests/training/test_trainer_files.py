import json
import shutil

import pytest
import transformers

import tiny
from support import events_of

RUN = ("job=finetune", "job.model={gpt2}", "train.logging_steps=2", "train.eval_steps=3")
NOT_MEASURED = {"eval_runtime", "eval_samples_per_second", "eval_steps_per_second"}


def read(folder, name):
    return json.loads((folder / name).read_text())


def curves(run):
    return read(run, "trainer_state.json")["log_history"][:-1]


def test_the_files_have_the_form_of_a_real_trainer_s(train, tmp_path):
    rows = [{"input_ids": [3, 4, 5], "labels": [3, 4, 5]}] * 86
    steps = dict(max_steps=6, logging_steps=2, eval_steps=3, eval_strategy="steps", eval_on_start=True)
    arguments = transformers.TrainingArguments(tmp_path / "peer", use_cpu=True, report_to=[], **steps)
    peer = transformers.Trainer(tiny.make_model("gpt2"), arguments, train_dataset=rows, eval_dataset=rows[:2])
    peer.save_metrics("train", peer.train().metrics)
    peer.save_state()
    peer.save_metrics("eval", peer.evaluate())

    run = train(*RUN)
    ours, theirs = (
        transformers.TrainerState.load_from_json(f / "trainer_state.json") for f in (run, tmp_path / "peer")
    )
    assert read(run, "trainer_state.json").keys() == vars(theirs).keys()
    for name in ("global_step", "max_steps", "epoch", "num_train_epochs", "train_batch_size", "best_metric"):
        assert getattr(ours, name) == pytest.approx(getattr(theirs, name))
    for own, other in zip(ours.log_history, theirs.log_history, strict=True):
        assert own.keys() >= other.keys() - NOT_MEASURED
        assert (own["step"], own["epoch"]) == pytest.approx((other["step"], other["epoch"]))
    results, metrics = read(run, "all_results.json"), read(run, "metrics.json")
    assert results.keys() >= read(tmp_path / "peer", "all_results.json").keys() - NOT_MEASURED
    assert (results["eval_loss"], results["train_samples"], results["eval_samples"]) == (metrics["valid_loss"], 86, 10)


def test_the_training_loss_is_the_mean_of_all_steps(train):
    each = events_of(train(*RUN, "name=each", "train.logging_steps=1"), "step")
    results = read(train(*RUN, "name=uneven", "train.logging_steps=4"), "all_results.json")
    assert results["train_loss"] == pytest.approx(sum(event["loss"] for event in each) / 6)


def test_steps_that_were_redone_appear_once(train):
    words = (*RUN, "train.save_steps=2")
    stopped = train(*words, "name=crashed", stop_at=5)
    for checkpoint in (stopped / "checkpoints").glob("step-*"):
        shutil.rmtree(checkpoint)
    run = train(*words, "name=crashed")
    assert [event["step"] for event in events_of(run, "step")] == [2, 4, 2, 4, 6]
    assert curves(run) == curves(train(*words, "name=whole"))


def test_the_best_metric_is_the_followed_figure(train):
    run = train(*RUN, "train.best_by=valid_chrf", "eval.examples=2", "generate.max_new_tokens=4")
    state = read(run, "trainer_state.json")
    followed = [entry["eval_chrf"] for entry in state["log_history"] if "eval_chrf" in entry]
    assert (len(followed), state["best_metric"]) == (3, max(followed))
    assert read(run, "all_results.json")["eval_chrf"] == read(run, "metrics.json")["valid_chrf"]


def test_the_best_step_and_the_test_figures(train):
    run = train(*RUN, "train.lr=1", "train.patience=1", f"data.train={tiny.SAMPLE}", f"data.test={tiny.SAMPLE}")
    state, results, metrics = (read(run, name) for name in ("trainer_state.json", "all_results.json", "metrics.json"))
    assert (state["best_global_step"], state["global_step"], state["best_metric"]) == (0, 3, metrics["valid_loss"])
    assert state["best_model_checkpoint"] == str(run / "model")
    assert results["test_loss"] == metrics["test_loss"]
