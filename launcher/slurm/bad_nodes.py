"""The nodes that failed a GPU check, which this user's runs avoid for a day. A file stands for each."""

import contextlib
import time
from collections.abc import Collection

from launcher.config.schema import Config
from launcher.slurm.tools import cluster_state, query_nodes

_AVOIDED_S = 86400


def remember(cluster: str, nodes: Collection[str]) -> None:
    with contextlib.suppress(OSError):  # some sites mount homes read-only on their nodes
        for file in (cluster_state("bad-nodes", cluster) / node for node in nodes):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.touch()


def to_avoid(config: Config) -> list[str]:
    """None where too few nodes would be left: a node may have been mended, but such a job would never start."""
    files = cluster_state("bad-nodes", config.cluster.name).glob("*")
    recent = {file.name for file in files if time.time() - file.stat().st_mtime < _AVOIDED_S}
    if not recent or not config.gpus:
        return []
    nodes = query_nodes(config.partition)
    return sorted(recent & nodes) if len(nodes - recent) >= config.nodes else []


def leave_room(config: Config, excluded: Collection[str]) -> bool:
    return len(query_nodes(config.partition) - set(excluded)) >= config.nodes
