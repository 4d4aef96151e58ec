"""Making a run's folder, with copies of the code and config that no later edit or upgrade can reach."""

import dataclasses
import itertools
import shutil
import time
from pathlib import Path
from typing import Any

import yaml

from launcher import __version__, files
from launcher.backends.script import render_script
from launcher.config.stored import dump_yaml
from launcher.errors import RequestError
from launcher.locations import PACKAGE
from launcher.runs.folder import FORMAT_VERSION, RunFolder
from launcher.submission.request import Request


def locate(request: Request) -> RunFolder:
    """The request's folder. If it exists, it holds this same run."""
    runs_dir, name = Path(request.config.runs_dir), request.config.name or request.default_name
    if request.is_fresh:
        names = itertools.chain([name], (f"{name}-{count}" for count in itertools.count(2)))
        return RunFolder(next(runs_dir / name for name in names if not (runs_dir / name).exists()))
    run = RunFolder(runs_dir / name)
    if not run.exists():
        if run.path.exists():
            raise RequestError(f"{run.path} exists and is not a run: choose another name= or runs_dir=.")
        return run
    before, now = run.manifest()["identity"], request.identity
    if changed := sorted(key for key in before | now if before.get(key) != now.get(key)):
        changes = "; ".join(f"{k} was {before.get(k, 'the default')}, is {now.get(k, 'the default')}" for k in changed)
        raise RequestError(f"The run {name} exists with other settings ({changes}): choose another name=.")
    return run


def create(request: Request, run: RunFolder) -> None:
    """The folder appears whole or not at all."""
    draft = RunFolder(files.draft_beside(run.path))
    try:
        for folder in (draft.log_file.parent, draft.state_dir, draft.checkpoints_dir):
            folder.mkdir(parents=True)
        if not request.config.debug:
            _copy_code(request, draft.code_dir)
        _write_request(request, run, draft, _config_values(request, run))
        files.write_json(
            draft.manifest_file,
            {
                "format": FORMAT_VERSION,
                "retorta": __version__,
                "created": round(time.time(), 3),
                "identity": request.identity,
                "inputs": request.inputs,
            },
        )
        draft.path.rename(run.path)
    except OSError as error:
        if run.exists():
            raise RequestError(f"{run.name} was just started by another command: `status` shows it.") from None
        raise RequestError(f"Cannot write {run.path} ({error.strerror}): choose another runs_dir=.") from None
    finally:
        shutil.rmtree(draft.path, ignore_errors=True)


def update(request: Request, run: RunFolder) -> None:
    """Give a stopped run its new resources. It keeps its code, so it gets only keys which that code knows."""
    stored = yaml.safe_load(run.config_file.read_text(encoding="utf-8"))
    values = _known_keys(_config_values(request, run), stored)
    for section, name in (key.split(".") for key in stored["planned"]):  # its checkpoints are of that method
        values[section][name] = stored[section][name]
    _write_request(request, run, run, values | {"planned": stored["planned"]})


def _config_values(request: Request, run: RunFolder) -> dict[str, Any]:
    return dataclasses.asdict(request.config) | {"name": run.name}


def _known_keys(new: Any, stored: Any) -> Any:
    if not (isinstance(new, dict) and isinstance(stored, dict)):
        return new
    return {key: _known_keys(new[key], value) if key in new else value for key, value in stored.items()}


def _write_request(request: Request, run: RunFolder, target: RunFolder, values: dict[str, Any]) -> None:
    if request.config.cluster.scheduler == "slurm" and not request.config.debug:
        files.write_text(target.script_file, render_script(request.config, run))
    files.write_text(target.config_file, dump_yaml(values))


def _copy_code(request: Request, target: Path) -> None:
    """Of a user's folder only the Python files, since data and results often lie beside them."""
    packages = ((PACKAGE, "*.py"), (request.code.package, "*.*" if request.code.is_built_in else "*.py"))
    for package, pattern in packages:
        for source in package.rglob(pattern):
            if source.is_file() and source.suffix != ".pyc":
                copy = target / source.relative_to(package.parent)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, copy)
    (target / "jobs" / "__init__.py").touch()  # or an installed `jobs` would win over a folder without one
