"""Python's side of the stand-in. A .pth file imports it in every process, so it must not import torch itself."""

import ctypes
import importlib
import importlib.machinery
import os
import sys
from types import ModuleType
from typing import Any


class Counts(ctypes.Structure):
    """As in counts.h."""

    _fields_ = tuple((name, ctypes.c_long) for name in ("launches", "waits", "collectives", "collective_bytes"))


def counts() -> Counts:
    """Since the process began."""
    return Counts.from_buffer_copy(Counts.in_dll(ctypes.CDLL(None), "stand_in_counts"))


def make_hollow() -> None:
    """From now on this process keeps no floating-point values, so a large model takes no memory and no time."""
    importlib.import_module("stand_in.values").Values.is_hollow = True


class _AfterImports:
    """Calls a function of values.py on each of these modules, as soon as that is imported."""

    _HOOKS = (("torch", "start"), ("torch._inductor.fx_passes.joint_graph", "fold_constants_with_values"))

    def find_spec(self, name: str, path: Any = None, _target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if not (hook := dict(self._HOOKS).get(name)):
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_hook(module: ModuleType) -> None:
            execute(module)
            getattr(importlib.import_module("stand_in.values"), hook)(module)

        spec.loader.exec_module = execute_and_hook
        return spec  # type: ignore[no-any-return]


if "STAND_IN_DIR" in os.environ and "libcuda" in os.environ.get("LD_PRELOAD", ""):
    sys.meta_path.insert(0, _AfterImports())
