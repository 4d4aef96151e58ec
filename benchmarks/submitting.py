"""How long submitting takes, from the command to its return, on a Slurm sandbox whose queue is held.

python -m benchmarks.submitting [--data FILE] [--repeats 5]

CPU seconds are those of the command and its children, and tell more than wall time on a busy machine.
"""

import argparse
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.sandbox import running_sandbox

CARBONO = ["+cluster=carbono", "env=current"]
PROGRAM = ["--", "python", "train.py", "--seed={seed}"]


def measure(words: list[str]) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text("print('trained')\n")
        before, began = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic()
        subprocess.run([sys.executable, "-m", "launcher", *words], cwd=folder, check=True, stdout=subprocess.DEVNULL)
        wall, after = time.monotonic() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run(["scancel", "--me"], check=True)
    return wall, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="by default the built-in sample")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    distill = [*CARBONO, "job=distill", *([f"data.train={args.data.resolve()}"] if args.data else [])]
    cases = {
        "one distillation": distill,
        "50 distillations, over seed and train.lr": [*distill, "-m", "seed=range(25)", "train.lr=1e-4,3e-4"],
        "50 distillations, with 5 batch sizes": [*distill, "-m", "seed=range(10)", "train.batch_size=2,4,8,16,32"],
        "50 points of job=script": [*CARBONO, "job=script", "-m", "seed=range(50)", *PROGRAM],
    }
    with running_sandbox():
        for partition in ("metano", "etileno"):
            subprocess.run(["scontrol", "update", f"partition={partition}", "state=down"], check=True)
        measure(distill)  # downloads the models
        print("| Command | Wall, median (least) | CPU, median |\n|---|---|---|")
        for title, words in cases.items():
            walls, cpus = zip(*(measure(words) for _ in range(args.repeats)), strict=True)
            print(
                f"| {title} | {statistics.median(walls):.2f} s ({min(walls):.2f}) | {statistics.median(cpus):.2f} s |"
            )


if __name__ == "__main__":
    main()
