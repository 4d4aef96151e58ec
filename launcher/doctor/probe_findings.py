"""From what a compute node answered to findings."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from launcher import files
from launcher.config.units import format_bytes
from launcher.doctor.findings import Finding, from_refusal
from launcher.doctor.probe_jobs import Visit

_ENVIRONMENTS = {"12": "basetorch", "13": "torch-cuda13"}


def judge_visit(visit: Visit) -> list[Finding]:
    found = judge_answer(visit.question, answer) if (answer := visit.answer) else [_judge_silence(visit)]
    return [dataclasses.replace(finding, partition=visit.partition) for finding in found]


def _judge_silence(visit: Visit) -> Finding:
    state, log = visit.state, visit.folder / "job.log"
    if visit.is_live or state is None:
        how = " ".join(filter(None, [state.state.lower(), state.reason and f"({state.reason})"])) if state else "queued"
        fix = "repeat `doctor` later: it takes up this job's answer"
        return Finding("warning", "job", f"job {visit.job_id} is still {how}", fix)
    said = files.read_tail(log, 2000).strip().rpartition("\n")[2]
    if said.startswith("retorta: "):
        return from_refusal("job", said.removeprefix("retorta: "))
    if not log.exists() and state.state != "CANCELLED":
        found = (
            f"job {visit.job_id} ended ({state.state}) without a log: its node may not see {visit.folder.parents[1]}"
        )
        return Finding("problem", "shared folder", found, "choose a runs_dir on a shared file system")
    found = f"job {visit.job_id} ended ({state.state}) without an answer" + (f": {said}" if said else "")
    return Finding("problem", "job", found, f"read {log}, and repeat `doctor`")


def judge_answer(question: dict[str, Any], answer: dict[str, Any]) -> Iterator[Finding]:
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
