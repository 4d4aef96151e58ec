"""The user's command: what can be checked of it before the queue, and the settings that it names as `{key}`."""

import ast
import dataclasses
import functools
import hashlib
import os
import re
import shutil
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from launcher.api import Config, MissingInput, Preflight, RequestError, suggest
from retorta_ml.data.digests import sampled_digest
from retorta_ml.stages.program.folder import Folder, split_option, survey
from retorta_ml.stages.program.sbatch import FROZEN_SCRIPT, check_script, point_to_sbatch_key

_PLACEHOLDER = re.compile(r"(?<!\$)\{(seed|run_dir|(?:job|data|train)\.\w+)\}")
_IS_CODE = re.compile(r"""[\s'"();]""")  # as after `python -c`, where braces are the program's own
_STARTERS = ("torchrun", "accelerate", "deepspeed", "mpirun", "mpiexec", "srun")
_SAMPLED_FILES = 200


def check_program(
    preflight: Preflight, own_keys: Collection[str], *, include: list[str], exclude: list[str], max_code_bytes: int
) -> None:
    """Check `job.command`, and have the code around it frozen. It must name each `job.` key beyond `own_keys`."""
    config, command, runs_dir = preflight.config, preflight.settings.command, Path(preflight.config.runs_dir)
    preflight.starts_own_ranks = bool(script := config.job.get("sbatch"))
    preflight.packages += ["chardet"] * bool(script)  # the job reads it again
    _check_keys(config, own_keys)
    pin_data_files(preflight)
    if preflight.is_frozen:
        return
    if not script:
        _check_command(config)
        point_to_sbatch_key(preflight)
    words = check_script(preflight) if script else command
    folder = preflight.once(survey, Path.cwd(), words, include, exclude, runs_dir, max_code_bytes)
    preflight.copies, preflight.links = folder.copies | ({FROZEN_SCRIPT: Path(script)} if script else {}), folder.links
    config.job["command"] = _with_frozen_paths(command, folder, runs_dir)
    preflight.notes.append(
        f"The program starts in its run's work/, with copies of {len(folder.copies)} file(s) of code "
        f"and links to the rest of {folder.root}."
    )
    preflight.notes += folder.warnings


def search_path() -> str:
    """With the job's interpreter first, so that `python` is that one even where nothing was activated."""
    return os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])


def fill_in(command: list[str], config: Config, run_dir: Path) -> list[str]:
    values = _values(config) | {"run_dir": run_dir}
    return [
        word if _IS_CODE.search(word) else _PLACEHOLDER.sub(lambda match: _as_text(values[match[1]]), word)
        for word in command
    ]


def _check_keys(config: Config, declared: Collection[str]) -> None:
    """A key that the command does not name would change nothing, and is most likely mistyped."""
    if not (command := config.job["command"]) and not config.job.get("sbatch"):
        raise RequestError("job=script needs a command: add it after --, as in `job=script -- python train.py`.")
    values = _values(config)
    named = {key for word in command if not _IS_CODE.search(word) for key in _PLACEHOLDER.findall(word)}
    for key in sorted(named - {"run_dir"}):
        if key not in values and not key.startswith("job."):
            raise RequestError(f"The command names {{{key}}}, which is no key: {suggest(key, values)}")
        if values.get(key) is None:
            raise RequestError(f"The command names {{{key}}}, which has no value: add {key}=VALUE before the --.")
    for key in config.job:
        if key not in declared and f"job.{key}" not in named:
            hint = suggest(key, declared)
            fix = hint.replace("mean ", "mean job.") if hint.endswith("?") else f"write {{job.{key}}} where it belongs."
            raise RequestError(f"job.{key} is not a key of job=script, and no argument of the command names it: {fix}")


def _check_command(config: Config) -> None:
    program, *arguments = config.job["command"]
    name = Path(program).name
    if config.ranks_per_node > 1 and (name in _STARTERS or "torch.distributed.run" in arguments[:2]):
        raise RequestError(
            f"The command is started once for each of {config.ranks_per_node} ranks, and {name} would start ranks of "
            "its own: drop it, as the rank variables are set already, or add ranks=1."
        )
    if "{" in program:
        return
    if "/" in program and not Path(program).is_absolute() and not Path(program).is_file():
        raise MissingInput(f"The program {program} does not exist in {Path.cwd()}: check its path.")
    if Path(program).is_file() and not shutil.which(program, path=search_path()):
        way = f"write ./{program}" if os.access(program, os.X_OK) else "put its interpreter first, or `chmod +x` it"
        raise RequestError(f"{program} cannot be started as it stands: {way}.")
    # A node has programs that a login node lacks, so only a run on this machine is refused.
    if config.cluster.scheduler == "local" and not shutil.which(program, path=search_path()):
        way = (
            "give each word separately, or put `bash -c` before it"
            if " " in program
            else "install it, or mend its name"
        )
        raise RequestError(f"There is no program {program!r} on this machine: {way}.")
    if re.fullmatch(r"python[\d.]*|bash|sh|Rscript|julia", name):
        script = next((word for word in arguments if word != "-u"), "")
        if re.fullmatch(r"[^-{][^{]*\.(py|sh|R|jl)", script):
            _check_script(Path(script), is_for_this_python=config.env.is_current and name in ("python", "python3"))


def _check_script(script: Path, *, is_for_this_python: bool) -> None:
    if not script.is_file():
        raise MissingInput(f"The command's {script} does not exist in {Path.cwd()}: check its path.")
    if script.suffix == ".py" and is_for_this_python and os.access(script, os.R_OK):
        try:
            ast.parse(script.read_bytes())
        except SyntaxError as error:
            raise RequestError(f"{script}, line {error.lineno}: {error.msg}; mend that line.") from None


def _with_frozen_paths(command: list[str], folder: Folder, runs_dir: Path) -> list[str]:
    """The program starts in the frozen folder, so paths of code must lead there, and `..` or `runs/NAME` must not."""
    frozen = {source: name for name, source in folder.copies.items()}
    words = []
    for word in command:
        option, value = split_option(word)
        path = Path(os.path.normpath(folder.root / value))
        is_of_a_run = "/" in value and os.path.exists(path) and runs_dir in path.resolve().parents  # noqa: PTH110
        if value.startswith(("/", "../")) and path in frozen:
            value = f"./{frozen[path]}"
        elif value.partition("/")[0] == ".." or is_of_a_run:
            value = str(path) + "/" * value.endswith("/")
        words.append(option + value)
    return words


def pin_data_files(preflight: Preflight) -> None:
    """Other files that a command names may be its outputs, so only `data.` keys and models count in the identity."""
    for name in ("train", "valid", "test", "unlabeled"):
        if (source := getattr(preflight.config.data, name)) and source not in preflight.unfinished:
            if not Path(source).exists():
                raise MissingInput(f"data.{name}={source} does not exist: name a file or a folder.")
            preflight.former_inputs[f"data.{name}"] = functools.partial(_former_fingerprint, Path(source))
    for name in ("model", "teacher", "student"):
        if isinstance(folder := preflight.config.job.get(name), str) and os.path.isfile(f"{folder}/config.json"):  # noqa: PTH113
            preflight.watched.append(f"job.{name}")


def _former_fingerprint(source: Path) -> str:
    """As the first release pinned it: of a folder, the names in it and a sample of its files."""
    entries = sorted(source.iterdir()) if source.is_dir() else [source]
    digest = hashlib.sha256(os.fsencode("/".join(entry.name for entry in entries if entry != source)))
    try:
        for entry in filter(Path.is_file, entries[:: len(entries) // _SAMPLED_FILES + 1]):
            blocks = 3200 // min(len(entries), _SAMPLED_FILES)
            digest.update(sampled_digest(entry, blocks=blocks, block_size=2**16, with_time=True))
    except OSError as error:
        raise RequestError(f"Cannot read {error.filename} ({error.strerror}): check its permissions.") from None
    return digest.hexdigest()


def _values(config: Config) -> dict[str, Any]:
    sections = {"job": config.job, "data": dataclasses.asdict(config.data), "train": dataclasses.asdict(config.train)}
    values = {f"{section}.{key}": value for section, keys in sections.items() for key, value in keys.items()}
    return values | {"seed": config.seed}


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(_as_text, value))
    return str(value).lower() if isinstance(value, bool) else str(value)
