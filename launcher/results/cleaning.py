"""Deciding what a runs folder can do without, and removing it. No link is ever followed."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

from launcher import files
from launcher.errors import Damaged, refusing_os_errors
from launcher.results.history import History
from launcher.results.needs import Reader, describe_need, link_targets, readers_among
from launcher.runs.cache import used_by
from launcher.runs.folder import CACHE_FOLDER, RunFolder

_DRAFTS = f"{files.DRAFT_PREFIX}*"


@dataclasses.dataclass(frozen=True)
class Item:
    path: Path
    kept_because: str | None


def survey(
    named: Sequence[History], all_runs: Sequence[History], runs_dir: Path | None, *, stopped: bool
) -> list[Item]:
    """`all_runs` is every run that may need something. With a `runs_dir`, also its cache and its own drafts."""
    readers = readers_among(all_runs, with_stopped=not stopped)
    found = [item for history in named for item in _of_run(history, readers, stopped)]
    if runs_dir:
        found += [(draft, None) for draft in sorted(runs_dir.glob(_DRAFTS)) if draft.is_dir()]
        unfinished = [r.history for r in readers if r.is_unfinished and r.history.run.path.parent == runs_dir]
        found += _of_cache(runs_dir / CACHE_FOLDER, unfinished)
    is_link = "it is a link, and what it leads to may have other users"
    return [Item(path, reason or (is_link if path.is_symlink() else None)) for path, reason in found]


def set_aside(path: Path) -> Path:
    """Rename it to a draft, so that no run ever finds half of a checkpoint, of a cache or of a run."""
    renamed = files.draft_beside(path)
    # A missing one was removed by another command.
    with refusing_os_errors(f"remove {path}", "check its permissions"), contextlib.suppress(FileNotFoundError):
        path.rename(renamed)
        if path.name == "checkpoints" and RunFolder(path.parent).exists():
            path.mkdir()
    return renamed


def delete(draft: Path) -> None:
    with refusing_os_errors(f"remove {draft}", "check its permissions"), contextlib.suppress(FileNotFoundError):
        files.remove(draft)


def drafts_elsewhere(run: RunFolder) -> list[Path]:
    """A job that writes outside its folder, as an export does, remembers the `path` of its `draft`."""
    path = Path(str(files.read_object(run.state_dir / "decision-draft.json").get("path")))
    return [path] if path.is_absolute() and path.match(_DRAFTS) else []


def _of_run(history: History, readers: Sequence[Reader], stopped: bool) -> Iterator[tuple[Path, str | None]]:
    run, state = history.run, history.status.state
    if history.status.is_live:
        yield run.checkpoints_dir, f"the run is {state}"
        return
    drafts = [draft for folder in (run.path, run.state_dir) for draft in sorted(folder.glob(_DRAFTS))]
    yield from ((draft, None) for draft in (*drafts, *drafts_elsewhere(run)))
    try:
        result = run.result()
    except Damaged:
        yield run.checkpoints_dir, "the run is damaged; `retorta rm` deletes it"
        return
    reason = None
    if state != "completed":
        reason = None if stopped else "the run can continue from them; --stopped gives that up"
    elif result == run.checkpoints_dir or not files.size_of(result):
        reason = "the run saved no model/, so they may be its result"
    if any(target.is_relative_to(run.checkpoints_dir) for target in link_targets(result)):
        reason = "its model/ links to them"
    if reader := describe_need(readers, run, "checkpoints"):
        reason = f"{reader} may need them"
    if reason and not run.checkpoints_dir.is_symlink():
        yield from ((draft, None) for draft in sorted(run.checkpoints_dir.glob(_DRAFTS)))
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
    needed |= {entry.name: history for history in unfinished for entry in used_by(history.run)}
    for folder in sorted(cache.iterdir()):
        parts = sorted(folder.iterdir()) if folder.is_dir() and not folder.is_symlink() else []
        if not any(part.name in needed for part in parts):
            yield folder, None
            continue
        for part in parts:
            user = needed.get(part.name)
            yield part, f"the {user.status.state} run {user.name} uses it; --stopped gives that up" if user else None
