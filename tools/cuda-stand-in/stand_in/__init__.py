"""Python's side of the stand-in. A .pth file imports it in every process, so it must not import torch itself."""

import ctypes
import importlib
import importlib.machinery
import os
import sys
from types import ModuleType
from typing import Any

IS_HOLLOW = os.environ.get("STAND_IN_HOLLOW") == "1"


class Counts(ctypes.Structure):
    """As in counts.h."""

    _fields_ = tuple((name, ctypes.c_long) for name in ("launches", "waits", "collectives", "collective_bytes"))


def counts() -> Counts:
    """Since the process began."""
    return Counts.from_buffer_copy(Counts.in_dll(ctypes.CDLL(None), "stand_in_counts"))


class _AfterTorch:
    """Has the card compute values from the moment that torch is imported."""

    def find_spec(self, name: str, path: Any = None, _target: Any = None) -> importlib.machinery.ModuleSpec | None:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name == "torch" else None
        if spec:
            import_torch = spec.loader.exec_module

            def import_both(module: ModuleType) -> None:
                import_torch(module)
                importlib.import_module("stand_in.values").start()

            spec.loader.exec_module = import_both
        return spec  # type: ignore[no-any-return]


if "STAND_IN_DIR" in os.environ and "libcuda" in os.environ.get("LD_PRELOAD", ""):
    sys.meta_path.insert(0, _AfterTorch())
