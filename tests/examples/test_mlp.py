"""The example of a user's own job, run from a copy of its folder."""

import os
import shutil
import signal
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support import ROOT, wait_until

pytestmark = [pytest.mark.hub, pytest.mark.slow, pytest.mark.warm_workers]

MLP = ("job=mlp", "device=cpu", "cpus=1")


@pytest.fixture(autouse=True)
def example(retorta):
    shutil.copytree(ROOT / "examples/mlp", retorta.folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("runs"))
    assert retorta.call(sys.executable, "make_data.py").returncode == 0


def test_the_student_learns_and_its_test_loss_is_what_numpy_makes_of_the_saved_weights(retorta):
    import numpy as np
    from safetensors.numpy import load_file
    from transformers import AutoTokenizer

    prompts = ["  Qual é o CARDÁPIO de hoje? ", "word " * 80]
    pq.write_table(pa.table({"prompt": prompts, "answer": ["a", "b"]}), retorta.folder / "data/test.parquet")
    retorta(*MLP, "name=a")
    valid = [event["loss"] for event in retorta.events("a", "eval") if event["split"] == "valid"]
    assert len(valid) == 11
    assert valid[-1] < valid[0] / 2

    tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    texts = [prompt.lower().strip() for prompt in prompts]
    inputs = np.array(tokenizer(texts, max_length=50, truncation=True, padding="max_length").input_ids) / 30522
    outputs = []
    for name, hidden in (("student", 1500), ("teacher", 5000)):
        weights = load_file(retorta.folder / f"runs/a/model/{name}.safetensors")
        assert weights["0.weight"].shape == (hidden, 50)
        inner = np.maximum(inputs @ weights["0.weight"].T + weights["0.bias"], 0)
        outputs.append(inner @ weights["2.weight"].T + weights["2.bias"])
    expected = np.mean((outputs[0] - outputs[1]) ** 2)
    assert retorta.status("a")["metrics"]["test_loss"] == pytest.approx(expected, rel=1e-3)


def test_a_stopped_run_ends_with_the_weights_of_an_undisturbed_one(retorta):
    words = (*MLP, "job.teacher_hidden=64", "job.student_hidden=16", "train.batch_size=1", "train.eval_steps=50")
    process = retorta.start(*words, "name=stopped")
    wait_until(lambda: retorta.events("stopped", "eval"))
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(60) == 1
    retorta("resume", "stopped")
    assert retorta.events("stopped", "resumed")
    retorta(*words, "name=whole")
    stopped, whole = (retorta.folder / f"runs/{name}/model/student.safetensors" for name in ("stopped", "whole"))
    assert stopped.read_bytes() == whole.read_bytes()


def test_wrong_data_is_refused_before_the_run(retorta):
    pq.write_table(pa.table({"prompt": ["a"]}), retorta.folder / "other.parquet")
    assert "prompt and answer" in retorta.refuses(*MLP, "data.valid=other.parquet")
    assert "no Parquet file" in retorta.refuses(*MLP, "data.test=make_data.py")


def test_other_content_in_a_data_file_makes_another_run(retorta):
    before = retorta(*MLP, "--dry-run", "--json").stdout
    assert retorta(*MLP, "--dry-run", "--json").stdout == before
    pq.write_table(pa.table({"prompt": ["a"], "answer": ["b"]}), retorta.folder / "data/test.parquet")
    assert retorta(*MLP, "--dry-run", "--json").stdout != before
