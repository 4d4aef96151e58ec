"""How many logits the output layer makes at once. The memory plan needs this too, so nothing here imports torch."""

CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**26}


def chunk_logits(device: str, *, is_fused: bool) -> int:
    """A fused loss keeps so much less of a logit that it can take more. Each chunk rewrites the head's gradient."""
    return CHUNK_LOGITS[device] * (3 if is_fused else 1)


def padded_vocabulary(vocabulary: int, device: str, value_bytes: int) -> int:
    """cuBLAS has its fast 16-bit kernels only for multiples of 8, and the fastest for those of 64."""
    return -(-vocabulary // 64) * 64 if device == "cuda" and value_bytes == 2 and vocabulary % 8 else vocabulary
