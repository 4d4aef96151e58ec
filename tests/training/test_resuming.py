"""A run that is stopped and continued ends with the weights of one that was not, bit for bit."""

import os
import shutil
import signal

import pytest

import tiny
from launcher.errors import JobError
from support import events_of, wait_until, write_jsonl

pytestmark = pytest.mark.slow

GPT2 = ("job=finetune", "job.model={gpt2}")
DISTILL = ("job=distill", "job.teacher={gpt2-teacher}", "job.student={gpt2}")


def weights(run):
    (file,) = (run / "model").glob("*.safetensors")
    return file.read_bytes()


@pytest.mark.parametrize(
    "words",
    [
        (*GPT2, "train.batch_size=24"),  # so that it stops in one epoch and goes on into the next
        (*GPT2, "train.precision=fp16"),
        (*GPT2, "train.optimizer=sgd", "train.gradient_checkpointing=true"),
        (*GPT2, "train.optimizer=adamw_8bit"),
        (*GPT2, "train.optimizer=sgd_8bit"),
        ("job=finetune", "job.model={llama}", "train.lora_rank=2", "train.precision=bf16"),
        ("job=finetune", "job.model={llama}", "train.lora_rank=2", "train.quantize=4bit"),
        ("job=finetune", "job.model={t5}"),
        ("job=finetune", "job.model={bert}"),
        (*DISTILL, "train.batch_size=24", "refit.mode=always"),
        (*DISTILL, "job.on_policy=0.5"),
        (*DISTILL, "job.teacher={foreign}", "job.on_policy=0.5", "train.batch_size=24"),
    ],
    ids=lambda words: " ".join(words[1:]),
)
def test_stopping_changes_nothing(train, words):
    undisturbed = train(*words, "name=undisturbed")
    train(*words, stop_at=3)
    resumed = train(*words)
    assert [event["step"] for event in events_of(resumed, "resumed")] == [3]
    assert weights(resumed) == weights(undisturbed)


def test_the_comparison_can_fail(train):
    assert weights(train(*GPT2)) != weights(train(*GPT2, "seed=1"))


def test_a_killed_process_resumes_from_its_last_checkpoint(retorta, models, warm_workers):
    words = (
        "job=finetune",
        f"job.model={models['gpt2']}",
        "cpus=1",
        "train.max_steps=120",
        "train.save_steps=10",
    )
    process = retorta.start(*words, "name=killed")
    wait_until(lambda: retorta.events("killed", "checkpoint"))
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    retorta.environment |= warm_workers
    for name in ("killed", "undisturbed"):
        retorta(*words, f"name={name}")
    assert retorta.events("killed", "resumed")
    assert weights(retorta.folder / "runs/killed") == weights(retorta.folder / "runs/undisturbed")


def test_changed_data_is_never_mixed_into_a_run(train, tmp_path):
    from launcher.runs.folder import RunFolder
    from launcher.runtime import worker

    file = write_jsonl(tmp_path / "d.jsonl", tiny.sample_rows())
    run = train(*GPT2, f"data.train={file}", stop_at=3)
    write_jsonl(file, tiny.sample_rows()[1:])
    with pytest.raises(JobError, match=r"data\.train changed"):
        worker.execute(RunFolder(run))  # as when Slurm requeues it
    assert train(*GPT2, f"data.train={file}") != run


def test_data_that_changes_in_the_queue_stops_the_run(train, tmp_path, monkeypatch):
    from launcher.runtime import worker

    file, execute = write_jsonl(tmp_path / "d.jsonl", tiny.sample_rows()), worker.execute
    with monkeypatch.context() as patch:
        patch.setattr(worker, "execute", lambda run: write_jsonl(file, tiny.sample_rows()[1:]) and execute(run))
        with pytest.raises(JobError, match=r"data\.train changed after this run was submitted"):
            train(*GPT2, f"data.train={file}", "name=a")
    write_jsonl(file, tiny.sample_rows())
    assert events_of(train(*GPT2, f"data.train={file}", "name=a"), "model_saved")


def test_a_model_folder_is_known_by_its_content(train, tmp_path, models):
    run = train(*GPT2, stop_at=3)
    shutil.copytree(models["gpt2"], tmp_path / "copy", copy_function=shutil.copyfile)
    (tmp_path / "copy/README.md").write_text("Notas.")
    assert train("job=finetune", "job.model=copy") == run
    assert train("job=finetune", f"job.model={run}/model") != run
