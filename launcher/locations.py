"""Where Retorta's own files are, in a checkout and in an installation."""

import os
import sys
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
IMPORT_ROOT = PACKAGE.parent


def shipped(folder: str) -> Path:
    """`conf`, `envs` or `slurm_templates`: inside the package in a wheel, beside it in a checkout."""
    installed = PACKAGE / folder
    return installed if installed.is_dir() else IMPORT_ROOT / folder


def state_folder() -> Path:
    """What Retorta keeps between commands. All of it may be deleted."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "retorta")


def forget_working_folder() -> None:
    """Undo what `python -m` adds to the import path, where a user's `random.py` would shadow Python's."""
    working = Path.cwd().resolve()
    if working != IMPORT_ROOT:
        sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != working]


def hub_cache() -> Path:
    """As the hub's client finds it, which a job's environment may lack."""
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    return Path(os.environ.get("HF_HUB_CACHE") or Path(home, "hub")).expanduser().absolute()
