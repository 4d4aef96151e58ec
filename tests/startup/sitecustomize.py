"""Loaded by every Python that a test starts."""

import atexit
import gc
import os
import sys


def _keep_survivors(phase, collection):
    if (phase, collection["generation"]) == ("stop", 0):
        gc.freeze()


if sys.orig_argv[1:3] == ["-m", "launcher.runtime.worker"]:
    if address := os.environ.get("WARM_WORKERS"):
        from warm_workers import hand_over

        hand_over(address)
    # A third of a tiny run is the collector's walks over what was imported, which is all that makes so many objects.
    gc.set_threshold(50_000)
    gc.callbacks.append(_keep_survivors)
    atexit.register(gc.freeze)
    # A user's environment lacks these, which transformers and its libraries import if they find them.
    sys.modules |= dict.fromkeys(["scipy", "sklearn", "PIL", "trio"])

if "MISHAPS" in os.environ:
    import mishaps  # noqa: F401
