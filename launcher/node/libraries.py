"""What a job's libraries must be told before they are imported. A variable that the user has set is left alone."""

import logging
import os
import sys

_DEFAULTS = {
    # transformers would fetch unpinned code for a model's layers, and fail on a node without a network.
    "USE_HUB_KERNELS": "NO",
    # An OpenMP thread that has finished spins for milliseconds, on the core that the late one is waiting for.
    "GOMP_SPINCOUNT": "1000",
}


def set_library_defaults() -> None:
    for name, value in _DEFAULTS.items():
        if name != "GOMP_SPINCOUNT" or "OMP_WAIT_POLICY" not in os.environ:  # which it would override
            os.environ.setdefault(name, value)
    if os.environ["USE_HUB_KERNELS"].upper() not in ("1", "ON", "YES", "TRUE"):
        # bitsandbytes has no such variable: if it can import `kernels`, it fetches one, and if not, it complains.
        sys.modules.setdefault("kernels", None)  # type: ignore[arg-type]
        logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
