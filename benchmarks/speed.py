"""Training speed and peak memory on the CPU, beside TRL and transformers, on the same examples and steps.

    python -m benchmarks.speed GSM8K_TRAIN.jsonl [--only distilgpt2]

The contenders take their steps in turn, so that a busy moment slows them alike.
"""

import argparse
import dataclasses
import itertools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.contenders import Work
from launcher.api import Data
from retorta_ml.data.preferences import sides_of
from retorta_ml.data.reading import open_reader
from retorta_ml.data.tokenizing import IGNORED, Encoded, Encoder
from retorta_ml.models.locate import ModelFiles, locate
from retorta_ml.tasks.on_policy import prompt_of
from retorta_ml.training.schedule import indices_of_step

CASES = {
    "distilgpt2": ("distilbert/distilgpt2", None),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", None),
    "t5": ("google-t5/t5-small", None),
    "distill": ("distilbert/distilgpt2", "openai-community/gpt2"),
    "dpo-distilgpt2": ("distilbert/distilgpt2", None),
    "dpo-smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", None),
}
BATCH_SIZE, WARM_UP_STEPS = 8, 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--steps", type=int, default=3, help="timed steps")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--peer-micro-batches", type=int, nargs="*", default=[1, 2], help="the fastest counts")
    args = parser.parse_args()
    steps, lines = args.steps + WARM_UP_STEPS, args.data.read_text(encoding="utf-8").splitlines()
    for case in args.only:
        rows = _as_pairs(lines) if (has_pairs := case.startswith("dpo")) else lines
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "train.jsonl").write_text("\n".join(rows[: steps * BATCH_SIZE]), encoding="utf-8")
            Path(folder, "valid.jsonl").write_text(rows[-1], encoding="utf-8")
            work = Work(*CASES[case], f"{folder}/train.jsonl", folder, "cpu", args.threads, BATCH_SIZE, steps)
            compare(case, dataclasses.replace(work, has_pairs=has_pairs), args.peer_micro_batches)


def _as_pairs(lines: list[str]) -> list[str]:
    """The rejected answer is that of the next question."""
    pairs = itertools.pairwise(map(json.loads, lines))
    return [json.dumps({"prompt": a["question"], "chosen": a["answer"], "rejected": b["answer"]}) for a, b in pairs]


def compare(case: str, work: Work, micro_batches: list[int]) -> None:
    files = locate(work.model, "model")
    every = write_pairs(work, files) if work.has_pairs else write_tokens(work, files)
    examples = every[WARM_UP_STEPS * len(every) // work.steps :]
    sides = {f"peer, micro-batch {size}": ["peer", str(size)] for size in micro_batches} | {"retorta": ["retorta"]}
    if work.has_pairs:
        sides = {f"peer, once, micro-batch {size}": ["peer", str(size), "once"] for size in micro_batches} | sides
    if work.teacher:  # the cache is filled, before the first step, for a run of more than one epoch
        sides["retorta, cached teacher"] = ["retorta", "train.epochs=2"]

    turns = [take_steps(work, *side) for side in sides.values()]
    results: list[list[dict[str, float]]] = [[] for _ in sides]
    peaks = []
    for _ in range(work.steps):
        for result, steps in zip(results, turns, strict=True):
            result.append(next(steps))
        peaks.append(matmul_rate(work))
    for steps in turns:
        steps.close()

    tokens = sum(example.size(files.family) for example in examples)
    share = tokens / sum(example.size(files.family) for example in every)
    seconds = {
        name: sum(step["seconds"] for step in result[WARM_UP_STEPS:]) + share * result[0]["preparing"]
        for name, result in zip(sides, results, strict=True)
    }
    best_peer = min((spent for name, spent in seconds.items() if name.startswith("peer")), default=float("nan"))
    peak = sorted(peaks)[len(peaks) // 2]
    print(f"\n{case}: {tokens:,} tokens in {work.steps - WARM_UP_STEPS} steps; matmul peak {peak / 1e9:,.0f} GFLOP/s")
    print(f"{'':30}{'tokens/s':>9}{'ratio':>7}{'of peak':>9}{'peak MiB':>10}  first and last loss")
    for name, result in zip(sides, results, strict=True):
        flops = needed_flops(files, examples, passes=3 + work.has_pairs)
        if work.teacher:
            flops += needed_flops(locate(work.teacher, "teacher"), examples, passes=1, head_only="cached" in name)
        print(
            f"{name:30}{tokens / seconds[name]:9,.1f}{best_peer / seconds[name]:7.2f}"
            f"{flops / seconds[name] / peak:9.0%}{result[-1]['peak'] / 2**20:10,.0f}"
            f"  {result[0]['loss']:.4f}  {result[-1]['loss']:.4f}",
            flush=True,
        )


def take_steps(work: Work, side: str, *settings: str) -> Iterator[dict[str, Any]]:
    command = [sys.executable, "-m", "benchmarks.contenders", side, json.dumps(dataclasses.asdict(work)), *settings]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        assert process.stdin
        assert process.stdout
        answer = process.stdout.readline()
        for _ in range(work.steps):
            if answer:
                print(file=process.stdin, flush=True)
                answer = process.stdout.readline()
            if not answer:
                log.seek(0)
                if "CUDA out of memory" in (said := log.read()):
                    return
                sys.exit(f"{side} failed:\n{said}")
            yield json.loads(answer)


def write_tokens(work: Work, files: ModelFiles) -> list[Encoded]:
    """Return the examples in the order of Retorta's steps, and write them for the peer in the form that it takes."""
    encoder = Encoder(files.load_tokenizer(trust_remote_code=False), files.family, Data().max_length)
    encoded = encoder.encode(list(open_reader(work.data, Data(), "data.train")))
    steps = (indices_of_step(step, len(encoded), work.batch_size, seed=0) for step in range(1, work.steps + 1))
    examples = [encoded[index] for indices in steps for index in indices]
    rows = []
    for example in examples:
        inputs, targets = example.inputs.tolist(), example.targets.tolist()
        causal = {"input_ids": [*inputs, targets[-1]], "completion_mask": [0, *(int(t != IGNORED) for t in targets)]}
        rows.append(causal if files.family == "causal" else {"input_ids": inputs, "labels": targets})
    Path(work.folder, "tokens.json").write_text(json.dumps(rows))
    return examples


def write_pairs(work: Work, files: ModelFiles) -> list[Encoded]:
    """As `write_tokens`, with each chosen answer followed by its rejected one."""
    encoder = Encoder(files.load_tokenizer(trust_remote_code=False), files.family, Data().max_length)
    encoded = [encoder.encode(sides_of(example)) for example in open_reader(work.data, Data(), "data.train")]
    steps = (indices_of_step(step, len(encoded), work.batch_size, seed=0) for step in range(1, work.steps + 1))
    pairs = [encoded[index] for indices in steps for index in indices]
    rows = [
        {"prompt_ids": prompt_of(chosen, "causal"), "chosen_ids": chosen.answer(), "rejected_ids": rejected.answer()}
        for chosen, rejected in pairs
    ]
    Path(work.folder, "tokens.json").write_text(json.dumps(rows))
    return [answer for pair in pairs for answer in pair]


def needed_flops(files: ModelFiles, examples: list[Encoded], passes: int, head_only: bool = False) -> float:
    """Of the products with weights that no loop can avoid. Attention's own products are not counted."""
    from safetensors import safe_open

    inputs, targets = sum(len(e.inputs) for e in examples), sum(e.target_count for e in examples)
    width = next(files.config[key] for key in ("hidden_size", "n_embd", "d_model") if key in files.config)
    products = files.config["vocab_size"] * width * targets
    with safe_open(files.folder / "model.safetensors", "pt") as weights:
        for name in [] if head_only else weights.keys():
            shape = weights.get_slice(name).get_shape()
            if len(shape) == 2 and any(part.isdigit() for part in name.split(".")):  # a matrix inside a layer
                reads_targets = name.startswith("decoder") and not name.endswith(
                    ("cAttention.k.weight", "cAttention.v.weight")
                )
                products += shape[0] * shape[1] * (targets if reads_targets else inputs)
    return 2.0 * passes * products


def matmul_rate(work: Work) -> float:
    """FLOP/s of `torch.matmul` on large square matrices."""
    size, clock = 2048, time.process_time if work.threads == 1 else time.perf_counter
    torch.set_num_threads(work.threads)
    matrix, spent = torch.rand(size, size), []
    for _ in range(3):
        started = clock()
        (matrix @ matrix)[0, 0].item()
        spent.append(clock() - started)
    return 2 * size**3 / min(spent)


if __name__ == "__main__":
    main()
