"""Deciding what a runs folder can do without, and removing it. No link is ever followed."""

import contextlib
import dataclasses
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from launcher import files
from launcher.config.overrides import format_setting
from launcher.errors import refusing_os_errors
from launcher.results.history import History


@dataclasses.dataclass(frozen=True)
class Item:
    path: Path
    kept_because: str | None


def survey(named: Sequence[History], all_runs: Sequence[History], cache: Path | None, *, stopped: bool) -> list[Item]:
    """`all_runs` is every run that may need something of the named runs' or of the cache."""
    unfinished = [h for h in all_runs if h.status.is_live or (h.status.state != "completed" and not stopped)]
    # An adapter is no result without its base, which may be another run's checkpoint.
    adapters = [history for history in all_runs if (history.run.model_dir / "adapter_config.json").exists()]
    readers = [
        (h, text)
        for h in (*unfinished, *adapters)
        if "/checkpoints" in (text := format_setting([*h.settings.values()]))
    ]
    found = [item for history in named for item in _of_run(history, readers, stopped)]
    if cache:
        found += _of_cache(cache, unfinished)
    is_link = "it is a link, and what it leads to may have other users"
    return [Item(path, reason or (is_link if path.is_symlink() else None)) for path, reason in found]


def remove(item: Item) -> None:
    """Renamed first, so that no run ever finds half of a checkpoint or of a cache."""
    renamed = files.draft_beside(item.path)
    # A missing one was removed by another `clean`.
    with refusing_os_errors(f"remove {item.path}", "check its permissions"), contextlib.suppress(FileNotFoundError):
        item.path.rename(renamed)
        if item.path.name == "checkpoints":
            item.path.mkdir()
        shutil.rmtree(renamed) if renamed.is_dir() else renamed.unlink()


def _of_run(history: History, readers: list[tuple[History, str]], stopped: bool) -> Iterator[tuple[Path, str | None]]:
    """`readers` are runs that may need another's checkpoints, each with its settings as text."""
    run, state = history.run, history.status.state
    if history.status.is_live:
        yield run.checkpoints_dir, f"the run is {state}"
        return
    yield from ((draft, None) for draft in sorted(run.path.glob(f"{files.DRAFT_PREFIX}*")))
    reason = None
    if state != "completed":
        reason = None if stopped else "the run can continue from them; --stopped gives that up"
    elif run.result() == run.checkpoints_dir or not size_of(run.result()):
        reason = "the run saved no model/, so they may be its result"
    if _links_into(run.result(), run.checkpoints_dir):
        reason = "its model/ links to them"
    # Not by the whole path: a script's command may name it relative to any folder.
    if user := next((h for h, text in readers if h.run != run and f"{run.name}/checkpoints" in text), None):
        reason = f"the {user.status.state} run {user.name} names them"
    yield run.checkpoints_dir, reason


def _of_cache(cache: Path, unfinished: Sequence[History]) -> Iterator[tuple[Path, str | None]]:
    if live := next((history for history in unfinished if history.status.is_live), None):
        yield cache, f"the {live.status.state} run {live.name} may use it"
        return
    if cache.is_symlink() or not cache.is_dir():
        yield cache, None
        return
    # A job names in an event the `folder` that was costly to fill, and that a continued run would fill again.
    needed = {Path(str(event["folder"])).name: h for h in unfinished for event in h.events if "folder" in event}
    for folder in sorted(cache.iterdir()):
        parts = sorted(folder.iterdir()) if folder.is_dir() and not folder.is_symlink() else []
        if not any(part.name in needed for part in parts):
            yield folder, None
            continue
        for part in parts:
            user = needed.get(part.name)
            yield part, f"the {user.status.state} run {user.name} uses it; --stopped gives that up" if user else None


def _links_into(result: Path, folder: Path) -> bool:
    links = (path for path in (result, *result.rglob("*")) if path.is_symlink())
    return any(Path(os.path.realpath(link)).is_relative_to(folder) for link in links)


def size_of(path: Path, *, with_shared: bool = True) -> int:
    """A live run's files come and go while they are counted. Removing a file with other hard links frees nothing."""
    try:
        if path.is_symlink():
            return 0
        if path.is_dir():
            return sum(size_of(part, with_shared=with_shared) for part in path.iterdir())
        stat = path.stat()
        return stat.st_size if with_shared or stat.st_nlink == 1 else 0
    except OSError:
        return 0
