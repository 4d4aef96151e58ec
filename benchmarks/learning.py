"""A student distilled from a fine-tuned teacher, beside one that was only fine-tuned, at equal steps.

    python -m benchmarks.learning GSM8K_FOLDER RUNS_FOLDER [key=value ...]

Both students see the same examples in the same order. The second is a distillation with `job.alpha=0`,
which is fine-tuning with the teacher there only to be compared with.
"""

import argparse
from pathlib import Path

from benchmarks.runs import launch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder with GSM8K's train.jsonl and test.jsonl")
    parser.add_argument("runs", type=Path, help="where the runs are kept; a stopped benchmark goes on from them")
    parser.add_argument("settings", nargs="*", help="for every run, such as train.precision=bf16")
    parser.add_argument("--teacher-steps", type=int, default=60)
    parser.add_argument("--student-steps", type=int, default=24)
    parser.add_argument("--held-out", type=int, default=32, help="how many of the test examples")
    args = parser.parse_intermixed_args()
    args.runs.mkdir(parents=True, exist_ok=True)
    held_out = args.runs / "held-out.jsonl"
    held_out.write_bytes(b"".join((args.data / "test.jsonl").read_bytes().splitlines(True)[: args.held_out]))
    common = [f"data.train={args.data / 'train.jsonl'}", f"data.valid={held_out}", "refit.mode=never"]
    common += ["train.lr=2e-4", "train.dropout=0", "train.eval_steps=10000", "train.save_steps=10000", *args.settings]

    tuning = "job=finetune", "job.model=openai-community/gpt2", f"train.max_steps={args.teacher_steps}", "seed=1"
    teacher = launch(args.runs, "teacher", *tuning, *common)
    print(f"{'':28}{'loss':>7}{'KL':>7}{'agreement':>11}")
    print(f"{'gpt2, fine-tuned':28}{teacher['metrics']['valid_loss']:7.3f}", flush=True)
    pair = "job=distill", f"job.teacher={teacher['path']}/model", "job.student=distilbert/distilgpt2"
    for name, loss in (("fine-tuned", ["job.alpha=0"]), ("distilled", [])):
        figures = launch(args.runs, name, *pair, *loss, f"train.max_steps={args.student_steps}", *common)["metrics"]
        for label, suffix in [("untrained", "_before")] * (name == "fine-tuned") + [(name, "")]:
            shown = (figures[f"valid_{key}{suffix}"] for key in ("loss", "kl", "agreement"))
            print("{:28}{:7.3f}{:7.3f}{:11.1%}".format(f"distilgpt2, {label}", *shown), flush=True)


if __name__ == "__main__":
    main()
