"""A kernel of the tests' own, in QEMU, whose cgroups may be written to. It sees this machine's programs."""

import json
import lzma
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from support import ROOT, missing

GUEST = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "retorta-tests/guest"
QEMU = "qemu-system-x86_64"


def find_guest():
    kernel, busybox = next(GUEST.glob("boot/vmlinuz-*"), None), next(GUEST.glob("**/bin/busybox"), None)
    if not (kernel and busybox and shutil.which(QEMU) and platform.machine() == "x86_64"):
        missing("This needs Debian on amd64, `apt-get install qemu-system-x86` and tests/node/fetch-guest.")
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


def build_initramfs(folder, busybox, shares, script):
    folder.mkdir()
    shutil.copy(busybox, folder / "busybox")
    files = {path.name.partition(".")[0]: path for path in GUEST.rglob("*.ko*")}
    modules = collect_modules(["virtio_pci", "9pnet_virtio", "9p"], files)
    for name, code in modules.items():
        (folder / f"{name}.ko").write_bytes(code)
    options = "ro,trans=virtio,cache=loose,msize=512000"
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
        f"export PYTHONPATH={shlex.quote(str(ROOT))}",
        script,
        "poweroff -f",
    ]
    (folder / "init").write_text("\n".join(lines))
    (folder / "init").chmod(0o755)
    names = "\n".join(path.name for path in folder.iterdir()).encode()
    archive = subprocess.check_output([busybox, "cpio", "-o", "-H", "newc"], input=names, cwd=folder)
    folder.with_suffix(".cpio").write_bytes(archive)
    return folder.with_suffix(".cpio")


def boot(script, folder, mib=512, cpus=2):
    """Run a shell script, which can read `folder`, and return the JSON that it writes to /dev/ttyS1."""
    kernel, busybox = find_guest()
    results = folder / "results.json"
    shares = sorted({Path("/usr"), Path(sys.base_prefix), Path(sys.prefix).resolve(), ROOT, folder})
    initramfs = build_initramfs(folder / "initramfs", busybox, shares, script)
    # Wide vectors, and the kernel's guards against speculation, are slow to emulate.
    command = [QEMU, "-accel", "tcg", "-cpu", "Nehalem", "-smp", str(cpus), "-m", str(mib)]
    command += ["-nic", "none", "-no-reboot", "-display", "none", "-serial", "stdio", "-serial", f"file:{results}"]
    command += [
        "-kernel",
        kernel,
        "-initrd",
        initramfs,
        "-append",
        "console=ttyS0 quiet mitigations=off panic=-1 retorta_guest",
    ]
    for number, share in enumerate(shares):
        options = "security_model=none,readonly=on,multidevs=remap"
        command += ["-virtfs", f"local,path={share},mount_tag=share{number},{options}"]
    console = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=1200
    )
    assert results.read_text(), console.stdout + console.stderr
    return json.loads(results.read_text())
