"""Reading the memory and CPU limits of this process's cgroups, v1 or v2. Nothing here writes."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_UNLIMITED = 2**60  # v1 writes "no limit" as a number near 2**63 that varies by kernel


def memory_limits(root: Path = Path("/")) -> list[tuple[int, int]]:
    """Limit and use, in bytes, of each limited cgroup from leaf to root. Slurm limits the job, not the leaf."""
    limits = []
    for folder in _leaf_to_root(root, "memory"):
        is_v2 = (folder / "memory.max").exists()
        limit = _number(folder / ("memory.max" if is_v2 else "memory.limit_in_bytes"))
        usage = _number(folder / ("memory.current" if is_v2 else "memory.usage_in_bytes"))
        if limit is None or usage is None or limit >= _UNLIMITED:
            continue
        # Reading a file fills the cgroup with page cache, which the kernel frees sooner than kill.
        stat = dict(re.findall(r"^(\w+) (\d+)$", _read(folder / "memory.stat"), re.MULTILINE))
        prefix = "" if is_v2 else "total_"
        cache = sum(int(stat.get(prefix + key, 0)) for key in ("active_file", "inactive_file"))
        limits.append((limit, max(usage - cache, 0)))
    return limits


def cpu_quota(root: Path = Path("/")) -> float | None:
    """The tightest quota, in CPUs."""
    quotas = []
    for folder in _leaf_to_root(root, "cpu"):
        v1 = [_read(folder / "cpu.cfs_quota_us"), _read(folder / "cpu.cfs_period_us")]
        quota, period = _read(folder / "cpu.max").split() or v1
        if quota.isdigit() and period.isdigit():
            quotas.append(int(quota) / int(period))
    return min(quotas, default=None)


def _leaf_to_root(root: Path, controller: str) -> Iterator[Path]:
    memberships = {}
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        memberships |= dict.fromkeys(controllers.split(","), PurePosixPath(path))
    is_v1 = controller in memberships  # in a hybrid system a controller is on one side only
    if (leaf := memberships.get(controller if is_v1 else "")) is None:
        return
    for line in _read(root / "proc/self/mountinfo").splitlines():
        mount, _, source = line.partition(" - ")
        kind, *_, options = source.split()
        if not (kind == "cgroup" and controller in options.split(",") if is_v1 else kind == "cgroup2"):
            continue
        shown, mount_point = mount.split()[3:5]
        # A container's mount shows only its own part of the hierarchy.
        inside = leaf.relative_to(shown) if leaf.is_relative_to(shown) else PurePosixPath()
        yield from (root / mount_point.lstrip("/") / part for part in (inside, *inside.parents))
        return


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _number(path: Path) -> int | None:
    return int(text) if (text := _read(path)).isdigit() else None
