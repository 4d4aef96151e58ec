"""The cgroup reader on trees of files. `recorded/` is from Linux 6.1, as cgroup_guest.py records it."""

import json
import re
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies as st

from launcher.node import cgroup

MIB = 2**20
V2_MOUNT = "31 23 0:28 / /sys/fs/cgroup rw,relatime shared:9 - cgroup2 cgroup2 rw\n"
quick = settings(derandomize=True, database=None, deadline=None, max_examples=40)


def recorded(name):
    return json.loads((Path(__file__).parent / "recorded" / f"{name}.json").read_text())


def read(tree):
    with tempfile.TemporaryDirectory() as root:
        for name, content in tree.items():
            path = Path(root, name.lstrip("/"))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else str(content).encode())
        return cgroup.memory_limits(Path(root)), cgroup.cpu_quota(Path(root))


def v1(folder, limit):
    return {f"{folder}/memory.limit_in_bytes": limit, f"{folder}/memory.usage_in_bytes": 10}


@pytest.mark.parametrize(("name", "quota"), [("v1-hybrid", 1), ("v2", 1), ("v1-container", None)])
def test_a_recorded_job_has_its_limit_and_uses_only_an_interpreter(name, quota):
    [(limit, used)], found_quota = read(recorded(name))
    assert (limit, found_quota) == (128 * MIB, quota)
    assert 8 * MIB < used < 14 * MIB


def test_v1_needs_no_unified_hierarchy():
    hybrid = recorded("v1-hybrid")
    pure = {name: re.sub(r"(?m)^(0::|.* - cgroup2 ).*\n", "", text) for name, text in hybrid.items()}
    assert pure != hybrid
    assert read(pure) == read(hybrid)


@pytest.mark.parametrize(
    ("mounts", "files"),
    [
        ([("/docker/abc", "/m")], v1("/m", 100)),
        ([("/", "/m"), ("/docker/abc", "/m")], v1("/m", 100) | v1("/m/docker", 5)),
        ([("/docker/abc", "/own"), ("/", "/m")], v1("/m/docker", 100)),
        ([("/", r"/my\040mount")], v1("/my mount/docker/abc", 100)),
    ],
    ids=["own part only", "mounted over the host's", "the wider of two", "escaped"],
)
def test_a_containers_mount_is_followed(mounts, files):
    lines = [f"33 31 0:30 {shown} {point} ro master:4 - cgroup cgroup rw,memory" for shown, point in mounts]
    tree = {"/proc/self/cgroup": "4:memory:/docker/abc\n", "/proc/self/mountinfo": "\n".join(lines)}
    assert read(tree | files) == ([(100, 10)], None)


@pytest.mark.parametrize(("leaf", "expected"), [("/", ([(100, 40)], 1.5)), ("/../other", ([], None))])
def test_a_cgroup_namespace_limits_only_what_is_inside_it(leaf, expected):
    stat = "anon 25\nfile 60\nshmem 15\nactive_file 20\ninactive_file 25\nslab_reclaimable 5\n"
    files = {"memory.max": 100, "memory.current": 90, "memory.stat": stat, "cpu.max": "150000 100000"}
    mounts = b"40 23 0:50 / /mnt/caf\xe9 rw - nfs server:/x rw\n" + V2_MOUNT.encode()
    tree = {"/proc/self/cgroup": f"0::{leaf}\n", "/proc/self/mountinfo": mounts}
    assert read(tree | {f"/sys/fs/cgroup/{name}": text for name, text in files.items()}) == expected


def test_a_system_without_cgroups_has_no_limits():
    assert read({}) == ([], None)


@quick
@given(st.lists(st.tuples(*[st.none() | st.integers(1, 2**50)] * 2), min_size=1, max_size=5))
def test_every_limit_from_leaf_to_root_is_found(levels):
    path, tree = "", {"/proc/self/mountinfo": V2_MOUNT}
    for hard, high in levels:
        path += "/a:b c"
        files = {"memory.max": hard or "max", "memory.high": high or "max", "memory.current": 0}
        tree |= {f"/sys/fs/cgroup{path}/{name}": text for name, text in files.items()}
    limits, _ = read(tree | {"/proc/self/cgroup": f"0::{path}\n"})
    assert limits == [(min(filter(None, level)), 0) for level in reversed(levels) if any(level)]


@quick
@given(st.sampled_from(["v1-hybrid", "v2"]), st.data())
def test_a_damaged_file_gives_no_impossible_figure(name, data):
    tree = recorded(name)
    damaged = data.draw(st.sampled_from([path for path in tree if re.search(r"proc|job_42/[mc]", path)]))
    junk = data.draw(st.binary(max_size=8)).replace(b"\0", b"")  # no path can hold one
    tree[damaged] = tree[damaged][: data.draw(st.integers(0, 400))].encode() + junk
    limits, quota = read(tree)
    assert all(limit >= 0 and used >= 0 for limit, used in limits)
    assert quota is None or quota > 0
