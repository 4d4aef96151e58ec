"""A lock on a runs folder, so that two commands at once do not both submit one run."""

import contextlib
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from launcher import files
from launcher.errors import RequestError

_STALE_S = 300


@contextlib.contextmanager
def locked(runs_dir: Path) -> Iterator[None]:
    """By creating a file, which works on NFS and Lustre. The lock of a command that died is taken over."""
    lock = runs_dir / ".submitting"
    while True:
        try:
            runs_dir.mkdir(parents=True, exist_ok=True)
            if _try(lock):
                break
        except OSError as error:
            raise RequestError(f"Cannot write {runs_dir} ({error.strerror}): choose another runs_dir=.") from None
        time.sleep(0.1)
    try:
        yield
    finally:
        lock.unlink(missing_ok=True)


def _try(lock: Path) -> bool:
    try:
        files.write_json(lock, {"node": socket.gethostname(), "pid": os.getpid()}, exclusive=True)
    except FileExistsError:
        with contextlib.suppress(FileNotFoundError):
            if _is_abandoned(lock):
                lock.unlink()
        return False
    return True


def _is_abandoned(lock: Path) -> bool:
    if time.time() - lock.stat().st_mtime > _STALE_S:
        return True
    holder = files.read_json(lock)
    return bool(holder) and holder["node"] == socket.gethostname() and not psutil.pid_exists(holder["pid"])
