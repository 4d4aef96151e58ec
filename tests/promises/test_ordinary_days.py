"""A user's days in random order, with the first five promises of docs/promises.md checked after every step.

RETORTA_EFFORT=N makes it N times as long. The runs are of one program, which writes beside its code and reports
what it read.
"""

import contextlib
import hashlib
import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from hypothesis import HealthCheck, Phase, settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from support import ON_CARBONO, Retorta, wait_until

pytestmark = pytest.mark.slow

EFFORT = int(os.environ.get("RETORTA_EFFORT", 1))
PROGRAM = """\
data=$(cat "$1"); echo "$RETORTA_SEED" > results.txt; echo more >> out/log.txt
echo w > "$RETORTA_CHECKPOINTS/last"
sleep 0.7
[ -z "$2" ] || cat "$2/../checkpoints/last" || exit 9
mkdir -p "$RETORTA_RUN_DIR/model"; echo w > "$RETORTA_RUN_DIR/model/w"
echo "{\\"data\\": \\"$data\\", \\"code\\": \\"VERSION\\", \\"seed\\": $RETORTA_SEED}" > "$RETORTA_RUN_DIR/metrics.json"
"""
USERS_FILES = {"results.txt": "mine", "out/log.txt": "mine"}
NAMES = st.sampled_from(["a", "b", "s", "s-1"])
VERSIONS = st.sampled_from(["one", "two"])
# How long a command is left before the next step, or before it is sent a signal.
ENDINGS = st.tuples(
    st.sampled_from([None, None, signal.SIGINT, signal.SIGKILL]), st.integers(1, 14).map(lambda n: n / 10)
)


def sha256(content):
    return hashlib.sha256(content).digest()


class Days(RuleBasedStateMachine):
    def __init__(self, variables, where):
        super().__init__()
        self.retorta = Retorta(Path(tempfile.mkdtemp(prefix="days-")).resolve(), variables)
        self.where, self.runs, self.commands = where, self.retorta.folder / "runs", []
        self.deleted_by_hand = set()
        for name, text in USERS_FILES.items():
            self.retorta.write(name, text)

    @initialize()
    def begin(self):
        self.edit("one", "data")
        self.edit("one", "code")
        self.submit("a", 0, (None, 1.0))

    @rule(version=VERSIONS, what=st.sampled_from(["data", "code"]))
    def edit(self, version, what):
        draft = self.retorta.write(".editing", version if what == "data" else PROGRAM.replace("VERSION", version))
        draft.replace(draft.with_name("d.txt" if what == "data" else "go.sh"))

    @rule(name=st.sampled_from("ab"), seed=st.integers(0, 1), ending=ENDINGS)
    def submit(self, name, seed, ending):
        self.ask(ending, f"name={name}", f"seed={seed}")

    @rule(ending=ENDINGS)
    def submit_child(self, ending):
        self.ask(ending, "name=b", "job.parent=run:a", arguments=["{job.parent}"])

    @rule(points=st.integers(2, 3), ending=ENDINGS)
    def sweep(self, points, ending):
        self.ask(ending, "name=s", "-m", f"seed=range({points})")

    @rule(name=NAMES, refreeze=st.booleans(), ending=ENDINGS)
    def resume(self, name, refreeze, ending):
        self.command(ending, "resume", name, *["--refreeze"] * refreeze)

    @rule(name=NAMES)
    def cancel(self, name):
        self.call("cancel", name)

    @rule(name=NAMES, part=st.sampled_from(["supervisor", "worker"]))
    def kill(self, name, part):
        """Only what works in this test's own folder."""
        for process in self.processes(part):
            with contextlib.suppress(psutil.Error):
                if Path(process.cwd()).is_relative_to(self.runs / name):
                    process.kill()

    @rule(name=NAMES)
    def remove(self, name):
        self.keeping_what_is_needed("rm", name, "--yes")

    @rule(name=NAMES)
    def delete_by_hand(self, name):
        with contextlib.suppress(FileNotFoundError):
            (self.runs / name).rename(tempfile.mkdtemp(prefix=".deleted-", dir=self.retorta.folder))
            self.deleted_by_hand.add(name)

    @rule()
    def clean(self):
        self.keeping_what_is_needed("clean", "--yes")

    @rule()
    def wait(self):
        time.sleep(1.5)

    @invariant()
    def promises_hold(self):
        assert {name: (self.retorta.folder / name).read_text() for name in USERS_FILES} == USERS_FILES
        statuses = self.statuses()
        for status in statuses.values():
            if status["state"] == "completed":
                self.check_result(status)
        for said in (errors.read_text() for _, errors in self.commands):
            assert "Traceback" not in said or "KeyboardInterrupt" in said, said  # as Python was still starting
        if "SLURM_CONF" in self.retorta.environment and not self.deleted_by_hand:
            self.check_jobs()

    def check_result(self, status):
        run, metrics = Path(status["path"]), status["metrics"]
        manifest = json.loads((run / "run.json").read_text())
        assert metrics["seed"] == manifest["identity"].get("seed", 0)
        assert (run / "work/results.txt").read_text() == f"{metrics['seed']}\n"
        code = PROGRAM.replace("VERSION", metrics["code"]).encode()
        assert sha256(json.dumps({"go.sh": sha256(code).hex()}).encode()).hex()[:16] == manifest["identity"]["code"]
        is_told = any("inputs" in event for event in self.retorta.events(run.name, "warning"))
        assert is_told or sha256(sha256(metrics["data"].encode())).hex() == manifest["inputs"]["data.train"]
        assert sum(attempt["outcome"] == "completed" for attempt in status["attempts"]) == 1

    def check_jobs(self):
        """Each job that waits before and after a look at the runs is the one job of a run."""
        before, statuses, after = self.jobs("PENDING"), self.statuses(), self.jobs("PENDING")
        assert before & after <= {status["slurm_job_id"] for status in statuses.values()}

    def keeping_what_is_needed(self, *words):
        before = self.statuses()
        saved = {name for name in before if (self.runs / name / "checkpoints/last").exists()}
        self.call(*words)
        after = self.statuses()
        for name, status in after.items():
            if name not in before or status["state"] == "completed":
                continue
            assert name not in saved or (self.runs / name / "checkpoints/last").exists()
            inputs = json.loads((self.runs / name / "run.json").read_text())["inputs"]
            if "job.parent" in inputs and "a" in saved:
                assert (self.runs / "a/checkpoints/last").exists()

    def ask(self, ending, *words, arguments=()):
        self.command(
            ending,
            "job=script",
            *self.where,
            "data.train=d.txt",
            *words,
            "--",
            "sh",
            "go.sh",
            "{data.train}",
            *arguments,
        )

    def command(self, ending, *words):
        number, seconds = ending
        errors = self.retorta.folder / f".errors-{len(self.commands)}"
        with errors.open("w") as file:
            process = self.retorta.start(*words, stderr=file)
        self.commands.append((process, errors))
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(seconds)
        if number and process.poll() is None:
            (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)

    def call(self, *words):
        result = self.retorta.call(*self.retorta.command, *words)
        assert result.returncode in (0, 2), result.stderr
        assert "Traceback" not in result.stderr

    def statuses(self):
        return {
            status["name"]: status for status in map(json.loads, self.retorta("status", "--json").stdout.splitlines())
        }

    def jobs(self, states):
        listed = self.retorta.call("squeue", "--noheader", "--array", f"--states={states}", "--format=%i %o").stdout
        return {line.split()[0] for line in listed.splitlines() if str(self.runs) in line}

    def processes(self, part=""):
        for process in psutil.process_iter(["cmdline", "cwd"]):
            is_here = (process.info["cwd"] or "").startswith(str(self.retorta.folder))
            if is_here and any(word.startswith(f"launcher.runtime.{part}") for word in process.info["cmdline"] or ()):
                yield process

    def teardown(self):
        """Left alone, everything comes to an end."""
        try:
            for process, _ in self.commands:
                process.wait(180)
            wait_until(lambda: all(s["state"] not in ("pending", "running") for s in self.statuses().values()), 180)
            wait_until(lambda: not list(self.processes()), 60)
            self.promises_hold()
        finally:
            for process, _ in self.commands:
                process.kill()
            if "SLURM_CONF" in self.retorta.environment and (jobs := self.jobs("PENDING,RUNNING")):
                self.retorta.call("scancel", *jobs)
        shutil.rmtree(self.retorta.folder)


def live_days(variables, where, examples, steps):
    how = dict(phases=[Phase.generate], suppress_health_check=list(HealthCheck), stateful_step_count=steps)
    run_state_machine_as_test(lambda: Days(variables, where), settings=settings(max_examples=examples * EFFORT, **how))


def test_days_on_a_laptop():
    live_days({}, ("device=cpu",), examples=3, steps=12)


@pytest.mark.slurm
def test_days_on_a_cluster(sandbox):
    live_days(sandbox, ON_CARBONO, examples=2, steps=10)
