"""Whether a run's steps are compiled: only if that repays its time, and a first step agrees with eager."""

import dataclasses
from collections.abc import Callable
from time import perf_counter

import torch
from torch import Tensor

from launcher.api import Transient, is_out_of_gpu_memory, use_cached
from retorta_ml.context import Allocation, Reporter, first_line
from retorta_ml.distributed import ranks
from retorta_ml.distributed.shards import own_part
from retorta_ml.memory.readings import free_caches
from retorta_ml.models.compiler import compiled, set_up_compiler
from retorta_ml.training.micro_batching import LocalBatch, MicroBatcher

_AUTO_DEVICES = ("cuda",)  # a CPU's time goes into the products, which compiling leaves as they are
# Compiling takes a minute or two, and saves a third of a step or more.
_SHORTEST_REPAYING_S = 300
_MOST_UNFINISHED = 2  # one may have been preempted
_SAMPLED_VALUES = 4096  # of each gradient, so that no second copy of them all is needed
# By bytes a value: how far loss and gradient may be from eager's. Rounding stays well below; a wrong kernel is near 1.
_TOLERANCES = {4: (1e-3, 2e-2), 2: (2e-2, 0.25)}
_LOSS_SCALE = 128.0  # for fp16, high enough to keep small gradients and too low to overflow


@dataclasses.dataclass(frozen=True)
class _Trial:
    loss: float
    gradient: Tensor
    seconds: float


def settle_compiling(
    batcher: MicroBatcher,
    wanted: bool | None,
    first_step: Callable[[], LocalBatch],
    steps_left: int,
    allocation: Allocation,
    reporter: Reporter,
) -> None:
    """Set `batcher.compiles`, alike on all ranks. The network and its gradients are left as they were."""
    if not steps_left or not (batcher.task.network.device.type in _AUTO_DEVICES if wanted is None else wanted):
        return
    started, before = perf_counter(), ranks.from_first(lambda: reporter.recall("compile")) or {}
    if (unfinished := before.get("unfinished", 0)) == _MOST_UNFINISHED:
        reason: str | None = f"{unfinished} attempts in a row ended while they compiled"
    else:
        is_wanted, local = wanted or before.get("compiles"), first_step()
        eager = _try_step(batcher, local)
        if not is_wanted:  # the first may have waited for CUDA to load its kernels
            eager = _try_step(batcher, local)
        seconds_left = max(ranks.gather(eager.seconds)) * steps_left
        if not is_wanted and seconds_left < _SHORTEST_REPAYING_S:
            reason = f"about {seconds_left:.0f} s of steps would not repay compiling"
        else:
            reporter.log("compile", "compiling the layers and the loss")
            # Noted in advance, for a compiler that crashes or takes all memory, and for another rank's failure.
            ranks.from_first(lambda: reporter.remember("compile", before | {"unfinished": unfinished + 1}))
            kind = f"{type(batcher.task.network.module).__name__}-{torch.__version__}"
            set_up_compiler(use_cached(allocation.cache_dir / "compiled" / kind), allocation.cpus)
            reason = _first(ranks.gather(_compile(batcher, local, eager)))
            reporter.remember("compile", {"compiles": not reason})
    batcher.compiles = not reason
    free_caches()
    seconds = perf_counter() - started
    message = f"eager, as {reason}" if reason else f"compiled and checked against eager in {seconds:.0f} s"
    reporter.event("compile", message, compiled=batcher.compiles, reason=reason, seconds=seconds)


def _compile(batcher: MicroBatcher, local: LocalBatch, eager: _Trial) -> str | None:
    """Return why not, if it cannot be."""
    # Sharded ranks cannot leave a pass halfway, so they first see that each of them can compile at all.
    if batcher.has_sharded_model and (reason := _first(ranks.gather(_try_compiler(batcher.task.network.device)))):
        return reason
    batcher.compiles = True
    try:
        trial = _try_step(batcher, local)
    except Exception as error:  # Dynamo, Inductor, Triton and the C compiler each have their own kinds
        if not batcher.has_sharded_model:
            return _describe(error)
        if is_out_of_gpu_memory(error):
            raise
        raise Transient(f"The sharded ranks must start again, as {_describe(error)}.") from error
    loss_limit, gradient_limit = _TOLERANCES[batcher.task.network.dtype.itemsize]
    if not abs(trial.loss - eager.loss) <= loss_limit * abs(eager.loss):  # written so that NaN fails
        return f"a compiled step's loss was {trial.loss:.4g}, and an eager one's {eager.loss:.4g}"
    distance, size = (trial.gradient - eager.gradient).norm(), eager.gradient.norm()
    if not distance <= gradient_limit * size:
        return f"a compiled step's gradient was {float(distance / size):.0%} from an eager one's"
    return None


def _try_compiler(device: torch.device) -> str | None:
    try:
        compiled(_double)(torch.ones(2, device=device))
    except Exception as error:
        return _describe(error)
    return None


def _double(values: Tensor) -> Tensor:
    return 2 * values


def _try_step(batcher: MicroBatcher, local: LocalBatch) -> _Trial:
    network, started = batcher.task.network, perf_counter()
    scale = torch.full((), _LOSS_SCALE, device=network.device)
    buffers = [(buffer, buffer.clone()) for buffer in network.buffers().values()]

    def backward() -> Tensor:
        torch.manual_seed(0)
        return batcher.backward(local, scale)

    try:
        network.module.train()
        loss, seconds = batcher.run(local, backward).item(), perf_counter() - started
        if batcher.has_sharded_model:  # whose gradients are whole only after the other ranks' last passes
            ranks.wait_for_all()
        gradients = [own_part(p.grad).flatten() for p in network.module.parameters() if p.grad is not None]
        # An odd stride, or it would stay in one column.
        samples = [values[:: len(values) // _SAMPLED_VALUES | 1].float().cpu() for values in gradients]
        return _Trial(loss, torch.cat([torch.zeros(0), *samples]), seconds)
    finally:
        network.module.zero_grad()
        for buffer, before in buffers:
            buffer.copy_(before)


def _first(reasons: list[str | None]) -> str | None:
    return next(filter(None, reasons), None)


def _describe(error: Exception) -> str:
    cause = getattr(error, "inner_exception", error)  # the compiler's own, which Dynamo wraps
    return f"compiling failed ({type(cause).__name__}: {first_line(cause)})"
