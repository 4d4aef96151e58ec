"""The forms in which Slurm's tools write tables, times and resources, from version 20.11 to 25."""

import re
from collections.abc import Sequence

_MIB_PER_UNIT = {"K": 1 / 1024, "": 1, "M": 1, "G": 1024, "T": 1024**2, "P": 1024**3}


def parse_table(text: str, columns: Sequence[str]) -> list[dict[str, str]]:
    """Lines of another shape, such as `CLUSTER: name` or a site's banner, are left out."""
    rows = ([cell.strip() for cell in line.split("|")] for line in text.splitlines())
    return [dict(zip(columns, row, strict=True)) for row in rows if len(row) == len(columns)]


def parse_pairs(line: str) -> dict[str, str]:
    """A line of `scontrol --oneliner show`."""
    return dict(re.findall(r"(?:^|\s)(\w+)=(\S*)", line))


def parse_list(text: str) -> list[str]:
    return [] if text in ("", "(null)", "N/A", "n/a") else text.split(",")


def leading_number(text: str) -> int:
    """Of `16` or `16+`; 0 of `UNLIMITED`."""
    return int(match[0]) if (match := re.match(r"[0-9]+", text)) else 0


def parse_limit_minutes(limit: str) -> int | None:
    """As in `7-00:00:00`, `2:00:00` or `30:00`; None for `infinite`, `UNLIMITED` or `n/a`."""
    match = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):\d+", limit)
    return int(match[1] or 0) * 1440 + int(match[2] or 0) * 60 + int(match[3]) if match else None


def parse_gpus(gres: str) -> dict[str, int]:
    """Counts by type, where the empty type is none, of `gpu:a30:2(S:0-1),gpu:1g.6gb:4,gpu:no_consume:1,shard:8`."""
    gpus: dict[str, int] = {}
    for entry in re.sub(r"\(.*?\)", "", gres).split(","):
        name, *parts = (part for part in re.sub("^gres[/:]", "", entry).split(":") if part != "no_consume")
        if name == "gpu":
            count = int(parts.pop()) if parts and parts[-1].isdecimal() else 1
            kind = parts[0] if parts else ""
            gpus[kind] = gpus.get(kind, 0) + count
    return gpus


def parse_tres(text: str) -> dict[str, int]:
    """As in `cpu=384,gres/gpu=2,mem=62.50G`. Memory is in MiB, and a K of anything else is 1024."""
    amounts = {}
    for name, number, unit in re.findall(r"([\w/:.-]+)=(\d+(?:\.\d+)?)([KMGTP]?)", text):
        scale = _MIB_PER_UNIT[unit] * (1 if name == "mem" or not unit else 1024**2)
        amounts[name] = round(float(number) * scale)
    return amounts


def parse_version(text: str) -> tuple[int, int] | None:
    """Of `slurm 24.11.5` or `slurm-wlm 22.05.8`."""
    return (int(match[1]), int(match[2])) if (match := re.search(r"(\d+)\.(\d+)", text)) else None
