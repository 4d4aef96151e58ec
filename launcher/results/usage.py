"""What a run used against what it asked for, and the request that would have done."""

import dataclasses
import math
from typing import Any

from launcher.config.schema import Config
from launcher.config.units import format_bytes, format_mib, format_minutes, parse_mib, parse_minutes
from launcher.results.figures import is_number
from launcher.runs.folder import Attempt, RunFolder

_MARGIN = 1.25
_SPARE_MINUTES = 10  # to start, and for the warning that comes before the time limit
_IDLE_GPU = 0.5


@dataclasses.dataclass(frozen=True)
class Usage:
    """Over all attempts. A figure that nobody measured is None."""

    seconds: float
    host_peak_bytes: int | None
    """Of the fullest node."""
    cpus_busy: float | None
    """The mean, for each rank."""
    gpu_peak_bytes: int | None
    gpu_limit_bytes: int | None
    gpu_busy: float | None


def usage_rows(run: RunFolder) -> dict[str, str]:
    """For people; none until an attempt has ended."""
    if not (usage := read_usage(run)):
        return {}
    config, attempts = run.config(), run.attempts()
    on_slurm = attempts[-1].slurm_job_id is not None
    rows = {"time": format_seconds(usage.seconds) + (f" in {len(attempts)} attempts" if len(attempts) > 1 else "")}
    if on_slurm and config.time != "auto":
        rows["time"] += _against(usage.seconds / 60, parse_minutes(config.time), f"time={config.time}")
    if peak := usage.host_peak_bytes:
        asked = _against(peak / 2**20, parse_mib(config.mem), f"mem={config.mem}") if config.mem != "auto" else ""
        rows["host memory"] = f"{format_bytes(peak)} at the peak{asked}"
    if (busy := usage.cpus_busy) is not None:
        asked = _against(busy, config.cpus, f"cpus={config.cpus}") if config.cpus else ""
        rows["CPUs"] = f"{busy:.1f} busy{' in each rank' if config.world_size > 1 else ''}{asked}"
    if peak := usage.gpu_peak_bytes:
        limit = usage.gpu_limit_bytes
        rows["GPU memory"] = f"{format_bytes(peak)} at the peak"
        rows["GPU memory"] += _against(peak, limit, f"its {format_bytes(limit)}") if limit else ""
    if usage.gpu_busy is not None:
        advice = "; a larger train.batch_size may keep it busier" if usage.gpu_busy < _IDLE_GPU else ""
        rows["GPU use"] = f"{usage.gpu_busy:.0%} of the time{advice}"
    if request := sufficient_request(run, usage):
        rows["would do"] = " ".join(f"{key}={value}" for key, value in request.items())
    return rows


def read_usage(run: RunFolder) -> Usage | None:
    attempts, events = run.attempts(), run.events()
    if not any(attempt.ended for attempt in attempts):
        return None
    seconds = {attempt.number: end_of(attempt, events) - attempt.started for attempt in attempts}
    ends = [event for event in events if event["event"] == "attempt_ended" and event.get("attempt") in seconds]

    def most(key: str) -> int | None:
        return max((event[key] for event in events if is_number(event.get(key))), default=None)

    def per_second(amounts: dict[int, float]) -> float | None:
        total = sum(seconds[number] for number in amounts)
        return sum(amounts.values()) / total if total > 0 else None

    ranks = run.config().world_size
    cpu = {end["attempt"]: end["cpu_seconds"] / ranks for end in ends if end.get("cpu_seconds") is not None}
    gpu = {end["attempt"]: end["gpu_busy"] * seconds[end["attempt"]] for end in ends if end.get("gpu_busy") is not None}
    return Usage(
        seconds=sum(seconds.values()),
        host_peak_bytes=most("host_peak_bytes"),
        cpus_busy=per_second(cpu),
        gpu_peak_bytes=most("gpu_peak_bytes"),
        gpu_limit_bytes=most("gpu_limit_bytes"),
        gpu_busy=per_second(gpu),
    )


def end_of(attempt: Attempt, events: list[dict[str, Any]]) -> float:
    """For an attempt that runs, or that was killed, the time of its last event."""
    own = (e["time"] for e in events if e.get("attempt") == attempt.number and is_number(e.get("time")))
    return attempt.ended or max(own, default=attempt.started)


def sufficient_request(run: RunFolder, usage: Usage) -> dict[str, str]:
    """Only a run that completed on Slurm shows what is enough."""
    last = run.attempts()[-1]
    return enough_for(usage, run.config()) if last.outcome == "completed" and last.slurm_job_id else {}


def enough_for(usage: Usage, config: Config) -> dict[str, str]:
    """With a margin, but never more memory or CPUs than those with which the run did complete."""
    minutes = usage.seconds / 60 * _MARGIN + _SPARE_MINUTES
    request = {"time": format_minutes(_round_up(minutes, 5 if minutes <= 120 else 30))}
    if usage.host_peak_bytes:
        mib = usage.host_peak_bytes / 2**20 * _MARGIN
        enough = _round_up(mib, 256 if mib <= 2048 else 1024)
        request["mem"] = format_mib(enough if config.mem == "auto" else min(enough, parse_mib(config.mem)))
    if usage.cpus_busy is not None and config.cpus:
        request["cpus"] = str(min(max(math.ceil(usage.cpus_busy * _MARGIN), 1), config.cpus))
    if usage.gpu_peak_bytes:
        sizes = {name: parse_mib(p.gpu_memory) for name, p in config.cluster.partitions.items() if p.gpu_memory}
        fitting = [name for name, mib in sizes.items() if usage.gpu_peak_bytes * _MARGIN <= mib * 2**20]
        if set(fitting) - set(config.partition.split(",")):
            request["partition"] = ",".join(fitting)
    return request


def format_seconds(seconds: float) -> str:
    whole = round(seconds)
    if whole < 60:
        return f"{whole}s"
    return f"{whole // 60}m{whole % 60:02}s" if whole < 600 else format_minutes(round(seconds / 60))


def _against(used: float, asked: float, label: str) -> str:
    share = used / asked
    return f", {'under 1%' if share < 0.005 else f'{share:.0%}'} of {label}"


def _round_up(value: float, unit: int) -> int:
    return math.ceil(value / unit) * unit
