"""Sending a short job to a partition, and waiting for its answer."""

import dataclasses
import hashlib
import shutil
import time
from pathlib import Path
from typing import Any
from urllib.parse import quote

from launcher import files
from launcher.config.schema import Config
from launcher.config.stored import dump_yaml
from launcher.doctor import hub
from launcher.locations import PACKAGE
from launcher.requests.resources import resolve_resources
from launcher.slurm.measurements import measurement_file
from launcher.slurm.partitions import LivePartition
from launcher.slurm.script import job_python, render
from launcher.slurm.submit import submit
from launcher.slurm.tools import JobState, call, query_queue

_CACHE_MARK = ".retorta-doctor"
_LONGEST_PAUSE_S = 30


@dataclasses.dataclass
class Visit:
    partition: str
    folder: Path
    job_id: str
    state: JobState | None = None

    @property
    def question(self) -> dict[str, Any]:
        return dict(files.read_json(self.folder / "question.json"))

    @property
    def answer(self) -> dict[str, Any] | None:
        # Listing the folder makes NFS look again, where it would remember for a minute that the file is missing.
        is_there = any(file.name == "answer.json" for file in self.folder.iterdir())
        answer: dict[str, Any] | None = files.read_json(self.folder / "answer.json") if is_there else None
        return answer

    @property
    def is_live(self) -> bool:
        return self.state is None or self.state.is_waiting or self.state.is_running

    def close(self) -> None:
        """The next doctor sends a new job. The log stays until then."""
        (self.folder / "job-id").unlink(missing_ok=True)


def partitions_to_visit(config: Config, live: dict[str, LivePartition]) -> list[str]:
    """Those with GPUs, unless `partition=` names others, none has any, or the CPU is asked for."""
    if config.partition != "auto":
        return [name.strip() for name in config.partition.split(",")]
    names = [name for name in config.cluster.partitions or live if name in live]
    wants_gpus = config.device != "cpu" and config.gpus != 0
    return [name for name in names if bool(live[name].gpus_per_node) == wants_gpus] or names


def send(asked: Config, partition: str, live: dict[str, LivePartition], slurm_cluster: str) -> Visit:
    """A job that an earlier doctor left in the queue is not sent twice."""
    cluster = dataclasses.replace(asked.cluster, default_cpus=1, default_mem="4G", default_time="10m", mail_user=None)
    job = asked.job | {"resumable": False}
    config = resolve_resources(dataclasses.replace(asked, cluster=cluster, partition=partition, job=job), live)
    folder = Path(config.runs_dir, ".doctor", quote(partition, safe=""))
    script = render("doctor.sbatch.j2", config, folder=str(folder), python=job_python(config))
    digest = hashlib.sha256(script.encode()).hexdigest()
    if earlier := files.read_json(folder / "job-id"):
        if earlier["script"] == digest:
            return Visit(partition, folder, earlier["id"])
        if (folder / "job.sbatch").resolve() in (live_jobs := query_queue((), ()).live_by_script):
            call("scancel", *live_jobs[(folder / "job.sbatch").resolve()])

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
    return Visit(partition, folder, job_id)


def _mark_cache() -> Path:
    """A file by which a node can tell this cache from a local folder of the same name."""
    cache = hub.cache_folder()
    try:
        (cache / _CACHE_MARK).touch()
    except OSError:
        return cache
    return cache / _CACHE_MARK


def wait(visits: list[Visit], seconds: float) -> None:
    """The folders are watched, and Slurm is asked ever more seldom."""
    deadline, pause, next_query = time.monotonic() + seconds, 2.0, 0.0
    while waiting := [visit for visit in visits if visit.is_live and not visit.answer]:
        now = time.monotonic()
        if now >= min(next_query, deadline):
            states = query_queue((), [visit.job_id for visit in waiting]).jobs
            for visit in waiting:
                visit.state = states.get(visit.job_id, visit.state)
            next_query, pause = now + pause, min(pause * 1.5, _LONGEST_PAUSE_S)
        if now >= deadline:
            return
        time.sleep(0.5)
