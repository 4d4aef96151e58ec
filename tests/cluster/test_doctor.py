"""`doctor` on a real Slurm. Its GPUs are played by the stand-ins for the driver's library and for torch."""

import getpass
import json
import re
import shutil
import subprocess

import pytest

from hub_server import serve_hub
from support import ROOT, missing

pytestmark = [pytest.mark.slurm, pytest.mark.slow]

STAND_INS = ROOT / "tests/node/stand_ins"
UUID = "GPU-00000000-d72c-4106-c12f-20bd9faed9f6"
GIB = 2**30


@pytest.fixture
def site(cluster):
    """With a driver for CUDA 12.2 and a card of 12 GiB, which only the nodes see."""
    if not shutil.which("cc"):
        missing("The stand-in for NVML needs a C compiler: apt-get install gcc libc6-dev.")
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", cluster.folder / "libnvidia-ml.so.1", STAND_INS / "nvml.c"], check=True
    )
    on_node = f"export PYTHONPATH={STAND_INS} LD_LIBRARY_PATH={cluster.folder}"
    cluster.write("node.j2", f"#!/bin/bash\n{{{{ directives }}}}\n{on_node}\n{{{{ commands }}}}")
    cluster.write("conf/cluster/x.yaml", "{defaults: [carbono, _self_], template: node.j2, default_env: current}")
    cluster.environment |= {
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(cluster.folder / "hf"),
        "XDG_STATE_HOME": str(cluster.folder / "state"),
        "STAND_IN_NVML": f"0 535.104.05 12020\n-1 0 0 0 0 0 0 0 0 {12 * GIB} {12 * GIB} {UUID} NVIDIA A30",
    }
    with_torch_for(cluster, "12.8")
    return cluster


def with_torch_for(site, cuda):
    gpu = {"uuid": UUID, "name": "NVIDIA A30", "total": 12 * GIB, "free": 12 * GIB, "kernel": None}
    scene = dict.fromkeys(["warning", "init", "on_import", "bitsandbytes"])
    scene |= {"cuda": cuda, "gpus": [gpu] if cuda < "13" else [], "log": str(site.folder / "torch.log")}
    site.environment["STAND_IN_TORCH"] = json.dumps(scene)


def doctor(site, *words, expect=0):
    findings = list(map(json.loads, site("doctor", "+cluster=x", "--json", *words, expect=expect).stdout.splitlines()))
    assert all(finding["fix"] for finding in findings if finding["level"] != "ok")
    return {(finding["partition"], finding["check"]): finding for finding in findings}


def test_each_gpu_partition_is_visited_and_the_plan_uses_what_was_measured(site, models):
    def planned_memory(*words):
        plan = site("plan", "+cluster=x", f"job.model={models['gpt2']}", "partition=metano", "--json", *words)
        return json.loads(plan.stdout)["places"][0]["memory_bytes"]

    assert planned_memory() == 23.5 * GIB
    with serve_hub({}) as hub:
        site.environment |= hub.variables | {"HF_HUB_OFFLINE": "0"}
        found = doctor(site)
    assert {partition for partition, _ in found} == {None, "metano", "etileno"}
    assert "535.104.05" in found["etileno", "driver"]["found"]
    assert "cgroup" in found["metano", "memory"]["found"]
    assert (found[None, "hub"]["found"], found["metano", "hub"]["found"], len(hub.requests)) == (
        "reached",
        "reached",
        3,
    )
    assert planned_memory() == 12 * GIB
    assert planned_memory("cluster.partitions.metano.gpu_memory=20G") == 20 * GIB
    assert not site("status", "--json").stdout


def test_a_torch_that_is_too_new_for_the_driver_is_named_with_the_environment_that_suits(site):
    with_torch_for(site, "13.0")
    found = doctor(site, "partition=metano", expect=1)
    assert "retorta env basetorch" in found["metano", "gpu"]["fix"]
    assert "not reached" in found["metano", "hub"]["found"]


def test_a_job_that_waits_is_taken_up_and_not_sent_twice(site):
    def jobs():
        return site.call("squeue", "-h", "-t", "all", "-n", "retorta-doctor", "-o", "%i").stdout.split()

    words, before = ("device=cpu", "cluster.directives=[--hold]"), set(jobs())
    assert "still pending" in doctor(site, *words, "--wait-for", "1s")["grafeno", "job"]["found"]
    (job,) = set(jobs()) - before
    site.call("scontrol", "release", job)
    assert doctor(site, *words)["grafeno", "shared folder"]["level"] == "ok"
    assert set(jobs()) - before == {job}


def test_a_node_that_does_not_see_the_run_folder_is_explained(site):
    site.write("node.j2", "#!/bin/bash\n{{ directives }}\nrm -r runs/.doctor/grafeno/code\n{{ commands }}")
    assert "shared file system" in doctor(site, "device=cpu", expect=1)["grafeno", "job"]["fix"]


def test_problems_of_the_login_node_send_no_job(site):
    site.write("file", "")
    found = doctor(site, "env.modules=[cuda/11.8]", "runs_dir=file/runs", expect=1)
    assert "cuda/12.2-gcc-12.2.0-cexgeyz" in found[None, "modules"]["fix"]
    assert found[None, "run folder"]["level"] == "problem"
    assert "none was sent" in found[None, "job"]["found"]


def test_the_report_has_a_real_run_beside_its_plan_and_nothing_of_the_user(cluster, models):
    cluster.environment |= {"HF_HUB_OFFLINE": "1", "HF_TOKEN": "hf_" + "x" * 34}
    words = "doctor", "+cluster=carbono", "env=current", "device=cpu", "cpus=1", "train.max_steps=6"
    cluster(*words, f"job.teacher={models['gpt2']}", f"job.student={models['gpt2']}", "--report", "site.txt")
    page = (cluster.folder / "site.txt").read_text()
    for said in (
        "slurm",
        "KillWait = 30",
        "RUNS, on ",
        "torch 2.",
        "loss at step 2: ",
        "tokens/s",
        "of the host. Plan: ",
    ):
        assert said in page
    assert page.count("\n") < 60
    assert not re.search(f"{cluster.folder}|hf_x|\\b{getpass.getuser()}\\b", page)
    assert not list(cluster.folder.glob("runs/.doctor-runs/grafeno"))

    cluster.write("notes.txt", "mine")
    assert "not a report" in cluster.refuses(*words, "--report", "notes.txt")
