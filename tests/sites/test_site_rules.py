"""A real Slurm with the rules that real sites have."""

import getpass
import json
import shutil
import sys

import pytest

from support import Retorta, slurm_sandbox, wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.slow]

ME = getpass.getuser()
SET_UP = f"""
    sacctmgr -i add qos tight MaxTRES=mem=1000M
    sacctmgr -i add qos spent GrpTRESMins=cpu=0
    sacctmgr -i add account faculty GrpTRESMins=gres/gpu=90
    sacctmgr -i add account lab,split
    sacctmgr -i add account poor parent=faculty
    sacctmgr -i add user {ME} account=lab,poor
    sacctmgr -i add user {ME} account=split partition=metano,etileno
    sacctmgr -i modify user {ME} account=lab set QOS=normal,tight,spent DefaultQOS=normal
    scontrol create PartitionName=capped Nodes=metano1 MaxTime=1-0 MaxMemPerNode=1000
"""
HOLDS_650_MIB = """
    import os, time
    if int(os.environ["SLURM_MEM_PER_NODE"]) < 900:
        held = b"x" * 650 * 2**20
        time.sleep(600)
"""


@pytest.fixture(scope="module")
def variables(tmp_path_factory):
    nodes = "--node", "grafeno1", "MemSpecLimit=31000", "--node", "metano2", "Features=second"
    nodes += "--node", "metano1", "Features=first"
    with slurm_sandbox("--set", "AccountingStorageEnforce=limits,qos,safe", "--shards", *nodes) as variables:
        admin = Retorta(tmp_path_factory.mktemp("admin"), variables)
        assert (result := admin.call("bash", "-ec", SET_UP)).returncode == 0, result.stdout + result.stderr
        yield variables


@pytest.fixture
def site(tmp_path, variables):
    site = Retorta(tmp_path, variables | {"HF_HUB_OFFLINE": "1"})
    partitions = "{metano: {gpu_memory: 24G}, etileno: {gpu: A40, gpu_memory: 44G}, grafeno: {}}"
    site.write(
        "conf/cluster/x.yaml", f"{{partitions: {partitions}, default_cpus: 1, default_mem: 500M, default_time: 1h}}"
    )
    return site


def dry(site, *words):
    return json.loads(site("cluster=x", "job=gpucheck", *words, "--dry-run", "--json").stdout)


def held(site, *words):
    """What Slurm makes of a request, whose job is kept from starting."""
    job = json.loads(site("cluster=x", "job=gpucheck", "cluster.directives=[--hold]", *words, "--json").stdout)
    shown = site.call("env", "-u", "SLURM_CLUSTERS", "scontrol", "show", "job", job["slurm_job_id"]).stdout
    site("cancel", job["name"])
    return shown


def test_more_memory_stops_at_the_limit_of_the_partition_the_qos_or_the_node(site):
    site.write("hold.py", HOLDS_650_MIB)
    limits = {"partition": ["partition=capped"], "qos": ["partition=metano", "cluster.qos=tight"], "node": []}
    words = "cluster=x", "cluster.account=lab", "job=script", "job.resumable=true", "device=cpu", "mem=600M"
    for name, own in limits.items():
        site(*words, *own, f"name={name}", "--", "python", "hold.py")
    for name in limits:
        assert wait_until(lambda name=name: site.events(name, "attempt_ended"))[0]["change"] == "raised mem to 1000M"
    assert [site.wait(name)["state"] for name in limits] == ["completed"] * 3
    assert "mem=1000M or less" in site.refuses("cluster=x", "job=gpucheck", "device=cpu", "mem=1200M")


def test_the_account_and_qos_of_the_login_are_charged_and_other_variables_are_named(site):
    site.environment |= {"SBATCH_ACCOUNT": "lab", "SBATCH_QOS": "tight", "SBATCH_TIMELIMIT": "5"}
    assert "Account=lab QOS=tight" in held(site)
    assert "Account=lab QOS=normal" in held(site, "cluster.qos=normal")
    assert [note for note in dry(site)["notes"] if "SBATCH_TIMELIMIT is not used" in note]


def test_slurm_clusters_is_dropped_for_every_tool(site):
    site.environment["SLURM_CLUSTERS"] = "elsewhere"
    assert "SLURM_CLUSTERS is not used" in dry(site)["notes"][0]
    assert "JobState=PENDING" in held(site, "name=a")
    assert not site.call("env", "-u", "SLURM_CLUSTERS", "squeue", "--noheader", "--name=a").stdout
    assert "no verb could follow" in site.refuses("cluster=x", "job=gpucheck", "cluster.directives=[--clusters=b]")


def test_auto_takes_the_partitions_of_one_association(site):
    assert dry(site, "cluster.account=lab")["config"]["partition"] == "metano,etileno"
    assert "Partition=metano " in held(site, "cluster.account=split")
    assert "name one" in site.refuses("cluster=x", "job=gpucheck", "cluster.account=split", "partition=metano,etileno")


def test_a_total_of_gpus_is_spread_evenly(site):
    shown = held(site, "cluster.gpu_flag=gpus", "nodes=2", "gpus=1").replace("gres/", "gres:")
    assert "TresPerJob=gres:gpu:2" in shown
    assert "TresPerNode=gres:gpu:1" in shown


def test_rank_0_is_found_when_the_batch_script_runs_on_another_node(site, tmp_path):
    # The sandbox's nodes share an address, so sinfo is made to tell one for each.
    site.write("bin/sinfo", f"""\
        #!/bin/bash
        [[ $* =~ --nodes=metano(.).*%o ]] && echo 127.0.0.1${{BASH_REMATCH[1]}} && exit
        exec {shutil.which("sinfo")} "$@"
    """).chmod(0o755)  # fmt: skip
    site.environment["PATH"] = f"{tmp_path}/bin:{site.environment['PATH']}"
    words = "partition=metano", "nodes=2", "device=cpu", "cluster.constraint=first|second", "name=a"
    line = 'echo "$SLURMD_NODENAME $MASTER_ADDR $MASTER_PORT" >"rank$RANK"'
    site("cluster=x", "job=script", *words, "cluster.directives=[--batch=second]", "--wait", "--", "sh", "-c", line)
    first, second = ((tmp_path / f"runs/a/work/rank{rank}").read_text().split() for rank in (0, 1))
    assert site.status("a")["attempts"][0]["node"] == "metano2"
    assert first[:2] == ["metano1", "127.0.0.11"]
    assert second == ["metano2", *first[1:]]


def test_a_login_node_without_a_slurm_conf_is_known_for_one(site, tmp_path):
    conf = site.environment.pop("SLURM_CONF")
    for tool in ("sbatch", "scontrol", "sinfo", "squeue", "sacct", "sacctmgr", "scancel"):
        site.write(f"bin/{tool}", f'#!/bin/sh\nSLURM_CONF={conf} exec {shutil.which(tool)} "$@"\n').chmod(0o755)
    site.environment["PATH"] = f"{tmp_path}/bin:{site.environment['PATH']}"
    assert "login node" in site.refuses("job=gpucheck")
    assert "JobState=PENDING" in held(site)


def test_shards_are_asked_for_and_planned_for(site, models):
    assert "shard:2" in held(site, "cluster.gpu_flag=shard", "cluster.shards=2")
    by_hand = dry(site, "gpus=0", "cluster.directives=[--gres=shard:1]")["config"]
    assert (by_hand["partition"], by_hand["gpus"], by_hand["cluster"]["shards_per_gpu"]) == ("etileno", 1, 4)
    words = "cluster=x", "cluster.gpu_flag=shard", "job=finetune", f"job.model={models['llama']}"
    assert "of 11.0 GiB on etileno (25% of A40)" in site(*words, "--dry-run").stdout
    assert "cluster.shards=4 or less" in site.refuses(*words, "partition=etileno", "cluster.shards=5")
    assert "Shards are of one GPU" in site.refuses(*words, "gpus=2")


def test_a_spent_allocation_is_told_before_the_queue(site):
    words = "cluster=x", "job=gpucheck", "cluster.account=lab", "cluster.qos=spent"
    assert "allocation of the QOS spent is spent (0 of 0 minutes of cpu)" in site.refuses(*words)
    said = site.refuses("cluster=x", "job=gpucheck", "cluster.account=poor", "gpus=2", "time=1h")
    assert "left to the account faculty (90 minutes of gres/gpu): ask for time=45m or less" in said
    assert dry(site, "cluster.account=poor", "gpus=2")["config"]["time"] == "45m"
    assert dry(site, "cluster.account=poor", "device=cpu")["config"]["time"] == "1h"


def test_status_says_when_waiting_cannot_help(site):
    assert site.call("scontrol", "create", "PartitionName=later", "Nodes=grafeno1", "State=DOWN").returncode == 0
    site("cluster=x", "job=script", "partition=later", "name=a", "--", sys.executable, "-V")
    assert "It waits for" in wait_until(lambda: site.status("a")["cause"])
    site.call("scontrol", "update", "PartitionName=later", "MaxTime=10", "State=UP")
    wait_until(lambda: "Waiting will not start it (PartitionTimeLimit)" in (site.status("a")["cause"] or ""))
    assert "resume it with a shorter time=" in site("status").stdout.replace("\n", " ") + site("status", "a").stdout
    site("cancel", "a")
    site("resume", "a", "time=5m", "--wait")
