"""The page of `doctor --report`: what a maintainer needs to know of a site, with nothing of its user."""

import dataclasses
import getpass
import platform
import re
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from launcher import __version__
from launcher.config.schema import Config
from launcher.config.units import format_bytes
from launcher.credentials import hide_secrets
from launcher.doctor.login import Finding
from launcher.errors import RequestError
from launcher.locations import hub_cache
from launcher.runs.folder import RunFolder
from launcher.runs.status import Status
from launcher.slurm.limits import bounds_of
from launcher.slurm.partitions import LivePartition
from launcher.slurm.tools import query_settings

_TITLE = "Retorta's report of a cluster"
_SETTINGS = [
    "SelectType",
    "SelectTypeParameters",
    "ProctrackType",
    "TaskPlugin",
    "JobAcctGatherType",
    "JobAcctGatherParams",
    "AccountingStorageEnforce",
    "PreemptMode",
    "JobRequeue",
    "KillWait",
    "MaxArraySize",
    "GresTypes",
    "JobSubmitPlugins",
]


@dataclasses.dataclass(frozen=True)
class Trial:
    """A short real run on one partition."""

    partition: str
    run: RunFolder
    plan: str | None
    """What submission expected it to need."""


def check_replaceable(file: Path) -> None:
    """Before the jobs are waited for."""
    if file.exists() and not (file.is_file() and file.read_bytes().startswith(_TITLE.encode())):
        raise RequestError(f"{file} exists and is not a report of doctor's: name another file.")
    if not file.absolute().parent.is_dir():
        raise RequestError(f"The folder of {file} does not exist: make it, or name another file.")


def judge_trial(trial: Trial, status: Status) -> Iterator[Finding]:
    def finding(check: str, found: str) -> Finding:
        return Finding("ok", check, found, partition=trial.partition)

    if status.is_live:
        how = f"it is still {status.state}. {status.cause or ''}".strip()
        yield Finding("warning", "training", how, "repeat `doctor` later: it takes up this run", trial.partition)
    elif status.has_stopped:
        fix = f"`retorta logs {trial.run.path}` shows all of its log"
        yield Finding("problem", "training", status.cause or status.state, fix, trial.partition)
    events = trial.run.events()
    for environment in [event for event in events if event["event"] == "environment"][-1:]:
        versions = {"Python": environment["python"], **environment["packages"]}
        yield finding("versions", ", ".join(f"{name} {version}" for name, version in versions.items()))
    if not (steps := [event for event in events if event["event"] == "step"]):
        return
    yield finding("training", "loss at step " + ", ".join(f"{step['step']}: {step['loss'] or 0:.3f}" for step in steps))
    if speeds := [step["tokens_per_s"] for step in steps[1:] if step.get("tokens_per_s")]:
        yield finding("speed", f"{statistics.median(speeds):,.0f} tokens/s, the median after the first steps")
    peaks = {where: max(step.get(f"{where.lower()}_peak_bytes", 0) for step in steps) for where in ("GPU", "host")}
    measured = " and ".join(f"{format_bytes(peak)} of the {where}" for where, peak in peaks.items() if peak)
    yield finding("peak memory", f"{measured}. {trial.plan or 'There was no plan.'}")


def render_report(config: Config, live: dict[str, LivePartition], findings: Sequence[Finding]) -> str:
    settings = query_settings()
    lines = [
        f"{_TITLE}: {config.cluster.name}, {time.strftime('%Y-%m-%d')}",
        "It holds no data of yours, and your name and folders are left out. Read it before you send it.",
        "",
        "versions",
        f"  Retorta {__version__}, Python {platform.python_version()}, {platform.system()} {platform.release()} on "
        f"{platform.machine()}, {' '.join(platform.libc_ver())}",
        "Slurm's settings",
        *(f"  {name} = {settings[name]}" for name in _SETTINGS if name in settings),
        "limits, beyond the nodes' sizes",
    ]
    used = {name: partition for name, partition in live.items() if name in (config.cluster.partitions or live)}
    limits = [f"  {name}: {bound.source}" for name, one in used.items() for bound in bounds_of(config, name, one)]
    lines += limits or ["  none"]
    for place in dict.fromkeys(finding.partition for finding in findings):
        lines += [place or "login node", *(finding.describe() for finding in findings if finding.partition == place)]
    return _anonymous(hide_secrets("\n".join(lines)), config) + "\n"


def _anonymous(text: str, config: Config) -> str:
    folders = {config.runs_dir: "RUNS", hub_cache(): "CACHE", Path.cwd(): "PROJECT", Path.home(): "~"}
    for folder in sorted(folders, key=lambda folder: -len(str(folder))):
        text = re.sub(rf"{re.escape(str(folder))}(?![\w-])", folders[folder], text) if str(folder) != "/" else text
    return re.sub(rf"(?<![^\W_]){re.escape(getpass.getuser())}(?![^\W_])", "USER", text)
