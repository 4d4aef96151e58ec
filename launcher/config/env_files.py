"""The files in `envs/`, the user's first, and the environments that they make."""

from pathlib import Path

from launcher.config.site import Environment
from launcher.locations import PACKAGE, shipped

BUILD_SCRIPT = PACKAGE / "environments/build.sh"
_SUFFIXES = (".yml", ".yaml")


def environment_files() -> dict[str, Path]:
    folders = (shipped("envs"), Path.cwd() / "envs")
    return {path.stem: path for folder in folders for path in sorted(folder.glob("*")) if path.suffix in _SUFFIXES}


def file_of(env: Environment) -> Path | None:
    """The file that `env.file` names, else the one that is called as the conda environment is."""
    return environment_files().get(Path(env.file).stem if env.file else env.conda or "")


def conda_names(env: Environment) -> list[str]:
    """What to activate, in order of preference. Where a name was taken, build.sh has used the first."""
    if not env.conda:
        return []
    return [f"retorta-{env.conda}", env.conda] if "/" not in env.conda and file_of(env) else [env.conda]
