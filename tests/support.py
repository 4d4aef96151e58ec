"""Running Retorta as a user does, and reading what it leaves behind."""

import contextlib
import csv
import fcntl
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
import urllib.request
from pathlib import Path

import pytest

import forked_commands
from forked_commands import read_at_start

ROOT = Path(__file__).resolve().parent.parent
ON_CARBONO = ("+cluster=carbono", "env=current", "device=cpu", "cpus=1", "mem=4G")
_COMMAND = [sys.executable, "-m", "launcher"]
_TIMEOUT_S = 900

# A job of the user's own, which starts in a fraction of a second since it needs no torch.
COUNTING_JOB = """
    import time

    from launcher.api import Stopped

    def run(job):
        for step in range(job.recall("step") or 0, job.settings.steps):
            if job.stop_requested:
                job.remember("step", step)
                job.event("checkpoint", step=step)
                raise Stopped
            time.sleep(0 if (job.path / "hurry").exists() else job.settings.pause)
            job.event("step", f"counted {step + 1}", step=step + 1, loss=1.0)
            job.progress(step + 1, job.settings.steps, loss=1.0, tokens_per_s=1234)
        job.report(word=job.settings.word, edition="first")
"""


def missing(reason):
    """Skip for lack of a tool, except in CI, which must have them all."""
    if os.environ.get("RETORTA_REQUIRE_ALL") == "1":
        pytest.fail(reason)
    pytest.skip(reason)


def conda_programs(package, version="*"):
    """The folder with the programs of a package from conda-forge, which is installed once for all test runs."""
    prefix = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "retorta-tests", package)
    if not list(prefix.glob(f"conda-meta/{package}-*.json")):
        if not shutil.which("micromamba"):
            missing(f"{package} is not installed, nor micromamba, with which the tests would get it")
        create = "create", "-qy", "-p", prefix, "--override-channels", "-c", "conda-forge", f"{package}={version}"
        subprocess.run(["micromamba", *create], check=True)
    return prefix / "bin"


@contextlib.contextmanager
def serving(*command, **options):
    """Start a server, which takes `--host` and `--port`, on loopback. Yield a function that asks it."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]

    def ask(path, **body):
        request = urllib.request.Request(ask.url + path, json.dumps(body).encode() if body else None)
        request.add_header("Content-Type", "application/json")
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300) as response:
            return json.load(response) if body else response.status

    def is_up():
        assert server.poll() is None, Path(log.name).read_text()
        with contextlib.suppress(OSError):
            return ask("/health")

    ask.url, words = f"http://127.0.0.1:{port}", [*command, "--host", "127.0.0.1", "--port", str(port)]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(words, stdout=log, stderr=log, start_new_session=True, **options) as server,
    ):
        try:
            wait_until(is_up, 300)
            yield ask
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


@contextlib.contextmanager
def slurm_sandbox(*options):
    """A real Slurm, as the variables that point at it."""
    if not shutil.which("slurmctld", path=f"{os.environ['PATH']}:/usr/sbin"):
        missing("Slurm is not installed: on Debian, `sudo tools/slurm-sandbox install` gets it")
    tool, folder = ROOT / "tools/slurm-sandbox", Path(tempfile.mkdtemp(prefix="slurm-", dir="/tmp"))
    with tool.open() as lock:  # two that start at once might choose the same free ports
        fcntl.flock(lock, fcntl.LOCK_EX)
        subprocess.run([tool, "up", folder, *options], check=True)
    try:
        shown = subprocess.check_output(["bash", "-c", 'eval "$("$0" env "$1")"; env -0', tool, folder], text=True)
        variables = dict(entry.split("=", 1) for entry in shown.split("\0") if entry)
        yield {name: variables[name] for name in ("SLURM_CONF", "MODULEPATH", "BASH_ENV")}
    finally:
        subprocess.run([tool, "down", folder], check=True)
        shutil.rmtree(folder)


def python_path(*folders):
    return os.pathsep.join(map(str, [ROOT / "tests/startup", *folders]))


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.1)
    return result


def events_of(run_path, event=None):
    file = Path(run_path) / "events.jsonl"
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return [found for found in map(json.loads, lines) if event in (None, found["event"])]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def write_sample_csv(path):
    """The built-in sample, as a Brazilian Excel would save it."""
    rows = map(json.loads, (ROOT / "retorta_ml/data/sample.jsonl").read_text(encoding="utf-8").splitlines())
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="cp1252", newline="") as file:
        csv.writer(file, delimiter=";").writerows([("Pergunta", "Resposta"), *(row.values() for row in rows)])


class Retorta:
    """`python -m launcher`, run in a folder of the test's."""

    may_fork = True
    """False for a test of what the command imports."""

    def __init__(self, folder, variables=None):
        self.folder = folder
        self.command = list(_COMMAND)
        usual = os.environ | {"PYTHONPATH": python_path(ROOT), "XDG_STATE_HOME": str(folder / ".state")}
        self.environment, self._usual_start = usual | (variables or {}), read_at_start(usual)

    def __call__(self, *words, expect=0):
        if self.may_fork and self.command == _COMMAND and read_at_start(self.environment) == self._usual_start:
            result = forked_commands.run(list(map(str, words)), self.folder, self.environment, _TIMEOUT_S)
        else:
            result = self.call(*self.command, *words)
        assert result.returncode == expect, result.stdout + result.stderr
        return result

    def call(self, *command):
        words = list(map(str, command))
        options = dict(capture_output=True, text=True, timeout=_TIMEOUT_S)
        return subprocess.run(words, cwd=self.folder, env=self.environment, **options)

    def start(self, *words, **options):
        options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL} | options
        command = [*self.command, *map(str, words)]
        return subprocess.Popen(command, cwd=self.folder, env=self.environment, start_new_session=True, **options)

    def sbatch(self, *words):
        """The job's exit status. `sbatch --wait` would look for its end only twice a minute."""
        submitted = self.call("sbatch", "--parsable", *words)
        assert submitted.returncode == 0, submitted.stderr
        job_id = submitted.stdout.strip()
        wait_until(lambda: not self.call("squeue", "--noheader", "--jobs", job_id).stdout, 600)
        code, signal = re.search(r" ExitCode=(\d+):(\d+)", self.call("scontrol", "show", "job", job_id).stdout).groups()
        return 128 + int(signal) if int(signal) else int(code)

    def refuses(self, *words):
        """The one sentence of a refusal, which leaves no run behind."""
        before = set(self.folder.glob("runs/*"))
        message = self(*words, expect=2).stderr
        assert message.startswith("retorta: ") and message.count("\n") == 1, message  # noqa: PT018
        assert set(self.folder.glob("runs/*")) == before
        return message

    def status(self, name, *words):
        return json.loads(self("status", name, "--json", *words).stdout)

    def wait(self, name, *words):
        self("logs", "-f", name, *words)
        return self.status(name, *words)

    def events(self, name, event=None):
        return events_of(self.folder / "runs" / name, event)

    def hurry(self, name):
        """The counting job pauses no more, so a test may give it a pace that leaves time for a slow machine."""
        (self.folder / "runs" / name / "hurry").touch()

    def write(self, relative, text):
        path = self.folder / relative
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text), encoding="utf-8")
        return path

    def add_job(self, name="count", code=COUNTING_JOB):
        self.write(f"conf/job/{name}.yaml", "steps: 2\npause: 0.0\nword: none\n")
        return self.write(f"jobs/{name}.py", code)
