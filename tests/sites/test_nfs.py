"""A real NFS server and two clients, in QEMU."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from support import ROOT, missing

pytestmark = [pytest.mark.qemu, pytest.mark.slow]


def in_guest(version, *command):
    if not shutil.which("qemu-system-x86_64") or not shutil.which("apt-get"):
        missing("This needs Debian on amd64, and `sudo tools/nfs-guest install`")
    variables = f"PYTHONPATH={ROOT}", "XDG_STATE_HOME=/run/state"
    guest = ROOT / "tools/nfs-guest", "--vers", version, "--timeout", "1800", "--", "env", *variables
    result = subprocess.run([*guest, *command], cwd=ROOT, capture_output=True, text=True, env=os.environ)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("version", ["4.2", pytest.param("3", marks=pytest.mark.sites)])
def test_each_node_sees_in_time_what_the_other_did(version):
    lines = in_guest(version, sys.executable, "tests/sites/two_clients.py").splitlines()
    results = [json.loads(line) for line in lines if line.startswith("{")]
    assert len(results) == 15
    assert [result for result in results if result["failure"]] == []


@pytest.mark.sites
@pytest.mark.parametrize("version", ["4.2", "3"])
def test_a_run_is_followed_and_stopped_from_the_other_client(version):
    script = f"""
        cd "$NFS_A"; retorta() {{ {sys.executable} -m launcher "$@"; }}
        retorta job=script name=a -- bash -c 'trap "echo saved; exit" TERM; echo begun; sleep 900 & wait' >/dev/null &
        cd "$NFS_B"
        until grep -qs ^begun runs/a/logs/run.log; do sleep 2; done
        touch runs/a/state/stop
        retorta logs -f a
        retorta status a --json
    """
    lines = in_guest(version, "bash", "-c", script).splitlines()
    assert "saved" in lines
    assert json.loads(lines[-1])["state"] == "cancelled"
