"""What a check found."""

import dataclasses
from typing import Literal

Level = Literal["ok", "warning", "problem"]


@dataclasses.dataclass(frozen=True)
class Finding:
    level: Level
    check: str
    found: str
    fix: str | None = None
    """Every warning and problem has one."""
    partition: str | None = None
    """None on the login node."""


def from_refusal(check: str, sentence: str, partition: str | None = None, level: Level = "problem") -> Finding:
    """Retorta's errors give the cause, a colon and the fix."""
    found, _, fix = sentence.rpartition(": ")
    return Finding(level, check, found or sentence, fix.rstrip(".") if found else "see docs/clusters.md", partition)
