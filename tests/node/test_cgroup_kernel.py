"""The memory reader on a real kernel, under cgroup v1 and v2. Only the guest's cgroups are written to."""

import json
import lzma
import os
import platform
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.qemu]

HERE = Path(__file__).resolve().parent
REPOSITORY = HERE.parents[1]
GUEST = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "retorta-tests/guest"
QEMU = "qemu-system-x86_64"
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


def find_guest():
    kernel, busybox = next(GUEST.glob("boot/vmlinuz-*"), None), next(GUEST.glob("**/bin/busybox"), None)
    if not (kernel and busybox and shutil.which(QEMU) and platform.machine() == "x86_64"):
        give_up = pytest.fail if os.environ.get("RETORTA_REQUIRE_ALL") == "1" else pytest.skip
        give_up("This needs Debian on amd64, `apt-get install qemu-system-x86` and tests/node/fetch-guest.")
    return kernel, busybox


def collect_modules(names, files):
    """Each module's code, after that of the modules it needs. One that has no file is built in."""
    modules = {}
    for name in names:
        if path := files.get(name):
            code = lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()
            needs = re.search(rb"depends=([\w,-]*)\0", code)[1].decode().split(",")
            modules |= collect_modules(needs, files) | {name: code}
    return modules


def build_initramfs(folder, busybox, shares, version, weights):
    folder.mkdir()
    shutil.copy(busybox, folder / "busybox")
    files = {path.name.partition(".")[0]: path for path in GUEST.rglob("*.ko*")}
    modules = collect_modules(["virtio_pci", "9pnet_virtio", "9p"], files)
    for name, code in modules.items():
        (folder / f"{name}.ko").write_bytes(code)
    options = "ro,trans=virtio,cache=loose,msize=512000"
    python = shlex.join([sys.executable, "-B", str(HERE / "cgroup_guest.py"), version])
    lines = [
        "#!/busybox sh",
        "set -e",
        "/busybox mkdir -p /bin /proc /sys /dev /shm; /busybox --install -s /bin; export PATH=/bin",
        "mount -t proc none /proc; mount -t sysfs none /sys",
        "mount -t devtmpfs none /dev; mount -t tmpfs none /shm",
        *(f"insmod /{name}.ko" for name in modules),
        *(
            f"mkdir -p {path}; mount -t 9p -o {options} share{number} {path}"
            for number, path in enumerate(shlex.quote(str(share)) for share in shares)
        ),
        "ln -s usr/lib /lib; ln -s usr/lib64 /lib64",
        HIERARCHIES[version],
        f"PYTHONPATH={shlex.quote(str(REPOSITORY))} {python} $job {shlex.quote(str(weights))}",
        "poweroff -f",
    ]
    (folder / "init").write_text("\n".join(lines))
    (folder / "init").chmod(0o755)
    names = "\n".join(path.name for path in folder.iterdir()).encode()
    archive = subprocess.check_output([busybox, "cpio", "-o", "-H", "newc"], input=names, cwd=folder)
    folder.with_suffix(".cpio").write_bytes(archive)
    return folder.with_suffix(".cpio")


def boot(version, folder):
    kernel, busybox = find_guest()
    weights, results = folder / "weights", folder / "results.json"
    with weights.open("wb") as file:
        file.truncate(LIMIT * 3 // 4)
    shares = sorted({Path("/usr"), Path(sys.base_prefix), Path(sys.prefix), REPOSITORY, folder})
    initramfs = build_initramfs(folder / "initramfs", busybox, shares, version, weights)
    command = [QEMU, "-accel", "tcg", "-cpu", "max", "-smp", "2", "-m", "512", "-nic", "none", "-no-reboot"]
    command += ["-display", "none", "-serial", "stdio", "-serial", f"file:{results}"]
    command += [
        "-kernel",
        kernel,
        "-initrd",
        initramfs,
        "-append",
        "console=ttyS0 quiet panic=-1 retorta_guest",
    ]
    for number, share in enumerate(shares):
        options = "security_model=none,readonly=on,multidevs=remap"
        command += ["-virtfs", f"local,path={share},mount_tag=share{number},{options}"]
    console = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=600
    )
    assert results.read_text(), console.stdout + console.stderr
    return json.loads(results.read_text())


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_the_budget_is_what_a_real_kernel_allows(version, tmp_path):
    found = boot(version, tmp_path)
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
