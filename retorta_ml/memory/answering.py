"""The memory of a batch that is being answered, beside the weights. Nothing here imports torch."""

import dataclasses

from retorta_ml.memory.shapes import Shape

USEFUL_PROMPTS = {"cpu": 128, "cuda": 512}
"""In a batch. More would gain little speed, and put more work at stake."""
_LOGIT_BYTES = 32  # fp32 logits, probabilities, and what sorting them for top_p takes
_LEAST_USEFUL_BYTES = 2**31


@dataclasses.dataclass(frozen=True)
class AnswerMemory:
    shape: Shape
    device: str
    value_bytes: int

    def batch(self, prompts: int, width: int, new_tokens: int) -> int:
        """The most that so many prompts take, padded to `width` tokens, if none of their answers ends early."""
        shape = self.shape
        layers = {"causal": shape.layers, "seq2seq": shape.decoder_layers, "classifier": 0}[shape.family]
        # One layer more for the copy that is made as finished answers leave.
        cache = 2 * shape.kv_heads * shape.head_size * self.value_bytes * (layers + 1) * (width + new_tokens)
        layer = 4 * (3 * shape.inner + 8 * shape.hidden)
        # A fused kernel needs only a mask. T5's bias, and any plain attention, have a score for each head.
        scores = 4 * width * (3 * shape.heads if shape.is_t5 or not shape.is_usual else 2)
        logits = _LOGIT_BYTES * shape.vocabulary * (shape.family != "classifier")
        return prompts * (cache + (layer + scores) * width + logits)

    def useful(self) -> int:
        """The most that a batch is given. On the CPU, memory that a job asks for is taken from others."""
        return max(_LEAST_USEFUL_BYTES, self.shape.parameters * self.value_bytes) if self.device == "cpu" else 2**40

    def within_step(self) -> int:
        """What an on-policy step may take. It is the same on any node, since batches decide the rounding."""
        return max(_LEAST_USEFUL_BYTES // 2, self.shape.parameters * self.value_bytes // 2)

    def fits(self, room: int, prompts: int, width: int, new_tokens: int) -> bool:
        return prompts <= USEFUL_PROMPTS[self.device] and self.batch(prompts, width, new_tokens) <= room
