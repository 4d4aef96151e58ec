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

from launcher.api import Job, JobError, Stopped, Transient, is_out_of_gpu_memory
from retorta_ml.distributed import ranks

_MEETING_LIMIT_S = 600  # ranks may be minutes apart in importing torch from a busy file server
_TRIAL_LIMIT_S = 120
# A rank may wait for another's refit or save. It is the supervisor that tells such a wait from a hang.
_NO_LIMIT = timedelta(days=7)


@contextlib.contextmanager
def joined(job: Job) -> Iterator[None]:
    """The ranks leave together, unless one fails: then it must not wait for the others."""
    if job.world_size == 1:
        yield
        return
    started = time.monotonic()
    if job.device != "cpu":
        job.may_spin()
    with ranks.agreeing_over(*_within(job, _MEETING_LIMIT_S, "did not all meet", lambda: _meet(job))):
        _refuse_shared_gpus(job)
        _try_collective(job)
        backend, seconds = dist.get_backend(), time.monotonic() - started
        job.event("ranks", f"{job.world_size} over {backend}", count=job.world_size, backend=backend, seconds=seconds)
        try:
            yield
        except Stopped:
            _leave()
            raise
        _leave()


def _leave() -> None:
    ranks.wait_for_all()
    dist.destroy_process_group()


def _meet(job: Job) -> tuple[Any, Any]:
    """Return the groups for decisions and for checkpoints."""
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    is_local = _is_loopback(host)
    # Left alone, gloo listens at whatever the node's name resolves to, which other nodes may not reach.
    if interface := _interface_towards(host, port):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        if is_local:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    if job.recall("nccl_stalled"):
        os.environ.setdefault("NCCL_P2P_DISABLE", "1")
    # The store has no password, and would otherwise listen on every address.
    listener = socket.create_server((host, port)).detach() if is_local and job.rank == 0 else None
    limit = timedelta(seconds=_MEETING_LIMIT_S)
    store = dist.TCPStore(host, port, job.world_size, job.rank == 0, limit, master_listen_fd=listener)
    backend = "gloo" if job.device == "cpu" else "nccl"
    dist.init_process_group(backend, store=store, rank=job.rank, world_size=job.world_size, timeout=_NO_LIMIT)
    decisions = dist.group.WORLD if backend == "gloo" else dist.new_group(backend="gloo", timeout=_NO_LIMIT)
    return decisions, dist.new_group(backend="gloo", timeout=_NO_LIMIT)


def _refuse_shared_gpus(job: Job) -> None:
    if job.device == "cpu":
        return
    # MIG instances of one card have its UUID, and NCCL takes them for one too.
    cards = set(ranks.gather(str(torch.cuda.get_device_properties(job.device).uuid)))
    if len(cards) < job.world_size:
        raise JobError(
            f"The {job.world_size} ranks have {len(cards)} GPU(s), and NCCL needs a whole one for each: "
            "ask for fewer ranks, or for device=cpu."
        )


def _try_collective(job: Job) -> None:
    def add_up_ones() -> None:
        if job.device != "cpu":
            torch.cuda.set_device(job.device)  # each thread has its own
        ones = torch.ones(2**18, device=job.device)
        ranks.add_up([ones])
        if not ones.eq(job.world_size).all():
            raise Transient("A trial sum over the ranks came out wrong: a GPU or the network is at fault.")

    # Behind some PCIe bridges, direct copies between GPUs stall or fail. This is noted before the trial, since
    # only rank 0 can note it, and another rank's failure ends this one without a word.
    had_failed = ranks.from_first(lambda: job.recall("nccl_stalled"))
    if had_failed:
        job.warn("NCCL failed its trial in an earlier attempt, so this one has NCCL_P2P_DISABLE=1.")
    elif job.device != "cpu":
        ranks.from_first(lambda: job.remember("nccl_stalled", True))
    try:
        _within(job, _TRIAL_LIMIT_S, "did not finish a trial sum", add_up_ones)
    except RuntimeError as error:
        if is_out_of_gpu_memory(error):
            raise
        said = str(error).strip().partition("\n")[0]
        raise Transient(f"A trial sum over the ranks failed ({said}).") from error
    ranks.wait_for_all()
    if job.device != "cpu" and not had_failed:
        job.remember("nccl_stalled", False)


def _within(job: Job, limit_s: float, failure: str, work: Callable[[], Any]) -> Any:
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
        job.alive()
        if time.monotonic() > deadline:
            raise Transient(
                f"The {job.world_size} ranks {failure} within {limit_s:g} s: if this repeats, name the network "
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
