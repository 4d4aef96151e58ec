"""A sweep's folder. Its points are ordinary runs beside it, so it holds only their list and its array scripts."""

import dataclasses
import re
from pathlib import Path

from launcher import files
from launcher.errors import Damaged, RequestError
from launcher.runs.folder import FORMAT_VERSION, RunFolder, find_run, folders_with
from launcher.runs.records import as_record

Points = dict[str, dict[str, str]]
"""By the name of each point's run, the values of the swept keys as they were typed."""


@dataclasses.dataclass
class Listing:
    format: int
    points: Points
    command: str | None = None
    """The latest that asked for it."""


@dataclasses.dataclass(frozen=True)
class Sweep:
    path: Path

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def file(self) -> Path:
        return self.path / "sweep.json"

    def exists(self) -> bool:
        return self.file.is_file()

    def listing(self) -> Listing:
        if not self.exists():
            return Listing(FORMAT_VERSION, {})
        stored = files.read_object(self.file)
        if isinstance(version := stored.get("format"), int) and version > FORMAT_VERSION:
            raise Damaged(f"{self.path} was written in a newer format: upgrade Retorta.")
        listing = as_record(Listing, stored)
        if not listing or not all(re.fullmatch(r"[^./\0][^/\0]{0,250}", name) for name in listing.points):
            raise Damaged(
                f"{self.file} is damaged: restore it, or delete it, but not its points, with `retorta rm {self.name}`."
            )
        return listing

    def points(self) -> Points:
        """Those that have a folder."""
        return {name: values for name, values in self.listing().points.items() if self._run(name).exists()}

    def missing(self) -> Points:
        return self._missing_of(self.listing())

    def describe_missing(self) -> str | None:
        listing = self.listing()
        if not (missing := self._missing_of(listing)):
            return None
        command = f"`{listing.command}`" if listing.command else "it"
        return (
            f"The sweep {self.name} lacks {len(missing)} of its {len(listing.points)} points, as its command was "
            f"interrupted or they were deleted: to get them, repeat {command}."
        )

    def runs(self) -> list[RunFolder]:
        return [self._run(name) for name in self.points()]

    def add(self, points: Points, command: str | None) -> None:
        listing = self.listing()
        missing = self._missing_of(listing)
        replaced = [name for name, values in missing.items() if name not in points and values in points.values()]
        kept = {name: values for name, values in listing.points.items() if name not in replaced}
        self.save(Listing(FORMAT_VERSION, kept | points, command))

    def save(self, listing: Listing) -> None:
        if self.path.exists():
            files.write_json(self.file, dataclasses.asdict(listing))
            return
        with files.whole_folder(self.path) as draft:  # a folder without the file would only take the name
            files.write_json(draft / self.file.name, dataclasses.asdict(listing))

    def _missing_of(self, listing: Listing) -> Points:
        return {name: values for name, values in listing.points.items() if not self._run(name).exists()}

    def _run(self, name: str) -> RunFolder:
        return RunFolder(self.path.with_name(name))


def list_sweeps(runs_dir: Path) -> list[Sweep]:
    """Oldest first."""
    return [Sweep(path) for path in folders_with(runs_dir, "sweep.json")]


def find_sweep(runs_dir: Path, name: str) -> Sweep | None:
    """By its name, or by the path of its folder."""
    if RunFolder(runs_dir / name).exists():
        return None
    candidates = (Sweep(path.resolve()) for path in (runs_dir / name, Path(name).expanduser()))
    return next((sweep for sweep in candidates if sweep.exists()), None)


def find_runs(runs_dir: Path, name: str, *, whole: bool = False) -> list[RunFolder]:
    """A sweep's points, or the one run of that name. With `whole`, a sweep that lacks some is refused."""
    if not (sweep := find_sweep(runs_dir, name)):
        return [find_run(runs_dir, name)]
    runs, lack = sweep.runs(), sweep.describe_missing()
    if not runs or (whole and lack):
        raise RequestError(lack or f"The runs of the sweep {sweep.name} were all deleted: submit it again.")
    return runs


def describe_point(values: dict[str, str]) -> str:
    """On one line, whatever the values hold."""
    return " ".join(f"{key}={text if text.isprintable() else repr(text)}" for key, text in values.items())
