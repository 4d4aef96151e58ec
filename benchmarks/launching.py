"""The launcher beside hydra-submitit-launcher, on a Slurm of its own (tools/slurm-sandbox).

    python -m benchmarks.launching [--repeats 20]

Each side runs `true` on one CPU, in turn. The peer's prompt returns only with the result.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.sandbox import running_sandbox

_PEER_APP = """
import subprocess
import hydra

@hydra.main(version_base=None)
def main(config):
    subprocess.run(["true"], check=True)

if __name__ == "__main__":
    main()
"""
_PEER = "app.py -m hydra/launcher=submitit_slurm hydra.launcher.partition=grafeno hydra.launcher.mem_gb=1"
_OURS = "-m launcher +cluster=carbono env=current job=script gpus=0 cpus=1 mem=1G"
_RUNS = 200


def _seconds(folder: Path, words: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *words.split()], cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - start


def _drain() -> None:
    while subprocess.check_output(["squeue", "--noheader"]):
        time.sleep(0.2)


def _compare(ours: Path, peer: Path, repeats: int) -> None:
    (peer / "app.py").write_text(_PEER_APP)
    rounds = []
    for index in range(repeats + 1):
        commands = (
            (ours, f"{_OURS} name=a{index} -- true"),
            (ours, f"{_OURS} name=b{index} --wait -- true"),
            (peer, _PEER),
        )
        times = []
        for folder, words in commands:
            # The sandbox starts jobs once a second, so each round begins at another point of that second.
            time.sleep((index / repeats - time.time()) % 1)
            times.append(_seconds(folder, words))
            _drain()
        rounds.append(times)
    prompt, result, peers = map(statistics.median, zip(*rounds[1:], strict=True))  # the first round warms up
    print(f"{'median seconds':36}{'ours':>6}{'peer':>7}{'ratio':>7}")
    for label, seconds in (("until the prompt returns", prompt), ("from command to result", result)):
        print(f"{label:36}{seconds:6.2f}{peers:7.2f}{seconds / peers:7.2f}")


def _many_runs(folder: Path) -> None:
    subprocess.run(["scontrol", "update", "PartitionName=grafeno", "State=DOWN"], check=True)  # so they all wait
    _seconds(folder, f"{_OURS} runs_dir=many -m seed=range({_RUNS}) -- true")
    status = statistics.median(_seconds(folder, "-m launcher status runs_dir=many") for _ in range(3))
    print(f"{f'status of {_RUNS} pending runs':36}{status:6.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=20)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as peer, running_sandbox():
        _compare(Path(ours), Path(peer), args.repeats)
        _many_runs(Path(ours))


if __name__ == "__main__":
    main()
