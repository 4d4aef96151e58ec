"""A Slurm of a benchmark's own."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

SANDBOX = Path(__file__).resolve().parent.parent / "tools/slurm-sandbox"


@contextmanager
def running_sandbox(*options: str) -> Iterator[Path]:
    """Its folder. Meanwhile this process's children talk to it, and to no other Slurm."""
    folder = Path(tempfile.mkdtemp(prefix="slurm-", dir="/tmp"))
    subprocess.run([SANDBOX, "up", folder, *options], check=True)
    others = {key: value for key, value in os.environ.items() if not key.startswith(("SLURM", "SBATCH_"))}
    own = {"SLURM_CONF": str(folder / "etc/slurm.conf"), "XDG_STATE_HOME": str(folder / "user-state")}
    try:
        with mock.patch.dict(os.environ, others | own, clear=True):
            yield folder
    finally:
        subprocess.run([SANDBOX, "down", folder], check=True)
        shutil.rmtree(folder)
