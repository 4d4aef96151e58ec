"""A memory kill by a real cgroup, under a real Slurm, on a kernel of the test's own."""

import shlex
import shutil
import sys

import pytest

from guest import boot
from support import missing

pytestmark = [pytest.mark.slow, pytest.mark.qemu]

SLURM_CONF = """
    ClusterName=guest
    SlurmctldHost=localhost
    SlurmUser=root
    AuthInfo=cred_expire=30
    StateSaveLocation=/var/state
    SlurmdSpoolDir=/var/spool
    MailProg=/usr/bin/true
    ProctrackType=proctrack/cgroup
    TaskPlugin=task/cgroup
    SelectType=select/cons_tres
    SelectTypeParameters=CR_Core_Memory
    SchedulerParameters=batch_sched_delay=0,sched_interval=1
    MessageTimeout=60
    SlurmdParameters=config_overrides
    NodeName=localhost CPUs=2 RealMemory=1000
    PartitionName=all Nodes=ALL Default=YES
"""
CGROUP_CONF = "CgroupPlugin=cgroup/v2\nIgnoreSystemd=yes\nConstrainRAMSpace=yes\n"
SCRIPT = """
    mount -t cgroup2 none /sys/fs/cgroup
    mkdir -p /sys/fs/cgroup/system.slice /etc/munge /run/munge /var/state /var/spool /var/run /tmp /home
    for level in . system.slice; do echo +cpuset +cpu +memory +pids >/sys/fs/cgroup/$level/cgroup.subtree_control; done
    ip link set lo up; hostname localhost
    echo root:x:0:0::/home:/bin/sh >/etc/passwd; echo root:x:0: >/etc/group; echo 127.0.0.1 localhost >/etc/hosts
    ip addr add 127.0.0.2/8 dev lo
    ln -s /usr/bin/bash /bin/bash
    cp -a {folder}/slurm {folder}/alternatives /etc; cp -r {folder}/conf {folder}/jobs /home
    export PATH=/usr/bin:/usr/sbin HOME=/home
    /usr/sbin/mungekey --create
    /usr/sbin/munged --force --log-file=/var/munge.log --seed-file=/var/munge.seed
    /usr/sbin/slurmctld -D & controller=$!
    /usr/sbin/slurmd -D & node=$!
    until sinfo -h -o %t | grep -qx idle; do kill -0 $controller $node; sleep 1; done
    cd /home
    {python} -m launcher cluster=guest job=count name=a device=cpu cpus=1 mem=150M
    # Under emulation, the polling of --wait would take more time than the job.
    while [ -n "$(squeue -h)" ]; do sleep 5; done
    {python} -m launcher status a --json >/dev/ttyS1
"""


def test_a_job_that_its_cgroup_kills_comes_back_with_more_memory(retorta):
    if not shutil.which("slurmctld", path="/usr/sbin"):
        missing("Slurm is not installed: on Debian, `sudo tools/slurm-sandbox install` gets it")
    shutil.copytree("/etc/alternatives", retorta.folder / "alternatives", symlinks=True)
    retorta.write("slurm/slurm.conf", SLURM_CONF)
    retorta.write("slurm/cgroup.conf", CGROUP_CONF)
    retorta.write("conf/cluster/guest.yaml", "partitions: {all: {}}")
    retorta.add_job(code="def run(job):\n    job.report(**vars(job.memory()))\n    held = b'x' * 160 * 2**20\n")
    script = SCRIPT.format(folder=shlex.quote(str(retorta.folder)), python=shlex.quote(sys.executable))
    status = boot(script, retorta.folder, mib=1200, cpus=1)
    ends = [(attempt["fault"], attempt["change"]) for attempt in status["attempts"]]
    assert (status["state"], ends) == ("completed", [("host_memory", "raised mem to 300M"), (None, None)])
    assert (status["metrics"]["source"], status["metrics"]["limit"]) == ("cgroup", 300 * 2**20)
