"""What a long run and large inputs cost, beside a short run and a small input.

    python -m benchmarks.scale [--events 1000000] [--gigabytes 20] [--work FOLDER]

The large input is a sparse file, which takes no disk and is hashed like any other.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_SCRIPT = ("job=script", "cluster=local", "device=cpu")
_REPEATS = 5


def _measure(folder: Path, *words: str) -> tuple[float, float]:
    """Seconds, and the peak MB of the command or of any process that it waited for."""
    start, environment = time.perf_counter(), os.environ | {"XDG_STATE_HOME": str(folder / ".state")}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen([sys.executable, "-m", "launcher", *words], cwd=folder, env=environment, **quiet)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in (0, 1):
        sys.exit(f"retorta {' '.join(words)} ended with status {process.returncode}")
    return time.perf_counter() - start, usage.ru_maxrss / 1000


def _median(folder: Path, *words: str) -> tuple[float, float]:
    seconds, peaks = zip(*(_measure(folder, *words) for _ in range(_REPEATS)), strict=True)
    return statistics.median(seconds), max(peaks)


def _add_steps(run: Path, count: int) -> None:
    memory = {f"{place}_{kind}_bytes": 12_345_678_901 for place in ("host", "gpu") for kind in ("peak", "limit")}
    with (run / "events.jsonl").open("a") as file:
        for step in range(1, count + 1):
            figures = {"loss": 9 / step**0.1, "lr": 3e-4, "grad_norm": 1.25, "tokens_per_s": 12345.6, **memory}
            print(json.dumps({"event": "step", "time": 1.7e9, "attempt": 1, "step": step, **figures}), file=file)


def _long_run(folder: Path, events: int) -> None:
    for name, count in (("short", 100), ("long", events)):
        _measure(folder, *_SCRIPT, f"name={name}", "--", "false")
        _add_steps(folder / "runs" / name, count)
    print(f"{events:,} events, {(folder / 'runs/long/events.jsonl').stat().st_size / 1e6:.0f} MB\n")
    print("| Command | Seconds, long and short | Ratio | Peak MB, long and short |\n|---|--:|--:|--:|")
    rows = [("status, the first time", _measure, "status")]
    rows += [(verb, _median, verb) for verb in ("status", "show", "compare", "report", "clean", "resume")]
    for label, measure, verb in rows:
        short, long = (measure(folder, verb, name) for name in ("short", "long"))
        print(f"| {label} | {long[0]:.2f}, {short[0]:.2f} | {long[0] / short[0]:.2f} | {long[1]:.0f}, {short[1]:.0f} |")


def _large_input(folder: Path, gigabytes: int) -> None:
    print()
    for name, size in (("small", 1000), ("large", gigabytes * 10**9)):
        with (folder / name).open("wb") as file:
            file.truncate(size)
        words = *_SCRIPT, f"data.train={name}", "--", "true"
        first, again = _measure(folder, *words)[0], _median(folder, *words)[0]
        print(f"{size:,} bytes of data: {first:.2f} s for the first run, and {again:.2f} s to ask again")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--events", type=int, default=1_000_000)
    parser.add_argument("--gigabytes", type=int, default=20)
    parser.add_argument("--work", type=Path, help="where to make the temporary folder")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.work) as folder:
        _long_run(Path(folder), args.events)
        _large_input(Path(folder), args.gigabytes)


if __name__ == "__main__":
    main()
