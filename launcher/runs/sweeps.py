"""A sweep's folder. Its points are ordinary runs beside it, so it holds only their list and its array scripts."""

import dataclasses
from pathlib import Path

from launcher import files
from launcher.errors import RequestError
from launcher.runs.folder import FORMAT_VERSION, RunFolder, find_run

Points = dict[str, dict[str, str]]
"""By the name of each point's run, the values of the swept keys as they were typed."""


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

    def points(self) -> Points:
        """Less those whose folders were deleted."""
        stored = files.read_json(self.file) or {"format": FORMAT_VERSION, "points": {}}
        if stored["format"] > FORMAT_VERSION:
            raise RequestError(f"{self.path} was written in a newer format: upgrade Retorta.")
        return {name: values for name, values in stored["points"].items() if self._run(name).exists()}

    def runs(self) -> list[RunFolder]:
        return [self._run(name) for name in self.points()]

    def add(self, points: Points) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        files.write_json(self.file, {"format": FORMAT_VERSION, "points": self.points() | points})

    def _run(self, name: str) -> RunFolder:
        return RunFolder(self.path.with_name(name))


def list_sweeps(runs_dir: Path) -> list[Sweep]:
    """Oldest first."""
    return [Sweep(file.parent) for file in sorted(runs_dir.glob("*/sweep.json"), key=lambda f: f.stat().st_mtime)]


def find_sweep(runs_dir: Path, name: str) -> Sweep | None:
    """By its name, or by the path of its folder."""
    if RunFolder(runs_dir / name).exists():
        return None
    candidates = (Sweep(path.resolve()) for path in (runs_dir / name, Path(name).expanduser()))
    return next((sweep for sweep in candidates if sweep.exists()), None)


def find_runs(runs_dir: Path, name: str) -> list[RunFolder]:
    """A sweep's points, or the one run of that name."""
    if not (sweep := find_sweep(runs_dir, name)):
        return [find_run(runs_dir, name)]
    if not (runs := sweep.runs()):
        raise RequestError(f"The runs of the sweep {sweep.name} were all deleted: submit it again.")
    return runs


def describe_point(values: dict[str, str]) -> str:
    """On one line, whatever the values hold."""
    return " ".join(f"{key}={text if text.isprintable() else repr(text)}" for key, text in values.items())
