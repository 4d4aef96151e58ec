"""The memory of a training step, by counting the tensors that the loop keeps. Nothing here imports torch.

benchmarks/memory.py compares the count with traces and real runs on the CPU, and gpu_memory.py with CUDA's allocator.
"""

import dataclasses
import math
from collections.abc import Iterable

from launcher.api import Train
from retorta_ml.memory.activations import Pass
from retorta_ml.memory.shapes import Shape
from retorta_ml.models.chunks import chunk_logits, padded_vocabulary

STATE_BYTES = {"adamw": 8, "adam": 8, "sgd": 4, "adamw_8bit": 2.03, "adam_8bit": 2.03, "sgd_8bit": 1.02}
_QUANTIZED_BYTES = {"8bit": 1.0, "4bit": 0.5 + 4 / 64}  # with a scale for each block of 64
_LABEL_LOSS_BYTES = 12  # for each logit, the fp32 tensors that an eager cross entropy and its gradient hold at once
_WORKSPACE_BYTES = {"cpu": 0, "cuda": 18 * 2**20}  # cuBLAS's, for the forward and the backward thread
_LARGEST_HEAP_BLOCK = 2**25  # glibc maps larger ones, and gives them back whole


@dataclasses.dataclass(frozen=True)
class Method:
    lora_rank: int = 0
    quantize: str = "none"
    optimizer: str = "adamw"

    @classmethod
    def of(cls, train: Train) -> "Method":
        return cls(train.lora_rank or 0, train.quantize, train.optimizer)

    @property
    def can_shard(self) -> bool:
        """Values that are packed in blocks cannot be cut by rows."""
        return self.quantize == "none" and not self.optimizer.endswith("_8bit")


@dataclasses.dataclass(frozen=True)
class Frozen:
    """A second model, which is not trained, and whose logits the loss reads too."""

    shape: Shape
    quantize: str
    loss_bytes: int
    """For each logit, the fp32 tensors that the eager loss and its gradient hold at once."""


@dataclasses.dataclass(frozen=True)
class Lengths:
    """Of examples, in tokens; for an encoder-decoder, source and answer together."""

    longest: int
    mean: float
    target_share: float


@dataclasses.dataclass(frozen=True)
class Workload:
    shape: Shape
    lengths: Lengths
    batch_size: int
    """Examples of a step on one rank."""
    device: str
    value_bytes: int
    """Of the type that arithmetic is done in."""
    new_tokens: int = 0
    frozen: Frozen | None = None
    ranks: int = 1
    shards: int = 1
    """The ranks that the weights are divided among."""
    is_compiled: bool = False

    @property
    def step_tokens(self) -> int:
        """Of a step that has the longest example."""
        return self.lengths.longest + round((self.batch_size - 1) * self.lengths.mean)


@dataclasses.dataclass(frozen=True)
class StepMemory:
    parts: dict[str, int]
    peak: int
    """Less than the sum of the parts, since they are not all at their largest at once."""


def step_memory(work: Workload, method: Method, tokens: int, *, recomputes: bool) -> StepMemory:
    """With micro-batches of `tokens`."""
    shape, value, is_full = work.shape, work.value_bytes, not method.lora_rank
    trained = trained_parameters(work, method)
    in_layers = _adapter_parameters(shape, method) or shape.layer_parameters
    table = (shape.vocabulary + work.new_tokens) * shape.hidden
    sharded = in_layers + shape.tables * table * is_full
    held = trained - sharded * (1 - 1 / work.shards)
    weights = 4 * held + (0 if is_full else frozen_bytes(shape, value, method.quantize, work.shards))
    frozen = frozen_bytes(work.frozen.shape, value, work.frozen.quantize, work.shards) if work.frozen else 0
    embeddings = (table / work.shards + shape.positions * shape.hidden) if is_full else trained - in_layers
    gradients, state = 4 * held, state_bytes(method.optimizer, held, embeddings)
    fetched = _fetched(work, in_layers) if work.shards > 1 else 0
    if work.shards > 1 and is_full:
        fetched += whole_table_bytes(shape.tables * table, value)

    # The output layer's gradient is made first. To train new rows under LoRA, the frozen tables get one too.
    first_gradients = 4 * table * (is_full and shape.family != "classifier" and work.shards == 1)
    if method.lora_rank and work.new_tokens:
        first_gradients = shape.tables * table * value
        gradients += first_gradients
    is_first_too = shape.is_tied and shape.family != "classifier"
    last_gradients = 4 * embeddings * (is_full and not is_first_too)
    # On the CPU, under DDP and between micro-batches, all gradients exist. Else they are made as the activations go.
    accumulates = work.device == "cpu" or tokens < work.step_tokens or (work.ranks > 1 and work.shards == 1)
    before_head, after_head = (gradients, gradients) if accumulates else (0, first_gradients)
    activations, casts = _activations(work, method, tokens), _casts(work, method)
    logits, gone_by_gradient = _head(work, method, tokens)
    layer_casts = casts / (shape.layers + shape.decoder_layers)
    kept = activations.inputs + activations.ends if recomputes else activations.layers + activations.ends + casts
    rebuilt = activations.temporaries + (activations.largest_layer + layer_casts) * recomputes
    last_layer = activations.largest_layer + activations.temporaries + 2 * activations.stream
    # It lasts for the forward pass. On a GPU only GPT-2's layers, which are no `Linear`, are left to autocast.
    has_autocast_cache = work.device == "cpu" or (shape.has_fused_qkv and not shape.has_rms_norm)
    moments = (
        before_head + kept + casts * (recomputes and has_autocast_cache) + activations.temporaries,
        max(before_head, after_head - gone_by_gradient) + kept + logits,
        after_head + kept + max(rebuilt, activations.last_norm),
        gradients + last_layer + (layer_casts if accumulates else -layer_casts - last_gradients),
        gradients + value * table * (value == 2 and (work.shards > 1 if is_full else work.new_tokens > 0)),  # lookups
        gradients + update_bytes(table if is_full else 0, method.optimizer, work.device),
    )
    parts = {
        "weights": weights,
        "gradients": gradients,
        "optimizer": state,
        "activations": kept + rebuilt,
        "logits": logits,
        "frozen": frozen,
        "fetched": fetched,
    }
    peak = weights + state + frozen + fetched + max(moments) + _WORKSPACE_BYTES[work.device]
    return StepMemory({name: int(size) for name, size in parts.items()}, int(peak))


def state_bytes(optimizer: str, parameters: float, in_embeddings: float) -> float:
    """The state of embeddings has 32 bits under any optimizer."""
    whole = STATE_BYTES[optimizer.removesuffix("_8bit")]
    return STATE_BYTES[optimizer] * (parameters - in_embeddings) + whole * in_embeddings


def trained_parameters(work: Workload, method: Method) -> int:
    shape = work.shape
    return (_adapter_parameters(shape, method) or shape.parameters) + shape.tables * work.new_tokens * shape.hidden


def frozen_bytes(shape: Shape, value_bytes: int, quantize: str, shards: int = 1) -> float:
    if quantize not in _QUANTIZED_BYTES:
        return (shape.parameters - shape.layer_parameters * (1 - 1 / shards)) * value_bytes
    quantized = shape.quantizable_parameters
    return quantized * _QUANTIZED_BYTES[quantize] + (shape.parameters - quantized) * value_bytes


def whole_layer_bytes(parameters: float, trained: float, value_bytes: int) -> int:
    """Under FSDP: a layer as it arrives, as it is used, and the next; its gradient, and two on their way in fp32."""
    return int(3 * parameters * value_bytes + trained * (value_bytes + 8))


def whole_table_bytes(parameters: int, value_bytes: int) -> int:
    """Under FSDP, the trained tables and their gradient are whole throughout a pass."""
    return 2 * parameters * value_bytes


def logits_bytes(
    targets: int, vocabulary: int, device: str, value_bytes: int, loss_bytes: int | None, *, is_fused: bool = False
) -> float:
    """One chunk, with what its loss keeps and the gradients of both. `loss_bytes` is given with a frozen model."""
    chunks = math.ceil(targets * vocabulary / chunk_logits(device, is_fused=is_fused))
    if is_fused:  # the projections and one gradient
        each = value_bytes * (3 if loss_bytes else 2)
    else:  # in fp32, a frozen model's projection is its logits
        each = (loss_bytes or _LABEL_LOSS_BYTES) + value_bytes * (2 if loss_bytes and value_bytes == 2 else 1)
    return targets * vocabulary / max(chunks, 1) * each


def update_bytes(largest_tensor: int, optimizer: str, device: str) -> int:
    """On the CPU, bitsandbytes unpacks a tensor's whole state to update it."""
    return 24 * largest_tensor if device == "cpu" and optimizer.endswith("_8bit") else 0


def heap_hole_bytes(quantized_sizes: Iterable[int], value_bytes: int, device: str) -> int:
    """On the CPU, a quantized matrix is unpacked for each product, and leaves a hole between kept activations."""
    blocks = (size * value_bytes for size in quantized_sizes)
    return sum(block for block in blocks if block < _LARGEST_HEAP_BLOCK) if device == "cpu" else 0


def _adapter_parameters(shape: Shape, method: Method) -> int:
    return method.lora_rank * shape.matrix_sides


def _fetched(work: Workload, trained_in_layers: int) -> int:
    """The two models' layers are never whole at the same time."""
    models = [(work.shape, trained_in_layers)]
    if work.frozen and work.frozen.quantize == "none":
        models.append((work.frozen.shape, 0))
    return max(
        whole_layer_bytes(shape.layer_parameters, trained, work.value_bytes) // (shape.layers + shape.decoder_layers)
        for shape, trained in models
    )


def _casts(work: Workload, method: Method) -> int:
    """Autocast keeps a 16-bit copy of each trained matrix. Sharded ones are fetched in 16 bits."""
    if work.value_bytes == 4 or work.shards > 1:
        return 0
    return 2 * (_adapter_parameters(work.shape, method) or work.shape.layer_parameters)


def _head(work: Workload, method: Method, tokens: int) -> tuple[float, float]:
    """The output layer's work: its weights in 16 bits, the features' gradient, a frozen model's features, and logits.

    Also how much of that is gone for good when the layer's own gradient is made, which is so only with one chunk.
    """
    shape, value = work.shape, work.value_bytes
    if shape.family == "classifier":
        return 0, 0
    targets, vocabulary = math.ceil(tokens * work.lengths.target_share), shape.vocabulary + work.new_tokens

    def copy(model: Shape, rows: int, *, is_cast: bool) -> int:
        return value * rows * model.hidden * (is_cast or padded_vocabulary(rows, work.device, value) > rows)

    is_cast = value == 2 and not method.lora_rank and work.shards == 1
    size = copy(shape, vocabulary, is_cast=is_cast) + targets * _pass(work, method).features
    if frozen := work.frozen:
        size += copy(frozen.shape, frozen.shape.vocabulary, is_cast=False) + targets * frozen.shape.hidden * value
    logits = logits_bytes(
        targets, vocabulary, work.device, value, frozen.loss_bytes if frozen else None, is_fused=work.is_compiled
    )
    is_one_chunk = targets * vocabulary <= chunk_logits(work.device, is_fused=work.is_compiled)
    return size + logits, is_one_chunk * (logits - value * targets * vocabulary)


@dataclasses.dataclass(frozen=True)
class _Activations:
    layers: float
    largest_layer: float
    inputs: float
    """Of all layers, which is all that they keep under gradient checkpointing."""
    stream: float
    ends: float
    temporaries: float
    """Of a layer's backward pass."""
    last_norm: float
    """The temporaries of the backward pass through the norm after the layers."""


def _pass(work: Workload, method: Method) -> Pass:
    return Pass(work.shape, work.device == "cuda", work.value_bytes, method.lora_rank, work.is_compiled)


def _activations(work: Workload, method: Method, tokens: int) -> _Activations:
    shape, lengths, each = work.shape, work.lengths, _pass(work, method)
    span = min(max(lengths.mean, lengths.longest**2 / tokens), tokens)
    share = lengths.target_share if shape.decoder_layers else 0
    sources, answers = tokens * (1 - share), tokens * share

    layer, decoder_layer = sources * each.layer(span * (1 - share)), 0.0
    ends = tokens * (each.ends() + lengths.target_share * each.features)
    if answers:
        of_answer, of_source = each.cross_attention(span * (1 - share))
        decoder_layer = answers * (each.layer(span * share) + of_answer) + sources * of_source
        ends += sources * each.stream
    # On a GPU, T5's layers share one masked bias, which also gets a gradient from each.
    bias = shape.heads * span * (sources * (1 - share) + answers * share) * each.value * (shape.is_t5 and each.on_gpu)
    temporaries = max(sources, answers) * each.backward_temporaries() + 2 * bias * (not method.lora_rank)
    if method.quantize != "none":
        temporaries += shape.hidden * shape.inner * work.value_bytes
    return _Activations(
        layers=shape.layers * layer + shape.decoder_layers * decoder_layer - tokens * each.spared_in_first_layer(),
        largest_layer=max(layer, decoder_layer),
        inputs=each.stream * (shape.layers * sources + shape.decoder_layers * answers),
        stream=each.stream * max(sources, answers),
        ends=ends + bias,
        temporaries=temporaries,
        last_norm=20 * shape.hidden * max(sources, answers) * shape.has_rms_norm,
    )
