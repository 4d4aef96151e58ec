"""The memory that this process and its children occupy."""

import contextlib
import re
from pathlib import Path
from typing import NamedTuple

import psutil


class Footprint(NamedTuple):
    resident: int
    """The bytes that Slurm's polling counts: mapped files too, and shared pages once for each process."""
    held: int
    """The bytes that the kernel cannot take back, which leaves out mapped files."""


def read_footprint() -> Footprint:
    this = psutil.Process()
    children = this.children(recursive=True)
    resident = held = 0
    for process in (this, *children):
        with contextlib.suppress(psutil.Error):
            rss = process.memory_info().rss
            # Forked loader workers share their parent's pages. Only the slower smaps_rollup splits them.
            share = _sum_fields(process.pid, "smaps_rollup", "Pss_Anon|Pss_Shmem") if children else 0
            resident += rss
            held += share or _sum_fields(process.pid, "status", "RssAnon|RssShmem") or rss
    return Footprint(resident, held)


def _sum_fields(pid: int, file: str, names: str) -> int:
    """0 where the system has no such file or fields."""
    try:
        text = Path(f"/proc/{pid}/{file}").read_text(errors="replace")
    except OSError:
        return 0
    return 1024 * sum(map(int, re.findall(rf"^(?:{names}):\s+(\d+) kB$", text, re.MULTILINE)))
