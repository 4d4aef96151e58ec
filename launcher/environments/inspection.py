"""Whether an environment has what a job needs, and if not, the command that mends it.

It is looked into from the login node, with the very lines that the job's script will run.
"""

import dataclasses
import difflib
import json
import os
import re
import subprocess
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from launcher.config.schema import Config
from launcher.config.sources import environment_files, file_of, usual_packages
from launcher.environments import BUILD_SCRIPT
from launcher.environments.images import in_image
from launcher.errors import RequestError
from launcher.locations import shipped
from launcher.slurm.script import job_python, render_activation, shell_word

IMPORT_NAMES = {"pyyaml": "yaml", "nvidia-ml-py": "pynvml"}
_TIMEOUT_S = 120
# It may meet any Python 3, and imports no package: torch would take seconds.
_PROBE = """\
import importlib.util, json, os, sys
def version(package, module):
    try:
        return importlib.import_module("importlib.metadata").version(package)
    except Exception:
        return "" if importlib.util.find_spec(module) else None
packages = {package: version(package, module) for package, module in json.loads(sys.argv[1]).items()}
caches = {name: os.environ.get(name) for name in ("HF_HUB_CACHE", "HF_HOME")}
print("\\nprobe:", json.dumps([sys.prefix, sys.version_info[:2], packages, caches]))
"""
_FOR_THE_SUPERVISOR = ("pyyaml", "psutil", "nvidia-ml-py")


@dataclasses.dataclass(frozen=True)
class Contents:
    prefix: str
    python: list[int]
    packages: dict[str, str | None]
    """Versions: None if a package is missing, and empty if it does not tell."""
    hub_variables: dict[str, str | None]


def check_environment(config: Config, declared: Sequence[str]) -> None:
    """`declared` are the packages that the job says it needs."""
    env = config.env
    if env.check and env.image and not env.is_current:
        outside = dataclasses.replace(config, env=dataclasses.replace(env, image=None), device="cpu")
        judge_environment(outside, inspect_environment(outside, _FOR_THE_SUPERVISOR), ())
    if env.check and (env.image or env.modules or config.cluster.setup or not env.is_current):
        needed = [*_FOR_THE_SUPERVISOR, *declared]
        needed += ["torch"] * config.wants_gpu + ["tensorboardX"] * config.tensorboard  # for the GPU check; for `Job`
        judge_environment(config, inspect_environment(config, needed), declared)


def inspect_usual_packages(config: Config) -> Contents:
    return inspect_environment(config, [*_FOR_THE_SUPERVISOR, *usual_packages()])


def judge_environment(config: Config, contents: Contents, declared: Collection[str]) -> None:
    """Only what is `declared` must be as new as in Retorta's own environment: a script may want an older torch."""
    label = config.env.image or config.env.conda or config.env.venv or "current"
    if contents.python < [3, 11]:
        fix = f"`{env_command(config)}` builds one" if file_of(config.env) and not config.env.image else "use one"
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
        other = "an image with a CUDA build" if config.env.image else "env=basetorch"
        raise RequestError(f"The environment {label} has a torch for the CPU: use {other}, or device=cpu.")
    for name, value in contents.hub_variables.items():
        if value != os.environ.get(name):
            raise RequestError(
                f"The job's set-up changes {name}, so it would not find the models that are downloaded here: "
                f"run `export {name}={shell_word(value or '')}` in this shell too."
            )


def inspect_environment(config: Config, packages: Iterable[str]) -> Contents:
    modules = json.dumps({package: IMPORT_NAMES.get(package, re.sub(r"\W", "_", package)) for package in packages})
    python = [job_python(config)]
    if config.env.image:  # without --nv, as a login node has no driver
        python = in_image(dataclasses.replace(config, device="cpu"), [], Path("/"))
    probe = " ".join(map(shell_word, (*python, "-c", _PROBE, modules)))
    answer = run_bash(f"{render_activation(config)}\ncd / && {probe}")
    if found := re.search(r"^probe: (.*)$", answer.stdout, re.MULTILINE):
        return Contents(*json.loads(found[1]))
    raise RequestError(_explain(config, answer.stderr))


def load_modules(config: Config) -> None:
    """Raise the error that names the nearest modules, if one does not load."""
    answer = run_bash(render_activation(config, activate=False) + "\ntrue")
    if answer.returncode:
        raise RequestError(_explain(config, answer.stderr))


def run_bash(script: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            ["bash", "-c", script], capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_S,
            stdin=subprocess.DEVNULL,
        )  # fmt: skip
    except subprocess.TimeoutExpired:
        raise RequestError(f"Modules and conda took over {_TIMEOUT_S} s: skip them with env.check=false.") from None


def available_modules(setup: Iterable[str] = ()) -> list[str]:
    lines = [(shipped("slurm_templates") / "find_modules.sh").read_text(), *setup]
    listing = run_bash("\n".join([*lines, "type module &>/dev/null && module -t avail 2>&1"])).stdout
    names = (re.sub(r"\s*[(<].*", "", line.strip()) for line in listing.splitlines())
    return [name for name in names if name and not name.endswith((":", "/")) and " " not in name]


def nearest_modules(wanted: str, available: list[str]) -> list[str]:
    """Other builds of the same program first: a site's hashes and versions change."""
    same = [name for name in available if name.partition("/")[0].lower() == wanted.partition("/")[0].lower()]
    by_program = {name.partition("/")[0]: name for name in available}
    alike = [by_program[name] for name in difflib.get_close_matches(wanted.partition("/")[0], by_program)]
    return difflib.get_close_matches(wanted, same, cutoff=0) or alike


def env_command(config: Config) -> str:
    """The command that builds this config's environment."""
    cluster = "" if config.cluster.name == "local" else f" +cluster={config.cluster.name}"
    file = file_of(config.env)
    name = file.stem if file else config.env.conda
    prefix = f" env.conda={shell_word(config.env.conda or '')}" if name != config.env.conda else ""
    return f"retorta env {name}{cluster}{prefix}"


def _explain(config: Config, stderr: str) -> str:
    said = stderr.strip().rpartition("\n")[2].removeprefix("retorta: ")
    if module := re.match(r"The module (.*) does not load", said):
        where = "env.modules" if module[1] in config.env.modules else f"conf/cluster/{config.cluster.name}.yaml"
        available = available_modules(config.cluster.setup)
        if module[1] in available:
            return f"The module {module[1]} does not load: `module load` tells why; then mend {where}."
        if nearest := nearest_modules(module[1], available):
            return f"There is no module {module[1]}: in {where}, replace it with {' or '.join(nearest)}."
        return f"There is no module {module[1]}, nor one like it in `module avail`: remove it from {where}."
    if said.startswith("The conda environment") and "conda: command not found" in stderr:
        return "No conda, mamba or micromamba is found: add its module to cluster.modules, or use env=current."
    if said.startswith("The conda environment") and file_of(config.env):
        state = "is not finished" if "not finished" in said else "does not exist"
        return f"The conda environment {config.env.conda} {state}: `{env_command(config)}` builds it."
    if said.startswith("The conda environment") and (nearest := _nearest_environments(config)):
        return f"There is no conda environment {config.env.conda}: did you mean env={nearest[0]}?"
    if config.env.image and not re.search("^retorta: ", stderr, re.MULTILINE):
        said = re.sub(r"\x1b\[[\d;]*m", "", said)
        return f"env.image={config.env.image} does not run python3 ({said}): build it with Python 3.11 or later."
    return said or f"The environment {config.env.conda or config.env.venv} has no python: choose another with env=."


def conda_environments(config: Config) -> list[str]:
    """The prefixes that conda finds by name."""
    build = shell_word(str(BUILD_SCRIPT))
    listing = 'environment_folders | while IFS= read -r folder; do printf "prefix: %s\\n" "$folder"/*/conda-meta; done'
    answer = run_bash(f"{render_activation(config, activate=False)}\nsource {build}\n{listing}")
    return [prefix for prefix in re.findall(r"^prefix: (.*)/conda-meta$", answer.stdout, re.M) if prefix[-1] != "*"]


def _nearest_environments(config: Config) -> list[str]:
    names = {prefix.rpartition("/")[2] for prefix in conda_environments(config)} | set(environment_files())
    return difflib.get_close_matches(config.env.conda or "", names - {config.env.conda or ""})


def _mend(config: Config, contents: Contents, specs: list[str]) -> str:
    if config.env.image:
        return f"build it again with `pip install {' '.join(map(shell_word, specs))}`"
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
