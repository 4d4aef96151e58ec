"""Recording memory during training, and warning while there is still time to act."""

import resource
import sys

import psutil
import torch

from launcher.api import format_bytes
from retorta_ml.context import Allocation, Reporter
from retorta_ml.memory.readings import gpu_memory

_WARN_AT = {"GPU": (0.8, 0.9), "host": (0.9,)}
_ADVICE = {"GPU": "raise train.memory_reserve", "host": "ask for more with mem="}


class MemoryWatch:
    def __init__(self, allocation: Allocation, reporter: Reporter) -> None:
        self._allocation, self._reporter = allocation, reporter
        self._warned = dict.fromkeys(_WARN_AT, 0.0)
        self._peak_before = _peak_resident()
        if allocation.device != "cpu":
            torch.cuda.reset_peak_memory_stats(allocation.device)

    def read(self) -> dict[str, int]:
        """Figures for a `step` event. Between steps the activations are gone, so warnings go by the peak."""
        host, peak = self._allocation.memory(), _peak_resident()
        figures = {"host_bytes": host.used, "host_peak_bytes": peak, "host_limit_bytes": host.limit}
        gone = peak - psutil.Process().memory_info().rss if peak > self._peak_before else 0
        self.warn_if_full("host", host.used + max(gone, 0), host.limit)
        if self._allocation.device != "cpu":
            device = torch.device(self._allocation.device)
            gpu = gpu_memory(device)
            peak = gpu.used + torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
            figures |= {"gpu_bytes": gpu.used, "gpu_peak_bytes": peak, "gpu_limit_bytes": gpu.limit}
            self.warn_if_full("GPU", peak, gpu.limit)
        return figures

    def warn_if_full(self, kind: str, used: int, limit: int) -> None:
        """Once for each threshold."""
        passed = max((share for share in _WARN_AT[kind] if used >= share * limit), default=0.0)
        if passed > self._warned[kind]:
            self._warned[kind] = passed
            message = (
                f"Over {passed:.0%} of the {kind} memory is in use, {format_bytes(used)} of {format_bytes(limit)}: "
                f"if the run dies of it, {_ADVICE[kind]}."
            )
            self._reporter.warn(message, memory=kind, share=passed)


def _peak_resident() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
