"""Training speed and peak memory beside TRL and transformers, on the same examples, steps and precision.

    python -m benchmarks.speed GSM8K_TRAIN.jsonl [--only distilgpt2]
    python -m benchmarks.speed --gpu

On the CPU the contenders take their steps in turn, so that a busy moment slows them alike. On a GPU, which
could not hold them all, they run one after another, on a random 1B Llama and text made from the sample.
"""

import argparse
import dataclasses
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.contenders import Work
from jobs.data.encoding import IGNORED, Encoded, Encoder, load_tokenizer
from jobs.data.reading import SAMPLE, open_reader
from jobs.models.locate import ModelFiles, locate
from jobs.training.batches import indices_of_step, size_of
from launcher.api import Data

CASES = {
    "distilgpt2": ("distilbert/distilgpt2", None),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", None),
    "t5": ("google-t5/t5-small", None),
    "distill": ("distilbert/distilgpt2", "openai-community/gpt2"),
}
WARM_UP_STEPS = 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="?", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--steps", type=int, default=3, help="timed steps")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--peer-micro-batches", type=int, nargs="*", help="the fastest counts")
    args = parser.parse_args()
    if not (args.data or args.gpu):
        parser.error("name the data file, or give --gpu")
    device, batch_size = ("cuda", 32) if args.gpu else ("cpu", 8)
    micro_batches = args.peer_micro_batches
    if micro_batches is None:
        micro_batches = [4, 8, 16, 32] if args.gpu else [1, 2]
    steps = args.steps + WARM_UP_STEPS
    for case in ["llama-1b"] if args.gpu else args.only:
        with tempfile.TemporaryDirectory() as folder:
            lines = args.data.read_text(encoding="utf-8").splitlines() if args.data else list(made_up_lines(4000))
            Path(folder, "train.jsonl").write_text("\n".join(lines[: steps * batch_size]), encoding="utf-8")
            Path(folder, "valid.jsonl").write_text(lines[-1], encoding="utf-8")
            model, teacher = (random_llama(Path(folder)), None) if args.gpu else CASES[case]
            work = Work(model, teacher, f"{folder}/train.jsonl", folder, device, args.threads, batch_size, steps)
            compare(case, work, micro_batches)


def compare(case: str, work: Work, micro_batches: list[int]) -> None:
    files = locate(work.model, "model")
    examples = write_tokens(work, files)[WARM_UP_STEPS * work.batch_size :]
    sides = {f"peer, micro-batch {size}": ["peer", str(size)] for size in micro_batches} | {"retorta": ["retorta"]}
    if work.teacher:  # the cache is filled, before the first step, for a run of more than one epoch
        sides["retorta, cached teacher"] = ["retorta", "train.epochs=2"]
    if work.device == "cuda":
        sides["retorta, compiled"] = ["retorta", "train.compile=true"]

    turns = [take_steps(work, *side) for side in sides.values()]
    results: list[list[dict[str, float]]] = [[] for _ in sides]
    peaks = []
    for _ in range(work.steps if work.device == "cpu" else 1):
        for result, steps in zip(results, turns, strict=True):
            result += [next(steps)] if work.device == "cpu" else list(steps)
        peaks.append(matmul_rate(work))
    for steps in turns:
        steps.close()

    tokens = sum(size_of(example, files.family) for example in examples)
    seconds = {
        name: sum(step["seconds"] for step in result[WARM_UP_STEPS:])
        for name, result in zip(sides, results, strict=True)
        if len(result) == work.steps
    }
    best_peer = min((spent for name, spent in seconds.items() if name.startswith("peer")), default=float("nan"))
    peak = sorted(peaks)[len(peaks) // 2]
    print(f"\n{case}: {tokens:,} tokens in {work.steps - WARM_UP_STEPS} steps; matmul peak {peak / 1e9:,.0f} GFLOP/s")
    print(f"{'':26}{'tokens/s':>9}{'ratio':>7}{'of peak':>9}{'peak MiB':>10}  first and last loss")
    for name, result in zip(sides, results, strict=True):
        if name not in seconds:
            print(f"{name:26}out of memory")
            continue
        flops = needed_flops(files, examples, passes=3)
        if work.teacher:
            flops += needed_flops(locate(work.teacher, "teacher"), examples, passes=1, head_only="cached" in name)
        print(
            f"{name:26}{tokens / seconds[name]:9,.1f}{best_peer / seconds[name]:7.2f}"
            f"{flops / seconds[name] / peak:9.0%}{result[-1]['peak'] / 2**20:10,.0f}"
            f"  {result[0]['loss']:.4f}  {result[-1]['loss']:.4f}",
            flush=True,
        )


def take_steps(work: Work, side: str, *settings: str) -> Iterator[dict[str, float]]:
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
    encoder = Encoder(load_tokenizer(files, trust_remote_code=False), files.family, Data().max_length)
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
    size, dtype = (8192, torch.bfloat16) if work.device == "cuda" else (2048, torch.float32)
    clock = time.process_time if work.device == "cpu" and work.threads == 1 else time.perf_counter
    torch.set_num_threads(work.threads)
    matrix, spent = torch.rand(size, size, dtype=dtype, device=work.device), []
    for _ in range(3):
        started = clock()
        (matrix @ matrix)[0, 0].item()
        spent.append(clock() - started)
    return 2 * size**3 / min(spent)


def made_up_lines(count: int) -> Iterator[str]:
    """Examples of uneven length, as real ones are."""
    rows, draw = [json.loads(line) for line in Path(SAMPLE).read_text(encoding="utf-8").splitlines()], random.Random(0)
    for _ in range(count):
        chosen = draw.sample(rows, draw.randint(2, 14))
        yield json.dumps({key: " ".join(row[key] for row in chosen) for key in ("prompt", "response")})


def random_llama(folder: Path, **changes: Any) -> str:
    """The shape of TinyLlama 1.1B, with a tokenizer trained on the sample."""
    import tokenizers
    import transformers

    shape = dict(hidden_size=2048, intermediate_size=5632, num_hidden_layers=22, num_key_value_heads=4)
    config = transformers.LlamaConfig(vocab_size=32000, num_attention_heads=32, eos_token_id=0, **shape | changes)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / "llama")
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train([SAMPLE], vocab_size=2000, min_frequency=1, special_tokens=["<end>"], show_progress=False)
    tokenizer = tokenizers.Tokenizer.from_str(backend.to_str())
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(
        folder / "llama"
    )
    return str(folder / "llama")


if __name__ == "__main__":
    main()
