"""What users made with the first release, whose code comes from the repository's history, works with today's."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.numpy import load_file

import tiny
from support import ON_CARBONO, ROOT, Retorta, missing, python_path, wait_until, write_jsonl

pytestmark = pytest.mark.slow

RELEASE = "9afb664510386adbd300e9cd8f8313a43b2105b2"
SMALL = "data.train=train.jsonl", "device=cpu", "cpus=1", "train.max_steps=6", "train.dropout=0", "train.samples=1"
SMALL += "train.optimizer=sgd", "train.logging_steps=1"  # Adam would turn a later kernel's rounding into whole steps
TEACHER = *SMALL, "job=finetune", "job.model=large", "train.lora_rank=2", "train.lr=0.3", "refit.mode=never"
STUDENT = *SMALL, "job=distill", "job.teacher=run:teacher", "job.student=small", "refit.mode=always"
STUDENT += "refit.new_tokens=16", "train.save_steps=3"
STUDENTS = *STUDENT, "name=students", "-m", "train.lr=0.01,0.1"
OWN = "job=words", "job.text=text.txt", "job.least=4", "device=cpu"
OWN_JOB = """
    import dataclasses
    import hashlib
    from pathlib import Path

    from launcher import api

    @dataclasses.dataclass
    class Settings(api.JobSettings):
        text: str = api.setting("", "A text file.", path="always")
        least: int = api.setting(1, "Letters of the shortest word that counts.", at_least=1)

    def check(preflight):
        if not (file := Path(preflight.settings.text)).is_file():
            raise api.RequestError(f"There is no {file.name}: name a text file.")
        preflight.inputs["job.text"] = hashlib.sha256(file.read_bytes()).hexdigest()

    def plan(preflight, places):
        size = api.parse_mib("300M") * 2**20
        return [api.Estimate(place.name, "counting", {}, {"text": size}, size, size, 0) for place in places]

    def run(job):
        content = Path(job.settings.text).read_bytes()
        words = [word for word in content.decode("cp1252").split() if len(word) >= job.settings.least]
        job.remember("words", words)
        job.progress(1, 1)
        job.event("eval", split="valid", step=1, loss=1 / len(words))
        job.report(words=len(job.recall("words")), size=api.format_bytes(len(content)), device=job.device)
        with job.saving_model() as folder:
            (folder / "words.txt").write_text(" ".join(words), encoding="utf-8")
"""


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        missing(f"The repository's history lacks the release {RELEASE[:7]}: `git fetch --unshallow` gets it")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "x"], cwd=folder, input=archive.stdout, check=True)
    return folder


@pytest.fixture(scope="module")
def workers(warm_workers):
    """The release would let transformers look for kernels on the hub."""
    return warm_workers | {"USE_HUB_KERNELS": "NO"}


@pytest.fixture(scope="module")
def release(checkout, tmp_path_factory, models, workers):
    """The release's command, in a folder where it has made its runs. No test changes those."""
    release = Retorta(tmp_path_factory.mktemp("project"), {"PYTHONPATH": python_path(checkout)} | workers)
    shutil.copytree(models["gpt2-teacher"], release.folder / "large")
    shutil.copytree(models["gpt2"], release.folder / "small")
    write_jsonl(release.folder / "train.jsonl", tiny.sample_rows()[:40])
    release.write("jobs/words.py", OWN_JOB)
    release.write("conf/job/words.yaml", "least: 1\n")
    (release.folder / "text.txt").write_text("O pão de queijo não está à venda", encoding="cp1252")

    release(*TEACHER, "name=teacher")
    release(*STUDENTS)
    release(*OWN, "name=own")
    stop_at_the_first_checkpoint(release, "stopped", *STUDENT, "train.lr=0.1")
    assert {json.loads(file.read_text())["format"] for file in release.folder.glob("runs/*/run.json")} == {1}
    return release


def stop_at_the_first_checkpoint(release, name, *words):
    slow_disk = release.write("mishaps/slow-step", "600")
    held = Retorta(release.folder, release.environment | {"MISHAPS": str(slow_disk.parent)})
    process = held.start(*words, f"name={name}")
    wait_until(slow_disk.with_name("met-slow-step").exists, 300)
    release("cancel", name)
    wait_until((release.folder / "runs" / name / "state/stop").exists)
    slow_disk.unlink()
    assert process.wait(300) == 1


@pytest.fixture
def today(release, workers):
    return Retorta(release.folder, workers)


def objects(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def distance(folder, other):
    """The largest difference between the weights in two folders."""
    ours, theirs = (load_file(next(Path(path).glob("*.safetensors"))) for path in (folder, other))
    assert ours.keys() == theirs.keys()
    return max(abs(ours[name] - theirs[name]).max() for name in ours)


def assert_contains(now, then):
    """Later releases may say more."""
    if isinstance(then, dict):
        for key in then:
            assert_contains(now[key], then[key])
    elif isinstance(then, list):
        for pair in zip(now, then, strict=True):
            assert_contains(*pair)
    else:
        assert now == then


def test_every_name_argument_key_verb_and_flag_is_still_there(checkout, retorta):
    def promises_of(root):
        result = Retorta(retorta.folder, {"PYTHONPATH": str(root)}).call(
            sys.executable, Path(__file__).with_name("promises.py")
        )
        assert result.returncode == 0, result.stderr
        return set(result.stdout.splitlines())

    then, now = promises_of(checkout), promises_of(ROOT)
    assert then >= {
        "submit takes command=() by name",
        "Job.progress takes total_steps at 2",
        "Preflight has inputs",
        "key train.quantize=4bit",
        "key cluster.partitions.gpu_memory",
        "key job=distill job.teacher",
        "choice cluster=carbono",
        "retorta -m",
        "retorta resume --refreeze",
    }
    assert "key data.encoding" in now - then
    assert sorted(then - now) == []


@pytest.mark.parametrize("verb", ["status", "show", "compare"])
def test_runs_are_described_as_the_release_described_them(release, today, verb):
    words = verb, "teacher", "students", "stopped", "own", "--json"
    then = objects(release(*words))
    assert sorted(run["state"] for run in then) == ["cancelled", *["completed"] * 4]
    assert_contains(objects(today(*words)), then)


def test_a_sweep_is_ranked_and_reported(today):
    losses = {name: today.events(name, "eval")[-1]["loss"] for name in ("students-0", "students-1")}
    rows = objects(today("compare", "students", "--json"))
    assert [(row["name"], row["figures"]["valid_loss"]) for row in rows] == sorted(losses.items(), key=lambda x: x[1])
    assert "train.lr=0.1 " in today("show", "students-1").stdout.replace("\n", " ")
    assert "model_saved" in today("logs", "teacher").stdout
    today("report", "students", "stopped", "--to", "all.html")
    assert "It was asked to stop." in (today.folder / "all.html").read_text(encoding="utf-8")


def test_asking_again_finds_each_run(today):
    before = {file: file.read_text() for file in today.folder.glob("runs/*/events.jsonl")}
    for name, words in {"teacher": TEACHER, "students-0": (*STUDENT, "train.lr=0.01"), "own": OWN}.items():
        assert json.loads(today(*words, "--json").stdout)["name"] == name
    points = json.loads(today(*STUDENTS, "--json").stdout)["points"]
    assert [(point["name"], point["state"]) for point in points] == [(f"students-{n}", "completed") for n in (0, 1)]
    assert {file: file.read_text() for file in today.folder.glob("runs/*/events.jsonl")} == before


@pytest.mark.parametrize("refreeze", [False, True], ids=["its own code", "today's code"])
def test_a_stopped_run_goes_on_to_an_undisturbed_ones_weights(today, tmp_path, refreeze):
    runs = shutil.copytree(today.folder / "runs", tmp_path / "runs")
    stopped_at = today.status("stopped")["step"]
    assert stopped_at in (3, 4)
    if refreeze:
        today("resume", "stopped", "--refreeze", f"runs_dir={runs}")
    else:
        today(*STUDENT, "train.lr=0.1", "name=stopped", f"runs_dir={runs}")
    assert (runs / "stopped/code/retorta_ml").exists() == refreeze
    assert [event["step"] for event in Retorta(tmp_path).events("stopped", "resumed")] == [stopped_at]
    assert distance(runs / "stopped/model", runs / "students-1/model") <= (1e-6 if refreeze else 0)
    assert distance(runs / "stopped/model", runs / "students-0/model") > 1e-3


def test_an_export_has_the_releases_adapter_merged(today, tmp_path):
    runs = shutil.copytree(today.folder / "runs", tmp_path / "runs")
    today("export", "teacher", "--to", tmp_path / "out", f"runs_dir={runs}")
    layer = "transformer.h.0.attn.c_attn"
    adapter = load_file(runs / "teacher/model/adapter_model.safetensors")
    config = json.loads((runs / "teacher/model/adapter_config.json").read_text())
    down, up = (adapter[f"base_model.model.{layer}.lora_{half}.weight"] for half in "AB")
    change = (up @ down).T * config["lora_alpha"] / config["r"]
    base, merged = (load_file(path / "model.safetensors") for path in (today.folder / "large", tmp_path / "out"))
    assert abs(merged[f"{layer}.weight"] - base[f"{layer}.weight"] - change).max() < 1e-7 < 1e-4 < abs(change).max()


def test_a_users_job_and_notebook_give_what_they_gave(today, tmp_path):
    notebook = f"""if True:
        from launcher import api
        old, new = api.get_run("own"), api.submit(*{OWN}, "runs_dir={tmp_path}")
        assert old.path != new.path and old.status().metrics == new.wait().metrics
        print(new.status().metrics["words"], (new.model_dir / "words.txt").read_text(encoding="utf-8"))
        print(*(run.config().train.lr for run in api.list_runs("students")))
    """
    result = today.call(sys.executable, "-c", notebook)
    assert result.stdout.splitlines()[-2:] == ["3 queijo está venda", "0.01 0.1"], result.stderr
    assert "There is no absent.txt" in today.refuses(*OWN, "job.text=absent.txt")
    assert "at least 1" in today.refuses(*OWN, "job.least=0")


def test_runs_whose_inputs_the_release_only_sampled_are_found_until_those_change(checkout, retorta, models, workers):
    then = Retorta(retorta.folder, {"PYTHONPATH": python_path(checkout)} | workers)
    shutil.copytree(models["gpt2"], retorta.folder / "large")
    write_jsonl(retorta.folder / "train.jsonl", tiny.sample_rows()[:40])
    weights, deep = retorta.write("large/extra.bin", "0" * 2**22), retorta.write("d/a/x.txt", "um")
    retorta.add_job(code="def run(job): ...")
    script = "job=script", "device=cpu", "data.train=d"
    requests = [TEACHER, ("job=count", "device=cpu", "data.train=d"), (*script, "--", "true")]

    def names(command, *flags):
        return [json.loads(command("--json", *flags, *words).stdout)["name"] for words in requests]

    twins = *script, "seed=1", "-m", "mem=1G,2G", "--json", "--", "true"
    made, sweep = names(then), json.loads(then(*twins).stdout)
    assert names(retorta) == made
    assert_contains(json.loads(retorta(*twins).stdout), sweep)
    weights.write_text("0" * 5000 + "1" + "0" * (2**22 - 5001))
    deep.write_text("um!")
    assert not set(names(retorta, "--dry-run")) & set(made)


@pytest.mark.slurm
def test_a_generated_script_finds_the_run_that_it_made_and_trains_the_same_weights(release, sandbox, tmp_path):
    where = f"runs_dir={tmp_path}"
    on_slurm = sandbox | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    then, now = Retorta(release.folder, release.environment | on_slurm), Retorta(release.folder, on_slurm)

    def submit(retorta, *words):
        script = tmp_path / "run.sbatch"
        script.write_text(release("script", *ON_CARBONO, *words, where).stdout)
        assert retorta.sbatch(script) == 0
        return objects(now("status", where, "--json"))

    (made,) = submit(then, *OWN)
    assert (made["state"], made["metrics"]["words"]) == ("completed", 3)
    assert [(run["name"], run["attempts"]) for run in submit(now, *OWN)] == [(made["name"], made["attempts"])]
    submit(now, *TEACHER, "name=again")
    assert (tmp_path / "again/code/retorta_ml").exists()
    assert distance(tmp_path / "again/model", release.folder / "runs/teacher/model") < 1e-6
