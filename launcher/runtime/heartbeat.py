"""A worker's thread that tells the supervisor whether its rank is at work, and what it has used."""

import contextlib
import dataclasses
import resource
import sys
import threading
import time
from pathlib import Path
from typing import Any

import psutil

from launcher import files
from launcher.node.budget import read_footprint, sum_counters
from launcher.runtime.ranks import Report

_LONGEST_GAP_S = 10.0
# The housekeeping threads of a stuck process stay well below these.
_BUSY_BYTES_PER_S = 4096
_BUSY_CPU_SHARE = 0.02


class Heartbeat:
    def __init__(self, report: Report, file: Path) -> None:
        self.report = report
        self.gpu_uuid: str | None = None
        self.counts_cpu = True
        """Until the job reports steps. From then on, CPU time may be a rank spinning in a collective."""
        self.may_spin = False
        """Whether that holds before the first step and after the last one too."""
        self._file = file
        self._lock = threading.Lock()
        self._gpu_samples: list[float] = []

    def start(self, hang_after_s: float) -> None:
        self.update()
        threading.Thread(target=self._watch, args=[min(hang_after_s / 5, _LONGEST_GAP_S)], daemon=True).start()

    def beat(self) -> None:
        self.report.signs_of_life += 1

    def update(self, **changes: Any) -> None:
        usages = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
        peak = max(usage.ru_maxrss for usage in usages) * (1 if sys.platform == "darwin" else 1024)
        with self._lock, contextlib.suppress(OSError):  # a full disk is for the job to meet
            vars(self.report).update(changes)
            self.report.host_peak_bytes = max(self.report.host_peak_bytes, peak)
            self.report.cpu_seconds = max(self.report.cpu_seconds, sum(u.ru_utime + u.ru_stime for u in usages))
            files.write_json(self._file, dataclasses.asdict(self.report))

    def _watch(self, gap_s: float) -> None:
        moved, cpu_seconds = _read_work()
        while True:
            time.sleep(gap_s)
            moved_before, cpu_before = moved, cpu_seconds
            moved, cpu_seconds = _read_work()
            # A child that ends takes its counts along, so a fall is work too.
            is_moving_data = abs(moved - moved_before) > _BUSY_BYTES_PER_S * gap_s
            is_computing = abs(cpu_seconds - cpu_before) > max(_BUSY_CPU_SHARE * gap_s, 0.05)
            if is_moving_data or (is_computing and self.counts_cpu and not self.may_spin):
                self.beat()
            self._sample_gpu()
            self.update(
                host_peak_bytes=max(self.report.host_peak_bytes, read_footprint().resident),
                cpu_seconds=max(self.report.cpu_seconds, cpu_seconds),
            )

    def _sample_gpu(self) -> None:
        if not self.gpu_uuid:
            return
        from launcher.node import nvml

        used_bytes, busy = nvml.read_use(self.gpu_uuid)
        if used_bytes is not None:
            self.report.gpu_peak_bytes = max(self.report.gpu_peak_bytes or 0, used_bytes)
        if busy is not None:
            self._gpu_samples.append(busy)
            self.report.gpu_busy = round(sum(self._gpu_samples) / len(self._gpu_samples), 3)


def _read_work() -> tuple[int, float]:
    """Bytes moved and CPU seconds, of this process and its children, less what this thread has spent on looking."""
    this = psutil.Process()
    children = this.children(recursive=True)
    moved_bytes, cpu_seconds = _moved_bytes("self") - _moved_bytes("thread-self"), -time.thread_time()
    for process in (this, *children):
        with contextlib.suppress(psutil.Error):
            cpu_seconds += sum(process.cpu_times()[:4])
    return moved_bytes + sum(_moved_bytes(str(child.pid)) for child in children), cpu_seconds


def _moved_bytes(process: str) -> int:
    """Through system calls and through mapped files."""
    return sum_counters(f"{process}/io", "rchar|wchar|read_bytes")
