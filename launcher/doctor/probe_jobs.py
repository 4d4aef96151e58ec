"""Sending a short job to each partition, waiting for its answer, and turning that into findings."""

import contextlib
import dataclasses
import hashlib
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from launcher import files
from launcher.config.schema import Config
from launcher.config.stored import dump_yaml
from launcher.config.units import format_bytes
from launcher.doctor.login import Finding, from_refusal
from launcher.errors import RequestError
from launcher.locations import PACKAGE, hub_cache
from launcher.requests.resources import resolve_resources
from launcher.slurm.measurements import keep_measurement, measurement_file
from launcher.slurm.partitions import LivePartition
from launcher.slurm.script import job_python, render
from launcher.slurm.submit import submit
from launcher.slurm.tools import JobState, call, query_queue, query_settings

_CACHE_MARK = ".retorta-doctor"
_LONGEST_PAUSE_S = 30
_ENVIRONMENTS = {"12": "basetorch", "13": "torch-cuda13"}


@dataclasses.dataclass
class ProbeJob:
    partition: str
    folder: Path
    job_id: str
    state: JobState | None = None

    @property
    def question(self) -> dict[str, Any]:
        return dict(files.read_json(self.folder / "question.json"))

    @property
    def answer(self) -> dict[str, Any] | None:
        answer: dict[str, Any] | None = files.read_json(self.folder / "answer.json")
        return answer

    @property
    def is_live(self) -> bool:
        return self.state is None or self.state.is_waiting or self.state.is_running


def probe_nodes(config: Config, live: dict[str, LivePartition], seconds: int) -> Iterator[Finding]:
    sent, slurm_cluster = [], query_settings().get("ClusterName", "")
    for partition in partitions_to_probe(config, live):
        try:
            sent.append(_send(config, partition, live, slurm_cluster))
        except RequestError as error:
            yield from_refusal("job", str(error), partition)
    if sent:
        jobs = ", ".join(f"{job.job_id} in {job.partition}" for job in sent)
        print(f"Waiting for job {jobs}. After Ctrl-C, the next `doctor` takes them up.", file=sys.stderr, flush=True)
    _wait(sent, seconds)
    for job in sent:
        if answer := job.answer:
            with contextlib.suppress(OSError):
                keep_measurement(job.question, answer)
        for finding in _judge_answer(job.question, answer) if answer else [_judge_silence(job)]:
            yield dataclasses.replace(finding, partition=job.partition)
        if answer or not job.is_live:
            (job.folder / "job-id").unlink(missing_ok=True)  # the next doctor sends a new job


def partitions_to_probe(config: Config, live: dict[str, LivePartition]) -> list[str]:
    """Those with GPUs, unless `partition=` names others, none has any, or the CPU is asked for."""
    if config.partition != "auto":
        return [name.strip() for name in config.partition.split(",")]
    names = [name for name in config.cluster.partitions or live if name in live]
    wants_gpus = config.device != "cpu" and config.gpus != 0
    return [name for name in names if bool(live[name].gpus_per_node) == wants_gpus] or names


def _send(asked: Config, partition: str, live: dict[str, LivePartition], slurm_cluster: str) -> ProbeJob:
    """A job that an earlier doctor left in the queue is not sent twice."""
    cluster = dataclasses.replace(asked.cluster, default_cpus=1, default_mem="4G", default_time="10m", mail_user=None)
    settings = asked.job | {"resumable": False}
    config = resolve_resources(dataclasses.replace(asked, cluster=cluster, partition=partition, job=settings), live)
    folder = Path(config.runs_dir, ".doctor", quote(partition, safe=""))
    script = render("doctor.sbatch.j2", config, folder=str(folder), python=job_python(config))
    digest = hashlib.sha256(script.encode()).hexdigest()
    if earlier := files.read_object(folder / "job-id"):
        if earlier["script"] == digest:
            return ProbeJob(partition, folder, earlier["id"])
        if live_jobs := query_queue((), ()).live_jobs_of((folder / "job.sbatch").resolve()):
            call("scancel", *live_jobs)

    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(PACKAGE, folder / "code" / "launcher", ignore=shutil.ignore_patterns("__pycache__"))
    described = config.cluster.partitions.get(partition)
    question = {
        "gpu_memory": described and described.gpu_memory,
        "has_several_gpus": len(live[partition].gpu_types) > 1 and not config.cluster.gpu_type,
        "measurement_file": str(measurement_file(slurm_cluster, partition)),
        "cache_mark": str(_mark_cache()),
    }
    files.write_json(folder / "question.json", question)
    files.write_text(folder / "config.yaml", dump_yaml(dataclasses.asdict(config)))
    files.write_text(folder / "job.sbatch", script)
    job_id = submit(folder / "job.sbatch", config)
    files.write_json(folder / "job-id", {"id": job_id, "script": digest})
    return ProbeJob(partition, folder, job_id)


def _mark_cache() -> Path:
    """A file by which a node can tell this cache from a local folder of the same name."""
    cache = hub_cache()
    try:
        (cache / _CACHE_MARK).touch()
    except OSError:
        return cache
    return cache / _CACHE_MARK


def _wait(jobs: list[ProbeJob], seconds: float) -> None:
    """The folders are watched, and Slurm is asked ever more seldom."""
    deadline, pause, next_query = time.monotonic() + seconds, 2.0, 0.0
    while waiting := [job for job in jobs if job.is_live and not job.answer]:
        now = time.monotonic()
        if now >= min(next_query, deadline):
            states = query_queue((), [job.job_id for job in waiting]).jobs
            for job in waiting:
                job.state = states.get(job.job_id, job.state)
            next_query, pause = now + pause, min(pause * 1.5, _LONGEST_PAUSE_S)
        if now >= deadline:
            return
        time.sleep(0.5)


def _judge_silence(job: ProbeJob) -> Finding:
    state, log = job.state, job.folder / "job.log"
    if job.is_live or state is None:
        how = " ".join(filter(None, [state.state.lower(), state.reason and f"({state.reason})"])) if state else "queued"
        fix = "repeat `doctor` later: it takes up this job's answer"
        return Finding("warning", "job", f"job {job.job_id} is still {how}", fix)
    said = files.read_tail(log, 2000).strip().rpartition("\n")[2]
    if said.startswith("retorta: "):
        return from_refusal("job", said.removeprefix("retorta: "))
    if not log.exists() and state.state != "CANCELLED":
        found = f"job {job.job_id} ended ({state.state}) without a log: its node may not see {job.folder.parents[1]}"
        return Finding("problem", "shared folder", found, "choose a runs_dir on a shared file system")
    found = f"job {job.job_id} ended ({state.state}) without an answer" + (f": {said}" if said else "")
    return Finding("problem", "job", found, f"read {log}, and repeat `doctor`")


def _judge_answer(question: dict[str, Any], answer: dict[str, Any]) -> Iterator[Finding]:
    yield Finding("ok", "shared folder", f"{answer['node']} reads and writes the run folder")
    yield from _judge_gpus(question, answer["gpu_check"])
    version, limit = answer["cgroup_version"], answer["cgroup_limit"]
    cgroup = f"cgroup v{version}" if version else "no cgroup"
    if limit and limit <= (answer["allocated"] or limit):
        yield Finding("ok", "memory", f"{cgroup} limits the job to {format_bytes(limit)}")
    else:
        yield Finding("ok", "memory", f"{cgroup}, with no limit of the job's own: runs keep to what Slurm allocates")
    reason = answer["hub_unreachable"]
    yield Finding("ok", "hub", f"not reached ({reason}): submission downloads for the job" if reason else "reached")
    if not answer["sees_cache"]:
        fix = "export HF_HOME=FOLDER, on a shared file system"
        yield Finding("problem", "model cache", f"{answer['node']} does not see the login node's", fix)


def _judge_gpus(question: dict[str, Any], check: dict[str, Any]) -> Iterator[Finding]:
    driver, torch = check["driver"], check["torch"]
    if check["cause"]:
        found, _, fix = check["cause"].removesuffix("; or train on the CPU with device=cpu.").partition(", so ")
        major = (driver["cuda"] or "").partition(".")[0]
        if fix.startswith("install a") and major in _ENVIRONMENTS and "LD_LIBRARY_PATH" not in fix:
            fix += f": `retorta env {_ENVIRONMENTS[major]}` builds one, and env={_ENVIRONMENTS[major]} uses it"
        yield Finding("problem", "gpu", found, fix or "train on the CPU with device=cpu")
    elif check["gpus"]:
        versions = f"{driver['version']} (up to CUDA {driver['cuda']}) runs torch {torch['version']}"
        yield Finding("ok", "driver", f"{versions} (CUDA {torch['cuda']})")
        gpu = check["gpus"][0]
        found = f"{gpu['name']}, {format_bytes(gpu['total_bytes'])}, capability {gpu['capability']}"
        if question["has_several_gpus"]:
            fix = "give the smallest one's gpu_memory in the cluster file, or choose one with cluster.gpu_type"
            yield Finding("warning", "gpu", f"{found}, but the partition has other types too", fix)
        else:
            yield Finding("ok", "gpu", f"{found}; `plan` now uses this")
    for warning in check["warnings"]:
        yield Finding("warning", "gpu", warning, "tell the cluster's administrators if it lasts")
