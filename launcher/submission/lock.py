"""Making commands take turns at a runs folder, so that two at once do not both submit one run."""

import contextlib
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path

from launcher import files
from launcher.errors import RequestError

_STALE_S = 300


@contextlib.contextmanager
def claiming(runs_dir: Path) -> Iterator[None]:
    """By creating a file, which works on NFS and Lustre. The claim of a command that died is taken over."""
    claim = runs_dir / ".submitting"
    while True:
        try:
            runs_dir.mkdir(parents=True, exist_ok=True)
            if _try(claim):
                break
        except OSError as error:
            raise RequestError(f"Cannot write {runs_dir} ({error.strerror}): choose another runs_dir=.") from None
        time.sleep(0.1)
    try:
        yield
    finally:
        claim.unlink(missing_ok=True)


def _try(claim: Path) -> bool:
    try:
        files.write_json(claim, {"node": socket.gethostname(), "pid": os.getpid()}, exclusive=True)
    except FileExistsError:
        with contextlib.suppress(FileNotFoundError):
            if _is_abandoned(claim):
                claim.unlink()
        return False
    return True


def _is_abandoned(claim: Path) -> bool:
    import psutil

    if time.time() - claim.stat().st_mtime > _STALE_S:
        return True
    holder = files.read_json(claim)
    return bool(holder) and holder["node"] == socket.gethostname() and not psutil.pid_exists(holder["pid"])
