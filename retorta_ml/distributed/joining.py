"""Connecting a job's ranks, and trying a collective before any work depends on one."""

import contextlib
import ipaddress
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist

from launcher.api import JobError, Stopped, Transient, is_out_of_gpu_memory
from retorta_ml.context import Reporter, first_line
from retorta_ml.distributed import ranks

_MEETING_LIMIT_S = 600  # ranks may be minutes apart in importing torch from a busy file server
_TRIAL_LIMIT_S = 120
# A rank may wait for another's refit or save. It is the supervisor that tells such a wait from a hang.
_NO_LIMIT = timedelta(days=7)


@contextlib.contextmanager
def joined(rank: int, world_size: int, device: str, reporter: Reporter) -> Iterator[None]:
    """The ranks leave together, unless one fails: then it must not wait for the others."""
    if world_size == 1:
        yield
        return
    started = time.monotonic()
    if reporter.recall("nccl_stalled"):
        os.environ.setdefault("NCCL_P2P_DISABLE", "1")
    failure = f"The {world_size} ranks did not all meet"
    with ranks.agreeing_over(*_within(_MEETING_LIMIT_S, failure, lambda: _meet(rank, world_size, device), reporter)):
        _refuse_shared_gpus(device)
        _try_collective(device, reporter)
        backend, seconds = dist.get_backend(), time.monotonic() - started
        reporter.event("ranks", f"{world_size} over {backend}", count=world_size, backend=backend, seconds=seconds)
        try:
            yield
        except Stopped:
            _leave()
            raise
        _leave()


def _leave() -> None:
    ranks.wait_for_all()
    dist.destroy_process_group()


def _meet(rank: int, world_size: int, device: str) -> tuple[Any, Any]:
    """Return the groups for decisions and for checkpoints."""
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    is_local = _is_loopback(host)
    # Left alone, gloo listens at whatever the node's name resolves to, which other nodes may not reach.
    if interface := _interface_towards(host, port):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        if is_local:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    # The store has no password, and would otherwise listen on every address.
    listener = socket.create_server((host, port)).detach() if is_local and rank == 0 else None
    limit = timedelta(seconds=_MEETING_LIMIT_S)
    store = dist.TCPStore(host, port, world_size, rank == 0, limit, master_listen_fd=listener)
    backend = "gloo" if device == "cpu" else "nccl"
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=_NO_LIMIT)
    decisions = dist.group.WORLD if backend == "gloo" else dist.new_group(backend="gloo", timeout=_NO_LIMIT)
    return decisions, dist.new_group(backend="gloo", timeout=_NO_LIMIT)


def _refuse_shared_gpus(device: str) -> None:
    if device == "cpu":
        return
    # MIG instances of one card have its UUID, and NCCL takes them for one too.
    cards = set(ranks.gather(str(torch.cuda.get_device_properties(device).uuid)))
    if len(cards) < ranks.count():
        raise JobError(
            f"The {ranks.count()} ranks have {len(cards)} GPU(s), and NCCL needs a whole one for each: "
            "ask for fewer ranks, or for device=cpu."
        )


def _try_collective(device: str, reporter: Reporter) -> None:
    def add_up_ones() -> None:
        if device != "cpu":
            torch.cuda.set_device(device)  # each thread has its own
        ones = torch.ones(2**18, device=device)
        ranks.add_up([ones])
        if not ones.eq(ranks.count()).all():
            raise Transient("A trial sum over the ranks came out wrong: a GPU or the network is at fault.")

    # Behind some PCIe bridges, direct copies between GPUs stall or fail. This is noted before the trial, since
    # only rank 0 can note it, and another rank's failure ends this one without a word.
    had_failed = ranks.from_first(lambda: reporter.recall("nccl_stalled"))
    if had_failed:
        reporter.warn("NCCL failed its trial in an earlier attempt, so this one has NCCL_P2P_DISABLE=1.")
    elif device != "cpu":
        ranks.from_first(lambda: reporter.remember("nccl_stalled", True))
    try:
        _within(_TRIAL_LIMIT_S, f"The {ranks.count()} ranks did not finish a trial sum", add_up_ones, reporter)
    except RuntimeError as error:
        if is_out_of_gpu_memory(error):
            raise
        raise Transient(f"A trial sum over the ranks failed ({first_line(error)}).") from error
    ranks.wait_for_all()
    if device != "cpu" and not had_failed:
        reporter.remember("nccl_stalled", False)


def _within(limit_s: float, failure: str, work: Callable[[], Any], reporter: Reporter) -> Any:
    """In a thread that can be left behind: NCCL's own time limits do not cover its first connection."""
    result: Future[Any] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    deadline = time.monotonic() + limit_s
    while not wait([result], timeout=1).done:
        reporter.alive()
        if time.monotonic() > deadline:
            raise Transient(
                f"{failure} within {limit_s:g} s: if this repeats, name the network "
                "between the nodes in NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME, or use one node."
            )
    return result.result()


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.IPv4Address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _interface_towards(host: str, port: int) -> str | None:
    try:
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((host, port))  # only looks up the route
            address = probe.getsockname()[0]
    except OSError:
        return None
    if _is_loopback(address) and not _is_loopback(host):  # Debian resolves a node's own name so
        return None
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if any(entry.address == address for entry in entries)), None)
