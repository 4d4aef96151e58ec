"""A real Slurm with other partitions than Carbono's, and with accounting that enforces limits."""

import getpass
import json

import pytest

from support import Retorta, slurm_sandbox, wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.slow]

ME = getpass.getuser()
SET_UP = f"""
    for name in metano etileno grafeno urgente; do scontrol delete PartitionName=$name; done
    sacctmgr -i add qos small MaxWall=2:00:00 MaxTRESPerUser=cpu=6,mem=8G MaxTRESPerJob=gres/gpu=1
    sacctmgr -i add qos long MaxWall=3-0 Flags=PartitionTimeLimit
    sacctmgr -i add qos wide MinTRESPerJob=cpu=8 MaxWall=1-0
    sacctmgr -i add qos secret
    sacctmgr -i add account lab
    sacctmgr -i add user {ME} account=lab
    sacctmgr -i modify user {ME} account=lab set QOS=small,long,normal DefaultQOS=small MaxTRESPerJob=node=2
    scontrol create PartitionName=accel Nodes=metano[1-2],etileno1 MaxTime=1-0
    scontrol create PartitionName=batch Nodes=grafeno1 MaxTime=2-0 Default=YES MaxCPUsPerNode=12
    scontrol create PartitionName=big Nodes=grafeno1 MaxTime=2-0 QOS=wide AllowQOS=small,normal
    scontrol create PartitionName=quick Nodes=metano1 MaxTime=15
    scontrol create PartitionName=scavenge Nodes=ALL MaxTime=2-0 PriorityTier=10
    scontrol create PartitionName=closed Nodes=metano2 State=DRAIN
    scontrol update NodeName=etileno1 AvailableFeatures=ib,large ActiveFeatures=ib,large
"""


@pytest.fixture(scope="module")
def variables(tmp_path_factory):
    with slurm_sandbox("--set", "AccountingStorageEnforce=limits,qos") as variables:
        admin = Retorta(tmp_path_factory.mktemp("admin"), variables)
        assert (result := admin.call("bash", "-ec", SET_UP)).returncode == 0, result.stdout + result.stderr
        yield variables


@pytest.fixture
def site(tmp_path, variables):
    site = Retorta(tmp_path, variables | {"HF_HUB_OFFLINE": "1", "XDG_STATE_HOME": str(tmp_path / "state")})
    site.write("conf/cluster/x.yaml", "{partitions: {accel: {}, batch: {}}, account: lab}")
    return site


def asked(site, *words):
    return json.loads(site("cluster=x", "job=gpucheck", *words, "--dry-run", "--json").stdout)["config"]


def test_init_writes_a_file_that_works(site):
    site("init", "mine")
    assert "--force" in site.refuses("init", "mine")
    words = "+cluster=mine", "job=gpucheck", "--json"
    config = json.loads(site(*words, "--dry-run").stdout)["config"]
    assert (config["partition"], list(config["cluster"]["partitions"])) == ("accel", ["accel", "batch", "big"])
    assert config["cluster"]["modules"] in ([], ["miniconda3/22.11.1-gcc-12.2.0-qnqpe5k"])
    assert json.loads(site(*words, "device=cpu", "--wait").stdout)["state"] == "completed"
    site("doctor", "+cluster=mine", "--login-only")


def test_every_key_that_init_offers_in_a_comment_is_a_key(site):
    site("init", "mine")
    file = site.folder / "conf/cluster/mine.yaml"
    lines = file.read_text().splitlines()
    offered = [line[2:] for line in lines if line[2:3].islower() and line.startswith("# ") and ": " in line]
    assert len(offered) > 8
    file.write_text("\n".join(lines + offered))
    assert "constraint: ib" in site("+cluster=mine", "job=gpucheck", "--cfg", "job").stdout


def test_doctor_names_the_partitions_that_the_file_has_wrong(site):
    shown = site("doctor", "+cluster=carbono", "env=current", "--login-only", expect=1).stdout
    assert "Slurm has no partition metano" in shown
    assert "retorta init" in shown


@pytest.mark.parametrize(
    ("word", "flags", "said", "reason"),
    [
        ("time=3h", "-p accel -t 180", "QOS small allows (MaxWall: time=2h): ask for time=2h", "QOSMaxWall"),
        ("cpus=7", "-p accel -c 7", "ask for cpus=6 or less", "QOSMaxCpuPerUser"),
        ("ranks=2 cpus=4", "-p accel -n 2 -c 4", "ask for cpus=3 or less", "QOSMaxCpuPerUser"),
        ("mem=9G", "-p accel --mem 9G", "ask for mem=8G or less", "QOSMaxMemoryPerUser"),
        ("gpus=2", "-p accel --gres gpu:2", "ask for gpus=1 or less", "QOSMaxGRESPerJob"),
        ("nodes=3 cluster.qos=long", "-p accel -N 3 -q long", "the account lab allows", "AssocMaxNodePerJob"),
        ("partition=big cluster.qos=normal cpus=2", "-p big -c 2 -q normal", "ask for cpus=8 or more", "QOSMinCpu"),
    ],
)
def test_what_is_refused_is_what_slurm_leaves_pending(site, word, flags, said, reason):
    assert said in site.refuses("cluster=x", "job=gpucheck", *word.split())
    sbatch = site.call("sbatch", "--parsable", "-A", "lab", "-t", "5", *flags.split(), "--wrap", "sleep 60")
    job = sbatch.stdout.strip()
    assert job, sbatch.stderr
    try:
        wait_until(lambda: reason in site.call("squeue", "-h", "-j", job, "-o", "%r").stdout, 60)
    finally:
        site.call("scancel", job)


@pytest.mark.parametrize(
    ("word", "said"),
    [
        ("cluster.account=labb", "did you mean lab?"),
        ("cluster.qos=secret", "may not use cluster.qos=secret"),
        ("cluster.qos=long partition=big", "does not admit the qos long"),
        ("cluster.qos=long partition=batch cpus=13", "MaxCPUsPerNode"),
        ("partition=closed", "takes no jobs"),
        ("cluster.constraint=larg", "did you mean large?"),
        ("cluster.gpu_type=a100", "choose from a30, a40"),
        ("cluster.qos=long cluster.constraint=ib nodes=2", "Only 1 of the 2 node(s)"),
    ],
)
def test_the_key_at_fault_is_named(site, word, said):
    assert said in site.refuses("cluster=x", "job=gpucheck", *word.split())


def test_auto_keeps_within_the_limits_and_a_qos_may_lift_the_partitions(site):
    config = asked(site, "cluster.default_cpus=16")
    assert (config["cpus"], config["mem"], config["time"]) == (6, "8G", "2h")
    lifted = "cluster=x", "job=gpucheck", "cluster.qos=long", "time=60h", "device=cpu", "--wait"
    site(*lifted)


@pytest.mark.parametrize("flag", ["gres", "gpus-per-node", "gpus"])
def test_slurm_receives_what_the_cluster_file_says(site, flag):
    site.write("mine.j2", "#!/bin/bash\n{{ directives }}\n#SBATCH --nice=7\nexport WRAPPED=yes\n{{ commands }}")
    site.write(
        "conf/cluster/x.yaml",
        f"""
        partitions: {{accel: {{}}}}
        account: lab
        qos: long
        constraint: ib|large
        gpu_flag: {flag}
        gpu_type: a40
        mail_user: ana@localhost
        directives: ['--comment=olá "mundo" #1']
        setup: ['export GREETING="oi $USER"']
        template: mine.j2
        """,
    )
    site.environment["USER"] = ME
    site.add_job(code="import os\ndef run(job):\n    job.report(seen=os.environ['GREETING'] + os.environ['WRAPPED'])\n")
    status = json.loads(site("cluster=x", "job=count", "device=cpu", "gpus=2", "ranks=1", "--wait", "--json").stdout)
    assert status["metrics"]["seen"] == f"oi {ME}yes"
    shown = site.call("scontrol", "show", "job", status["slurm_job_id"]).stdout
    for text in ("Account=lab", "QOS=long", "Features=ib|large", "gpu:a40:2", "Nice=7", "NodeList=etileno1"):
        assert text in shown
    assert 'Comment=olá "mundo" #1' in shown
    assert "MailUser=ana@localhost MailType=END,FAIL" in shown
