"""What a job's libraries must be told before they are imported. A variable that the user has set is left alone."""

import importlib.util
import logging
import os
import sys
from pathlib import Path


def set_library_defaults() -> None:
    # An OpenMP thread that has finished spins for milliseconds, on the core that the late one is waiting for.
    if "OMP_WAIT_POLICY" not in os.environ:  # which this would override
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    # transformers would fetch unpinned code for a model's layers, and fail on a node without a network.
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
    if os.environ["USE_HUB_KERNELS"].upper() not in ("1", "ON", "YES", "TRUE") and _finds_the_hubs_kernels():
        # bitsandbytes has no such variable: if it can import `kernels`, it fetches one, and if not, it complains.
        sys.modules.setdefault("kernels", None)  # type: ignore[arg-type]
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)


def _finds_the_hubs_kernels() -> bool:
    """Rather than a module of the user's own with that name."""
    spec = importlib.util.find_spec("kernels")
    return bool(spec and spec.origin and any(Path(spec.origin).parent.parent.glob("kernels-*.dist-info")))
