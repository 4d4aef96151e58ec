"""Finding a job's code by its name: in Retorta's `jobs/`, or in the user's."""

import ast
import dataclasses
import importlib
import importlib.machinery
import importlib.util
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from launcher.config.fields import build, setting
from launcher.config.schema import JobSettings
from launcher.errors import RequestError
from launcher.locations import IMPORT_ROOT

BUILT_IN = IMPORT_ROOT / "jobs"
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

    def load(self) -> ModuleType:
        """Import by location: the user's package and ours are both called `jobs`, and a run has one."""
        if "jobs" not in sys.modules:
            spec = importlib.machinery.PathFinder.find_spec("jobs", [str(self.package.parent)])
            assert spec, "the job's file is in that folder"
            spec.submodule_search_locations = [str(self.package)]
            sys.modules["jobs"] = package = importlib.util.module_from_spec(spec)
            if spec.origin and spec.loader:
                spec.loader.exec_module(package)
        return importlib.import_module(f"jobs.{self.name}")

    def load_for_submission(self) -> ModuleType | None:
        """The module if it has more than `run`. Otherwise it may import torch, and waits for the worker."""
        try:
            tree = ast.parse(self.file.read_bytes())
        except SyntaxError as error:
            raise RequestError(f"{self.file}, line {error.lineno}: {error.msg}; mend that line.") from None
        defined = {node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
        if "run" not in defined:
            raise RequestError(f"{self.file} has no function `run`: add `def run(job):`.")
        try:
            return self.load() if defined & {"Settings", "check", "plan", "preview"} else None
        except ImportError as error:
            raise RequestError(
                f"Cannot import {self.file} here ({error}): install that, or import it inside `run`."
            ) from None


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


def build_settings(module: ModuleType | None, values: dict[str, Any]) -> Any:
    """The `job.` section as the job's `Settings`, or else as a dataclass with whatever keys it has."""
    if schema := getattr(module, "Settings", None):
        if not (dataclasses.is_dataclass(schema) and issubclass(schema, JobSettings)):  # type: ignore[arg-type]
            raise RequestError("A job's `Settings` must be a dataclass that extends launcher.api.JobSettings.")
        return build(schema, values, "job.")  # type: ignore[arg-type]
    common = {field.name for field in dataclasses.fields(JobSettings)}
    own = {key: _guess_type(value) for key, value in values.items() if key not in common}
    if odd := [key for key in own if not key.isidentifier()]:
        raise RequestError(f"job.{odd[0]} cannot be a key: use letters, digits and underscores.")
    fields = [(key, Any, setting(None, "")) for key in own]
    return build(dataclasses.make_dataclass("Settings", fields, bases=(JobSettings,)), values | own, "job.")


def _guess_type(value: Any) -> Any:
    if isinstance(value, list):
        return [_guess_type(item) for item in value]
    if isinstance(value, dict):
        return {key: _guess_type(item) for key, item in value.items()}
    if isinstance(value, str) and (number := _NUMBER.fullmatch(value)):
        return float(value) if number[2] or number[3] else int(value)
    return {"true": True, "false": False}.get(value.lower(), value) if isinstance(value, str) else value
