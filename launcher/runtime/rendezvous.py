"""Where an attempt's ranks find each other, in the variables that torchrun would set."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager

from launcher.config.schema import Config
from launcher.slurm.tools import query_address

_LOOPBACK = "127.0.0.1"


@contextmanager
def rendezvous(config: Config, node: str) -> Iterator[dict[str, str]]:
    """Rank 0 runs on `node`, beside the supervisor."""
    # A node's name does not always resolve, but the address that Slurm reaches it by does.
    address = _LOOPBACK if config.nodes == 1 else query_address(node) or node
    with socket.socket() as reservation:
        # Bound but not listening: rank 0 can take the port, and the kernel offers it to no other job.
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind((_LOOPBACK if address == _LOOPBACK else "", 0))
        variables = {
            "MASTER_ADDR": address,
            "MASTER_PORT": str(reservation.getsockname()[1]),
            "WORLD_SIZE": str(config.world_size),
            "LOCAL_WORLD_SIZE": str(config.ranks_per_node),
        }
        if address == _LOOPBACK:
            variables["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
        yield variables
