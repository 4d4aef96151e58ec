"""What test_cgroup_kernel.py runs inside QEMU, in a cgroup that the guest's init has made."""

import ctypes
import dataclasses
import json
import mmap
import os
import subprocess
import sys
from pathlib import Path

from launcher.node import budget, cgroup
from launcher.node.budget import read_footprint

MIB = 2**20
CLONE_NEWCGROUP = 0x02000000


def memory():
    return dataclasses.asdict(budget.read_memory())


def record_tree():
    """The files that the reader looks at, in the form that `recorded/` keeps."""
    names = ["max", "high", "current", "limit_in_bytes", "usage_in_bytes", "stat"]
    patterns = [*(f"memory.{name}" for name in names), "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"]
    paths = [path for pattern in patterns for path in sorted(Path("/sys/fs/cgroup").rglob(pattern))]
    tree = {str(path): path.read_text() for path in [Path("/proc/self/cgroup"), *paths]}
    mounts = Path("/proc/self/mountinfo").read_text().splitlines(keepends=True)
    return tree | {"/proc/self/mountinfo": "".join(line for line in mounts if " - 9p " not in line)}


def fill(size):
    """The exit code of a child that writes to `size` bytes."""
    if (child := os.fork()) == 0:
        b"x" * size
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def measure(version, job, weights):
    found = {"start": memory(), "cpus": budget.read_cpus(), "quota": cgroup.cpu_quota()}
    with weights.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        for _ in range(2):  # the second pass moves pages to the active list
            mapped[:: mmap.PAGESIZE]
        usage = job / ("memory.current" if version == "v2" else "memory.usage_in_bytes")
        found |= {"mapped": memory(), "usage": int(usage.read_text()), "tree": record_tree()}
        found["footprint"] = read_footprint()._asdict()
        found["exit_within_free"] = fill(budget.read_memory().free - 8 * MIB)
    found["exit_over_free"] = fill(budget.read_memory().free + 8 * MIB)

    held = b"x" * (32 * MIB)
    found["allocated"] = memory()
    del held
    Path("/shm/file").write_bytes(b"x" * (32 * MIB))
    found["tmpfs"] = memory()
    Path("/shm/file").unlink()

    if version == "v2":
        (job / "memory.high").write_text(str(96 * MIB))
        found["high"] = memory()
    else:
        # As in a container: the mount shows only the leaf, and the limit is on a cgroup above it.
        assert ctypes.CDLL(None).unshare(CLONE_NEWCGROUP) == 0
        mount = "/busybox mount -t cgroup -o memory none /sys/fs/cgroup/memory"
        subprocess.run(["/busybox", "sh", "-c", f"/busybox umount /sys/fs/cgroup/memory && {mount}"], check=True)
        found |= {"container": memory(), "container_tree": record_tree()}
    return found


if __name__ == "__main__":
    if "retorta_guest" not in Path("/proc/cmdline").read_text():
        sys.exit("This program changes cgroups, so it runs only in the guest of test_cgroup_kernel.py.")
    results = measure(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
    Path("/dev/ttyS1").write_text(json.dumps(results) + "\n")
