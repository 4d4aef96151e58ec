"""Running Python in an Apptainer image, with the node's GPUs and the folders that it needs."""

import contextlib
import csv
import io
import os
from collections.abc import Iterable
from pathlib import Path

from launcher.config.schema import Config
from launcher.locations import hub_cache, state_folder

# Binding one of these would hide the image's own programs.
_OF_THE_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc", "/proc", "/sys", "/dev", "/run")
_TOO_WIDE = ("/", "/opt", "/var")
# `singularity` is the same program at sites that have not renamed it.
_FIND_PROGRAM = (
    'program=$(command -v apptainer || command -v singularity) || { echo "retorta: Apptainer is not found: add its '
    'module to env.modules, as in env.modules=[apptainer]." >&2; exit 1; }; exec "$program" "$@"'
)


def in_image(config: Config, paths: Iterable[Path], folder: Path) -> list[str]:
    """The words that start the image's Python in `folder`. Of `paths`, it sees those that exist, or their folders."""
    assert config.env.image
    wanted = [*paths, folder, Path(config.env.image), hub_cache(), state_folder()]
    mounts = [word for bound in _to_bind(wanted) for word in ("--mount", _mount(bound))]
    return [
        # This machine's packages would come before the image's.
        *("env", "-u", "PYTHONPATH", "-u", "PYTHONHOME", "PYTHONNOUSERSITE=1"),
        *("sh", "-c", _FIND_PROGRAM, "sh", "exec", *["--nv"] * config.wants_gpu),
        *(*mounts, "--pwd", str(folder), config.env.image, "python3"),
    ]


def _to_bind(paths: Iterable[Path]) -> list[Path]:
    folders = set()
    for path in paths:
        with contextlib.suppress(OSError, ValueError):
            for spelling in (path, path.resolve()):
                folders.add(next(one for one in (spelling, *spelling.parents) if os.path.isdir(one)))  # noqa: PTH112
    usable = {one for one in folders if str(one) not in _TOO_WIDE and not any(map(one.is_relative_to, _OF_THE_SYSTEM))}
    return sorted(one for one in usable if usable.isdisjoint(one.parents))


def _mount(folder: Path) -> str:
    """Unlike --bind, it can carry a colon or a comma."""
    csv.writer(line := io.StringIO(), lineterminator="").writerow(["type=bind", f"src={folder}", f"dst={folder}"])
    return line.getvalue()
