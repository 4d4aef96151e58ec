"""The memory plan against the peak of CUDA's caching allocator, in real jobs, for each family and method.

    python -m benchmarks.gpu_memory [WORD ...]                     on a card
    tools/cuda-stand-in/run -m benchmarks.gpu_memory [WORD ...]

Only the rows that contain every WORD are run. The exit status is 1 if a plan is over 5% high or over 2% low.
"""

import argparse
import contextlib
import io
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.blanks import SHAPES, save_blank, write_rows
from benchmarks.contenders import ON_STAND_IN, checking_gpus_once, run_here
from retorta_ml.memory.readings import free_caches
from retorta_ml.training.meter import Meter

MOST_HIGH, MOST_LOW = 0.05, 0.02
MODELS = ("GPT-2", "SmolLM2-135M", "Qwen3-0.6B", "TinyLlama-1.1B", "T5 small", "BERT base")
_LORA, _RECOMPUTING = "train.lora_rank=16", "train.gradient_checkpointing=true"
METHODS = {
    "full": [],
    "full, two micro-batches": ["train.micro_batch=6"],
    "full, 8-bit state, checkpointing": ["train.optimizer=adamw_8bit", _RECOMPUTING],
    "full, fp32": ["train.precision=fp32"],
    "LoRA": [_LORA],
    "LoRA, 8-bit weights": [_LORA, "train.quantize=8bit"],
    "LoRA, 8-bit weights, checkpointing": [_LORA, "train.quantize=8bit", _RECOMPUTING],
    "LoRA, 4-bit weights, checkpointing": [_LORA, "train.quantize=4bit", _RECOMPUTING],
    "full, teacher": ["job=distill"],
    "full, teacher, reverse KL": ["job=distill", "job.loss=reverse_kl"],
    "full, teacher, JSD": ["job=distill", "job.loss=jsd"],
    "full, teacher, MSE": ["job=distill", "job.loss=mse"],
    "full, compiled": ["train.compile=true"],
    "LoRA, compiled": [_LORA, "train.compile=true"],
    "LoRA, 8-bit weights, compiled": [_LORA, "train.quantize=8bit", "train.compile=true"],
    "LoRA, 4-bit weights, checkpointing, compiled": [_LORA, "train.quantize=4bit", _RECOMPUTING, "train.compile=true"],
    "full, teacher, compiled": ["job=distill", "train.compile=true"],
}
_EXAMPLES, _STEPS = 12, 2


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="WORD", help="a ^ before it leaves such rows out")
    parser.add_argument("--length", type=int, default=384, help="tokens of each of a step's 12 examples")
    parser.add_argument("--layers", type=int, help="cut the models to so many")
    parser.add_argument("--work", type=Path, help="a folder that keeps the models and what was compiled")
    args = parser.parse_args()
    if ON_STAND_IN:
        sys.modules["stand_in"].make_hollow()
    print("| Model | Method | Plan, MiB | Peak, MiB | Off by |\n|---|---|--:|--:|--:|")
    errors = []
    with tempfile.TemporaryDirectory() as scratch, checking_gpus_once():
        folder = (args.work or Path(scratch)).resolve()
        for model, method in ((model, method) for model in MODELS for method in METHODS):
            if all((word.lstrip("^") in f"{model}, {method}") != word.startswith("^") for word in args.words):
                planned, peak = measure(model, METHODS[method], folder, args.length, args.layers)
                errors.append(planned / peak - 1)
                print(f"| {model} | {method} | {planned >> 20:,} | {peak >> 20:,} | {errors[-1]:+.1%} |", flush=True)
    return int(max(errors) > MOST_HIGH or min(errors) < -MOST_LOW)


def measure(model: str, settings: list[str], folder: Path, length: int, layers: int | None) -> tuple[int, int]:
    """The plan less CUDA's context, and the most that was allocated in the second step."""
    from launcher.cli import main as command

    path, family = save_blank(model, folder, layers), SHAPES[model][0]
    words = ["job=finetune", f"job.model={path}"]
    if "job=distill" in settings:
        words = [f"job.teacher={path}", f"job.student={path}", "job.teacher_cache=0", "job.tune_teacher=never"]
        words += ["job.alpha=0.5", "job.temperature=2"]
    words += [f"data.train={write_rows(folder / 'train.jsonl', family, [length] * _EXAMPLES * _STEPS)}"]
    words += [f"data.valid={write_rows(folder / 'valid.jsonl', family, [8, 8])}", f"data.max_length={length + 1}"]
    words += [f"train.batch_size={_EXAMPLES}", f"train.micro_batch={_EXAMPLES}", "train.gradient_checkpointing=false"]
    words += ["train.lora_rank=0", "train.optimizer=adamw", "train.quantize=none", "train.compile=false"]
    words += ["refit.mode=never", "eval.examples=0", "device=cuda", f"runs_dir={folder}/runs", *settings]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        command(["plan", "--json", "+cluster=carbono", "partition=etileno", *words])
    (plan,) = json.loads(printed.getvalue())["places"][0]["methods"]

    class Measured(Exception):
        pass

    def end_step(_meter: Meter, step: int, *_: Any) -> None:
        peaks.append(torch.cuda.max_memory_allocated())
        torch.cuda.reset_peak_memory_stats()
        if step == _STEPS:
            raise Measured

    peaks: list[int] = []
    torch.compiler.reset()
    free_caches()
    quietly = contextlib.redirect_stdout(io.StringIO())
    with mock.patch.object(Meter, "end_step", end_step), contextlib.suppress(Measured), quietly:
        run_here([*words, f"name={os.urandom(4).hex()}"])
    return plan["peak_bytes"] - plan["parts"]["runtime"], peaks[-1]


if __name__ == "__main__":
    sys.exit(main())
