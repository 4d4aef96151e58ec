"""Taking back what a command has written, when its request is refused or interrupted before Slurm has it."""

import contextlib
import shutil
from collections.abc import Callable
from pathlib import Path

from launcher import files


class Undo:
    """For one run. What is replaced waits in a draft in the run's folder."""

    def __init__(self, folder: Path) -> None:
        self._store = files.draft_beside(folder / "undo")
        self._earlier: dict[Path, Path] = {}

    def keep(self, file: Path) -> None:
        """Before it is replaced. Readers still find it meanwhile."""
        self._store_with(shutil.copy2, file)

    def take_away(self, path: Path) -> None:
        self._store_with(Path.rename, path)

    def restore(self) -> None:
        for path, stored in reversed(self._earlier.items()):
            with contextlib.suppress(OSError):  # the refusal may be that nothing can be written
                was_there = stored.is_symlink() or stored.exists()
                if not was_there or path.is_dir() or stored.is_dir():
                    files.remove(path)
                if was_there:
                    stored.replace(path)
        self.forget()

    def forget(self) -> None:
        self._earlier.clear()
        shutil.rmtree(self._store, ignore_errors=True)

    def _store_with(self, transfer: Callable[[Path, Path], object], path: Path) -> None:
        if path not in self._earlier:
            self._store.mkdir(exist_ok=True)
            stored = self._store / str(len(self._earlier))
            with contextlib.suppress(FileNotFoundError):
                transfer(path, stored)
            self._earlier[path] = stored
