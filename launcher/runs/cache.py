"""The cache that the runs of one folder share: who uses which entry, and evicting those used longest ago.

An entry is a folder `KIND/KEY`. Each run notes those that it uses, as empty files in its own `state/cached/`.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from launcher import files, shared_disk
from launcher.errors import Damaged
from launcher.runs.folder import CACHE_FOLDER, RunFolder, list_runs
from launcher.runs.lock import locked
from launcher.runs.status import read_statuses

_running: list[RunFolder] = []
"""The run that this process works for."""


@contextlib.contextmanager
def working_for(run: RunFolder) -> Iterator[None]:
    _running.append(run)
    try:
        yield
    finally:
        _running.pop()


def use_cached(entry: Path) -> Path:
    """Call it before reading or writing `job.cache_dir / KIND / KEY`, which then stays while the run is live.

    Afterwards it may be evicted, to keep the cache within `cache_limit`. Return the same path.
    """
    for run in _running[-1:]:
        with _holding(run):
            (run.cached_dir / entry.parent.name).mkdir(parents=True, exist_ok=True)
            (run.cached_dir / entry.parent.name / entry.name).touch()
            shared_disk.refresh_folder(entry.parent)  # another node may have made it, or evicted it
            with contextlib.suppress(OSError):  # it is yet to be made, or a colleague made it
                os.utime(entry)
    return entry


def trim_cached(kind: Path, limit: int) -> None:
    """Evict from `job.cache_dir / KIND` until it has at most `limit` bytes, as far as the live runs allow."""
    for run in _running[-1:]:
        evict(run, limit, kind.name)


def used_by(run: RunFolder) -> set[Path]:
    return {_cache_of(run) / note.relative_to(run.cached_dir) for note in run.cached_dir.glob("*/*")}


def evict(run: RunFolder, limit: int, kind: str = "[!.]*") -> int:
    """Bring the cache beside `run` down to `limit`, as far as the live runs allow. Return the bytes freed."""
    entries = {entry: files.size_of(entry) for entry in _cache_of(run).glob(f"{kind}/[!.]*")}
    if (excess := sum(entries.values()) - limit) <= 0:
        return 0
    drafts, freed = [], 0
    with _holding(run):
        for entry in sorted(_evictable(run.path.parent, list(entries)), key=lambda entry: entry.lstat().st_mtime):
            if freed < excess:
                drafts.append(entry.rename(files.draft_beside(entry)))  # so that no run ever finds half of it
                freed += entries[entry]
    for draft in drafts:
        files.remove(draft)
    return freed


def _evictable(runs_dir: Path, entries: list[Path]) -> list[Path]:
    runs = list_runs(runs_dir)
    live = [run for run, status in zip(runs, read_statuses(runs), strict=True) if status.is_live]
    entries = [entry for entry in entries if entry.exists() and not entry.parent.is_symlink()]
    if not live:
        return entries
    if not all(map(_notes_its_entries, live)):
        return []
    # Of a kind that nobody has noted, a user's own job may be reading anything.
    noted_kinds = {kind.name for run in runs for kind in run.cached_dir.glob("*")}
    in_use = {entry for run in live for entry in used_by(run)}
    return [entry for entry in entries if entry.parent.name in noted_kinds and entry not in in_use]


def _notes_its_entries(run: RunFolder) -> bool:
    """The code of the first release does not."""
    with contextlib.suppress(Damaged):
        return (manifest := run.manifest())["format"] > 1 or "packages" in manifest
    return False


def _cache_of(run: RunFolder) -> Path:
    return run.path.parent / CACHE_FOLDER


def _holding(run: RunFolder) -> contextlib.AbstractContextManager[object]:
    return locked(run.path.parent / ".evicting")
