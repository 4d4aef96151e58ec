import os
import subprocess
import sys

import psutil
import pytest
from hypothesis import given, settings, strategies as st

from launcher.node import allocation, budget, cgroup
from launcher.node.budget import Footprint, Memory

MIB, GIB = 2**20, 2**30
OWN = Footprint(resident=3 * GIB, held=GIB)
quick = settings(derandomize=True, database=None, deadline=None, max_examples=60)


def slurm(**variables):
    return {"SLURM_JOB_ID": "42"} | {f"SLURM_{name}": str(value) for name, value in variables.items()}


@pytest.mark.parametrize(
    ("cgroups", "environment", "requested", "expected"),
    [
        ([], {}, None, (65, 1, "host")),
        ([], {}, 4, (4, 1, "mem=")),
        ([], slurm(MEM_PER_NODE=0), None, (65, 1, "host")),
        ([(32, 2)], slurm(MEM_PER_NODE=8192), 8, (8, 3, "Slurm")),  # polled, so mapped files count
        ([(8, 2)], slurm(MEM_PER_NODE=8192), 8, (8, 2, "cgroup")),  # enforced, so they do not
        ([], slurm(MEM_PER_CPU=2048, CPUS_ON_NODE=4), None, (8, 3, "Slurm")),
        ([], slurm(MEM_PER_GPU=4096, JOB_GPUS="2,3"), None, (8, 3, "Slurm")),
        ([(8, 1), (32, 30)], {}, None, (32, 30, "cgroup")),  # a parent that siblings have filled
        ([(16, 4)], {"LOCAL_WORLD_SIZE": "4"}, None, (4, 1, "cgroup")),
        ([], {"LOCAL_WORLD_SIZE": "4"}, None, (17, 1, "host")),
        ([], slurm(MEM_PER_NODE=16384, STEP_TASKS_PER_NODE="4,2", NODEID=1), None, (8, 3, "Slurm")),
        ([], slurm(MEM_PER_NODE=16384, TASKS_PER_NODE=32), None, (16, 3, "Slurm")),
    ],
)
def test_the_limit_with_the_least_room_wins(cgroups, environment, requested, expected):
    limits = [cgroup.Limit(limit * GIB, used * GIB) for limit, used in cgroups]
    memory = budget.tightest_memory(limits, environment, requested and requested * GIB, 64 * GIB, OWN)
    assert memory == Memory(expected[0] * GIB, expected[1] * GIB, expected[2])


@pytest.mark.parametrize(
    ("affinity", "quota", "environment", "expected"),
    [
        (64, None, {}, 64),
        (64, 2.5, {}, 3),
        (64, None, slurm(CPUS_ON_NODE=8), 8),
        (64, None, slurm(CPUS_ON_NODE=8, CPUS_PER_TASK=6), 6),
        (2, None, slurm(CPUS_PER_TASK=8), 2),
        (8, None, slurm(CPUS_PER_TASK=8) | {"LOCAL_WORLD_SIZE": "2"}, 4),
        (
            8,
            None,
            slurm(CPUS_ON_NODE=16, CPUS_PER_TASK=8, STEP_TASKS_PER_NODE=2) | {"LOCAL_WORLD_SIZE": "2"},
            8,
        ),
        (64, None, slurm(CPUS_ON_NODE=16, STEP_TASKS_PER_NODE=4), 4),
        (2, None, {"LOCAL_WORLD_SIZE": "4"}, 1),
    ],
)
def test_cpus_come_from_allocation_affinity_and_quota(affinity, quota, environment, expected):
    assert budget.usable_cpus(affinity, quota, environment) == expected


@quick
@given(st.lists(st.tuples(st.integers(1, 128), st.integers(1, 12)), min_size=1, max_size=4))
def test_each_node_finds_its_own_task_count(groups):
    text = ",".join(f"{tasks}(x{nodes})" if nodes > 1 else str(tasks) for tasks, nodes in groups)
    expected = [tasks for tasks, nodes in groups for _ in range(nodes)]
    environments = [slurm(STEP_TASKS_PER_NODE=text, NODEID=node) for node in range(len(expected))]
    assert list(map(allocation.tasks_on_node, environments)) == expected


NAMES = ["MEM_PER_NODE", "MEM_PER_GPU", "JOB_GPUS", "CPUS_ON_NODE", "STEP_TASKS_PER_NODE", "NODEID"]


@quick
@given(st.dictionaries(st.sampled_from(NAMES), st.text("019,(x)-G² ", max_size=6)))
def test_odd_variables_still_give_a_budget_within_the_machine(variables):
    assert 1 <= budget.usable_cpus(8, None, slurm(**variables)) <= 8
    assert 0 <= budget.tightest_memory([], slurm(**variables), None, GIB, OWN).free <= GIB


def test_a_system_without_proc_or_affinity_has_a_budget(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("SLURM_", "LOCAL_WORLD"))]:
        monkeypatch.delenv(name)
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(cgroup, "_read", lambda path: "")
    monkeypatch.setattr(budget, "Path", lambda path: tmp_path / "missing")
    memory = budget.read_memory()
    assert (memory.source, budget.read_cpus()) == ("host", os.cpu_count())
    assert memory.used >= 0.9 * psutil.Process().memory_info().rss


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux tells which pages are shared.")
def test_pages_shared_with_a_forked_child_are_held_once():
    program = "import os; data = b'x' * 2**26; os.fork() or print(flush=True); os.read(0, 1)"
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        during = budget.read_footprint()
        child.communicate()
    after = budget.read_footprint()
    assert during.resident - after.resident > 128 * MIB
    assert 60 * MIB < during.held - after.held < 96 * MIB
