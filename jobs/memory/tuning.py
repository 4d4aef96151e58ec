"""Tuning on the node: threads, micro-batch and gradient checkpointing. The effective batch never changes."""

import dataclasses
import os

import numpy as np
import torch

from jobs.models.head import CHUNK_LOGITS
from jobs.models.loading import Model
from jobs.models.network import Network
from jobs.training.batches import MicroBatchLimit
from launcher.api import Job, JobError, format_bytes

_RESERVE = 0.2
# Matrix products are at full speed by these many tokens, so more would only take memory.
_USEFUL_TOKENS = {"cpu": 768, "cuda": 16384}
_STATE_BYTES = {"adamw": 8, "adam": 8, "sgd": 4, "adamw_8bit": 2, "adam_8bit": 2, "sgd_8bit": 1}
_PROBE_LENGTHS = (4, 12, 20)
_BACKWARD_MARGIN = 1.2  # the backward pass has temporaries beside what the forward pass kept


@dataclasses.dataclass(frozen=True)
class Activations:
    """Bytes kept for the backward pass: some whatever the input, some per token, some per pair of tokens."""

    fixed: float
    per_token: float
    per_pair: float

    def tokens_within(self, room: float, longest: int) -> int:
        return int((room - self.fixed) / ((self.per_token + self.per_pair * longest) * _BACKWARD_MARGIN))


def use_allocation(job: Job) -> None:
    """Left alone, torch and tokenizers start a thread for every core of the node, and CUDA takes GPU 0."""
    if job.device != "cpu":
        torch.cuda.set_device(job.device)
    torch.set_num_threads(job.cpus)
    os.environ["RAYON_NUM_THREADS"] = str(job.cpus)


def tune_memory(job: Job, model: Model, longest: int, *, distils: bool) -> MicroBatchLimit:
    """`longest` is the most tokens that an example has."""
    train, network = job.config.train, model.network
    if network.device.type == "cuda":
        free, total = torch.cuda.mem_get_info(network.device)
        free += torch.cuda.memory_reserved(network.device) - torch.cuda.memory_allocated(network.device)
        source = "GPU"
    else:
        memory = job.memory()
        free, total, source = memory.free, memory.limit, memory.source
    needed = _step_bytes(job, model, longest, distils=distils)
    room = free - needed - _RESERVE * total

    before = job.recall("tuning") or {}
    recomputes = bool(
        train.gradient_checkpointing or (train.gradient_checkpointing is None and before.get("recomputes"))
    )
    activations = measure_activations(network, recomputes=recomputes)
    if activations.tokens_within(room, longest) < longest and train.gradient_checkpointing is None and not recomputes:
        recomputes = network.model.supports_gradient_checkpointing
        activations = measure_activations(network, recomputes=recomputes)
    # The reserve is for comfort: a run that needs it still gets its chance.
    if (most := activations.tokens_within(free - needed, longest)) < longest:
        key = "a larger GPU" if source == "GPU" else "more memory with mem="
        raise JobError(
            f"One example of {longest} tokens does not fit: {format_bytes(free)} of {format_bytes(total)} ({source}) "
            f"is free, and gradients, optimizer and logits take {format_bytes(needed)}; ask for {key}, "
            "or use train.lora_rank=16 or a lower data.max_length."
        )
    useful = _USEFUL_TOKENS[network.device.type]
    tokens = max(min(activations.tokens_within(room, longest), useful), 1)
    reason = "more would be no faster" if tokens == useful else "memory holds no more"
    if train.micro_batch:
        tokens, reason = 2**31, "as set"
    elif before.get("tokens", 2**31) <= most:
        tokens, reason = before["tokens"], "as in the attempt before"
    job.remember("tuning", {"tokens": tokens, "recomputes": recomputes})

    size = f"{train.micro_batch} example(s)" if train.micro_batch else f"up to {tokens:,} tokens"
    job.event(
        "memory_tuning",
        f"{format_bytes(free)} free of {format_bytes(total)} ({source}), {job.cpus} threads; micro-batches of "
        f"{size} ({reason}); gradient checkpointing {'on' if recomputes else 'off'}",
        limit_bytes=total,
        free_bytes=free,
        source=source,
        step_bytes=needed,
        activations=dataclasses.asdict(activations),
        micro_batch=train.micro_batch,
        micro_batch_tokens=None if train.micro_batch else tokens,
        gradient_checkpointing=recomputes,
        threads=job.cpus,
        reason=reason,
    )
    return MicroBatchLimit(tokens, train.micro_batch)


def measure_activations(network: Network, *, recomputes: bool) -> Activations:
    """From three tiny forward passes: on the CPU, a probe that went over the limit would kill the job."""
    if recomputes and not network.model.is_activation_checkpointing:
        network.model.activation_checkpointing_enable({"use_reentrant": False})
    network.model.train()
    sizes = [_saved_bytes(network, length) for length in _PROBE_LENGTHS]
    network.model.eval()
    per_pair, per_token, fixed = np.polyfit(_PROBE_LENGTHS, sizes, 2).clip(min=0).tolist()
    if recomputes:  # one layer at a time is rebuilt, at some 40 values for each that it reads
        per_token += 40 * 4 * network.model.get_input_embeddings().weight.shape[1]
    return Activations(fixed, max(per_token, 1), per_pair)


def _saved_bytes(network: Network, length: int) -> int:
    saved: dict[int, int] = {}

    def record(tensor: torch.Tensor) -> None:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()

    with torch.autograd.graph.saved_tensors_hooks(record, lambda _: torch.empty(0)):
        network.features(network.collate([network.example(length, seed=0)]))
    weights = {parameter.untyped_storage().data_ptr() for parameter in network.model.parameters()}
    return sum(size for address, size in saved.items() if address not in weights)


def _step_bytes(job: Job, model: Model, longest: int, *, distils: bool) -> int:
    """What a step needs beside the weights, which are loaded, and the activations."""
    train, network = job.config.train, model.network
    embeddings = network.model.get_input_embeddings().weight
    grown = 0 if job.config.refit.mode == "never" else 2 * job.config.refit.new_tokens * embeddings.shape[1]
    trained = sum(parameter.numel() for parameter in model.trainable().values()) + grown
    most_logits = 0 if network.family == "classifier" else len(embeddings) * longest * train.batch_size
    logits = min(CHUNK_LOGITS[network.device.type], most_logits) * 4 * (7 if distils else 3)
    second_embedding_grad = embeddings.numel() * 4 * embeddings.requires_grad
    return int(trained * (4 + _STATE_BYTES[train.optimizer]) + max(logits, second_embedding_grad))
