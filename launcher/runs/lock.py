"""One process at a time, by a file, which works on NFS and Lustre where flock may not."""

import contextlib
import itertools
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from launcher import files, shared_disk
from launcher.errors import refusing_os_errors
from launcher.runs.state import is_running

_STALE_S = 300
_SILENT_TRIES = 50


def changing_runs(runs_dir: Path) -> contextlib.AbstractContextManager[Callable[[], None]]:
    """For a command that submits or deletes, so that no other submits the same run, or one that needs what goes."""
    return locked(runs_dir / ".submitting")


@contextlib.contextmanager
def locked(lock: Path, fix: str = "choose another runs_dir=") -> Iterator[Callable[[], None]]:
    """Yield a function to call now and then in long work, or another machine takes the lock for abandoned."""
    with refusing_os_errors(f"write {lock.parent}", fix):
        lock.parent.mkdir(parents=True, exist_ok=True)
        for tries in itertools.count():
            if _try_lock(lock):
                break
            if tries == _SILENT_TRIES:
                holder = files.read_object(lock)
                print(
                    f"Waiting for process {holder.get('pid')} on {holder.get('node')}, which holds {lock}.",
                    file=sys.stderr,
                )
            time.sleep(shared_disk.pause_s(lock.parent, local=0.1, networked=0.5))
    try:
        yield lambda: os.utime(lock)
    finally:
        lock.unlink(missing_ok=True)


def _try_lock(lock: Path) -> bool:
    try:
        files.write_json(lock, {"node": socket.gethostname(), "pid": os.getpid()}, exclusive=True)
    except FileExistsError:
        with contextlib.suppress(FileNotFoundError, PermissionError):
            status = shared_disk.stat(lock)
            if _is_abandoned(lock, status.st_mtime) and shared_disk.stat(lock).st_mtime_ns == status.st_mtime_ns:
                lock.unlink()
        return False
    except FileNotFoundError:  # `clean` took the draft for an abandoned one
        lock.parent.mkdir(parents=True, exist_ok=True)
        return False
    return True


def _is_abandoned(lock: Path, touched: float) -> bool:
    holder = files.read_object(lock)
    if not isinstance(pid := holder.get("pid"), int):
        return True
    if holder.get("node") == socket.gethostname():
        return not is_running(pid, time.time() if time.time() - touched < _STALE_S else touched)
    return time.time() - touched > _STALE_S
