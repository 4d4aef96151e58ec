"""What growing a vocabulary saves and costs. Needs Linux and glibc.

    python -m benchmarks.vocabulary DATA [--models openai-community/gpt2 ...]

DATA holds `portuguese/{train,test}.jsonl` with a `text` field, and `gsm8k/test.jsonl` for English.
Each growth runs in a fresh process. Time is CPU time; memory is the rise of the peak resident size in `grow`.
The exit status is 1 if GPT-2's tokenizer misses a target.
"""

import argparse
import ctypes
import dataclasses
import json
import multiprocessing
import random
import re
import string
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tokenizers import Tokenizer

from retorta_ml.vocabulary import Growth, bounded_corpus, count_unknown, estimate_bytes, grow

GPT2 = "openai-community/gpt2"
MODELS = [
    GPT2,
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-t5/t5-small",
    "google-bert/bert-base-uncased",
    "google-bert/bert-base-cased",
]
PASSAGES, NEW_TOKENS, MIN_FREQUENCY, SEED = 2000, 2000, 2, 0


@dataclasses.dataclass(frozen=True)
class Cost:
    cpu_s: float
    peak_mb: float
    estimate_mb: float

    def __str__(self) -> str:
        return f"{self.cpu_s:.2f} s, {self.peak_mb:.0f} MB (estimated {self.estimate_mb:.0f} MB)"


def read(file: Path, *fields: str) -> list[str]:
    with file.open(encoding="utf-8") as lines:
        return ["\n".join(row[field] for field in fields) for row in map(json.loads, lines)]


def tenfold(texts: list[str]) -> list[str]:
    """Ten copies, each with new words in place of those seen once. Real text brings fewer as it goes on."""
    word, letters = re.compile(r"(\w+)"), string.ascii_lowercase
    seen = Counter(found for text in texts for found in word.findall(text))
    ciphers = [str.maketrans(letters, letters[shift:] + letters[:shift]) for shift in range(10)]
    return [
        "".join(part.translate(cipher) if seen[part] == 1 else part for part in word.split(text))
        for cipher in ciphers
        for text in texts
    ]


def status_mb(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def timed_growth(tokenizer_json: str, texts: list[str]) -> tuple[Growth, Cost]:
    tokenizer = Tokenizer.from_str(tokenizer_json)
    ctypes.CDLL(None).malloc_trim(0)  # or what loading has freed would be reused unseen
    Path("/proc/self/clear_refs").write_text("5")  # restarts this process's peak
    before_mb, start = status_mb("VmRSS"), time.process_time()
    growth = grow(tokenizer, texts, new_tokens=NEW_TOKENS, min_frequency=MIN_FREQUENCY)
    cpu_s, peak_mb = time.process_time() - start, status_mb("VmHWM") - before_mb
    return growth, Cost(cpu_s, peak_mb, estimate_bytes(tokenizer, texts) / 1e6)


def measure(tokenizer: Tokenizer, texts: list[str]) -> tuple[Growth, Cost]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(timed_growth, tokenizer.to_str(), texts).result()


def encode(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    return [encoding.ids for encoding in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]


def saving(old: Tokenizer, new: Tokenizer, texts: list[str]) -> float:
    return 1 - sum(map(len, encode(new, texts))) / sum(map(len, encode(old, texts)))


def rewrite(tokenizer: Tokenizer, texts: list[str]) -> list[str]:
    return list(tokenizer.decode_batch(encode(tokenizer, texts), skip_special_tokens=False))


def matches(first: list[str], second: list[str]) -> int:
    return sum(a == b for a, b in zip(first, second, strict=True))


def report(name: str, corpus: list[str], held_out: list[str], english: list[str]) -> list[str]:
    """Print one tokenizer's figures, and return the targets that it misses."""
    from transformers import AutoTokenizer  # here, to keep it out of the measured processes

    old = AutoTokenizer.from_pretrained(name).backend_tokenizer
    growth, cost = measure(old, corpus)
    new = Tokenizer.from_str(growth.tokenizer_json)
    saved, saved_english = saving(old, new, held_out), saving(old, new, english)
    before, after = rewrite(old, held_out), rewrite(new, held_out)
    intact = matches(after, held_out)
    but_for_spacing = matches(*([" ".join(text.split()) for text in texts] for texts in (after, held_out)))
    print(f"{name}: {len(growth.parts):,} new tokens, {growth.mended} of them mending; exact: {growth.exact}")
    print(f"  tokens saved    Portuguese {saved:.1%}, English {saved_english:.2%}")
    print(f"  round trips     {matches(before, held_out)} -> {intact} of {len(held_out)}")
    print(f"                  {but_for_spacing} but for whitespace; {matches(before, after)} decode as before")
    print(f"  unknown tokens  {count_unknown(old, held_out):,} -> {count_unknown(new, held_out):,}")
    print(f"  cost            {cost}", flush=True)
    if name != GPT2:
        return []
    _, large = measure(old, tenfold(corpus))
    time_ratio, memory_ratio = large.cpu_s / cost.cpu_s, large.peak_mb / cost.peak_mb
    print(f"  tenfold corpus  {large}: {time_ratio:.1f} and {memory_ratio:.1f} times as much")
    targets = {
        "saves at least 27%": saved >= 0.27,
        "every passage round-trips": intact == len(held_out),
        "English is no longer": saved_english >= 0,
        "under 3 s": cost.cpu_s < 3,
        "under 100 MB": cost.peak_mb < 100,
        "at most tenfold time": time_ratio <= 10,
        "at most tenfold memory": memory_ratio <= 10,
    }
    return [target for target, met in targets.items() if not met]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--models", nargs="+", default=MODELS)
    arguments = parser.parse_args()
    train = read(arguments.data / "portuguese/train.jsonl", "text")
    held_out = read(arguments.data / "portuguese/test.jsonl", "text")
    english = read(arguments.data / "gsm8k/test.jsonl", "question", "answer")
    corpus = bounded_corpus(random.Random(SEED).sample(train, len(train)), PASSAGES)
    missed = [target for name in arguments.models for target in report(name, corpus, held_out, english)]
    for target in missed:
        print(f"missed: {target}")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
