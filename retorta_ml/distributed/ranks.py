"""What the ranks of a job do together. With one rank, each function does the plain thing and costs nothing.

Every rank must call the same functions in the same order. Decisions travel over gloo, on the host, so that
agreeing never waits for a GPU. Tensors travel over the default group, which is NCCL's between GPUs.
"""

import heapq
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")

_BUCKET_BYTES = 2**25

_host_group: Any = None
_saving_group: Any = None
_idle_passes: list[Callable[[], None]] = []


@contextmanager
def agreeing_over(group: Any, saving_group: Any) -> Iterator[None]:
    global _host_group, _saving_group
    _host_group, _saving_group = group, saving_group
    try:
        yield
    finally:
        _host_group = _saving_group = None
        _idle_passes.clear()


def saving_group() -> Any:
    """For the thread that writes a checkpoint, whose collectives must not fall among the loop's. None for one rank."""
    return _saving_group


def count() -> int:
    return 1 if _host_group is None else dist.get_world_size()


def own() -> int:
    return 0 if _host_group is None else dist.get_rank()


def balance(sizes: Sequence[int], parts: int) -> list[list[int]]:
    """Indices into `sizes` for each of so many ranks, whose totals differ by no more than the largest size."""
    if parts == 1:
        return [list(range(len(sizes)))]
    indices: list[list[int]] = [[] for _ in range(parts)]
    loads = [(0, part) for part in range(parts)]
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        load, lightest = loads[0]
        indices[lightest].append(index)
        heapq.heapreplace(loads, (load + sizes[index], lightest))
    return indices


def gather(value: T) -> list[T]:
    """Each rank's value, by rank."""
    if _host_group is None:
        return [value]
    _agree_on_pass(len(_idle_passes))
    values = [value] * count()
    dist.all_gather_object(values, value, _host_group)
    return values


def anyone(*flags: bool) -> list[bool]:
    """For each flag, whether any rank raises it."""
    if _host_group is None:
        return list(flags)
    _agree_on_pass(len(_idle_passes))
    raised = torch.tensor(flags, dtype=torch.uint8)
    dist.all_reduce(raised, dist.ReduceOp.MAX, _host_group)
    return list(map(bool, raised.tolist()))


def wait_for_all() -> None:
    anyone(False)


def from_first(compute: Callable[[], T]) -> T:
    """Only rank 0 computes, and all get its answer."""
    answer: Any = gather(compute() if own() == 0 else None)[0]
    return answer  # type: ignore[no-any-return]


@contextmanager
def in_order(place: int, places: int) -> Iterator[None]:
    """Run the block once the ranks with an earlier place have."""
    for _ in range(place):
        wait_for_all()
    yield
    for _ in range(place, places):
        wait_for_all()


def add_up(tensors: Sequence[Tensor]) -> None:
    """Replace each with its sum over the ranks."""
    _in_buckets(tensors, dist.all_reduce)


def copy_from_first(tensors: Sequence[Tensor]) -> None:
    _in_buckets(tensors, lambda flat: dist.broadcast(flat, 0))


def add_pass(idle_pass: Callable[[], None]) -> Callable[[], None]:
    """Declare a kind of pass through a sharded model, and return what to call before each pass of that kind.

    Such a pass fetches weights from every rank. So a rank that has other work, or none, runs `idle_pass` with it.
    """
    kind = len(_idle_passes)
    _idle_passes.append(idle_pass)
    return lambda: _agree_on_pass(kind)


@contextmanager
def forgetting_passes() -> Iterator[None]:
    """The kinds of pass that are declared in the block end with it, and so let go of their models."""
    kept = len(_idle_passes)
    yield
    wait_for_all()
    del _idle_passes[kept:]


def _agree_on_pass(kind: int) -> None:
    """The lowest kind that any rank wants goes next. One past the last kind means no pass at all."""
    while _idle_passes:
        chosen = torch.tensor(kind)
        dist.all_reduce(chosen, dist.ReduceOp.MIN, _host_group)
        if chosen == kind:
            return
        _idle_passes[int(chosen)]()


@torch.no_grad()
def _in_buckets(tensors: Sequence[Tensor], collective: Callable[[Tensor], object]) -> None:
    if _host_group is None:
        return
    for bucket in _buckets(tensors):
        if len(bucket) == 1 and bucket[0].is_contiguous():
            collective(bucket[0].detach())
            continue
        flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
        collective(flat)
        pieces = flat.split([tensor.numel() for tensor in bucket])
        for tensor, piece in zip(bucket, pieces, strict=True):
            tensor.copy_(piece.view(tensor.shape))


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Small tensors travel together, since each message has a fixed cost."""
    bucket: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if bucket and (size + tensor.nbytes > _BUCKET_BYTES or tensor.dtype != bucket[0].dtype):
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor)
        size += tensor.nbytes
    if bucket:
        yield bucket
