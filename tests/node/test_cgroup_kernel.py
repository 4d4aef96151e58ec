"""The memory reader on a real kernel, under cgroup v1 and v2. Only the guest's cgroups are written to."""

import shlex
import signal
import sys
from pathlib import Path

import pytest

from guest import boot

pytestmark = [pytest.mark.slow, pytest.mark.qemu]

MIB = 2**20
LIMIT = 128 * MIB

# The shapes that Slurm builds: the limit is on the job, and the process in a leaf below it.
HIERARCHIES = {
    "v1": f"""
mount -t tmpfs none /sys/fs/cgroup
cd /sys/fs/cgroup
mkdir memory cpu,cpuacct unified
mount -t cgroup2 none unified
for controller in memory cpu,cpuacct; do
  mount -t cgroup -o $controller none $controller
  mkdir -p $controller/slurm/uid_1000/job_42/step_0/task_0
  echo $$ >$controller/slurm/uid_1000/job_42/step_0/task_0/cgroup.procs
done
job=$PWD/memory/slurm/uid_1000/job_42
echo {LIMIT} >$job/memory.limit_in_bytes
echo 100000 >cpu,cpuacct/slurm/uid_1000/job_42/cpu.cfs_quota_us
""",
    "v2": f"""
mount -t cgroup2 none /sys/fs/cgroup
cd /sys/fs/cgroup
for folder in system.slice slurmstepd.scope job_42 step_0 user task_0; do
  echo +memory +cpu >cgroup.subtree_control
  mkdir $folder
  cd $folder
done
echo $$ >cgroup.procs
job=/sys/fs/cgroup/system.slice/slurmstepd.scope/job_42
echo {LIMIT} >$job/memory.max
echo 100000 100000 >$job/cpu.max
""",
}


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_the_budget_is_what_a_real_kernel_allows(version, tmp_path):
    weights = tmp_path / "weights"
    with weights.open("wb") as file:
        file.truncate(LIMIT * 3 // 4)
    python = shlex.join([sys.executable, "-B", str(Path(__file__).resolve().with_name("cgroup_guest.py")), version])
    found = boot(f"{HIERARCHIES[version]}\n{python} $job {shlex.quote(str(weights))}", tmp_path)
    start = found["start"]
    assert (start["limit"], start["source"]) == (LIMIT, "cgroup")
    assert (found["quota"], found["cpus"]) == (1, 1)  # of the guest's two

    # A mapped model fills the cgroup and the resident size, yet it is not use.
    assert found["usage"] > 0.8 * LIMIT
    assert found["mapped"]["used"] == pytest.approx(start["used"], abs=4 * MIB)
    assert found["footprint"]["held"] < LIMIT / 4 < LIMIT / 2 < found["footprint"]["resident"]

    assert (found["exit_within_free"], found["exit_over_free"]) == (0, -signal.SIGKILL)
    for what in ("allocated", "tmpfs"):
        assert found[what]["used"] - start["used"] == pytest.approx(32 * MIB, abs=4 * MIB), what

    if version == "v2":
        assert found["high"]["limit"] == 96 * MIB
    else:
        assert (found["container"]["limit"], found["container"]["source"]) == (LIMIT, "cgroup")
