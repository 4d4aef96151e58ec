"""The memory of a training step, by counting the tensors that the loop keeps. Nothing here imports torch.

benchmarks/memory.py compares the count with traces and with real runs.
"""

import dataclasses
import math
from collections.abc import Iterable

from jobs.memory.shapes import Shape

CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**26}
STATE_BYTES = {"adamw": 8, "adam": 8, "sgd": 4, "adamw_8bit": 2.03, "adam_8bit": 2.03, "sgd_8bit": 1.02}
_QUANTIZED_BYTES = {"8bit": 1.0, "4bit": 0.5 + 4 / 64}  # with a scale for each block of 64
_LARGEST_HEAP_BLOCK = 2**25  # glibc maps larger ones, and gives them back whole


@dataclasses.dataclass(frozen=True)
class Method:
    lora_rank: int = 0
    quantize: str = "none"
    optimizer: str = "adamw"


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
    teacher: Shape | None = None
    teacher_quantize: str = "none"
    shards: int = 1
    """The ranks that the layers are divided among."""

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
    elsewhere = 1 - 1 / work.shards
    held = trained - in_layers * elsewhere
    frozen = frozen_bytes(shape, value, method.quantize, work.shards)
    weights = 4 * held + (0 if is_full else frozen)
    teacher = frozen_bytes(work.teacher, value, work.teacher_quantize, work.shards) if work.teacher else 0
    gradients, state = 4 * held, STATE_BYTES[method.optimizer] * held
    fetched = _fetched(work, in_layers) if work.shards > 1 else 0

    table = (shape.vocabulary + work.new_tokens) * shape.hidden
    if method.lora_rank and work.new_tokens:  # to train the new rows, the tables get a gradient too
        gradients += shape.tables * table * work.value_bytes
    kept, rebuilt = _activations(work, method, tokens, recomputes=recomputes)
    casts = _cast_weights(work, method)
    logits = 0.0
    if shape.family != "classifier":
        targets = math.ceil(tokens * work.lengths.target_share)
        logits = logits_bytes(targets, table // shape.hidden, work.device, value, distils=bool(work.teacher))
    head_cast = value * table if is_full and value == 2 and logits else 0

    # On the CPU, and between micro-batches, all gradients exist. Else they are made as the activations go.
    accumulates = work.device == "cpu" or tokens < work.step_tokens
    early_gradients = gradients if accumulates else 4 * table * (is_full and bool(logits))
    second_table_gradient = 4 * table * (is_full and (accumulates or (shape.is_tied and bool(logits))))
    second_table_gradient *= work.device == "cuda"  # the CPU adds to the rows that were read
    moments = (
        early_gradients + kept + casts,  # the forward pass ends, and with it autocast's cache
        early_gradients + kept + casts * (not recomputes) + head_cast + max(logits, head_cast + logits / 6),
        early_gradients + kept + casts * (not recomputes) + head_cast + rebuilt,
        gradients + head_cast + max(second_table_gradient, rebuilt * recomputes),
        gradients + update_bytes(table if is_full else 0, method.optimizer, work.device),
    )
    parts = {
        "weights": weights,
        "gradients": gradients,
        "optimizer": state,
        "activations": kept + rebuilt + casts,
        "logits": logits + head_cast,
        "teacher": teacher,
        "fetched": fetched,
    }
    peak = weights + state + teacher + fetched + max(moments)
    return StepMemory({name: int(size) for name, size in parts.items()}, int(peak))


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


def chunk_logits(device: str, *, is_fused: bool) -> int:
    """A fused loss keeps so much less of a logit that it can take twice as many."""
    return CHUNK_LOGITS[device] * (1 + is_fused)


def padded_vocabulary(vocabulary: int, device: str, value_bytes: int) -> int:
    """cuBLAS has its fast 16-bit kernels only for multiples of 8, and the fastest for those of 64."""
    return -(-vocabulary // 64) * 64 if device == "cuda" and value_bytes == 2 and vocabulary % 8 else vocabulary


def logits_bytes(targets: int, vocabulary: int, device: str, value_bytes: int, *, distils: bool) -> float:
    """One chunk, with what its loss keeps and the gradients of both."""
    chunks = math.ceil(targets * vocabulary / CHUNK_LOGITS[device])
    return targets * vocabulary / max(chunks, 1) * ((32 if distils else 16) - (4 - value_bytes))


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
    """The teacher's layers and the student's are never whole at the same time."""
    models = [(work.shape, trained_in_layers)]
    if work.teacher and work.teacher_quantize == "none":
        models.append((work.teacher, 0))
    return max(
        whole_layer_bytes(shape.layer_parameters, trained, work.value_bytes) // (shape.layers + shape.decoder_layers)
        for shape, trained in models
    )


def _cast_weights(work: Workload, method: Method) -> int:
    """Autocast keeps a 16-bit copy of each trained matrix. Sharded ones are fetched in 16 bits."""
    if work.value_bytes == 4 or work.shards > 1:
        return 0
    shape = work.shape
    return 2 * (trained_parameters(work, method) if method.lora_rank else shape.layer_parameters)


def _activations(work: Workload, method: Method, tokens: int, *, recomputes: bool) -> tuple[float, float]:
    """What the forward pass keeps, and what the backward pass of one layer needs beside that."""
    shape, lengths, value = work.shape, work.lengths, work.value_bytes
    stream = shape.hidden * (value if method.lora_rank else 4)
    span = min(max(lengths.mean, lengths.longest**2 / tokens), tokens)
    answers = lengths.target_share if shape.decoder_layers else 0
    sources = 1 - answers

    feed_forward = _feed_forward(work, method)
    layer = tokens * sources * (_attention(work, method, span * sources) + feed_forward)
    decoder_layer = 0.0
    if answers:
        own, crossed = _attention(work, method, span * answers), _attention(work, method, span * sources)
        decoder_layer = tokens * (answers * (own + feed_forward) + crossed / 2)
    ends = tokens * (2 * stream + 8 * shape.hidden * lengths.target_share)
    temporaries = tokens * max(sources, answers) * shape.inner * (2 * value + 4 * (bool(method.lora_rank)))
    if method.quantize != "none":
        temporaries += shape.hidden * shape.inner * value
    if not recomputes:
        return ends + shape.layers * layer + shape.decoder_layers * decoder_layer, temporaries
    inputs = tokens * stream * (shape.layers * sources + shape.decoder_layers * answers)
    layer_casts = _cast_weights(work, method) / (shape.layers + shape.decoder_layers)
    return ends + inputs, max(layer, decoder_layer) + layer_casts + temporaries


def _block(work: Workload, method: Method, readers: int) -> float:
    """For a token: what a norm keeps, the copies that `readers` linear layers keep of its result, and dropout."""
    shape, value = work.shape, work.value_bytes
    if_frozen, if_trained = (4, 8) if shape.has_rms_norm else (value, 4)
    norm = if_frozen if method.lora_rank else if_trained
    copies = 2 * readers if value == 2 else 4  # autocast makes one for each reader
    return shape.hidden * (norm + copies + shape.drops * _mask_bytes(work))


def _attention(work: Workload, method: Method, span: float) -> float:
    shape = work.shape
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    block = _block(work, method, len(shape.attention) - 1)
    # The CPU's fused kernel has neither dropout nor a gradient for T5's bias, so every weight is kept, in fp32.
    trains_bias = shape.is_t5 and not method.lora_rank
    if work.device == "cpu" and (shape.drops_attention or trains_bias):
        pairs = shape.heads * span * (12 if shape.drops_attention else 4)
        return block + pairs + queries * (12 + work.value_bytes + 8 * shape.has_fused_qkv)
    pairs = shape.heads * span * work.value_bytes * shape.is_t5
    return block + pairs + (3 * queries + 2 * keys) * work.value_bytes


def _feed_forward(work: Workload, method: Method) -> float:
    shape = work.shape
    tensors = 4 if shape.is_gated else 1 if shape.is_t5 and not shape.drops else 2
    mask = _mask_bytes(work) if shape.is_t5 and shape.drops else 0
    return _block(work, method, 1 + shape.is_gated) + shape.inner * (tensors * work.value_bytes + mask)


def _mask_bytes(work: Workload) -> int:
    return 1 if work.device == "cuda" else work.value_bytes
