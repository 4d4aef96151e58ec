"""Asking Slurm through its command-line tools, and reading their answers, in the forms of versions 20.11 to 25."""

import dataclasses
import functools
import os
import re
import shutil
import subprocess
from collections.abc import Collection, Sequence
from pathlib import Path
from urllib.parse import quote

from launcher.locations import state_folder

_TIMEOUT_S = 20
_CONF_FILES = ("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf")
_PING_TIMEOUT_S = 5
# These filter or reformat an answer, or send the question to another cluster than sbatch's.
_RESHAPING = re.compile("SQUEUE_|SINFO_|SACCT_|SCANCEL_|SCONTROL_|SLURM_TIME_FORMAT|SLURM_CLUSTERS$")
_WAITING = {"PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT"}
_RUNNING = {
    "RUNNING",
    "CONFIGURING",
    "COMPLETING",
    "SUSPENDED",
    "STOPPED",
    "SIGNALING",
    "STAGE_OUT",
    "RESIZING",
}
_MIB_PER_UNIT = {"K": 1 / 1024, "": 1, "M": 1, "G": 1024, "T": 1024**2, "P": 1024**3}


@dataclasses.dataclass(frozen=True)
class JobState:
    state: str
    reason: str | None = None
    expected_start: str | None = None

    @property
    def is_waiting(self) -> bool:
        return self.state in _WAITING

    @property
    def is_running(self) -> bool:
        return self.state in _RUNNING


UNREACHABLE = JobState("UNREACHABLE")
FORGOTTEN = JobState("no longer known to Slurm")


@dataclasses.dataclass(frozen=True)
class Queue:
    jobs: dict[str, JobState] = dataclasses.field(default_factory=dict)
    by_script: dict[Path, set[str]] = dataclasses.field(default_factory=dict)
    has_answered: bool = False

    def jobs_of(self, script: Path) -> set[str]:
        """Also those that ended in the last few minutes."""
        return self.by_script.get(script, set())

    def live_jobs_of(self, script: Path) -> set[str]:
        """Less those that are ending."""
        jobs = {job_id: self.jobs[job_id] for job_id in self.jobs_of(script)}
        return {job_id for job_id, job in jobs.items() if job.is_waiting or job.state in ("CONFIGURING", "RUNNING")}


def is_configured() -> bool:
    """Whether this machine belongs to a cluster. Slurm's packages alone do not make it so."""
    if not (sbatch := shutil.which("sbatch")):
        return False
    if os.environ.get("SLURM_CONF") or os.environ.get("SLURM_CONF_SERVER"):
        return True
    beside_install = Path(sbatch).resolve().parent.parent / "etc" / "slurm.conf"
    return any(Path(path).is_file() for path in (*_CONF_FILES, beside_install)) or _finds_controller(sbatch)


@functools.cache
def _finds_controller(_sbatch: str) -> bool:
    """On a login node without a slurm.conf, the tools find it in the DNS."""
    return "Slurmctld(" in call("scontrol", "ping", timeout_s=_PING_TIMEOUT_S).stdout


def on_compute_node() -> bool:
    # Not SLURM_JOB_ID: salloc sets that in a shell on the login node.
    return "SLURMD_NODENAME" in os.environ


def call(*command: str, timeout_s: float = _TIMEOUT_S) -> subprocess.CompletedProcess[str]:
    """Run a Slurm tool. One that is missing or hangs fails like any other."""
    environment = {k: v for k, v in os.environ.items() if not _RESHAPING.match(k)}
    try:
        return subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=timeout_s, env=environment
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))


def is_unreachable(answer: subprocess.CompletedProcess[str]) -> bool:
    return bool(re.search("Unable to contact|Connection refused", answer.stderr)) or may_have_arrived(answer.stderr)


def may_have_arrived(error: str) -> bool:
    """Whether a request failed only in that its answer was lost."""
    return bool(re.search("timed out|Zero Bytes|Connection reset|Unexpected missing socket", error))


def query_queue(user_ids: Collection[int], job_ids: Sequence[str]) -> Queue:
    """One `squeue`, and one `sacct` for those of `job_ids` that have left it. Empty if Slurm does not answer."""
    if not is_configured():
        return Queue()
    users = ",".join(map(str, sorted({os.getuid(), *user_ids})))
    fields = "%i\t%T\t%r\t%S\t%Z\t%o"
    answer = call("squeue", "--noheader", "--all", "--array", "--states=all", f"--user={users}", f"--format={fields}")
    if answer.returncode:
        return Queue()
    queue = parse_queue(answer.stdout)
    if left := [job_id for job_id in job_ids if job_id not in queue.jobs]:
        history = call("sacct", "-nXP", f"--jobs={','.join(left)}", "--format=JobID,State").stdout
        queue.jobs.update({job_id: _final_state(job_id, history) for job_id in left})
    return queue


def parse_queue(text: str) -> Queue:
    queue = Queue(has_answered=True)
    resolved = functools.cache(lambda *parts: Path(os.path.realpath(Path(*parts))))  # an array has many tasks
    for job_id, state, reason, start, folder, script in re.findall(r"^(\S+)" + r"\t([^\t\n]*)" * 5, text, re.M):
        expected = start if state == "PENDING" and start[:1].isdigit() else None
        queue.jobs[job_id] = JobState(state, None if reason == "None" else reason, expected)
        if script.endswith(".sbatch") and "\0" not in folder + script:
            queue.by_script.setdefault(resolved(folder, script), set()).add(job_id)
    return queue


def _final_state(job_id: str, history: str) -> JobState:
    """The tasks of an array that never started share a line, as in `12_[3-9%4]`."""
    for name in (re.escape(job_id), re.escape(job_id.partition("_")[0]) + r"_\[\S*"):
        if found := re.search(rf"^{name}\|(\w+)", history, re.MULTILINE):
            return FORGOTTEN if found[1] in _WAITING | _RUNNING else JobState(found[1])  # accounting can lag
    return FORGOTTEN


def query_settings() -> dict[str, str]:
    return dict(re.findall(r"^(\w+) += (.*?) *$", call("scontrol", "show", "config").stdout, re.MULTILINE))


def largest_array() -> int:
    """The most tasks that the site allows one job array. 0 if it allows no arrays."""
    settings = query_settings()
    tasks = re.findall(r"max_array_tasks=(\d+)", settings.get("SchedulerParameters", ""))
    return min(map(leading_number, [settings.get("MaxArraySize", "1001"), *tasks]))


def query_nodes(partitions: str) -> set[str]:
    only = [] if partitions == "auto" else [f"--partition={partitions}"]
    return set(call("sinfo", "--noheader", "--Node", *only, "--format=%N").stdout.split())


def query_address(node: str) -> str | None:
    return next(iter(call("sinfo", "--noheader", "--all", f"--nodes={node}", "--format=%o").stdout.split()), None)


def expand_nodes(nodes: str) -> list[str]:
    """As in `metano[1-2],etileno1`."""
    return call("scontrol", "show", "hostnames", nodes).stdout.split() if nodes else []


def sbatch_command() -> list[str]:
    """Without variables that would mislead it: SBATCH_* overrides the script, and SLURM_* describes another job."""
    inherited = re.compile("SLURM|SRUN_|SBATCH_|SUBMITIT_|CUDA_VISIBLE_DEVICES$")
    dropped = set(filter(inherited.match, os.environ)) - {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT"}
    return ["env", *(word for name in sorted(dropped) for word in ("-u", name)), "sbatch"]


def describe_unused_variables() -> list[str]:
    """Those of the user's shell that a plain sbatch would have obeyed."""
    used = ("SBATCH_ACCOUNT", "SBATCH_QOS")
    names = sorted(
        name for name, value in os.environ.items() if value and name.startswith("SBATCH_") and name not in used
    )
    notes = [f"Your shell's {', '.join(names)} is not used: give a key, or cluster.directives, instead."] * bool(names)
    if os.environ.get("SLURM_CLUSTERS"):
        notes.append("Your shell's SLURM_CLUSTERS is not used: Retorta works only with this login node's own cluster.")
    return notes


def cluster_state(topic: str, cluster: str) -> Path:
    """Apart for each cluster that shares this home."""
    return state_folder() / topic / quote(cluster, safe="")


def parse_table(text: str, columns: Sequence[str]) -> list[dict[str, str]]:
    """Lines of another shape, such as `CLUSTER: name` or a site's banner, are left out."""
    rows = ([cell.strip() for cell in line.split("|")] for line in text.splitlines())
    return [dict(zip(columns, row, strict=True)) for row in rows if len(row) == len(columns)]


def parse_pairs(line: str) -> dict[str, str]:
    """A line of `scontrol --oneliner show`."""
    return dict(re.findall(r"(?:^|\s)(\w+)=(\S*)", line))


def parse_list(text: str) -> list[str]:
    return [] if text in ("", "(null)", "N/A", "n/a") else text.split(",")


def leading_number(text: str) -> int:
    """Of `16` or `16+`; 0 of `UNLIMITED`."""
    return int(match[0]) if (match := re.match(r"[0-9]+", text)) else 0


def parse_limit_minutes(limit: str) -> int | None:
    """As in `7-00:00:00`, `2:00:00` or `30:00`; None for `infinite`, `UNLIMITED` or `n/a`."""
    match = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):\d+", limit)
    return int(match[1] or 0) * 1440 + int(match[2] or 0) * 60 + int(match[3]) if match else None


def parse_gpus(gres: str, resource: str = "gpu") -> dict[str, int]:
    """Counts by type, where the empty type is none, of `gpu:a30:2(S:0-1),gpu:1g.6gb:4,gpu:no_consume:1,shard:8`."""
    gpus: dict[str, int] = {}
    for entry in re.sub(r"\(.*?\)", "", gres).split(","):
        name, *parts = (part for part in re.sub("^gres[/:]", "", entry).split(":") if part != "no_consume")
        if name == resource:
            count = int(parts.pop()) if parts and parts[-1].isdecimal() else 1
            kind = parts[0] if parts else ""
            gpus[kind] = gpus.get(kind, 0) + count
    return gpus


def parse_tres(text: str) -> dict[str, int]:
    """As in `cpu=384,gres/gpu=2,mem=62.50G`. Memory is in MiB, and a K of anything else is 1024."""
    amounts = {}
    for name, number, unit in re.findall(r"([\w/:.-]+)=(\d+(?:\.\d+)?)([KMGTP]?)", text):
        scale = _MIB_PER_UNIT[unit] * (1 if name == "mem" or not unit else 1024**2)
        amounts[name] = round(float(number) * scale)
    return amounts


def parse_version(text: str) -> tuple[int, int] | None:
    """Of `slurm 24.11.5` or `slurm-wlm 22.05.8`."""
    return (int(match[1]), int(match[2])) if (match := re.search(r"(\d+)\.(\d+)", text)) else None
