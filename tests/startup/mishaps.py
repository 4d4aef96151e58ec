"""A slow disk, a leak and a node's own driver, played as the files in the folder $MISHAPS say."""

import json
import os
import sys
import time
from pathlib import Path

_FOLDER = Path(os.environ["MISHAPS"])


def _on_rename(event, arguments):
    """A file named `slow-X` holds up each rename to a name that begins with X, for as many seconds as it says."""
    if event != "os.rename":
        return
    target = Path(arguments[1]).name
    if target.startswith("progress"):  # or the job would answer a slow disk by writing it less often
        sys.modules["launcher.runtime.job"]._LONGEST_GAP_S = 0.5
    for name in ("progress", "step"):
        if target.startswith(name):
            _wait_while(_FOLDER / f"slow-{name}")
    if target.startswith("progress") and (leak := _FOLDER / "leak").exists():
        size = int(leak.read_text())
        leak.unlink()
        held = b"x" * size
        time.sleep(120)
        del held


def _wait_while(file):
    try:
        end = time.monotonic() + float(file.read_text())
    except (FileNotFoundError, ValueError):
        return
    (_FOLDER / f"met-{file.name}").touch()
    while file.exists() and time.monotonic() < end:
        time.sleep(0.05)


sys.addaudithook(_on_rename)
if (variables := _FOLDER / f"{os.environ.get('SLURMD_NODENAME')}.json").exists():
    os.environ.update(json.loads(variables.read_text()))
