"""A metric of the user's, `FILE.py:FUNCTION`: read but not run before the queue, and called in the job."""

import ast
import contextlib
import dataclasses
import importlib.util
import math
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

from launcher.api import JobError, MissingInput, RequestError, suggest
from retorta_ml.context import first_line

Better = Literal["lower", "higher"]
Score = Callable[[str, str], float]
"""Of a prediction, against one reference."""

_SPELLING = re.compile(r"(?P<file>.+\.py):(?P<name>[^\W\d]\w*)(?::(?P<better>lower|higher))?")
_MEND = "mend it, and go on with `retorta resume NAME --refreeze`"


@dataclasses.dataclass(frozen=True)
class OwnMetric:
    file: Path
    name: str
    better: Better

    @classmethod
    def parse(cls, text: str) -> "OwnMetric":
        if not (match := _SPELLING.fullmatch(text)):
            raise RequestError(
                f"eval.metrics has {text}, which names no function: write FILE.py:FUNCTION, "
                "or FILE.py:FUNCTION:lower if less is better."
            )
        return cls(Path(match["file"]).expanduser(), match["name"], "lower" if match["better"] == "lower" else "higher")

    def __str__(self) -> str:
        return f"{self.file.name}:{self.name}"

    def files_to_freeze(self) -> dict[str, Path]:
        """Its file and the modules beside it that it imports, by their paths under a run's `work/`."""
        self._check_function(_parse(self.file))
        paths = [self.file]
        for path in paths:
            paths += [found for found in _imported_neighbours(_parse(path), self.file.parent) if found not in paths]
        return {f"metrics/{self.name}/{path.relative_to(self.file.parent)}": path.absolute() for path in paths}

    def load(self, work: Path) -> Score:
        """From the frozen copy."""
        folder = work / "metrics" / self.name
        spec = importlib.util.spec_from_file_location(f"metric_{self.name}", folder / self.file.name)
        assert spec and spec.loader, "its name ends in .py"  # noqa: PT018
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        sys.path.insert(0, str(folder))
        with self._blamed(folder, "could not be loaded"):
            spec.loader.exec_module(module)
            function = getattr(module, self.name)

        def score(prediction: str, reference: str) -> float:
            case = f"for the answer {prediction[:80]!r} and the reference {reference[:80]!r}"
            with self._blamed(folder, f"failed {case}"):
                result = function(prediction, reference)
            with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError):
                if math.isfinite(result):
                    return float(result)
            raise JobError(f"The metric {self} gave {result!r:.80} {case}, which is not a finite number: {_MEND}.")

        return score

    @contextlib.contextmanager
    def _blamed(self, folder: Path, what: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if str(folder) in frame.filename]
            place = f"{Path(frames[-1].filename).name}, line {frames[-1].lineno}: " if frames else ""
            cause = f"{place}{type(error).__name__}: {first_line(error)}"
            raise JobError(f"The metric {self} {what} ({cause}): {_MEND}.") from None

    def _check_function(self, module: ast.Module) -> None:
        functions = {node.name: node for node in module.body if isinstance(node, ast.FunctionDef)}
        if not (function := functions.get(self.name)):
            if self.name in _bound_names(module):  # made in some other way, which only the job can try
                return
            hint = suggest(self.name, functions) if functions else f"add `def {self.name}(prediction, reference):`."
            raise RequestError(f"{self.file} has no function {self.name}: {hint}")
        given = function.args
        most = len(given.posonlyargs) + len(given.args)
        fits = most - len(given.defaults) <= 2 and (most >= 2 or given.vararg) and None not in given.kw_defaults
        if not fits and not function.decorator_list:
            raise RequestError(
                f"The metric {self} is called with two texts: write `def {self.name}(prediction, reference):`."
            )


def _parse(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes())
    except OSError as error:
        raise MissingInput(f"Cannot read {path} for eval.metrics ({error.strerror}): check its path.") from None
    except (SyntaxError, ValueError) as error:
        line, cause = getattr(error, "lineno", None) or 1, getattr(error, "msg", error)
        raise RequestError(f"{path}, line {line}: {cause}; mend that line.") from None


def _bound_names(module: ast.Module) -> Iterator[str]:
    for node in ast.walk(module):
        if isinstance(node, ast.alias):
            yield node.asname or node.name
        elif isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id


def _imported_neighbours(module: ast.Module, folder: Path) -> list[Path]:
    names = {alias.name for node in ast.walk(module) if isinstance(node, ast.Import) for alias in node.names}
    names |= {node.module for node in ast.walk(module) if isinstance(node, ast.ImportFrom) and node.module}
    tops = sorted({name.partition(".")[0] for name in names} - {"launcher", "retorta_ml"})
    return [path for top in tops for path in (*folder.glob(f"{top}.py"), *sorted(folder.glob(f"{top}/**/*.py")))]
