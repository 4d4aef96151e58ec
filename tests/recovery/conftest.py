import json
import signal
from pathlib import Path

import psutil
import pytest
from safetensors.numpy import load_file

from support import ON_CARBONO, Retorta, wait_until

TRAINING = (
    "job=finetune",
    "train.max_steps=36",
    "train.save_steps=4",
    "train.logging_steps=1",
    "train.samples=0",
    "eval.examples=0",
)
TRAINING += ("train.lr=3e-3", "train.micro_batch=4", "refit.mode=never")


def load_weights(run_path):
    (file,) = run_path.glob("model/*.safetensors")
    return load_file(file)


class Victim:
    """A real training run named `a`, slowed down until its fault has been dealt."""

    def __init__(self, cluster, model, undisturbed):
        self.cluster, self.model, self.undisturbed = cluster, model, undisturbed
        self.path, self.mishaps = cluster.folder / "runs/a", cluster.folder / "mishaps"
        self.mishaps.mkdir()
        cluster.environment |= {"MISHAPS": str(self.mishaps)}

    def start(self, *words):
        """Return once it is past a checkpoint. `words` also decide which undisturbed run it must equal."""
        self.words, self.attempt = words, 1
        (self.mishaps / "slow-progress").write_text("2")
        self.waiting = self.cluster.start(*ON_CARBONO, *TRAINING, f"job.model={self.model}", "name=a", *words, "--wait")
        wait_until(lambda: 5 in self.steps() or self.waiting.poll() is not None, seconds=300)
        assert self.waiting.poll() is None, self.log()
        self.job_id = self.cluster.status("a")["slurm_job_id"]

    def recover(self):
        """Return the attempt that a fault has just ended, once a later one is past a checkpoint of its own."""
        hit = self.attempt

        def is_past_a_checkpoint():
            saved = [event for event in self.cluster.events("a", "checkpoint") if event["attempt"] > hit]
            return saved and self.steps()[-1] > saved[0]["step"]

        wait_until(lambda: is_past_a_checkpoint() or self.waiting.poll() is not None, seconds=400)
        assert self.waiting.poll() is None, self.log()
        attempts = self.cluster.status("a")["attempts"]
        self.attempt = len(attempts)
        return attempts[hit - 1]

    def steps(self):
        return [event["step"] for event in self.cluster.events("a", "step")]

    def log(self):
        return self.cluster("logs", "a").stdout

    def ranks(self):
        found = {}
        for process in psutil.process_iter(["cmdline"]):
            if (process.info["cmdline"] or [])[2:] == ["launcher.runtime.worker", str(self.path.resolve())]:
                found[int(process.environ()["SLURM_PROCID"])] = process
        return [found[number] for number in sorted(found)]

    def kill_rank(self, number):
        self.ranks()[number].send_signal(signal.SIGKILL)

    def hurry(self):
        for file in self.mishaps.glob("slow-*"):
            file.unlink()

    def finish(self, tolerance=0.0):
        """The attempts before the last, once `--wait` has seen the run end with an undisturbed run's weights."""
        wait_until(
            lambda: self.cluster.events("a", "attempt_started")[self.attempt :] or self.waiting.poll() is not None, 300
        )
        self.hurry()
        assert self.waiting.wait(400) == 0, self.log()
        return self.check_weights(tolerance)

    def check_weights(self, tolerance=0.0):
        found, expected = load_weights(self.path), self.undisturbed(self.words)
        assert found.keys() == expected.keys()
        assert max(abs(found[name] - expected[name]).max() for name in expected) <= tolerance
        return self.cluster.status("a")["attempts"][:-1]


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory, models, warm_workers):
    """The weights of a local run with as many ranks, and the same `train.` and `refit.` keys."""
    weights = {}

    def run(words):
        kept = tuple(word for word in words if word.startswith(("train.", "refit.")))
        kept += ("ranks=2",) if {"ranks=2", "nodes=2"} & set(words) else ()
        if kept not in weights:
            retorta = Retorta(tmp_path_factory.mktemp("undisturbed"), warm_workers)
            printed = retorta(*TRAINING, f"job.model={models['gpt2']}", "device=cpu", "cpus=1", *kept, "--json").stdout
            weights[kept] = load_weights(Path(json.loads(printed)["path"]))
        return weights[kept]

    return run


@pytest.fixture
def victim(cluster, models, undisturbed):
    victim = Victim(cluster, models["gpt2"], undisturbed)
    yield victim
    if hasattr(victim, "waiting"):
        victim.waiting.kill()
        victim.waiting.wait()
