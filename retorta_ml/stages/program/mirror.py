"""Giving a program its own copies of the files around it, for as long as it runs.

Between attempts, `work/` has a link for whatever the program has not changed, which takes no disk and never goes
stale. A write through a link would reach the user's file, so for an attempt the links become copies and real folders.
Only what is large stays a link.
"""

import collections
import contextlib
import dataclasses
import os
import re
import shutil
import stat
from collections.abc import Iterable
from pathlib import Path

from retorta_ml.stages.program.folder import is_clutter, is_foreign, is_source, list_folder, matches

_LARGEST_COPY, _MOST_BYTES = 16 * 2**20, 256 * 2**20
_LARGEST_FOLDER, _LARGEST_WRITTEN_FOLDER, _MOST_ENTRIES = 1000, 100_000, 5000
_LARGEST_SCANNED = 2**20
_ALWAYS_LINKED = (".git", "node_modules", "site-packages")
# The forms in which a command or its code names a file that it writes.
_WRITTEN = re.compile(
    r"""(?: >\ ?["']?
          | (?: (?<!\S)-o | \btee(?:\ -a)? | out(?:put)?(?:[_-]?(?:dir|file|path))? | save[\w-]* )["']?\ ?[ =:]\ ?["']?
          | \b(?:save\w*|dump|write\w*|to_[a-z]+)\((?:[^"'\n]{0,80},\ ?)?f?["']
        )(?P<path>[\w./-]+)
        | ["'](?P<opened>[\w./-]+)["'](?:,\ ?(?:mode=)?["'](?:[wax]b?\+?|r\+b?|rb\+)["']|\)\.write_)""",
    re.VERBOSE,
)

Stamp = list[int]


@dataclasses.dataclass
class Mirror:
    """Names are relative to both `source` and `work`."""

    source: Path
    work: Path
    copies: dict[str, Stamp] = dataclasses.field(default_factory=dict)
    folders: dict[str, str] = dataclasses.field(default_factory=dict)
    """Each with the folder that it stands for."""
    links: dict[str, Stamp] = dataclasses.field(default_factory=dict)
    """Those that stay, with the state of what they lead to."""
    originals: dict[str, str] = dataclasses.field(default_factory=dict)

    def plan(self, command: list[str], linked: list[str], inputs: list[Path]) -> None:
        """Choose what to copy, nearest first. `linked` are patterns, and `inputs` folders, that stay links."""
        _link_new_data(self.source, self.work)
        entries = list(_walk(self.work))
        written = _written_names(command, (path for path in entries if not path.is_symlink() and is_source(path.name)))
        waiting = collections.deque(
            (str(path.relative_to(self.work)), path.readlink()) for path in entries if self._is_ours(path)
        )
        room, places = _MOST_BYTES, _MOST_ENTRIES
        while waiting:
            name, original = waiting.popleft()
            is_data_set = original in inputs and original.is_dir()
            if is_data_set or matches(linked, name, original.name) or original.name in _ALWAYS_LINKED:
                continue
            if not os.access(original, os.R_OK) or (original.is_symlink() and original.is_dir()):
                continue  # a link of the user's own leads where they want the files to be
            status, is_written = original.stat(), name in written
            if stat.S_ISDIR(status.st_mode):
                most = _LARGEST_WRITTEN_FOLDER if is_written else min(_LARGEST_FOLDER, places)
                if is_foreign(inside := list_folder(original, most)) or self.work.is_relative_to(original):
                    continue
                if len(inside) <= most:
                    self.folders[name], places = str(original), max(places - len(inside), 0)
                    waiting += ((f"{name}/{entry.name}", Path(entry.path)) for entry in inside)
                    continue
            elif stat.S_ISREG(status.st_mode) and (is_written or status.st_size <= min(_LARGEST_COPY, room)):
                self.copies[name], self.originals[name] = _stamp(status), str(original)
                room = max(room - status.st_size, 0)
                continue
            self.links[name], self.originals[name] = _stamp(status), str(original)

    def lend(self) -> None:
        for name, original in self.folders.items():
            (self.work / name).unlink()
            (self.work / name).mkdir()
            for entry in Path(original).iterdir():
                (self.work / name / entry.name).symlink_to(entry)
        for name, (_, modified_ns) in self.copies.items():
            draft = (self.work / name).with_name(".retorta-copying")
            draft.unlink(missing_ok=True)
            draft.touch(Path(self.originals[name]).stat().st_mode & 0o700 | 0o600)  # it may hold a secret, as .env does
            shutil.copyfile(self.originals[name], draft)
            os.utime(draft, ns=(modified_ns, modified_ns))
            draft.replace(self.work / name)

    def take_back(self) -> None:
        """Turn what the program left unchanged into links again."""
        for name, stamp in self.copies.items():
            with contextlib.suppress(OSError):  # the program has deleted it
                if self._is_inside(copy := self.work / name) and not copy.is_symlink() and _stamp(copy.stat()) == stamp:
                    copy.unlink()
                    copy.symlink_to(self.originals[name])
        for name, original in reversed(self.folders.items()):
            with contextlib.suppress(OSError):
                if not self._is_inside(folder := self.work / name) or folder.is_symlink():
                    continue
                inside = list(folder.iterdir())
                if all(path.is_symlink() and path.readlink() == Path(original, path.name) for path in inside):
                    shutil.rmtree(folder)
                    folder.symlink_to(original)

    def changed_originals(self) -> list[str]:
        """Of the links that stayed."""
        changed = []
        for name, stamp in self.links.items():
            with contextlib.suppress(OSError):
                changed += [self.originals[name]] * (_stamp(Path(self.originals[name]).stat()) != stamp)
        return changed

    def _is_ours(self, path: Path) -> bool:
        """Rather than a link that the program has made."""
        if not path.is_symlink():
            return False
        name = path.relative_to(self.work)
        return path.readlink() == self.source / name or (name.parts[0] == ".outside" and path.readlink().is_absolute())

    def _is_inside(self, path: Path) -> bool:
        """The program may have put a link in place of a folder on the way."""
        return path.parent.resolve() == self.work.resolve() / path.parent.relative_to(self.work)


def _stamp(status: os.stat_result) -> Stamp:
    return [status.st_size, status.st_mtime_ns]


def _walk(folder: Path) -> Iterable[Path]:
    """Nearest first, and through no link."""
    folders = [folder]
    for parent in folders:
        for entry in sorted(list_folder(parent, _LARGEST_WRITTEN_FOLDER), key=lambda entry: entry.name):
            folders += [Path(entry.path)] * entry.is_dir(follow_symlinks=False)
            yield Path(entry.path)


def _written_names(command: list[str], sources: Iterable[Path]) -> set[str]:
    """With the folders that they are in."""
    small = (path for path in sources if path.is_file() and path.stat().st_size <= _LARGEST_SCANNED)
    texts = [" ".join(command), *(path.read_text(errors="replace") for path in small)]
    paths = {Path(match["path"] or match["opened"]) for text in texts for match in _WRITTEN.finditer(text)}
    return {str(name) for path in paths for name in (path, *path.parents)}


def _link_new_data(source: Path, work: Path) -> None:
    """Data may have appeared since submission, as when it is put there before the run is resumed."""
    for entry in list_folder(source, _MOST_ENTRIES):
        mirrored = work / entry.name
        is_loop = entry.is_dir() and work.is_relative_to(Path(entry.path).resolve())
        if is_clutter(entry.name) or is_source(entry.name) or mirrored.is_symlink() or is_loop:
            continue
        if not mirrored.exists():
            mirrored.symlink_to(entry.path)
        elif entry.is_dir() and any(_is_mirror(inside, entry) for inside in list_folder(mirrored, _MOST_ENTRIES)):
            _link_new_data(Path(entry.path), mirrored)


def _is_mirror(inside: os.DirEntry[str], original: os.DirEntry[str]) -> bool:
    """Whether its folder stands for the user's, rather than being one that the program has made."""
    return is_source(inside.name) or (
        inside.is_symlink() and Path(inside.path).readlink().parent == Path(original.path)
    )
