"""Whether the job's environment has what the job needs, and if not, the command that mends it."""

import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from launcher.config.env_files import file_of
from launcher.config.schema import Config
from launcher.config.sources import usual_packages
from launcher.environments.inspection import Contents, env_command, inspect_environment
from launcher.errors import RequestError
from launcher.locations import shipped
from launcher.slurm.script import shell_word

_FOR_THE_SUPERVISOR = ("pyyaml", "psutil", "nvidia-ml-py")


def check_environment(config: Config, declared: Sequence[str]) -> None:
    """`declared` are the packages that the job says it needs."""
    if config.env.check and (not config.env.is_current or config.env.modules or config.cluster.setup):
        needed = [*_FOR_THE_SUPERVISOR, *declared]
        needed += ["torch"] * config.wants_gpu + ["tensorboardX"] * config.tensorboard  # for the GPU check; for `Job`
        judge_environment(config, inspect_environment(config, needed), declared)


def inspect_usual_packages(config: Config) -> Contents:
    return inspect_environment(config, [*_FOR_THE_SUPERVISOR, *usual_packages()])


def judge_environment(config: Config, contents: Contents, declared: Collection[str]) -> None:
    """Only what is `declared` must be as new as in Retorta's own environment: a script may want an older torch."""
    label = config.env.conda or config.env.venv or "current"
    if contents.python < [3, 11]:
        fix = f"`{env_command(config)}` builds one" if file_of(config.env) else "use one"
        raise RequestError(
            f"The environment {label} has Python {'.'.join(map(str, contents.python))}: {fix} with 3.11."
        )
    oldest = {package: version for package, version in _oldest_versions().items() if package in declared}
    missing = [package for package, version in contents.packages.items() if version is None]
    old = [p for p, version in contents.packages.items() if version and _numbers(version) < _numbers(oldest.get(p, ""))]
    if missing or old:
        lacks = ", ".join([*missing, *(f"{p} {oldest[p]} (it has {contents.packages[p]})" for p in old)])
        # The default build of a later torch needs a later driver than many clusters have.
        specs = ["torch==2.10.*" if p == "torch" else f"{p}>={oldest[p]}" if p in old else p for p in missing + old]
        raise RequestError(f"The environment {label} lacks packages ({lacks}): {_mend(config, contents, specs)}.")
    is_cpu_build = (contents.packages.get("torch") or "").endswith("+cpu") or any(
        Path(contents.prefix, "conda-meta").glob("pytorch-[0-9]*-cpu_*.json")
    )
    if config.wants_gpu and is_cpu_build:
        raise RequestError(f"The environment {label} has a torch for the CPU: use env=basetorch, or device=cpu.")
    for name, value in contents.hub_variables.items():
        if value != os.environ.get(name):
            raise RequestError(
                f"The job's set-up changes {name}, so it would not find the models that are downloaded here: "
                f"run `export {name}={shell_word(value or '')}` in this shell too."
            )


def _mend(config: Config, contents: Contents, specs: list[str]) -> str:
    if not file_of(config.env):
        return f"activate it and run `pip install {' '.join(map(shell_word, specs))}`"
    command, marks = env_command(config), Path(contents.prefix, "conda-meta")
    if (marks / "retorta-created").exists():
        return (
            f"add them to {file_of(config.env)} if it lacks them, and run `{command.replace('env', 'env update', 1)}`"
        )
    return f"`{command}` builds one beside it, and with --in-place installs them into yours"


def _oldest_versions() -> dict[str, str]:
    listed = (shipped("envs") / "basetorch.yml").read_text(encoding="utf-8")
    return dict(re.findall(r"^ +- ([\w-]+)[>=]=(\d+(?:\.\d+)*)", listed, re.MULTILINE))


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
