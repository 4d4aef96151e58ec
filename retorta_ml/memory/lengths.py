"""How long the examples are, from a few of them: tokenising the whole sample would slow every submission."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path

from retorta_ml.data.examples import Example
from retorta_ml.memory.estimate import Lengths
from retorta_ml.models.locate import ModelFiles

_BYTES_PER_TOKEN = 3.0  # English has about 4; other languages and numbers have fewer
_TOKENISED = 16  # of the longest, and as many of the rest
_MOST_CHARACTERS = 8192
_TEMPLATE_TOKENS, _TURN_TOKENS = 24, 5  # a chat template's system prompt, and its marks around each turn


def estimate_lengths(examples: Sequence[Example], files: ModelFiles, max_length: int, *, is_whole: bool) -> Lengths:
    """Unless the sample `is_whole`, the longest is the most that `max_length` allows, as it is on the node."""
    most, estimates = max_length * (2 if files.family == "seq2seq" else 1), estimate_tokens(examples, files)
    counts = [min(whole, most) for whole, _ in estimates]
    targets = sum(min(answer, count - 1) for (_, answer), count in zip(estimates, counts, strict=True))
    return Lengths(max(counts) if is_whole else most, sum(counts) / len(counts), targets / sum(counts))


def estimate_tokens(examples: Sequence[Example], files: ModelFiles) -> list[tuple[int, float]]:
    """Of each example, and of its answers among them."""
    texts = ["\n".join(example.texts()) for example in examples]
    sizes = [len(text.encode()) for text in texts]
    by_size = sorted(range(len(texts)), key=lambda index: -sizes[index])
    chosen = sorted({*by_size[:_TOKENISED], *by_size[:: math.ceil(len(texts) / _TOKENISED)]})
    file = files.tokenizer_folder / "tokenizer.json"
    rates = _tokens_per_byte(tuple(texts[index] for index in chosen), file, file.is_file() and file.stat().st_mtime_ns)
    known, usual = dict(zip(chosen, rates, strict=True)), sum(rates) / len(rates)

    has_template, estimates = files.family == "causal" and files.has_chat_template, []
    for index, example in enumerate(examples):
        rate = known.get(index, usual)
        marks = _TEMPLATE_TOKENS + _TURN_TOKENS * len(example.texts()) if has_template and example.text is None else 2
        estimates.append((math.ceil(sizes[index] * rate) + marks, _answer_bytes(example) * rate + 1))
    return estimates


def _answer_bytes(example: Example) -> int:
    if example.messages:
        return sum(len(turn["content"].encode()) for turn in example.messages if turn["role"] == "assistant")
    return 0 if example.label is not None else len((example.response or example.text or "").encode())


@functools.lru_cache(8)  # a sweep loads each tokenizer once
def _tokens_per_byte(texts: tuple[str, ...], tokenizer_file: Path, _modified: int) -> list[float]:
    if not tokenizer_file.is_file():
        return [1 / _BYTES_PER_TOKEN] * len(texts)
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_file(str(tokenizer_file))
    except Exception:  # its only kind of error; transformers may still make a tokenizer of the other files
        return [1 / _BYTES_PER_TOKEN] * len(texts)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    starts = (text[:_MOST_CHARACTERS] for text in texts)
    return [len(tokenizer.encode(text, add_special_tokens=False)) / max(len(text.encode()), 1) for text in starts]
