"""Whether a run's steps are compiled: only if that repays its time, and a first step agrees with eager."""

import dataclasses
import time
from collections.abc import Sequence

import torch
from torch import Tensor

from jobs.memory.readings import free_caches
from jobs.models.compiler import set_up_compiler
from jobs.parallel import ranks
from jobs.parallel.sharding import own_part
from jobs.training.objective import MicroBatch, Objective, Share
from jobs.training.shrinking import in_smaller_pieces
from launcher.api import Job, Transient

# Compiling takes a minute or two, and saves a third of a step or more.
_SHORTEST_REPAYING_S = 300
_SAMPLED_VALUES = 4096  # of each gradient, so that no second copy of them all is needed
# By bytes a value: how far loss and gradient may be from eager's. Rounding stays well below; a wrong kernel is near 1.
_TOLERANCES = {4: (1e-3, 2e-2), 2: (2e-2, 0.25)}
_LOSS_SCALE = 128.0  # for fp16, high enough to keep small gradients and too low to overflow


@dataclasses.dataclass(frozen=True)
class _Trial:
    loss: float
    gradient: Tensor
    seconds: float


def settle_compiling(job: Job, objective: Objective, first_step: Share, steps_left: int) -> None:
    """Set `objective.compiles`, alike on all ranks. Weights and gradients are left as they were."""
    wanted = job.config.train.compile
    if wanted is False or not steps_left or (wanted is None and (job.device == "cpu" or job.config.debug)):
        return
    started, before = time.monotonic(), ranks.from_first(lambda: job.recall("compile")) or {}
    # Where a failure ended the attempt before, this one does not try again.
    reason = before.get("failure")
    if not reason:
        eager = _try_step(objective, first_step)
        seconds_left = max(ranks.gather(eager.seconds)) * steps_left
        if not (wanted or before.get("compiles") or seconds_left >= _SHORTEST_REPAYING_S):
            reason = f"about {seconds_left:.0f} s of steps would not repay compiling"
        else:
            job.log("compile", "compiling the layers and the loss")
            reason = next(filter(None, ranks.gather(_compile(job, objective, first_step, eager))), None)
        objective.compiles = not reason
    job.remember("compile", {"compiles": objective.compiles})
    free_caches()
    seconds = time.monotonic() - started
    message = f"eager, as {reason}" if reason else f"compiled and checked against eager in {seconds:.0f} s"
    job.event("compile", message, compiled=objective.compiles, reason=reason, seconds=seconds)


def _compile(job: Job, objective: Objective, share: Share, eager: _Trial) -> str | None:
    """Return why not, if it cannot be."""
    set_up_compiler(job.cache_dir / "compiled", job.cpus)
    objective.compiles = True
    try:
        trial = _try_step(objective, share)
    except Exception as error:  # Dynamo, Inductor, Triton and the C compiler each have their own kinds
        reason = f"compiling failed ({_first_line(error)})"
        if not objective.has_sharded_model:
            return reason
        job.remember("compile", {"failure": reason})
        raise Transient(f"The sharded ranks start again without compiling, as {reason}.") from error
    loss_limit, gradient_limit = _TOLERANCES[objective.network.dtype.itemsize]
    if not abs(trial.loss - eager.loss) <= loss_limit * abs(eager.loss):  # written so that NaN fails
        return f"a compiled step's loss was {trial.loss:.4g}, and an eager one's {eager.loss:.4g}"
    if not (distance := (trial.gradient - eager.gradient).norm()) <= gradient_limit * eager.gradient.norm():
        return f"a compiled step's gradient was {distance / eager.gradient.norm():.0%} from an eager one's"
    return None


def _try_step(objective: Objective, share: Share) -> _Trial:
    network, started = objective.network, time.monotonic()
    scale = torch.full((), _LOSS_SCALE, device=network.device)

    def backward(micro_batches: Sequence[MicroBatch]) -> Tensor:
        torch.manual_seed(0)
        return objective.backward(micro_batches, scale, share.all_targets)

    try:
        network.model.train()
        loss = in_smaller_pieces(objective, share, backward).item()
        if objective.has_sharded_model:  # whose gradients are whole only after the other ranks' last passes
            ranks.wait_for_all()
        gradients = [own_part(p.grad).flatten() for p in network.model.parameters() if p.grad is not None]
        # An odd stride, or it would stay in one column.
        samples = [values[:: len(values) // _SAMPLED_VALUES | 1].float().cpu() for values in gradients]
        return _Trial(loss, torch.cat([torch.zeros(0), *samples]), time.monotonic() - started)
    finally:
        network.model.zero_grad()


def _first_line(error: Exception) -> str:
    cause = getattr(error, "inner_exception", error)  # the compiler's own, which Dynamo wraps
    return f"{type(cause).__name__}: {str(cause).strip().partition(chr(10))[0][:200]}"
