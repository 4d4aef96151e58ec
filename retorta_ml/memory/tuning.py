"""Tuning on the node: micro-batch and gradient checkpointing. The effective batch never changes."""

import dataclasses
import math

import torch

from launcher.api import JobError, Memory, Train, format_bytes
from retorta_ml.context import Allocation, Reporter
from retorta_ml.distributed import ranks
from retorta_ml.distributed.shards import is_sharded, own_part
from retorta_ml.memory import estimate
from retorta_ml.memory.micro_batches import NO_TOKEN_LIMIT, MicroBatchLimit
from retorta_ml.memory.probes import measure_activations, rehearse_on_gpu
from retorta_ml.memory.readings import free_caches, gpu_memory, with_mapped_weights
from retorta_ml.memory.sizing import USEFUL_TOKENS, Peak, Sizing, choose_sizing, confirm_sizing, shrink
from retorta_ml.models.layers import layer_stacks
from retorta_ml.models.loading import Model
from retorta_ml.models.network import Network


@dataclasses.dataclass(frozen=True)
class Needs:
    """What a step must have room for, beside the model as it is."""

    longest: int
    """The most tokens that an example has."""
    new_tokens: int = 0
    loss_bytes: int | None = None
    """As in `estimate.Frozen`, if a second model's logits are read."""
    shrinks: int = 0
    """How many earlier attempts ran out of memory."""


@dataclasses.dataclass(frozen=True)
class StepBytes:
    """What a step needs beside the weights, which are loaded, and the activations."""

    gradients: int
    state: int
    """The optimizer's, and all that the refit's new rows will take."""
    temporaries: int
    frozen_logits: int
    """What a second model's logits add to the temporaries."""

    @property
    def total(self) -> int:
        return self.gradients + self.state + self.temporaries + self.frozen_logits


def tune_memory(
    model: Model, train: Train, needs: Needs, allocation: Allocation, reporter: Reporter
) -> tuple[MicroBatchLimit, bool]:
    """All ranks take what suits the one with the least room. Also tell if one more of `shrinks` would need less."""
    network, longest = model.network, needs.longest
    train = dataclasses.replace(train, batch_size=math.ceil(train.batch_size / ranks.count()))
    step_tokens = train.batch_size * longest * (2 if network.family == "seq2seq" else 1)
    free_caches()
    ranks.wait_for_all()
    on_gpu = network.device.type == "cuda"
    own = gpu_memory(network.device) if on_gpu else with_mapped_weights(allocation.memory())
    memory = min(ranks.gather(own), key=lambda each: each.free)
    step = ranks.from_first(lambda: _step_bytes(model, train, needs))
    if step.total > memory.free:  # before any probe, for which there may be no room either
        raise _does_not_fit(memory, step.total, longest, train)
    activations = ranks.gather(measure_activations(network))[0]
    may_recompute = train.gradient_checkpointing is None and activations.layers > 0

    def peak(tokens: int, recomputes: bool) -> float:
        return step.total + activations.bytes_for(tokens, longest, recomputes=recomputes)

    before = ranks.from_first(lambda: reporter.recall("tuning"))
    sizing, reason = decide(peak, memory, train, longest, network.device.type, Sizing(**before) if before else None)
    expected = peak(sizing.tokens, sizing.recomputes)
    if on_gpu and not train.micro_batch and not network.is_sharded:  # whose ranks could not go on after a failed trial
        room = memory.free if before and sizing == Sizing(**before) else _room(memory, train)
        rehearsal = _rehearsal(network, step, longest, step_tokens)
        trials = ranks.gather(confirm_sizing(sizing, rehearsal, room, least=longest, may_recompute=may_recompute))
        confirmed, expected = min(trials, key=lambda trial: (not trial[0].recomputes, trial[0].tokens, -trial[1]))
        sizing, reason = confirmed, reason if confirmed == sizing else "a trial step with more took too much"
    # The reserve is for comfort: a run that needs it still gets its chance.
    least = peak(longest, sizing.recomputes)
    if math.isinf(expected) or (least > memory.free and not on_gpu):
        raise _does_not_fit(memory, least, longest, train)
    reporter.remember("tuning", None if train.micro_batch else dataclasses.asdict(sizing))
    shrunk = Sizing(min(sizing.tokens, step_tokens), sizing.recomputes)  # halving starts from what a step can fill
    for _ in range(needs.shrinks):
        shrunk = shrink(shrunk, least=longest, may_recompute=may_recompute)
    if needs.shrinks and shrunk != sizing:
        sizing, reason = shrunk, f"shrunk {needs.shrinks} time(s), as memory ran out"
        expected = peak(sizing.tokens, sizing.recomputes)
    _set_recomputing(network, sizing.recomputes)

    examples = train.micro_batch and (max(sizing.tokens // longest, 1) if needs.shrinks else train.micro_batch)
    size = f"{examples} example(s)" if examples else f"up to {sizing.tokens:,} tokens"
    reporter.event(
        "memory_tuning",
        f"{format_bytes(memory.free)} free of {format_bytes(memory.limit)} ({memory.source}), "
        f"{allocation.cpus} threads; micro-batches of {size} ({reason}); "
        f"gradient checkpointing {'on' if sizing.recomputes else 'off'}",
        limit_bytes=memory.limit,
        free_bytes=memory.free,
        source=memory.source,
        step_bytes=step.total,
        expected_peak_bytes=int(memory.used + expected),
        activations=dataclasses.asdict(activations),
        micro_batch=examples,
        micro_batch_tokens=None if train.micro_batch else sizing.tokens,
        gradient_checkpointing=sizing.recomputes,
        threads=allocation.cpus,
        reason=reason,
    )
    if train.micro_batch and expected > memory.free:
        reporter.warn(f"train.micro_batch={train.micro_batch} of the longest examples would not fit: leave it at auto.")
    limit = MicroBatchLimit(NO_TOKEN_LIMIT if train.micro_batch else sizing.tokens, examples, may_recompute)
    return limit, shrink(shrunk, least=longest, may_recompute=may_recompute) != shrunk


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


def _rehearsal(network: Network, step: StepBytes, longest: int, step_tokens: int) -> Peak:
    def rehearse(tokens: int, recomputes: bool) -> float:
        _set_recomputing(network, recomputes)
        free_caches()
        return rehearse_on_gpu(network, min(tokens, step_tokens), longest, step.state + step.frozen_logits)

    return rehearse


def _set_recomputing(network: Network, recomputes: bool) -> None:
    if recomputes and not network.recompute_activations():
        raise JobError("This model cannot recompute its activations: drop train.gradient_checkpointing.")


def _step_bytes(model: Model, train: Train, needs: Needs) -> StepBytes:
    network, new_tokens = model.network, needs.new_tokens
    device, value_bytes = network.device.type, network.dtype.itemsize
    embeddings, output = network.module.get_input_embeddings().weight, network.module.get_output_embeddings()
    tables = 1 if output is None or output.weight is embeddings else 2
    grown = tables * new_tokens * embeddings.shape[1]
    # Trained tables are sharded only later, when the refit has given them their size.
    later = set(network.tables()) if model.shards_tables else set()
    sizes = {
        p: p.numel() // ranks.count() if p in later else own_part(p).numel() for p in network.trained_weights().values()
    }
    trained, in_embeddings = sum(sizes.values()), sum(sizes.get(table, 0) for table in set(network.embeddings()))
    whole_tables = sum(table.numel() for table in later)
    freed = 4 * (whole_tables - sum(sizes[table] for table in later))

    targets = 0 if network.family == "classifier" else needs.longest * train.batch_size
    vocabulary = len(embeddings) + new_tokens
    logits = estimate.logits_bytes(targets, vocabulary, device, value_bytes, None)
    # In 16 bits, the head may cast or pad its weights.
    head = logits + 2 * embeddings.numel() * (value_bytes == 2 and targets > 0)
    linear_layers = (layer for layer in network.module.modules() if isinstance(layer, torch.nn.Linear))
    quantized = [layer.in_features * layer.out_features for layer in linear_layers if layer.weight.itemsize == 1]
    return StepBytes(
        # To train new rows under LoRA, the tables get a gradient too.
        gradients=4 * trained + bool(model.adapter and new_tokens) * tables * embeddings.nbytes,
        state=int(estimate.state_bytes(train.optimizer, trained + grown, in_embeddings + grown) + 8 * grown),
        temporaries=int(max(head, estimate.update_bytes(max(sizes.values()), train.optimizer, device)))
        + (estimate.whole_table_bytes(whole_tables, value_bytes) - freed)
        + estimate.heap_hole_bytes(quantized, value_bytes, device)
        + _fetched_bytes(network),
        frozen_logits=int(estimate.logits_bytes(targets, vocabulary, device, value_bytes, needs.loss_bytes) - logits),
    )


def _fetched_bytes(network: Network) -> int:
    """What a sharded model's largest layer takes while it is whole; 0 if the model is not sharded."""
    sizes = [0]
    for layer in (layer for stack in layer_stacks(network.module) for layer in stack):
        sharded = list(filter(is_sharded, layer.parameters()))
        trained = sum(parameter.numel() for parameter in sharded if parameter.requires_grad)
        sizes.append(estimate.whole_layer_bytes(sum(p.numel() for p in sharded), trained, network.dtype.itemsize))
    return max(sizes)


def _does_not_fit(memory: Memory, needed: float, longest: int, train: Train) -> JobError:
    more = "a larger GPU" if memory.source == "GPU" else "more memory with mem="
    leaner = "train.quantize=4bit" if train.lora_rank else "train.lora_rank=16"
    leaner = "train.gradient_checkpointing=auto" if train.gradient_checkpointing is False else leaner
    if ranks.count() > 1 and train.parallel == "ddp" and estimate.Method.of(train).can_shard:
        leaner = "train.parallel=fsdp"
    return JobError(
        f"One example of {longest} tokens does not fit: its step needs at least {format_bytes(needed)}, and "
        f"{format_bytes(memory.free)} of {format_bytes(memory.limit)} ({memory.source}) is free; ask for {more}, "
        f"or use {leaner} or a lower data.max_length."
    )
