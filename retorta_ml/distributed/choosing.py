"""Whether the ranks shard the model. The node decides it, since a run may go on with other ranks and GPUs."""

import dataclasses
import math

import torch

from launcher.api import Job, format_bytes
from retorta_ml.data.limits import SAMPLE_ROWS
from retorta_ml.data.splits import Splits
from retorta_ml.distributed import ranks
from retorta_ml.memory.estimate import Method
from retorta_ml.memory.planning import RUNTIME_BYTES, Teaching, describe_work, fit_step
from retorta_ml.models.locate import ModelFiles
from retorta_ml.training.method_checks import can_shard


def settle_sharding(
    job: Job, splits: Splits, dtype: torch.dtype, *files: ModelFiles, layers: int | None = None
) -> bool:
    """`files` are the trained model's, then any teacher's."""
    if ranks.count() == 1:
        return False
    # The estimate counts CUDA's context, which is already there.
    memory = (
        job.memory().limit if job.device == "cpu" else torch.cuda.mem_get_info(job.device)[0] + RUNTIME_BYTES["cuda"]
    )
    least = min(ranks.gather(memory))
    shards, reason = ranks.from_first(lambda: _decide(job, splits, dtype, files, layers, least))
    job.remember("sharding", {"ranks": ranks.count(), "shards": shards})
    job.event("parallel", f"{'FSDP2' if shards else 'DDP'}: {reason}", sharded=shards, reason=reason)
    return shards


def _decide(
    job: Job, splits: Splits, dtype: torch.dtype, files: tuple[ModelFiles, ...], layers: int | None, memory: int
) -> tuple[bool, str]:
    train = job.config.train
    if files[0].is_quantized or not can_shard(train.quantize, train.optimizer):
        return False, "quantized weights and 8-bit state cannot be sharded"
    if train.parallel != "auto":
        return train.parallel == "fsdp", "as set"
    if job.recall("sharding") == {"ranks": ranks.count(), "shards": True}:
        return True, "as in the attempt before"
    teaching = Teaching.of(job.settings) if len(files) > 1 else Teaching()
    if not (work := describe_work(job.config, files, splits.sample[:SAMPLE_ROWS], layers, teaching)):
        return False, "the model's config does not give its size"
    work = dataclasses.replace(
        work,
        batch_size=math.ceil(train.batch_size / ranks.count()),
        device=torch.device(job.device).type,
        value_bytes=dtype.itemsize,
    )
    method = Method(train.lora_rank or 0, train.quantize, train.optimizer)
    whole, chosen = (fit_step(work, method, train, memory, over) for over in (1, ranks.count()))
    needs = f"with whole weights a rank needs about {format_bytes(whole.peak)} of its {format_bytes(memory)}"
    return chosen.work.shards > 1, needs
