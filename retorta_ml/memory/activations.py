"""What a forward pass keeps for the backward pass, tensor by tensor, in bytes a token. Nothing here imports torch."""

import dataclasses

from retorta_ml.memory.shapes import Shape


@dataclasses.dataclass(frozen=True)
class Pass:
    shape: Shape
    on_gpu: bool
    value: int
    """The bytes of a value in the run's precision."""
    lora_rank: int
    is_compiled: bool

    @property
    def stream(self) -> int:
        """What flows from layer to layer. It has the type of the embeddings, unless it comes out of a norm."""
        is_normed = self.shape.family == "classifier"
        return self.features if is_normed else self.shape.hidden * (self.value if self.lora_rank else 4)

    @property
    def features(self) -> int:
        """What comes out of a norm. That of a LayerNorm is fp32 under CUDA's autocast, whatever its weights are."""
        is_fp32 = not self.lora_rank or (self.on_gpu and not self.shape.has_rms_norm)
        return self.shape.hidden * (4 if is_fp32 else self.value)

    def layer(self, span: float) -> float:
        """`span` is how many tokens a token may attend to."""
        return self._self_attention(span) + self._feed_forward() + self._adapters(self.shape.feed_forward)

    def cross_attention(self, span: float) -> tuple[float, float]:
        """For a token of the answer, and for one of the source."""
        width = self.shape.heads * self.shape.head_size
        own = self._block(1) + self._scores(span, has_bias=False) + (2 + (not self._is_flash)) * width * self.value
        copies = 2 * self.shape.hidden * self.value * self._copies_for_each_reader
        return own + self._adapters(self.shape.attention), copies + 2 * width * self.value

    def ends(self) -> float:
        """Of the embeddings' dropout and of the norm that is outside the layers."""
        return self.shape.hidden * (self._norm(eagerly=True) + self._mask * (not self.lora_rank))

    def spared_in_first_layer(self) -> float:
        """Under LoRA, nothing before the first adapter needs a gradient."""
        return self.shape.hidden * self._norm() if self.lora_rank and not self.is_compiled else 0

    def backward_temporaries(self) -> float:
        """Beyond what is kept, in a layer's backward pass. An encoder also holds the gradient that skips the block."""
        return 2 * self.shape.inner * self.value + self.stream * (self.shape.family == "classifier")

    @property
    def _is_flash(self) -> bool:
        return self.on_gpu and self.value == 2

    @property
    def _copies_for_each_reader(self) -> bool:
        """Autocast casts a norm's fp32 result anew for each linear layer."""
        return self.features > self.shape.hidden * self.value and not self.is_compiled

    @property
    def _mask(self) -> int:
        return self.shape.drops * (1 if self.on_gpu else self.value)

    def _norm(self, *, eagerly: bool = False) -> float:
        shape = self.shape
        if self.is_compiled and not eagerly:
            # The first norm keeps the layer's input. The second adds to that again what attention gave, in 16 bits.
            return (self.stream / shape.hidden + self.value) / 2
        if not shape.has_rms_norm:
            return self.value if self.lora_rank and not self.on_gpu else 4
        return 8 if not self.lora_rank else 6 if shape.is_t5 and self.value == 2 else 4

    def _block(self, readers: int) -> float:
        """What a norm keeps, what `readers` linear layers keep of its result, and the dropout after them."""
        copies = self.value * (readers if self._copies_for_each_reader else 1)
        return self.shape.hidden * (self._norm() + copies + self._mask)

    def _self_attention(self, span: float) -> float:
        shape, value = self.shape, self.value
        queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        kept = self._block(len(shape.attention) - 1) + self._adapters(shape.attention)
        if shape.norms_heads:
            per_value = value if self.is_compiled else 4 if self.lora_rank else 4 + value
            kept += (queries + keys) * per_value
        if self._is_flash and not shape.is_t5:
            return kept + 2 * (queries + keys) * value
        # The other kernels' output is copied once more, and on a GPU they take a key and a value for each head.
        keys = queries if self.on_gpu else keys
        return kept + (3 * queries + 2 * keys) * value + self._scores(span, has_bias=shape.is_t5)

    def _scores(self, span: float, *, has_bias: bool) -> float:
        """The CPU's fused kernel has neither dropout nor a gradient for T5's bias, so it keeps every score, in fp32."""
        shape = self.shape
        if self.on_gpu:
            return 0
        if not (shape.drops_attention or (has_bias and not self.lora_rank)):
            return shape.heads * span * self.value * has_bias
        in_fp32 = 12 - 4 * self.value + 8 * shape.has_fused_qkv  # queries, keys and values, over the usual
        return shape.heads * (span * (12 if shape.drops_attention else 4) + shape.head_size * in_fp32)

    def _feed_forward(self) -> float:
        shape = self.shape
        tensors = 4 - self.is_compiled if shape.is_gated else 1 if shape.is_t5 and not shape.drops else 2
        return self._block(1 + shape.is_gated) + shape.inner * (tensors * self.value + self._mask * shape.is_t5)

    def _adapters(self, matrices: list[tuple[int, int]]) -> int:
        return len(matrices) * self.lora_rank * self.value
