"""A run uses what it records."""

import json
import os
import shutil

import pytest

import tiny
from launcher import contents
from support import wait_until, write_jsonl

pytestmark = pytest.mark.slow

SCRIPT = ("job=script", "device=cpu")
TUNE = ("job=finetune", "job.model=./base", "train.max_steps=2", "device=cpu", "cpus=1", "refit.mode=never")
TUNE += ("eval.examples=0", "train.samples=0")


def name_of(retorta, *words):
    return json.loads(retorta("--json", *words).stdout)["name"]


def flip_a_byte(file, at=-9):
    """Keeping its size and its modification time."""
    before = file.stat()
    with file.open("r+b") as opened:
        opened.seek(at, os.SEEK_END)
        byte = opened.read(1)
        opened.seek(at, os.SEEK_END)
        opened.write(bytes([byte[0] ^ 1]))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def while_it_waits(retorta, change, *words):
    """The status of a run whose turn comes only after `change()`."""
    gate = "--", "sh", "-c", 'until [ -e "$0" ]; do sleep 0.05; done', retorta.folder / "go"
    parent = retorta.start(*SCRIPT, "name=gate", *gate)
    wait_until(lambda: retorta.events("gate", "command"))
    child = retorta.start("name=a", "after=gate", *words)
    wait_until((retorta.folder / "runs/a/state/submission.json").exists)
    change()
    retorta.write("go", "")
    assert parent.wait(60) == 0
    child.wait(120)
    return retorta.status("a")


@pytest.fixture
def base(retorta, models):
    return shutil.copytree(models["gpt2"], retorta.folder / "base")


def test_a_file_deep_in_a_folder_makes_another_run_and_its_old_content_finds_the_old_one(retorta):
    words = *SCRIPT, "data.train=d", "--", "cat", "{data.train}/a/x.txt"
    names = []
    for text in ("um", "dois", "um"):
        retorta.write("d/a/x.txt", text)
        names.append(name_of(retorta, *words))
    assert names[0] == names[2] != names[1]


@pytest.mark.parametrize("source", ["d/x.txt", "d", "d/*.txt"])
def test_the_data_of_a_job_with_only_run_is_pinned(retorta, source):
    retorta.add_job(code="def run(job): ...")
    retorta.write("d/x.txt", "um")
    first = name_of(retorta, "job=count", "device=cpu", f"data.train={source}")
    assert json.loads(retorta("show", first, "--json").stdout)["inputs"]["data.train"]
    retorta.write("d/x.txt", "dois")
    assert name_of(retorta, "job=count", "device=cpu", f"data.train={source}") != first


def test_data_that_changes_in_the_queue_stops_the_run_until_it_is_put_back(retorta):
    retorta.write("d/x.txt", "um")
    words = *SCRIPT, "data.train=d", "--", "cat", "{data.train}/x.txt"
    status = while_it_waits(retorta, lambda: retorta.write("d/x.txt", "dois"), *words)
    assert status["state"] == "failed"
    assert f"its newest file is {retorta.folder}/d/x.txt" in status["cause"]
    assert "data.train=" in retorta.refuses("resume", "a")
    assert "data.train has changed" in retorta.refuses("resume", "a", "--refreeze")
    retorta.write("d/x.txt", "um")
    retorta("resume", "a")


def test_data_that_changes_under_a_running_job_is_told(retorta):
    retorta.write("d.txt", "um")
    printed = retorta(*SCRIPT, "name=a", "data.train=d.txt", "--", "tee", "{data.train}").stdout
    assert "while it ran" in printed
    assert "while it ran" in retorta("status", "a").stdout


@pytest.mark.warm_workers
@pytest.mark.parametrize("key", ["job.model", "data.train"])
def test_a_training_stops_if_its_inputs_changed_in_the_queue(retorta, base, key):
    data = write_jsonl(retorta.folder / "d.jsonl", tiny.sample_rows()[:20])
    changes = {
        "job.model": lambda: flip_a_byte(base / "model.safetensors"),
        "data.train": lambda: write_jsonl(data, tiny.sample_rows()[20:40]),
    }
    status = while_it_waits(retorta, changes[key], *TUNE, "data.train=d.jsonl")
    assert status["state"] == "failed"
    assert key in status["cause"]
    assert key in retorta.refuses("resume", "a")


def test_one_byte_of_large_weights_makes_another_run(retorta, base):
    (weights := base / "extra.safetensors").write_bytes(bytes(8 * 2**20))
    first = name_of(retorta, *TUNE, "--dry-run")
    flip_a_byte(weights, -20_000)
    assert name_of(retorta, *TUNE, "--dry-run") != first


@pytest.mark.warm_workers
@pytest.mark.parametrize("is_of_first_release", [False, True])
def test_an_adapter_is_joined_only_to_its_own_base(retorta, base, is_of_first_release):
    retorta(*TUNE, "train.lora_rank=4", "name=a")
    if is_of_first_release:
        (retorta.folder / "runs/a/model/adapter_base.json").unlink()
    flip_a_byte(base / "model.safetensors")
    for words in (("export", "a"), ("chat", "a"), (*TUNE, "job.model=run:a")):
        assert "has changed since it was trained" in retorta(*words, expect=2).stderr
    flip_a_byte(base / "model.safetensors")
    retorta("export", "a")


def test_a_child_does_not_take_a_later_run_of_its_parents_name(retorta):
    save = "--", "sh", "-c", 'mkdir "$RETORTA_RUN_DIR/model"; echo w > "$RETORTA_RUN_DIR/model/w"'
    retorta(*SCRIPT, "name=p", *save)
    retorta(*SCRIPT, "name=c", "job.model=run:p", "--", "cat", "{job.model}/absent", expect=1)
    shutil.rmtree(retorta.folder / "runs/p")
    retorta(*SCRIPT, "name=p", "seed=1", *save)
    assert "another run" in retorta.refuses("resume", "c")


def test_what_is_unchanged_is_not_read_again(tmp_path, monkeypatch):
    (large := tmp_path / "d/large").parent.mkdir()
    large.write_bytes(bytes(5 * 2**20))
    for number in range(150):
        large.with_name(str(number)).write_text("x")
    (large.parent / "loop").symlink_to(large.parent)
    first, read, file_digest = contents.content_hash(large.parent), [], contents.hashlib.file_digest
    monkeypatch.setattr(contents.hashlib, "file_digest", lambda f, kind: read.append(f.name) or file_digest(f, kind))
    assert (contents.content_hash(large.parent), read) == (first, [])
    large.with_name("7").write_text("y")
    assert contents.content_hash(large.parent) != first
    assert len(read) == 150


def test_code_beside_much_data_is_frozen(retorta):
    retorta.write("lib/util/m.py", "X = 1")
    (images := retorta.folder / "lib/images").mkdir()
    for number in range(5001):
        (images / f"{number}.png").touch()
    retorta(*SCRIPT, "name=a", "--", "python", "-c", "import lib.util.m")
    work = retorta.folder / "runs/a/work"
    assert (work / "lib/util/m.py").resolve() == work / "lib/util/m.py"
    assert (work / "lib/images").is_symlink()


def test_a_file_that_a_jobs_own_check_pins_is_watched_too(retorta):
    retorta.add_job(code="def check(preflight):\n    preflight.inputs['job.word'] = 'its own pin'\ndef run(job): ...")
    words = "job=count", "device=cpu", f"job.word={retorta.write('d.txt', 'um')}"
    assert "job.word=" in while_it_waits(retorta, lambda: retorta.write("d.txt", "dois"), *words)["cause"]
