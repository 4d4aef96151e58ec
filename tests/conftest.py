import collections
import gc
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

import tiny
from support import ROOT, Retorta, python_path, slurm_sandbox, wait_until

_MARKER_WEIGHTS = {"slow": 1, "slurm": 10, "hub": 20, "qemu": 50}

gc.set_threshold(20_000)  # the default spends a fifth of the imports' time

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")

# Tests may be run on a cluster, or in a shell that points at a sandbox. They talk to their own Slurm only.
for name in [name for name in os.environ if name.startswith(("SLURM", "SBATCH_"))]:
    del os.environ[name]

# A shell starts a background job with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    """The files that take longest go first, so that no process is left to work alone at the end."""
    weights = collections.Counter()
    for item in items:
        weights[item.path] += sum(_MARKER_WEIGHTS.get(marker.name, 0) for marker in item.iter_markers())
    items.sort(key=lambda item: -weights[item.path])


@pytest.fixture(scope="session", autouse=True)
def _own_state(tmp_path_factory):
    """What Retorta has learnt of the user's clusters must not reach the tests, nor the other way."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True)
def _quick_collections():
    """A job collects garbage several times. Walking over all of torch and transformers would be most of a tiny run."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Tiny generated models by kind, each saved when it is first asked for."""
    return tiny.Shelf(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def warm_workers():
    """Variables with which a run's workers start at once. They read the hub's variables as the session has them."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # a socket's path must be short
        address = Path(folder, "socket")
        variables = {"PYTHONPATH": python_path(ROOT), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        command = [sys.executable, "-u", "-X", "utf8", "-m", "warm_workers", address]
        with subprocess.Popen(command, cwd=folder, env=os.environ | variables, stdin=subprocess.DEVNULL) as server:
            wait_until(address.exists)
            yield {"WARM_WORKERS": str(address)}
            server.kill()


@pytest.fixture
def workers(request):
    return request.getfixturevalue("warm_workers") if request.node.get_closest_marker("warm_workers") else {}


@pytest.fixture
def retorta(tmp_path, workers):
    return Retorta(tmp_path, workers)


@pytest.fixture(scope="session")
def sandbox():
    """The variables that point at a real Slurm of this session's own."""
    # Saving takes longer than the sandbox's five seconds when both cores are busy.
    with slurm_sandbox("--set", "KillWait=30") as variables:
        yield variables


@pytest.fixture
def cluster(tmp_path, sandbox, workers):
    """The command on a login node."""
    retorta = Retorta(tmp_path, sandbox | workers)
    yield retorta
    if jobs := retorta.call("squeue", "--noheader", "--format=%i").stdout.split():
        retorta.call("scancel", *jobs)
