"""What is made of a site's answers, without a site."""

import pytest
from hypothesis import given, strategies as st

from launcher import quotas
from launcher.node import allocation
from launcher.slurm.budgets import Budgets
from launcher.slurm.reasons import explain_reason

QUOTA = """\
Disk quotas for user ana (uid 1000):
     Filesystem  blocks   quota   limit   grace   files   quota   limit   grace
          /home    3072    4096    8192               3       0       0
       /scratch     100*     50     200   6days       1       0       0
"""
LFS_QUOTA = "/lustre/a/long/mount\n                 1024       0    3072       -       7       0       0       -\n"


def test_a_quota_leaves_what_is_under_its_lower_limit():
    assert min(quotas.parse_quotas(QUOTA, "/home")) == 2**20
    assert min(quotas.parse_quotas(QUOTA, "/scratch")) == 0
    assert quotas.parse_quotas(LFS_QUOTA, "/lustre/a/long/mount") == [2 * 2**20]
    assert quotas.parse_quotas(QUOTA, "/") == []


def test_too_little_quota_for_the_checkpoints_is_told_at_submission(retorta, models, tmp_path):
    retorta.write("bin/quota", '#!/bin/bash\necho "${@: -1} 1000* 1000 2000 7days 1 0 0"\n').chmod(0o755)
    retorta.environment["PATH"] = f"{tmp_path}/bin:{retorta.environment['PATH']}"
    retorta.write("conf/job/planned.yaml", "{}")
    retorta.write("jobs/planned.py", """
        from launcher.api import Estimate
        def plan(preflight, places):
            return [Estimate(place.name, "plain", {}, {}, 1, 1, disk_bytes=2**30) for place in places]
        def run(job): pass
    """)  # fmt: skip
    assert "take 1.0 GiB, but your quota has 0 MiB free" in retorta("job=planned").stdout


@pytest.mark.parametrize(
    ("reason", "said"),
    [
        ("MaxMemPerLimit", "a smaller mem="),
        ("QOSMaxMemoryPerJob", "a smaller mem="),
        ("BadConstraints", "that one node"),
        ("AssocMaxWallDurationPerJobLimit", "a shorter time="),
        ("AssocMaxCpuMinutesPerJobLimit", "a shorter time="),
        ("AssocGrpGRESMinutes", "allocation is spent"),
        ("AssocGrpBillingMinutes", "allocation is spent"),
        ("QOSGrpCPUMinutesLimit", "allocation is spent"),
        ("QOSMaxGRESPerJob", "fewer gpus="),
        ("QOSMinGRES", "larger resources"),
        ("InvalidAccount", "cluster.account="),
        ("launch failed requeued held", "scontrol release"),
    ],
)
def test_a_reason_that_waiting_cannot_cure_has_its_fix(reason, said):
    assert explain_reason(reason).startswith(f"Waiting will not start it ({reason})")
    assert said in explain_reason(reason)


@pytest.mark.parametrize(
    "reason", ["Priority", "QOSMaxGRESPerUser", "AssocGrpCPURunMinutesLimit", "AssocGrpCpuLimit", "AssocMaxJobsLimit"]
)
def test_other_reasons_pass_by_themselves(reason):
    assert explain_reason(reason).startswith("It waits for")


def test_a_job_with_shards_knows_that_it_shares_its_gpu():
    variables = {"SLURM_JOB_ID": "1", "SLURM_JOB_GPUS": "0", "SLURM_GPUS_ON_NODE": "1"}
    assert not allocation.gpus(variables).are_shared
    assert allocation.gpus(variables | {"SLURM_SHARDS_ON_NODE": "2"}) == allocation.AllocatedGpus(1, (0,), True)


@given(st.lists(st.sampled_from(["Account=a", "ParentAccount=a(1)", "QOS=", "GrpTRESMins=cpu=5(", "7)", "\n", " "])))
def test_no_answer_about_budgets_raises_or_loops(pieces):
    (budgets := Budgets()).read("".join(pieces))
    assert all(budget.minutes == 5 for budget in budgets.charged("a", "ana", "", [""]))
