"""The requests that Retorta makes of an NFS server, as the client's kernel counts them.

    tools/nfs-guest -- python -m benchmarks.metadata [FOLDER]

FOLDER is on NFS, and nothing else may use that mount meanwhile. The training is a job that calls what the loop calls,
ten times a second, without a model; a checkpoint's files come on top.
"""

import argparse
import collections
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from launcher.shared_disk import mount_of

_MOVE_DATA = ("READ", "WRITE", "COMMIT", "READ_PLUS")
_JOB = """
import time

def run(job):
    for step in range(1, 100_000):
        time.sleep(0.1)
        line = job.progress(step, 100_000, loss=1.0)
        if step % 50 == 1:
            job.event("step", line, step=step, loss=1.0)
        if job.stop_requested:
            return
"""


def _requests(mount: str) -> collections.Counter[str]:
    sections = Path("/proc/self/mountstats").read_text().split("device ")
    counts = next(section for section in sections if f" mounted on {mount} " in section).partition("per-op")[2]
    found = re.findall(r"^\s*([A-Z_]+): (\d+)", counts, re.MULTILINE)
    return collections.Counter({name: int(count) for name, count in found if name not in _MOVE_DATA})


def _show(label: str, mount: str, work: Callable[[], object]) -> None:
    before = _requests(mount)
    work()
    made = _requests(mount) - before
    print(f"| {label} | {made.total()} | {', '.join(f'{name} {count}' for name, count in made.most_common(4))} |")


def _measure(folder: Path) -> None:
    mount, retorta = mount_of(folder)[0], [sys.executable, "-m", "launcher"]
    for name, text in (("jobs/steps.py", _JOB), ("conf/job/steps.yaml", "{}")):
        (folder / name).parent.mkdir(parents=True)
        (folder / name).write_text(text)
    (folder / "runs").mkdir()
    submit = (
        "from launcher.commands import launch; launch.run_here = len; launch.launch(['job=steps', 'cluster=local'])"
    )
    print("| Work | Requests for metadata | Most of them |\n|---|--:|---|")
    quiet = {"cwd": folder, "stdout": subprocess.DEVNULL}
    _show("A submission", mount, lambda: subprocess.run([sys.executable, "-c", submit], check=True, **quiet))
    (run,) = folder.glob("runs/[!.]*")
    _show("`status` of that run", mount, lambda: subprocess.run([*retorta, "status", run.name], **quiet))
    supervisor = [sys.executable, "-m", "launcher.runtime.supervisor", str(run), _birth(run)]
    with subprocess.Popen(supervisor, cwd=run / "code", stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        next(line for line in process.stdout if " step " in line)
        _show("A minute of training", mount, lambda: time.sleep(60))
        process.terminate()
        process.communicate()


def _birth(run: Path) -> str:
    return re.findall(r'"created": (.*),', (run / "run.json").read_text())[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", default=os.environ.get("NFS_A"))
    os.environ["PYTHONPATH"] = str(Path(__file__).resolve().parent.parent)
    with tempfile.TemporaryDirectory(dir=parser.parse_args().folder) as folder:
        _measure(Path(folder))


if __name__ == "__main__":
    main()
