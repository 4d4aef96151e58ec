"""One run on two nodes through seeded random faults, which must end with an undisturbed run's weights.

    python -m benchmarks.chaos MODEL FOLDER [--faults 20] [--seed 0]

It starts a Slurm of its own with tools/slurm-sandbox, as root. MODEL is a small causal model, or `tiny` for one
that is made on the spot.
"""

import argparse
import collections
import contextlib
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
from safetensors.numpy import load_file

from benchmarks.sandbox import SANDBOX, running_sandbox

_STEPS_PER_FAULT = 60
_SAVE_STEPS = 10


class Target:
    def __init__(self, run: Path, sandbox: Path, choices: random.Random) -> None:
        self.run, self.sandbox, self.choices = run, sandbox, choices

    def events(self, name: str) -> list[dict[str, Any]]:
        file = self.run / "events.jsonl"
        lines = file.read_text(encoding="utf-8").split("\n")[:-1] if file.exists() else []
        return [event for event in map(json.loads, lines) if event["event"] == name]

    def job_id(self) -> str:
        return str(self.events("attempt_started")[-1]["slurm_job_id"])

    def any_rank(self) -> psutil.Process:
        words = ["launcher.runtime.worker", str(self.run)]
        ranks = [p for p in psutil.process_iter(["cmdline"]) if (p.info["cmdline"] or [])[2:] == words]
        return self.choices.choice(sorted(ranks, key=lambda process: process.environ()["SLURM_PROCID"]))

    def crash_node(self) -> None:
        node = self.choices.choice(["metano1", "metano2"])
        os.kill(int((self.sandbox / "pid" / node).read_text()), signal.SIGKILL)
        time.sleep(2)
        subprocess.run([SANDBOX, "up", self.sandbox], check=True, capture_output=True)

    def damage_checkpoint(self) -> None:
        rank = self.any_rank()
        rank.suspend()  # so that the newest stays the newest
        time.sleep(1)
        newest = max(self.run.glob("checkpoints/step-*"))
        largest = max(newest.iterdir(), key=lambda file: file.stat().st_size)
        os.truncate(largest, largest.stat().st_size // 2)
        rank.kill()


FAULTS: dict[str, Callable[[Target], object]] = {
    "rank killed": lambda target: target.any_rank().kill(),
    "rank frozen": lambda target: target.any_rank().suspend(),
    "node crash": Target.crash_node,
    "checkpoint damaged": Target.damage_checkpoint,
    "preemption": lambda _: _call("srun", "--partition=urgente", "--nodelist=metano1", "-c16", "true"),
    "time warning": lambda target: _call("scancel", "--batch", "--signal=USR1", target.job_id()),
    "requeued by an admin": lambda target: _call("scontrol", "requeue", target.job_id()),
}


def _call(*command: str) -> None:
    subprocess.run(command, check=True, capture_output=True)


def _submit(folder: Path, name: str, *words: str) -> subprocess.Popen[bytes]:
    where = "+cluster=carbono env=current device=cpu partition=metano gpus=0 nodes=2 cpus=1 mem=4G"
    how = f"job=finetune refit.mode=never train.samples=0 train.logging_steps=1 train.save_steps={_SAVE_STEPS}"
    how += " eval.examples=0"
    command = [sys.executable, "-m", "launcher", *where.split(), *how.split(), f"runs_dir={folder}", f"name={name}"]
    return subprocess.Popen([*command, "recovery.hang_after=20s", *words, "--wait"], stdout=subprocess.DEVNULL)


def _torment(target: Target, waiting: subprocess.Popen[bytes], count: int) -> list[str]:
    """Each fault comes a random number of steps into a new attempt. Every kind comes as often as any other."""
    kinds = [list(FAULTS)[index % len(FAULTS)] for index in range(count)]
    target.choices.shuffle(kinds)
    last_hit = 0
    for kind in kinds:
        due = target.choices.randint(_SAVE_STEPS + 1, 3 * _SAVE_STEPS)
        while len(fresh := [step for step in target.events("step") if step["attempt"] > last_hit]) < due:
            if waiting.poll() is not None:
                sys.exit(f"The run ended before all its faults: see {target.run}.")
            time.sleep(0.02)
        last_hit = fresh[-1]["attempt"]
        print(f"attempt {last_hit:2}, step {fresh[-1]['step']:4}: {kind}", flush=True)
        FAULTS[kind](target)
    return kinds


def _report(target: Target, kinds: list[str], total_steps: int) -> None:
    by_attempt = collections.defaultdict(list)
    for step in target.events("step"):
        by_attempt[step["attempt"]].append(step)
    started = {event["attempt"]: event["time"] for event in target.events("attempt_started")}
    attempts = list(by_attempt.values())
    rows = collections.defaultdict(list)
    for kind, before, after in zip(kinds, attempts, attempts[1:], strict=False):
        first = after[0]
        times = first["time"] - started[first["attempt"]], first["time"] - before[-1]["time"]
        rows[kind].append((before[-1]["step"] + 1 - first["step"], *times))
    print(
        f"\n{'':22}{'faults':>7}{'steps redone':>14}{'median s to the first step: from restart':>42}{'from fault':>12}"
    )
    every = [row for of_kind in rows.values() for row in of_kind]
    for kind, found in [*sorted(rows.items()), ("all", every)]:
        redone, from_restart, from_fault = zip(*found, strict=True)
        medians = f"{statistics.median(from_restart):42.1f}{statistics.median(from_fault):12.1f}"
        print(f"{kind:22}{len(found):7}{sum(redone):14}{medians}")
    print(f"{len(started)} attempts, for {total_steps} steps with a checkpoint every {_SAVE_STEPS}")


def tiny_model(folder: Path) -> str:
    sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
    return str(__import__("tiny").Shelf(folder)["gpt2"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path, help="a new folder, for the two runs")
    parser.add_argument("--faults", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    folder, total_steps = args.folder.resolve(), args.faults * _STEPS_PER_FAULT
    folder.mkdir(parents=True)
    words = f"job.model={tiny_model(folder) if args.model == 'tiny' else args.model}", f"train.max_steps={total_steps}"
    with running_sandbox("--set", "KillWait=30") as sandbox, contextlib.ExitStack() as stack:
        if _submit(folder, "calm", *words).wait():
            sys.exit(f"The undisturbed run failed: see {folder}/calm.")
        target, waiting = Target(folder / "chaos", sandbox, random.Random(args.seed)), _submit(folder, "chaos", *words)
        stack.callback(waiting.kill)
        kinds = _torment(target, waiting, args.faults)
        if waiting.wait():
            sys.exit(f"The run did not survive: see {target.run}.")
    _report(target, kinds, total_steps)
    calm, chaos = (load_file(folder / name / "model/model.safetensors") for name in ("calm", "chaos"))
    if different := [name for name in calm if calm[name].tobytes() != chaos[name].tobytes()]:
        sys.exit(f"{len(different)} of {len(calm)} tensors differ from the undisturbed run's.")
    print(f"All {len(calm)} tensors equal the undisturbed run's, bit for bit.")


if __name__ == "__main__":
    main()
