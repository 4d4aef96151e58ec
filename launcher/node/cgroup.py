"""Reading the memory and CPU limits of this process's cgroups, v1 or v2. Nothing here writes."""

import os
import re
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_UNLIMITED = 2**60  # v1 writes "no limit" as a number near 2**63 that varies by kernel

# The kernel frees these before it kills. The file lists hold mapped files too, but neither tmpfs nor
# locked pages, which `file` and `cache` would include.
_RECLAIMABLE_V1 = ("total_active_file", "total_inactive_file")
_RECLAIMABLE_V2 = ("active_file", "inactive_file", "slab_reclaimable")


class Limit(NamedTuple):
    """In bytes, for all the processes under one cgroup."""

    limit: int
    used: int


def memory_limits(root: Path = Path("/")) -> list[Limit]:
    """Each limited cgroup from leaf to root. Slurm limits the job, not the leaf."""
    folders = _leaf_to_root(root, "memory")
    limits = (_memory_limit(folder, is_top=folder == folders[-1]) for folder in folders)
    return [limit for limit in limits if limit]


def cpu_quota(root: Path = Path("/")) -> float | None:
    """The tightest quota, in CPUs."""
    quotas = []
    for folder in _leaf_to_root(root, "cpu"):
        v2 = _read(folder / "cpu.max")
        text = v2 or f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
        if match := re.fullmatch(r"([1-9]\d*) ([1-9]\d*)", text):
            quotas.append(int(match[1]) / int(match[2]))
    return min(quotas, default=None)


def memory_version() -> int | None:
    memberships = _memberships(Path("/"))
    return 1 if "memory" in memberships else 2 if "" in memberships else None


def _memory_limit(folder: Path, *, is_top: bool) -> Limit | None:
    lines = re.findall(r"^(\w+) (\d+)$", _read(folder / "memory.stat"), re.MULTILINE)
    stat = {key: int(value) for key, value in lines}
    reclaimable: tuple[str, ...]
    if (usage := _number(folder / "memory.current")) is not None:
        # Over memory.high nothing is killed, but the job is throttled almost to a halt.
        limits = [_number(folder / "memory.max"), _number(folder / "memory.high")]
        reclaimable = _RECLAIMABLE_V2
    elif (usage := _number(folder / "memory.usage_in_bytes")) is not None:
        # A container cannot see the cgroups above its own, but v1 tells their tightest limit.
        above = stat.get("hierarchical_memory_limit") if is_top else None
        limits = [_number(folder / "memory.limit_in_bytes"), above]
        reclaimable = _RECLAIMABLE_V1
    else:
        return None
    limit = min((limit for limit in limits if limit is not None), default=_UNLIMITED)
    used = max(usage - sum(stat.get(key, 0) for key in reclaimable), 0)
    return Limit(limit, used) if limit < _UNLIMITED else None


def _memberships(root: Path) -> dict[str, PurePosixPath]:
    """This process's cgroups, by v1's controllers; v2's has an empty name."""
    lines = re.findall(r"^\d+:([^:\n]*):(/.*)$", _read(root / "proc/self/cgroup"), re.M)
    return {name: PurePosixPath(path) for controllers, path in lines for name in controllers.split(",")}


def _leaf_to_root(root: Path, controller: str) -> list[Path]:
    memberships = _memberships(root)
    is_v1 = controller in memberships  # in a hybrid system a controller is on one side only
    leaf = memberships.get(controller if is_v1 else "")
    if leaf is None or ".." in leaf.parts:  # moved out of its cgroup namespace, where nothing can be read
        return []
    # A container's mount shows only its own part of the hierarchy. Of several mounts, the widest tells most.
    views = [
        (leaf.relative_to(shown) if leaf.is_relative_to(shown) else PurePosixPath(), mount_point)
        for mount_point, shown in _mounts(root, controller if is_v1 else None).items()
    ]
    if not views:
        return []
    inside, mount_point = max(views, key=lambda view: len(view[0].parts))
    return [root / mount_point.lstrip("/") / part for part in (inside, *inside.parents)]


def _mounts(root: Path, v1_controller: str | None) -> dict[str, str]:
    """The cgroup that each mount point shows. A later mount hides an earlier one at the same point."""
    line = r"^\d+ \d+ \S+ (\S+) (\S+) .* - (cgroup2?) \S* (\S+)$"
    return {
        _unescape(mount_point): _unescape(shown)
        for shown, mount_point, kind, options in re.findall(line, _read(root / "proc/self/mountinfo"), re.M)
        if (v1_controller in options.split(",") if v1_controller else kind == "cgroup2")
    }


def _unescape(path: str) -> str:
    """mountinfo writes a space, tab, newline or backslash in octal."""
    return re.sub(r"\\(040|011|012|134)", lambda match: chr(int(match[1], 8)), path)


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()  # anyone's mount can have a name that is not UTF-8
    except OSError:
        return ""


def _number(path: Path) -> int | None:
    return int(text) if (text := _read(path)).isdecimal() else None
