"""Which runs need something of another's."""

import dataclasses
import functools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from launcher import files
from launcher.config.overrides import format_setting
from launcher.errors import Damaged
from launcher.requests.chains import parents_of
from launcher.results.history import History
from launcher.runs.folder import RunFolder


@dataclasses.dataclass(frozen=True)
class Reader:
    """A run, and what it may read outside its folder."""

    history: History
    is_unfinished: bool

    def needs(self, run: RunFolder, part: str = "") -> bool:
        """Anything in the run's folder, or in that part of it."""
        if run == self.history.run:
            return False
        if any(path.is_relative_to(run.path / part) for path in self._under_result):
            return True
        # Not by the whole path: a script's command may name it relative to any folder.
        named = f"{run.name}/{part}" if part else f"{run.path.parent.name}/{run.name}"
        is_named = named in self._settings and re.search(rf"{re.escape(named)}(?![\w.-])", self._settings)
        return bool(is_named) or (self.is_unfinished and run in self._parents)

    @functools.cached_property
    def _parents(self) -> list[RunFolder]:
        run = self.history.run
        try:
            return parents_of(run.config(), run.manifest()["inputs"])
        except Damaged:
            return [RunFolder(Path(parent)) for parent in run.submission().parents]

    @functools.cached_property
    def _settings(self) -> str:
        """An adapter is no result without its base, which its settings name."""
        if not (self.is_unfinished or self._adapter.exists()):
            return ""
        try:
            settings = self.history.settings
        except Damaged:
            return ""
        own = {key: value for key, value in settings.items() if self.is_unfinished or key.startswith("job.")}
        return "" if self._names_its_base else format_setting([*own.values()])

    @property
    def _adapter(self) -> Path:
        return self.history.run.model_dir / "adapter_config.json"

    @property
    def _names_its_base(self) -> bool:
        return not self.is_unfinished and "base_model_name_or_path" in files.read_object(self._adapter)

    @functools.cached_property
    def _under_result(self) -> list[Path]:
        base = files.read_object(self._adapter).get("base_model_name_or_path")
        return [*link_targets(self.history.run.model_dir), *([Path(base)] if isinstance(base, str) else [])]


def readers_among(histories: Iterable[History], *, with_stopped: bool = True) -> list[Reader]:
    return [Reader(h, h.status.is_live or (with_stopped and h.status.has_stopped)) for h in histories]


def describe_need(readers: Sequence[Reader], run: RunFolder, part: str = "") -> str | None:
    reader = next((reader for reader in readers if reader.needs(run, part)), None)
    return f"the {reader.history.status.state} run {reader.history.name}" if reader else None


def link_targets(folder: Path) -> Iterator[Path]:
    return (Path(os.path.realpath(path)) for path in (folder, *folder.rglob("*")) if path.is_symlink())
