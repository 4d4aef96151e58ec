import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

import tiny
from support import ROOT, Retorta, missing

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")

# Tests may be run on a cluster, or in a shell that points at a sandbox. They talk to their own Slurm only.
for name in [name for name in os.environ if name.startswith(("SLURM", "SBATCH_"))]:
    del os.environ[name]


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Tiny generated models by kind, each saved when it is first asked for."""
    return tiny.Shelf(tmp_path_factory.mktemp("models"))


@pytest.fixture
def retorta(tmp_path):
    return Retorta(tmp_path)


@pytest.fixture(scope="session")
def sandbox():
    """The variables that point at a real Slurm of this session's own."""
    if not shutil.which("slurmctld", path=f"{os.environ['PATH']}:/usr/sbin"):
        missing("Slurm is not installed: on Debian, `sudo tools/slurm-sandbox install` gets it")
    tool, folder = ROOT / "tools/slurm-sandbox", Path(tempfile.mkdtemp(prefix="slurm-", dir="/tmp"))
    # Saving takes longer than the sandbox's five seconds when both cores are busy.
    subprocess.run([tool, "up", folder, "--set", "KillWait=30"], check=True)
    try:
        shown = subprocess.check_output(["bash", "-c", 'eval "$("$0" env "$1")"; env -0', tool, folder], text=True)
        variables = dict(entry.split("=", 1) for entry in shown.split("\0") if entry)
        yield {name: variables[name] for name in ("SLURM_CONF", "MODULEPATH", "BASH_ENV")}
    finally:
        subprocess.run([tool, "down", folder], check=True)
        shutil.rmtree(folder)


@pytest.fixture
def cluster(tmp_path, sandbox):
    """The command on a login node."""
    retorta = Retorta(tmp_path, sandbox)
    yield retorta
    if jobs := retorta.call("squeue", "--noheader", "--format=%i").stdout.split():
        retorta.call("scancel", *jobs)
