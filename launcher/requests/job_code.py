"""Finding a job's code by its name: in Retorta's `jobs/`, or in the user's."""

import ast
import dataclasses
import functools
import importlib
import importlib.machinery
import importlib.util
import keyword
import re
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from launcher.config.fields import build, former_values, setting
from launcher.config.schema import Config, JobSettings
from launcher.config.units import format_bytes
from launcher.errors import RequestError
from launcher.locations import IMPORT_ROOT, PACKAGE

BUILT_IN = IMPORT_ROOT / "jobs"
LIBRARY = IMPORT_ROOT / "retorta_ml"
_MAX_OWN_BYTES = 50 * 2**20
_NUMBER = re.compile(r"[+-]?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?")


@dataclasses.dataclass(frozen=True)
class JobCode:
    name: str
    package: Path

    @property
    def is_built_in(self) -> bool:
        return self.package == BUILT_IN

    @property
    def file(self) -> Path:
        return self.package / f"{self.name}.py"

    def own_files(self) -> dict[str, Path]:
        """Of a user's folder only the Python files, since data and results often lie beside them."""
        if self.is_built_in:
            return {}
        sources = _files_of(self.package, "*.py")
        if (size := sum(path.stat().st_size for path in sources.values())) > _MAX_OWN_BYTES:
            largest = max(sources, key=lambda name: sources[name].stat().st_size)
            raise RequestError(
                f"The Python files in {self.package} take {format_bytes(size)}, over the limit of "
                f"{format_bytes(_MAX_OWN_BYTES)} for frozen code: move out what is not your code, such as {largest}."
            )
        return sources

    def files_to_freeze(self) -> dict[str, Path]:
        """By their paths under a run's `code/`."""
        packages = _files_of(PACKAGE, "*.py") | _runtime_bytecode() | _files_of(LIBRARY, "*.*")
        return packages | (self.own_files() or _files_of(self.package, "*.py"))

    def load(self) -> ModuleType:
        """Import by location: the user's package and ours are both called `jobs`, and a run has one."""
        if [Path(path).resolve() for path in getattr(sys.modules.get("jobs"), "__path__", [])] != [self.package]:
            for name in [name for name in sys.modules if name.partition(".")[0] == "jobs"]:
                del sys.modules[name]
            spec = importlib.machinery.PathFinder.find_spec("jobs", [str(self.package.parent)])
            assert spec, "the job's file is in that folder"
            spec.submodule_search_locations = [str(self.package)]
            sys.modules["jobs"] = package = importlib.util.module_from_spec(spec)
            if spec.origin and spec.loader:
                spec.loader.exec_module(package)
            else:  # it is None, at which `inspect` fails if an earlier `jobs` had a file
                del package.__file__
        return importlib.import_module(f"jobs.{self.name}")

    def load_for_submission(self) -> ModuleType | None:
        """The module if it has more than `run`. Otherwise it may import torch, and waits for the worker."""
        try:
            defined = _defined_names(self.file.read_bytes())
        except SyntaxError as error:
            raise RequestError(f"{self.file}, line {error.lineno}: {error.msg}; mend that line.") from None
        if "run" not in defined:
            raise RequestError(f"{self.file} has no function `run`: add `def run(job):`.")
        try:
            return self.load() if defined & {"Settings", "check", "plan", "preview"} else None
        except ImportError as error:
            raise RequestError(
                f"Cannot import {self.file} here ({error}): install that, or import it inside `run`."
            ) from None
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            last = next(
                (frame for frame in reversed(frames) if frame.filename.startswith(str(self.package))), frames[-1]
            )
            raise RequestError(f"{last.filename}, line {last.lineno}: {error!r}; mend that line.") from None


@functools.cache
def _defined_names(source: bytes) -> set[str]:
    return {node.name for node in ast.parse(source).body if isinstance(node, ast.FunctionDef | ast.ClassDef)}


def _runtime_bytecode() -> dict[str, Path]:
    """It spares the supervisor and each rank a quarter of a second. Python checks it against the source."""
    folders = ("", "config", "node", "requests", "runs", "runtime", "slurm")
    pattern = f"__pycache__/*.{sys.implementation.cache_tag}.pyc"
    return {str(path.relative_to(IMPORT_ROOT)): path for name in folders for path in (PACKAGE / name).glob(pattern)}


def _files_of(package: Path, pattern: str) -> dict[str, Path]:
    paths = (path for path in sorted(package.rglob(pattern)) if path.suffix != ".pyc" and path.is_file())
    named = {str(path.relative_to(package.parent)): path for path in paths}
    return {name: path for name, path in named.items() if "/." not in name}  # such as .ipynb_checkpoints


def find_job(name: str) -> JobCode:
    """A job is the user's when they have its module and it has no built-in namesake, or they have its YAML too."""
    own, built_in = JobCode(name, Path.cwd().resolve() / "jobs"), JobCode(name, BUILT_IN)
    has_own_yaml = any(Path("conf/job", name + suffix).is_file() for suffix in (".yaml", ".yml"))
    for code in (own, built_in) if has_own_yaml else (built_in, own):
        if code.file.is_file():
            return code
    raise RequestError(
        f"The job {name} has no code: write jobs/{name}.py, or extend a built-in job in its YAML file, "
        "as in `defaults: [distill, _self_]`."
    )


def with_former_values(stored: Config, module: ModuleType | None) -> Config:
    """A key that is newer than the run gets the value that the run has in effect had, and not today's default."""
    return dataclasses.replace(stored, job=former_values(getattr(module, "Settings", None)) | stored.job)


def build_settings(module: ModuleType | None, values: dict[str, Any]) -> Any:
    """The `job.` section as the job's `Settings`, or else as a dataclass with whatever keys it has."""
    schema: Any = getattr(module, "Settings", JobSettings)
    if not (isinstance(schema, type) and dataclasses.is_dataclass(schema) and issubclass(schema, JobSettings)):
        raise RequestError("A job's `Settings` must be a dataclass that extends launcher.api.JobSettings.")
    declared = {field.name for field in dataclasses.fields(schema)}
    others = {key: value for key, value in values.items() if key not in declared}
    if not others or not (schema is JobSettings or getattr(schema, "takes_other_keys", False)):
        return build(schema, values, "job.")
    if odd := [key for key in others if not key.isidentifier() or keyword.iskeyword(key)]:
        raise RequestError(f"job.{odd[0]} cannot be a key: use letters, digits and underscores, and no Python keyword.")
    extended = dataclasses.make_dataclass(
        "Settings", [(key, Any, setting(None, "")) for key in others], bases=(schema,)
    )
    return build(extended, values | (_guess_type(others) if schema is JobSettings else others), "job.")


def _guess_type(value: Any) -> Any:
    if isinstance(value, list):
        return [_guess_type(item) for item in value]
    if isinstance(value, dict):
        return {key: _guess_type(item) for key, item in value.items()}
    if isinstance(value, str) and (number := _NUMBER.fullmatch(value)):
        return float(value) if number[2] or number[3] else int(value)
    return {"true": True, "false": False}.get(value.lower(), value) if isinstance(value, str) else value
