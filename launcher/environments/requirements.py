"""Whether the job's environment has what the job needs, and if not, the command that mends it."""

import os
import re
from pathlib import Path

from launcher.config.env_files import file_of
from launcher.config.schema import Config
from launcher.environments.inspection import Contents, env_command, inspect_environment
from launcher.errors import RequestError
from launcher.locations import shipped
from launcher.requests.job_code import JobCode
from launcher.slurm.script import shell_word

_FOR_THE_SUPERVISOR = ("pyyaml", "psutil", "nvidia-ml-py")
_FOR_TRAINING = ("torch", "transformers", "peft", "pyarrow", "openpyxl")
ALL_PACKAGES = (*_FOR_THE_SUPERVISOR, *_FOR_TRAINING, "bitsandbytes")


def check_environment(config: Config, code: JobCode) -> None:
    if config.env.check and (not config.env.is_current or config.env.modules or config.cluster.setup):
        needed = _needed(config, code)
        judge_environment(config, inspect_environment(config, needed), trains="transformers" in needed)


def _needed(config: Config, code: JobCode) -> list[str]:
    needed = list(_FOR_THE_SUPERVISOR)
    if not code.is_built_in or code.name in ("gpucheck", "script"):
        return needed + ["torch"] * bool(config.gpus and config.device != "cpu")  # for the GPU check
    # An 8-bit optimizer can fall back to 32 bits, but not where the plan chose it for lack of memory.
    needs_8bit_state = "train.optimizer" in config.planned and config.train.optimizer.endswith("_8bit")
    return [*needed, *_FOR_TRAINING] + ["bitsandbytes"] * (needs_8bit_state or config.train.quantize != "none")


def judge_environment(config: Config, contents: Contents, *, trains: bool = True) -> None:
    """Only Retorta's own training needs packages of a certain age: a user's script may want others."""
    label = config.env.conda or config.env.venv or "current"
    if contents.python < [3, 11]:
        fix = f"`{env_command(config)}` builds one" if file_of(config.env) else "use one"
        raise RequestError(
            f"The environment {label} has Python {'.'.join(map(str, contents.python))}: {fix} with 3.11."
        )
    oldest = _oldest_versions() if trains else {}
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
    if config.gpus and config.device != "cpu" and is_cpu_build:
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
