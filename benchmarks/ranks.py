"""A real model on one rank and on two: each rank's memory against the plan, speed, and how far the results differ.

python -m benchmarks.ranks [--gpu]
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from safetensors.torch import load_file

from benchmarks.runs import events, launch

_LAYOUTS = {"one rank": (1, "auto"), "DDP": (2, "ddp"), "FSDP2": (2, "fsdp")}
_RUN = [
    "job=finetune",
    "eval.examples=0",
    "cpus=1",
    "refit.mode=never",
    "data.valid_max=2",
    "train.lora_rank=0",
    "train.optimizer=adamw",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true", help="on two GPUs")
    parser.add_argument("--steps", type=int, default=3)
    args = parser.parse_args()
    print("| Layout | Planned for a rank, MiB | Rank 0's peak, MiB | Tokens/s | Validation loss | Weights off by |")
    print("|---|--:|--:|--:|--:|--:|")
    first = None
    with tempfile.TemporaryDirectory() as folder:
        for layout, (count, parallel) in _LAYOUTS.items():
            words = [*_RUN, f"train.max_steps={args.steps}", f"train.parallel={parallel}", "train.batch_size=16"]
            words += ["device=cuda", f"gpus={count}"] if args.gpu else ["device=cpu", f"ranks={count}"]
            plan = json.loads(subprocess.check_output([sys.executable, "-m", "launcher", "plan", "--json", *words]))
            planned = plan["places"][0]["planned"]["peak_bytes"] / (1 if args.gpu else count)
            status = launch(Path(folder), parallel, *words)
            last = events(status, "step")[-1]
            weights = load_file(Path(status["path"], "model/model.safetensors"))
            first = first or weights
            apart = max((weights[name] - first[name]).abs().max().item() for name in first)
            peak = last["gpu_peak_bytes" if args.gpu else "host_peak_bytes"]
            print(
                f"| {layout} | {planned / 2**20:,.0f} | {peak / 2**20:,.0f} | {last['tokens_per_s']:,.0f} "
                f"| {status['metrics']['valid_loss']:.6f} | {apart:.0e} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
