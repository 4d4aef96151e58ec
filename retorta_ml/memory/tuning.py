"""Tuning on the node: threads, micro-batch and gradient checkpointing. The effective batch never changes."""

import dataclasses
import math
import os

import torch

from launcher.api import Job, JobError, Memory, Train, format_bytes
from retorta_ml.distributed import ranks
from retorta_ml.distributed.sharding import fetched_bytes, own_part
from retorta_ml.memory.estimate import heap_hole_bytes, logits_bytes, state_bytes, update_bytes, whole_table_bytes
from retorta_ml.memory.probes import measure_activations, rehearse_on_gpu
from retorta_ml.memory.readings import free_caches, gpu_memory, host_memory
from retorta_ml.memory.sizing import USEFUL_TOKENS, Peak, Sizing, choose_sizing, confirm_sizing, shrink
from retorta_ml.models.loading import Model
from retorta_ml.models.network import Network
from retorta_ml.training.batches import MicroBatchLimit
from retorta_ml.training.method_checks import can_shard

_NO_TOKEN_LIMIT = 2**31


@dataclasses.dataclass(frozen=True)
class StepBytes:
    """What a step needs beside the weights, which are loaded, and the activations."""

    gradients: int
    state: int
    """The optimizer's, and all that the refit's new rows will take."""
    temporaries: int
    teaching: int
    """What a teacher's logits add to the temporaries."""

    @property
    def total(self) -> int:
        return self.gradients + self.state + self.temporaries + self.teaching


def use_allocation(job: Job) -> None:
    """Left alone, torch and tokenizers start a thread for every core of the node, and CUDA takes GPU 0."""
    if job.device != "cpu":
        if "PYTORCH_ALLOC_CONF" not in os.environ:
            # Packed micro-batches all differ in size, which would fragment segments of a fixed size.
            os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
        torch.cuda.set_device(job.device)
        # From Hopper on, torch prefers cuDNN's attention, which takes up to a second to plan for each new length.
        torch.backends.cuda.enable_cudnn_sdp(False)
    else:
        # oneDNN, which multiplies in 16 bits, would keep a kernel and its buffers for each length that it meets.
        os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "0")
        os.environ.setdefault("LRU_CACHE_CAPACITY", "1")
    torch.set_num_threads(job.cpus)
    os.environ["RAYON_NUM_THREADS"] = str(job.cpus)


def tune_memory(job: Job, model: Model, longest: int, *, distils: bool) -> MicroBatchLimit:
    """`longest` is the most tokens that an example has. All ranks take what suits the one with the least room."""
    network = model.network
    train = dataclasses.replace(job.config.train, batch_size=math.ceil(job.config.train.batch_size / ranks.count()))
    free_caches()
    ranks.wait_for_all()
    on_gpu = network.device.type == "cuda"
    memory = min(ranks.gather(gpu_memory(network.device) if on_gpu else host_memory(job)), key=lambda own: own.free)
    step = ranks.from_first(lambda: _step_bytes(job, model, longest * train.batch_size, distils=distils))
    if step.total > memory.free:  # before any probe, for which there may be no room either
        raise _does_not_fit(memory, step.total, longest, train)
    activations = ranks.gather(measure_activations(network))[0]
    may_recompute = train.gradient_checkpointing is None and activations.layers > 0

    def peak(tokens: int, recomputes: bool) -> float:
        return step.total + activations.bytes_for(tokens, longest, recomputes=recomputes)

    before = ranks.from_first(lambda: job.recall("tuning"))
    sizing, reason = decide(peak, memory, train, longest, network.device.type, Sizing(**before) if before else None)
    expected = peak(sizing.tokens, sizing.recomputes)
    if on_gpu and not train.micro_batch and not network.is_sharded:  # whose ranks could not go on after a failed trial
        room = memory.free if before and sizing == Sizing(**before) else _room(memory, train)
        rehearsal = _rehearsal(network, step, longest, train.batch_size)
        trials = ranks.gather(confirm_sizing(sizing, rehearsal, room, least=longest, may_recompute=may_recompute))
        confirmed, expected = min(trials, key=lambda trial: (not trial[0].recomputes, trial[0].tokens, -trial[1]))
        sizing, reason = confirmed, reason if confirmed == sizing else "a trial step with more took too much"
    # The reserve is for comfort: a run that needs it still gets its chance.
    least = peak(longest, sizing.recomputes)
    if math.isinf(expected) or (least > memory.free and not on_gpu):
        raise _does_not_fit(memory, least, longest, train)
    job.remember("tuning", None if train.micro_batch else dataclasses.asdict(sizing))
    if (shrunk := _after_shrinks(job, sizing, longest, network, train.batch_size, may_recompute)) != sizing:
        sizing, reason = shrunk, f"shrunk {job.shrinks} time(s), as memory ran out"
        expected = peak(sizing.tokens, sizing.recomputes)
    _set_recomputing(network, sizing.recomputes)

    examples = train.micro_batch and (max(sizing.tokens // longest, 1) if job.shrinks else train.micro_batch)
    size = f"{examples} example(s)" if examples else f"up to {sizing.tokens:,} tokens"
    job.event(
        "memory_tuning",
        f"{format_bytes(memory.free)} free of {format_bytes(memory.limit)} ({memory.source}), {job.cpus} threads; "
        f"micro-batches of {size} ({reason}); gradient checkpointing {'on' if sizing.recomputes else 'off'}",
        limit_bytes=memory.limit,
        free_bytes=memory.free,
        source=memory.source,
        step_bytes=step.total,
        expected_peak_bytes=int(memory.used + expected),
        activations=dataclasses.asdict(activations),
        micro_batch=examples,
        micro_batch_tokens=None if train.micro_batch else sizing.tokens,
        gradient_checkpointing=sizing.recomputes,
        threads=job.cpus,
        reason=reason,
    )
    if train.micro_batch and expected > memory.free:
        job.warn(f"train.micro_batch={train.micro_batch} of the longest examples would not fit: leave it at auto.")
    return MicroBatchLimit(_NO_TOKEN_LIMIT if train.micro_batch else sizing.tokens, examples, may_recompute)


def _after_shrinks(
    job: Job, sizing: Sizing, longest: int, network: Network, examples: int, may_recompute: bool
) -> Sizing:
    """Halved for each attempt that ran out of memory, from what a rank's `examples` can fill."""
    most = examples * longest * (2 if network.family == "seq2seq" else 1)
    shrunk = Sizing(min(sizing.tokens, most), sizing.recomputes)
    for _ in range(job.shrinks):
        shrunk = shrink(shrunk, least=longest, may_recompute=may_recompute)
    if shrink(shrunk, least=longest, may_recompute=may_recompute) != shrunk:
        job.offer_to_shrink()
    return shrunk if job.shrinks else sizing


def decide(
    peak: Peak, memory: Memory, train: Train, longest: int, device: str, before: Sizing | None
) -> tuple[Sizing, str]:
    """The sizing and its reason. An earlier attempt's is kept while it fits, so that rounding stays the same."""
    room, recomputes = _room(memory, train), train.gradient_checkpointing
    if train.micro_batch:
        tokens = longest * min(train.micro_batch, train.batch_size)
        return choose_sizing(peak, room, least=tokens, most=tokens, recomputes=recomputes), "as set"
    if before and recomputes in (None, before.recomputes) and peak(before.tokens, before.recomputes) <= memory.free:
        return before, "as in the attempt before"
    sizing = choose_sizing(peak, room, least=longest, most=USEFUL_TOKENS[device], recomputes=recomputes)
    return sizing, "more would be no faster" if sizing.tokens >= USEFUL_TOKENS[device] else "memory holds no more"


def _room(memory: Memory, train: Train) -> float:
    return memory.free - train.memory_reserve * memory.limit


def _rehearsal(network: Network, step: StepBytes, longest: int, batch_size: int) -> Peak:
    step_tokens = batch_size * longest * (2 if network.family == "seq2seq" else 1)

    def rehearse(tokens: int, recomputes: bool) -> float:
        _set_recomputing(network, recomputes)
        free_caches()
        return rehearse_on_gpu(network, min(tokens, step_tokens), longest, step.state + step.teaching)

    return rehearse


def _set_recomputing(network: Network, recomputes: bool) -> None:
    model = network.model
    if recomputes and not model.supports_gradient_checkpointing:
        raise JobError("This model cannot recompute its activations: drop train.gradient_checkpointing.")
    if recomputes:
        network.recompute_activations()


def _step_bytes(job: Job, model: Model, step_tokens: int, *, distils: bool) -> StepBytes:
    train, refit, network = job.config.train, job.config.refit, model.network
    device, value_bytes = network.device.type, network.dtype.itemsize
    embeddings, output = network.model.get_input_embeddings().weight, network.model.get_output_embeddings()
    new_tokens = 0 if refit.mode == "never" else refit.new_tokens
    tables = 1 if output is None or output.weight is embeddings else 2
    grown = tables * new_tokens * embeddings.shape[1]
    # Trained tables are sharded only later, when the refit has given them their size.
    later = set(network.tables()) if model.shards_tables else set()
    sizes = {p: p.numel() // ranks.count() if p in later else own_part(p).numel() for p in model.trainable().values()}
    trained, in_embeddings = sum(sizes.values()), sum(sizes.get(table, 0) for table in set(model.embeddings()))
    whole_tables = sum(table.numel() for table in later)
    freed = 4 * (whole_tables - sum(sizes[table] for table in later))

    targets = 0 if network.family == "classifier" else step_tokens
    vocabulary = len(embeddings) + new_tokens
    logits = logits_bytes(targets, vocabulary, device, value_bytes, loss="labels")
    teaching = logits_bytes(targets, vocabulary, device, value_bytes, loss=job.settings.loss) - logits if distils else 0
    # In 16 bits, the head may cast or pad its weights.
    head = logits + 2 * embeddings.numel() * (value_bytes == 2 and targets > 0)
    linear_layers = (layer for layer in network.model.modules() if isinstance(layer, torch.nn.Linear))
    quantized = [layer.in_features * layer.out_features for layer in linear_layers if layer.weight.itemsize == 1]
    return StepBytes(
        # To train new rows under LoRA, the tables get a gradient too.
        gradients=4 * trained + bool(model.adapter and new_tokens) * tables * embeddings.nbytes,
        state=int(state_bytes(train.optimizer, trained + grown, in_embeddings + grown) + 8 * grown),
        temporaries=int(max(head, update_bytes(max(sizes.values()), train.optimizer, device)))
        + (whole_table_bytes(whole_tables, value_bytes) - freed)
        + heap_hole_bytes(quantized, value_bytes, device)
        + fetched_bytes(network.model, value_bytes),
        teaching=int(teaching),
    )


def _does_not_fit(memory: Memory, needed: float, longest: int, train: Train) -> JobError:
    more = "a larger GPU" if memory.source == "GPU" else "more memory with mem="
    leaner = "train.quantize=4bit" if train.lora_rank else "train.lora_rank=16"
    leaner = "train.gradient_checkpointing=auto" if train.gradient_checkpointing is False else leaner
    if ranks.count() > 1 and train.parallel == "ddp" and can_shard(train.quantize, train.optimizer):
        leaner = "train.parallel=fsdp"
    return JobError(
        f"One example of {longest} tokens does not fit: its step needs at least {format_bytes(needed)}, and "
        f"{format_bytes(memory.free)} of {format_bytes(memory.limit)} ({memory.source}) is free; ask for {more}, "
        f"or use {leaner} or a lower data.max_length."
    )
