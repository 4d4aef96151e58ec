"""What NFS and Lustre do otherwise than a local disk. See docs/file-systems.md.

- An NFS client remembers that a name was missing until it sees the folder change, and trusts what it knows of a folder
  or a file for up to a minute. Opening either makes it ask the server again, which `stat` does not.
- A file that another node replaces while it is being read gives ESTALE.
- Lustre renames on its metadata server while the content may still be in the client's memory.
- Every open is a request to a server that all users share, so whatever polls does it seldom there.
"""

import contextlib
import errno
import functools
import os
from pathlib import Path
from typing import BinaryIO

import psutil

_NETWORKED = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "panfs", "wekafs", "cifs", "smb", "fuse.")
_STALE_TRIES = 5


def refresh_folder(folder: Path) -> None:
    """Call it before looking in `folder` for what another node has made, or this one may miss that for a minute."""
    try:
        os.close(os.open(folder, os.O_RDONLY))
    except FileNotFoundError:
        if folder != folder.parent:
            refresh_folder(folder.parent)
    except OSError:  # whoever looks next meets the same error
        pass


def exists(path: Path) -> bool:
    refresh_folder(path.parent)
    return path.exists()


def open_to_read(file: Path) -> BinaryIO:
    """Also a file that another node has only just made."""
    try:
        return file.open("rb")
    except FileNotFoundError:
        refresh_folder(file.parent)
        return file.open("rb")


def stat(file: Path) -> os.stat_result:
    """With the size and the time that the file has now."""
    with open_to_read(file) as opened:
        return os.fstat(opened.fileno())


def read_bytes(file: Path, tries: int = _STALE_TRIES) -> bytes:
    """Also of a file that another node keeps replacing."""
    try:
        with open_to_read(file) as opened:
            return opened.read()
    except OSError as error:
        if error.errno != errno.ESTALE or tries == 1:
            raise
        return read_bytes(file, tries - 1)


def write_durably(file: Path, content: bytes) -> None:
    """Before it is renamed, or a node's crash could leave the name without the content."""
    with file.open("wb") as written:
        written.write(content)
        written.flush()
        os.fsync(written.fileno())


def sync(file: Path) -> None:
    """Likewise, for a file that other code has written."""
    with file.open("rb") as written:
        os.fsync(written.fileno())


def link_once(source: Path, path: Path) -> None:
    """Raise FileExistsError if the name is taken. This is atomic on NFS and Lustre, where flock may not work."""
    try:
        os.link(source, path)
    except FileExistsError:
        if stat(source).st_nlink != 2:  # NFS may repeat a call whose answer was lost, and meet its own link
            raise


def pause_s(folder: Path, *, local: float, networked: float) -> float:
    """How long to wait between two looks at `folder`, or two writes there."""
    return networked if mount_of(folder)[1].startswith(_NETWORKED) else local


@functools.lru_cache(64)
def mount_of(folder: Path) -> tuple[str, str]:
    """The mount point and the type of its file system; empty if they cannot be told."""
    with contextlib.suppress(OSError, ValueError):
        real = folder.resolve()
        mounts = [mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)]
        deepest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint))  # the last covers the others
        return deepest.mountpoint, deepest.fstype
    return "", ""
