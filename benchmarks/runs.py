"""Running Retorta as a user does, for the benchmarks that compare what it learns."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any


def launch(runs_dir: Path, name: str, *words: str) -> dict[str, Any]:
    """The finished run's status, with its events. A run that has already finished is only read."""
    command = [sys.executable, "-m", "launcher", "cluster=local", f"runs_dir={runs_dir}", f"name={name}", "--json"]
    result = subprocess.run([*command, "train.samples=0", "eval.examples=0", *words], capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    status = json.loads(result.stdout)
    lines = Path(status["path"], "events.jsonl").read_text(encoding="utf-8").splitlines()
    return status | {"events": list(map(json.loads, lines))}


def events(status: dict[str, Any], *names: str) -> list[dict[str, Any]]:
    return [event for event in status["events"] if event["event"] in names]
