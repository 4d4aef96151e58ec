"""Starting a run's own processes from its frozen code."""

import sys
from collections.abc import Mapping

from launcher.runs.folder import RunFolder


def frozen_command(module: str, run: RunFolder) -> list[str]:
    """To be started in `run.code_dir`: unlike PYTHONPATH, a working folder can have a colon in its name."""
    return [sys.executable, "-m", f"launcher.runtime.{module}", str(run.path)]


def frozen_environment(environment: Mapping[str, str]) -> dict[str, str]:
    defaults = {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    kept = {key: value for key, value in environment.items() if key != "PYTHONSAFEPATH"}
    return defaults | kept | {"PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1", "PYTHONFAULTHANDLER": "1"}
