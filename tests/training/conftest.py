import logging

import pytest

import tiny
from benchmarks.contenders import checking_gpus_once
from launcher.config.compose import compose
from launcher.errors import Stopped
from launcher.requests.checker import locate
from launcher.requests.request import make_request
from launcher.runtime import supervisor, worker
from launcher.runtime.job import Job
from launcher.submission.freeze import Freezer, update
from ranked import run_ranks
from support import write_jsonl


@pytest.fixture(autouse=True, scope="module")
def _gpus_are_checked_once():
    with checking_gpus_once():
        yield


@pytest.fixture
def labelled(tmp_path):
    return f"data.train={write_jsonl(tmp_path / 'labelled.jsonl', tiny.labelled_rows())}"


@pytest.fixture
def train(tmp_path, monkeypatch, models, labelled):
    """Run an attempt in this process, which has paid for importing torch. `{kind}` stands for a tiny model.

    Several ranks are forked from a process that has.
    """
    monkeypatch.chdir(tmp_path)

    def attempt(*words, stop_at=None, ranks=1, before=None):
        defaults = [
            "device=cpu",
            "cpus=1",
            "train.max_steps=6",
            "train.lr=3e-3",
            "train.samples=0",
            "eval.examples=0",
            "refit.mode=never",
        ]
        if "job=distill" in words:  # a tiny teacher with random weights would be tuned, and then not listened to
            defaults += ["job.tune_teacher=never", "job.alpha=0.5", "job.temperature=2"]
        if any("bert" in word for word in words):
            defaults.append(labelled)
        config = compose([*defaults, *(word.format_map(models) for word in words)]).config
        request = make_request(config, may_download=True)
        # Named, or it would find the run with the same settings that it is to be compared with.
        request.config.name = request.config.name or request.default_name
        if (run := locate(request)).exists():
            update(request.config, run)
        else:
            Freezer().create(request, run)
        progress = Job.progress

        def ask_to_stop(job, step, *args, **options):
            if step == stop_at:
                run.stop_file.touch()
            return progress(job, step, *args, **options)

        with monkeypatch.context() as patch:
            patch.setattr(Job, "progress", ask_to_stop)
            try:
                with supervisor.attempt_in_process(run):
                    run_ranks(run, ranks, stop_at, before) if ranks > 1 else worker.execute(run)
            except Stopped:
                assert stop_at is not None
            else:
                assert stop_at is None
        return run.path

    yield attempt
    for handler in logging.getLogger("retorta").handlers:
        handler.close()
