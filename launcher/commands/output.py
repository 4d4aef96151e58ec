"""What the verbs print about a run."""

import dataclasses
import json
import shlex
from pathlib import Path
from typing import Any

from launcher.files import finite_or_null
from launcher.runs.folder import RunFolder
from launcher.runs.status import Status


def print_json(value: Any) -> None:
    plain = json.loads(json.dumps(value, default=dataclasses.asdict))
    print(json.dumps(finite_or_null(plain), ensure_ascii=False))


def command_for(verb: str, run_path: Path) -> str:
    """A command to paste, from the current folder."""
    words = ["retorta", *verb.split(), run_path.name]
    if run_path.parent != Path("runs").resolve():
        words.append(f"runs_dir={run_path.parent}")
    return shlex.join(words)


def print_result(status: Status) -> None:
    run = RunFolder(Path(status.path))
    rows = {"run": status.name, "state": status.state, "cause": status.cause, "job id": status.slurm_job_id}
    rows["expected"] = status.expected_start and f"to start at {status.expected_start.replace('T', ' ')}"
    if status.total_steps:
        rows["step"] = f"{status.step} of {status.total_steps}"
    rows |= _describe_metrics(status.metrics)
    rows["log"] = str(run.log_file)
    if status.is_live:
        rows["follow"] = command_for("logs -f", run.path)
    elif status.state != "completed" and not run.config().debug:
        rows["continue"] = command_for("resume", run.path)
    elif (result := run.result()).exists():
        rows[result.name] = str(result)
    shown = {label: text for label, text in rows.items() if text}
    for label, text in shown.items():
        print(f"{label:<{max(map(len, shown))}}  {text}")


def _describe_metrics(metrics: dict[str, Any]) -> dict[str, str]:
    """A figure and its `_before` share a row."""
    shown = {key: f"{value:.5g}" if isinstance(value, float) else str(value) for key, value in metrics.items()}
    for key in metrics:
        if f"{key}_before" in shown:
            shown[key] = f"{shown.pop(f'{key}_before')} before, {shown[key]} after"
    return shown
