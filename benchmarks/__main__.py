"""Every figure in the docs, one benchmark after another. All of them take some hours on two cores.

    python -m benchmarks DATA WORK [NAME ...]

DATA holds `gsm8k/` and `portuguese/`, each with train.jsonl and test.jsonl, `instructions/instructions.json`
and `faquad/train.json`; docs/benchmarks.md says what they are.
WORK is a folder for the runs. `launching`, `submitting` and `chaos` start a Slurm of their own, and `chaos` needs root.
"""

import argparse
import shlex
import subprocess
import sys
import time
from pathlib import Path


def commands(data: Path, work: Path) -> dict[str, list[object]]:
    """By name: a module of this package, and the arguments that the docs' figures were taken with."""
    quickly = "train.precision=bf16", "cpus=1"
    return {
        "launching": ["launching"],
        "submitting": ["submitting", "--data", data / "portuguese/train.jsonl"],
        "scale": ["scale"],
        "chaos": ["chaos", "tiny", work / f"chaos-{time.time():.0f}"],
        "speed": ["speed", data / "gsm8k/train.jsonl"],
        "generation": ["generation", "speed", data / "instructions/instructions.json"],
        "generation-memory": ["generation", "memory"],
        "distillation": ["distillation", data, work / "distillation"],
        "cutting": ["cutting", data / "instructions/instructions.json"],
        "vocabulary": ["vocabulary", data],
        "refit": ["refit", data / "portuguese", work / "refit", *quickly],
        "preparing": ["preparing", data / "gsm8k/train.jsonl"],
        "ranks": ["ranks"],
        "memory-measured": ["memory", "measured"],
        "memory-traced": ["memory", "traced"],
        "cpu-steadiness": ["steadiness"],
    }


def main() -> None:
    parser = argparse.ArgumentParser("benchmarks", description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("names", nargs="*", help=f"by default all of: {', '.join(commands(Path(), Path()))}")
    args = parser.parse_args()
    known = commands(args.data, args.work)
    if unknown := set(args.names) - set(known):
        parser.error(f"there is no benchmark {min(unknown)}: choose from {', '.join(known)}")
    failed = []
    for name in args.names or known:
        module, *arguments = map(str, known[name])
        words = ["-m", f"benchmarks.{module}", *arguments]
        print(f"\n$ python {shlex.join(words)}", flush=True)
        if subprocess.run([sys.executable, *words]).returncode:
            failed.append(name)
    if failed:
        sys.exit(f"Failed, or missed a target: {', '.join(failed)}")


if __name__ == "__main__":
    main()
