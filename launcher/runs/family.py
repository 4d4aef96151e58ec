"""Finding the runs that may need one, also where they lie in another `runs_dir`."""

import contextlib
import hashlib
import os
from pathlib import Path

from launcher.runs.folder import RunFolder, list_runs

_CHILDREN = ".children"


def note_child(parent: RunFolder, child: RunFolder) -> None:
    """With a link, beside the parent, to the child's `runs_dir`."""
    if (folder := child.path.parent) != parent.path.parent:
        link = parent.path.parent / _CHILDREN / hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]
        with contextlib.suppress(OSError):  # it is there, or the parent is a colleague's
            link.parent.mkdir(exist_ok=True)
            link.symlink_to(folder)


def runs_around(runs_dirs: list[Path]) -> list[RunFolder]:
    """Those of these folders, and of the folders that have had children of theirs."""
    others = (link.resolve() for folder in runs_dirs for link in (folder / _CHILDREN).glob("*"))
    return [run for folder in dict.fromkeys([*runs_dirs, *others]) for run in list_runs(folder)]
