"""Hashes of all the content of files and folders. What is large is read once, and again only when it has changed."""

import contextlib
import glob
import hashlib
import os
import stat
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

from launcher import files
from launcher.locations import state_folder

Listing = list[tuple[str, str, os.stat_result]]
"""For each file, its name within the source, its path and its status."""

_REMEMBERED_BYTES, _REMEMBERED_FILES = 4 * 2**20, 100
_SLOW_BYTES = 2**30
_NOT_CONTENT = (".git", "__pycache__", ".DS_Store")


def file_digest(path: Path) -> bytes:
    """SHA-256."""

    def read() -> bytes:
        if status.st_size > _SLOW_BYTES:
            print(f"Reading all of {path} once, to know it by its content.", file=sys.stderr, flush=True)
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    status = path.stat()
    return _remembered(path, [("", str(path), status)], read) if status.st_size >= _REMEMBERED_BYTES else read()


def content_hash(source: Path, skipped: Collection[Path] = ()) -> str:
    """Of a file, or of a folder's or a pattern's files with their names. It does not depend on where they lie."""
    listing = list_files(source, skipped)

    def read() -> bytes:
        digest = hashlib.sha256()
        for name, path, _ in listing:
            digest.update(os.fsencode(name and f"{name}\0") + file_digest(Path(path)))
        return digest.digest()

    return (_remembered(source, listing, read) if len(listing) >= _REMEMBERED_FILES else read()).hex()


def list_files(source: Path, skipped: Collection[Path] = ()) -> Listing:
    """In order, through links, and less the `skipped` folders."""
    unwanted = {_identity(path.stat()) for path in (*skipped, state_folder()) if path.exists()}
    if source.exists():
        return sorted(_walk("", str(source), unwanted), key=lambda file: file[0])
    matches = sorted(glob.glob(str(source), recursive=True))  # noqa: PTH207
    return [file for path in matches for file in list_files(Path(path), skipped)]


def _walk(name: str, path: str, unwanted: set[tuple[int, int]]) -> Iterator[tuple[str, str, os.stat_result]]:
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path for each of a million files would take seconds)
    except FileNotFoundError:  # a link that leads nowhere
        return
    if stat.S_ISREG(status.st_mode):
        yield name, path, status
    elif stat.S_ISDIR(status.st_mode) and not (name and _identity(status) in unwanted):
        inside = unwanted | {_identity(status)}  # a link may lead back here
        for entry in os.listdir(path):  # noqa: PTH208
            if entry not in _NOT_CONTENT:
                yield from _walk(f"{name}/{entry}", f"{path}/{entry}", inside)


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _remembered(source: Path, listing: Listing, read: Callable[[], bytes]) -> bytes:
    """While the files' stamps stay the same. A program can set a modification time back, but not a change time."""
    note = state_folder() / "digests" / hashlib.sha256(os.fsencode(source.absolute())).hexdigest()[:32]
    stamp = _stamp((name, status) for name, _, status in listing)
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        if (known := files.read_object(note))["stamp"] == stamp:
            return bytes.fromhex(known["digest"])
    _outwait_clock_tick(max(status.st_ctime_ns for *_, status in listing))
    digest = read()
    with contextlib.suppress(OSError):  # a home may be full
        if _stamp((name, os.stat(path)) for name, path, _ in listing) == stamp:  # noqa: PTH116
            note.parent.mkdir(parents=True, exist_ok=True)
            files.write_json(note, {"stamp": stamp, "digest": digest.hex()})
    return digest


def _stamp(statuses: Iterable[tuple[str, os.stat_result]]) -> str:
    lines = (f"{name} {s.st_ino} {s.st_size} {s.st_mtime_ns} {s.st_ctime_ns}" for name, s in statuses)
    return hashlib.sha256(os.fsencode("\0".join(lines))).hexdigest()


def _outwait_clock_tick(changed_ns: int) -> None:
    """A second edit within the tick of the first would leave the same stamp. Lustre's tick is a whole second."""
    tick_s = 0.02 if changed_ns % 10**9 else 1.0
    time.sleep(min(max(changed_ns / 1e9 + tick_s - time.time(), 0), tick_s))
