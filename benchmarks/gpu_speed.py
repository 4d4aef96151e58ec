"""A step on a GPU beside TRL's, with and without Liger: 32 examples of 100 to 200 tokens, 4,800 in all, in bf16.

    python -m benchmarks.gpu_speed [CASE ...]                    timed, on a card
    tools/cuda-stand-in/run -m benchmarks.gpu_speed [CASE ...]   counted, and the time modelled

Each side is the real job or the real trainer, in a process of its own. On the stand-in, the exit status is 1 if
Retorta's step is over its limits.
"""

import argparse
import dataclasses
import random
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.blanks import save_blank, write_rows
from benchmarks.contenders import ON_STAND_IN, Work
from benchmarks.speed import WARM_UP_STEPS, take_steps, write_tokens
from retorta_ml.models.locate import locate
from retorta_ml.training.schedule import indices_of_step

EXAMPLES, MEAN_LENGTH = 32, 150


@dataclasses.dataclass(frozen=True)
class Case:
    model: str
    most_ms: int
    most_launches: int
    lora_rank: int = 0
    teacher: str | None = None


CASES = {
    "qwen": Case("Qwen3-0.6B", 290, 2500),
    "llama": Case("Llama-3.2-1B", 480, 1500),
    "lora": Case("Llama-3.2-1B", 320, 2500, lora_rank=16),
    "distill": Case("Qwen3-0.6B", 407, 2500, teacher="Qwen3-1.7B"),  # two thirds of TRL's best
}
# The words after `peer` are the examples of a micro-batch, and the options of benchmarks/peers.py.
SIDES = {
    "retorta": "retorta train.compile=true",
    "eager": "retorta train.compile=false",
    "trl": "peer 32",
    "trl-packed": "peer 32 packed",
    "trl-packed-liger": "peer 32 packed liger",
}
DISTILLING_SIDES = {side: SIDES[side] for side in ("retorta", "eager")} | {
    "on-policy": "retorta train.compile=false job.on_policy=1 train.max_steps=4",
    "gkd": "peer 8",
    "gkd-liger": "peer 8 liger",
    "distillation": "peer 16 fused",
    "distillation-liger": "peer 16 fused liger",
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"of {', '.join(CASES)}")
    parser.add_argument("--sides", nargs="+", help=f"of {', '.join(SIDES | DISTILLING_SIDES)}, or as 'peer 16 compile'")
    parser.add_argument("--steps", type=int, default=1 if ON_STAND_IN else 10, help="measured steps")
    parser.add_argument("--work", type=Path, help="a folder that keeps the models and what was compiled")
    parser.add_argument("--profile", type=int, default=0, help="on the stand-in, list so many of the longest kernels")
    args = parser.parse_args()
    time = "Modelled ms" if ON_STAND_IN else "ms"
    print(f"| Case | Side | {time} | Launches | Waits | Peak GiB | Last loss |\n|---|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.work or Path(scratch)).resolve()
        folder.mkdir(exist_ok=True)
        are_within = [compare(name, CASES[name], folder, args) for name in args.cases]
    return int(not all(are_within))


def compare(name: str, case: Case, folder: Path, args: argparse.Namespace) -> bool:
    steps = WARM_UP_STEPS + args.steps
    model, teacher = (shape and str(save_blank(shape, folder)) for shape in (case.model, case.teacher))
    assert model
    data = write_rows(folder / "train.jsonl", "causal", lengths_of(steps))
    write_rows(folder / "valid.jsonl", "causal", [MEAN_LENGTH])
    work = Work(
        model, teacher, str(data), str(folder), "cuda", 1 if ON_STAND_IN else 8, EXAMPLES, steps, case.lora_rank
    )
    write_tokens(work, locate(model, "model"))
    sides, is_within = DISTILLING_SIDES if teacher else SIDES, True
    for side in args.sides or sides:
        if side in SIDES | DISTILLING_SIDES and side not in sides:
            continue
        measured = list(take_steps(work, *sides.get(side, side).split()))[WARM_UP_STEPS:]
        if len(measured) < args.steps:
            print(f"| {name} | {side} | out of memory | | | | |", flush=True)
            continue
        ms, last = 1000 * statistics.median(step["seconds"] for step in measured), measured[-1]
        counts = f"{last['launches']:,} | {last['waits']}" if ON_STAND_IN else " | "
        loss = "" if ON_STAND_IN else f"{last['loss']:.3f}"
        print(f"| {name} | {side} | {ms:.1f} | {counts} | {last['peak'] / 2**30:.1f} | {loss} |", flush=True)
        for kernel, launches, seconds in last.get("kernels", [])[: args.profile]:
            print(f"{1000 * seconds:10.1f} ms {launches:6} {kernel[:110]}")
        if ON_STAND_IN and side == "retorta":
            is_within = ms <= case.most_ms and last["launches"] <= case.most_launches
    return is_within


def lengths_of(steps: int) -> list[int]:
    """Placed so that every step has other lengths, and the same sum."""
    draw, lengths = random.Random(0), [0] * (steps * EXAMPLES)
    for step in range(1, steps + 1):
        indices = indices_of_step(step, len(lengths), EXAMPLES, seed=0)
        for longer, shorter in zip(indices[::2], indices[1::2], strict=True):
            offset = draw.randint(0, 50)
            lengths[longer], lengths[shorter] = MEAN_LENGTH + offset, MEAN_LENGTH - offset
    return lengths


if __name__ == "__main__":
    sys.exit(main())
