"""Times and memory sizes as people write them. A form that could mean two things is refused."""

import math
import re

from launcher.errors import RequestError

_WITH_UNITS = re.compile(r"(?:(\d+(?:\.\d+)?)d)?(?:(\d+(?:\.\d+)?)h)?(?:(\d+)m(?:in)?)?(?:(\d+)s)?")
_CLOCK = re.compile(r"()(\d+):([0-5]\d):([0-5]\d)")
_DAYS_AND_CLOCK = re.compile(r"(\d+)-(\d+)(?::([0-5]\d))?(?::([0-5]\d))?")
_SIZE = re.compile(r"(\d+(?:\.\d+)?)([mgt])(?:i?b)?")
_MIB_PER_UNIT = {"m": 1, "g": 1024, "t": 1024**2}


def parse_minutes(text: str, key: str = "time") -> int:
    return math.ceil(parse_seconds(text, key) / 60)


def parse_seconds(text: str, key: str) -> int:
    compact = text.lower().replace(" ", "")
    for form in (_WITH_UNITS, _CLOCK, _DAYS_AND_CLOCK):
        if match := form.fullmatch(compact):
            days, hours, minutes, seconds = (float(part or 0) for part in match.groups())
            if total := math.ceil(round(days * 86400 + hours * 3600 + minutes * 60 + seconds, 4)):
                return total
    if re.fullmatch(r"\d+:\d\d", compact):
        raise RequestError(
            f"{key}={text} could be hours and minutes, or minutes and seconds: write it as 90m, 12h or 2d."
        )
    raise RequestError(f"{key}={text} is not a length of time: write it as 90m, 12h, 2d or 12:00:00.")


def parse_mib(text: str, key: str = "mem") -> int:
    match = _SIZE.fullmatch(text.lower().replace(" ", ""))
    if not match or not float(match[1]):
        raise RequestError(f"{key}={text} is not an amount of memory: give it a unit, as in 500M or 32G.")
    return math.ceil(float(match[1]) * _MIB_PER_UNIT[match[2]])


def format_minutes(minutes: int) -> str:
    parts = zip((minutes // 1440, minutes // 60 % 24, minutes % 60), "dhm", strict=True)
    return "".join(f"{count}{unit}" for count, unit in parts if count)


def format_slurm_time(minutes: int) -> str:
    days, clock = minutes // 1440, f"{minutes // 60 % 24:02}:{minutes % 60:02}:00"
    return f"{days}-{clock}" if days else clock


def format_mib(mib: int) -> str:
    """Exact, and in a form that Slurm reads."""
    return f"{mib}M" if mib % 1024 else f"{mib // 1024}G"


def format_bytes(count: float) -> str:
    """Rounded, for people."""
    return f"{count / 2**30:.1f} GiB" if abs(count) >= 2**30 else f"{count / 2**20:.0f} MiB"
