"""All that the layers below `stages` know of the run that they work for."""

import dataclasses
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from launcher.api import Memory


@dataclasses.dataclass(frozen=True)
class Allocation:
    """What one rank has to work with."""

    device: str
    cpus: int
    nodes: int
    cache_dir: Path
    memory: Callable[[], Memory]
    """Reads the host's memory as it is now."""


class Reporter(Protocol):
    """Where the work tells how it goes and notes its decisions, and learns that it should stop."""

    @property
    def stop_requested(self) -> bool: ...
    def alive(self) -> None: ...
    def log(self, topic: str, message: str) -> None: ...
    def event(self, event: str, message: str | None = None, /, **details: Any) -> None: ...
    def warn(self, message: str, **details: Any) -> None: ...
    def progress(
        self, step: int, total_steps: int, *, loss: float | None = ..., tokens_per_s: float | None = ...
    ) -> str: ...
    def report(self, **metrics: Any) -> None: ...
    def remember(self, name: str, value: Any) -> None: ...
    def recall(self, name: str) -> Any: ...


def harmless(text: str) -> str:
    """For a terminal, which would obey control characters. Tabs and line feeds stay."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", "\ufffd", text.replace("\r\n", "\n"))


def first_line(error: BaseException) -> str:
    """Of another library's error, to be quoted in one of ours."""
    return str(error).strip().partition("\n")[0][:200]
