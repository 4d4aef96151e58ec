"""How much a user may still write in a folder: the disk's free space, or what their quota leaves if that is less."""

import contextlib
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from launcher import shared_disk

_TIMEOUT_S = 5
# A line of `quota` and of `lfs quota` alike: the file system, then the KiB used, the soft limit and the hard one.
_LINE = re.compile(r"^\s*(/.*?)\s+(\d+)\*?\s+(\d+)\s+(\d+)\s", re.MULTILINE)


class Room(NamedTuple):
    free_bytes: int
    limited_by: str
    """As the subject of a sentence."""


def room_in(folder: Path) -> Room:
    """A quota on a folder, as of a Lustre or XFS project, shows as that folder's disk."""
    folder = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.exists(path))  # noqa: PTH110
    mount, kind = shared_disk.mount_of(folder)
    if kind == "lustre":
        commands = {
            "your quota": ["lfs", "quota", "-q", "-u", str(os.getuid()), mount],
            "your group's quota": ["lfs", "quota", "-q", "-g", str(folder.stat().st_gid), mount],
        }
    else:
        commands = {
            "your quota": ["quota", "--no-wrap", "--show-mntpoint", "--hide-device", "--filesystem-list", mount]
        }
    quotas = (Room(left, whose) for whose, command in commands.items() for left in parse_quotas(_ask(command), mount))
    return min([Room(shutil.disk_usage(folder).free, "the disk"), *quotas])


def parse_quotas(text: str, mount: str) -> list[int]:
    """The bytes left under each limit. Past the soft one, writing fails once its grace has run out."""
    lines = (map(int, numbers) for where, *numbers in _LINE.findall(text) if where == mount)
    return [max(limit - used, 0) * 1024 for used, *limits in lines for limit in limits if limit]


def _ask(command: list[str]) -> str:
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_S).stdout
    return ""
