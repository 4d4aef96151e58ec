"""Held-out bits per byte and seconds an epoch, with and without a grown vocabulary.

    python -m benchmarks.refit PORTUGUESE_FOLDER RUNS_FOLDER [key=value ...]

The examples are the openings of the passages, short enough that neither vocabulary truncates any. The time
of an epoch is that of the steps taken, scaled to all of the examples.
"""

import argparse
import json
import random
from pathlib import Path

from benchmarks.runs import events, launch

_AS_IT_COMES = "job.tune_teacher=never", "job.alpha=0.5", "job.temperature=2"
CASES = {
    "distilgpt2": ("job=finetune", "job.model=distilbert/distilgpt2"),
    "smollm2": ("job=finetune", "job.model=HuggingFaceTB/SmolLM2-135M-Instruct"),
    "distill": ("job=distill", "job.teacher=openai-community/gpt2", "job.student=distilbert/distilgpt2", *_AS_IT_COMES),
}


def write_openings(source: Path, target: Path, count: int, characters: int) -> Path:
    passages = [json.loads(line)["text"] for line in source.read_text(encoding="utf-8").splitlines()]
    chosen = random.Random(0).sample(passages, min(count, len(passages)))
    target.write_text("".join(json.dumps({"text": text[:characters].rpartition(" ")[0]}) + "\n" for text in chosen))
    return target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder with train.jsonl and test.jsonl")
    parser.add_argument("runs", type=Path, help="where the runs are kept; a stopped benchmark goes on from them")
    parser.add_argument("settings", nargs="*", help="for every run, such as train.precision=bf16")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--characters", type=int, default=250, help="of each passage")
    args = parser.parse_intermixed_args()
    args.runs.mkdir(parents=True, exist_ok=True)
    train = write_openings(args.data / "train.jsonl", args.runs / "train.jsonl", 10**6, args.characters)
    valid = write_openings(args.data / "test.jsonl", args.runs / "valid.jsonl", 32, args.characters)
    common = [f"data.train={train}", f"data.valid={valid}", f"train.max_steps={args.steps}", "train.lr=2e-4"]
    common += ["train.dropout=0", "train.save_steps=10000", "train.eval_steps=10000", *args.settings]

    print(f"{'':22}{'tokens saved':>13}{'bits per byte: before':>23}{'after':>7}{'s an epoch':>12}")
    for case, job in CASES.items():
        for mode, label in (("never", "as it is"), ("always", "grown")):
            run = launch(args.runs, f"{case}-{mode}", *job, f"refit.mode={mode}", *common)
            saved = events(run, "refit_done", "refit_skipped")[0]["tokens_saved"]
            seconds = sum(step["tokens"] / step["tokens_per_s"] for step in events(run, "step"))
            before, after = (run["metrics"][f"valid_bits_per_byte{when}"] for when in ("_before", ""))
            epoch = seconds / events(run, "train")[0]["epochs"]
            print(f"{f'{case}, {label}':22}{saved:13.1%}{before:23.3f}{after:7.3f}{epoch:12,.0f}", flush=True)


if __name__ == "__main__":
    main()
