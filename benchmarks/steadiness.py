"""Two things that a short benchmark on an idle CPU cannot see.

    python -m benchmarks.steadiness memory     the resident memory of a run in bf16, over steps of ever new lengths
    python -m benchmarks.steadiness threads    the speed of one thread and of two, beside a busy process

Each runs with Retorta's settings of the libraries, and with the libraries' own.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import tokenizers
import transformers

from benchmarks.blanks import write_rows
from benchmarks.runs import events, launch

_LIBRARIES_OWN = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "1024", "LRU_CACHE_CAPACITY": "1024", "GOMP_SPINCOUNT": "300000"}
SETTINGS = {"Retorta's": {}, "the libraries' own": _LIBRARIES_OWN}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", nargs="*", default=["memory", "threads"])
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        words = prepare(folder := Path(scratch))
        if "memory" in args.what:
            show_memory(folder, words, args.steps)
        if "threads" in args.what:
            show_threads(folder, words)


def prepare(folder: Path) -> list[str]:
    """A small Llama, so that hundreds of steps take minutes."""
    shape = dict(hidden_size=256, intermediate_size=768, num_hidden_layers=2, num_attention_heads=4, vocab_size=1000)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape)).save_pretrained(folder / "model")
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(1000)}, "0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="1").save_pretrained(folder / "model")
    data = write_rows(folder / "train.jsonl", "causal", random.Random(0).choices(range(10, 200), k=900))
    job = [
        "job=finetune",
        f"job.model={folder}/model",
        f"data.train={data}",
        "data.valid_max=2",
        "refit.mode=never",
        "eval.examples=0",
    ]
    return [*job, "device=cpu", "train.batch_size=2"]


def steps_of(folder: Path, variables: dict[str, str], *words: str) -> list[dict[str, Any]]:
    with mock.patch.dict(os.environ, variables):
        os.environ.pop("OMP_NUM_THREADS", None)
        return events(launch(folder / "runs", os.urandom(4).hex(), *words), "step")


def show_memory(folder: Path, words: list[str], steps: int) -> None:
    marks = 10, steps // 3, steps
    print(f"| Settings | {' | '.join(f'MiB after {mark} steps' for mark in marks)} | Tokens/s |\n|---|--:|--:|--:|--:|")
    for name, variables in SETTINGS.items():
        run = "cpus=1", "train.precision=bf16", f"train.max_steps={steps}", "train.logging_steps=1"
        seen = steps_of(folder, variables, *words, *run)
        sizes = " | ".join(f"{seen[mark - 1]['host_peak_bytes'] >> 20:,}" for mark in marks)
        print(f"| {name} | {sizes} | {speed_of(seen):,.0f} |", flush=True)


def show_threads(folder: Path, words: list[str]) -> None:
    print("| Settings | Beside | Tokens/s, one thread | Two | Ratio |\n|---|---|--:|--:|--:|")
    for beside, code in (("a busy process", "while True: pass"), ("nothing", "")):
        with subprocess.Popen([sys.executable, "-c", code]) as other:
            try:
                one = speed_of(steps_of(folder, {}, *words, "cpus=1", "train.max_steps=50"))
                for name, variables in SETTINGS.items():
                    two = speed_of(steps_of(folder, variables, *words, "cpus=2", "train.max_steps=50"))
                    print(f"| {name} | {beside} | {one:,.0f} | {two:,.0f} | {two / one:.2f} |", flush=True)
            finally:
                other.kill()


def speed_of(steps: list[dict[str, Any]]) -> float:
    return sum(step["tokens"] for step in steps) / sum(step["tokens"] / step["tokens_per_s"] for step in steps)


if __name__ == "__main__":
    main()
