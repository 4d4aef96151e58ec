"""The nodes that failed a GPU check, which this user's runs avoid for a day. A file stands for each."""

import contextlib
import time
from collections.abc import Collection
from pathlib import Path
from urllib.parse import quote

from launcher.config.schema import Config
from launcher.locations import user_state
from launcher.slurm.tools import query_nodes

_AVOIDED_S = 86400


def remember(cluster: str, nodes: Collection[str]) -> None:
    with contextlib.suppress(OSError):  # some sites mount homes read-only on their nodes
        for node in nodes:
            _folder(cluster).mkdir(parents=True, exist_ok=True)
            (_folder(cluster) / node).touch()


def to_avoid(config: Config) -> list[str]:
    """None where too few nodes would be left: a node may have been mended, but such a job would never start."""
    files = _folder(config.cluster.name).glob("*")
    recent = {file.name for file in files if time.time() - file.stat().st_mtime < _AVOIDED_S}
    if not recent or not config.gpus:
        return []
    nodes = query_nodes(config.partition)
    return sorted(recent & nodes) if len(nodes - recent) >= config.nodes else []


def leave_room(config: Config, excluded: Collection[str]) -> bool:
    return len(query_nodes(config.partition) - set(excluded)) >= config.nodes


def _folder(cluster: str) -> Path:
    return user_state() / "bad-nodes" / quote(cluster, safe="")
