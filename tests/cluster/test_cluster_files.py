"""Cluster files and Slurm's output as text, with no Slurm."""

import dataclasses
import subprocess

import pytest
import yaml
from hypothesis import given, settings, strategies as st

from launcher.config.compose import compose
from launcher.errors import RequestError
from launcher.requests.resources import resolve_resources
from launcher.slurm.partitions import parse_accounting, parse_partitions
from launcher.slurm.tools import parse_gpus, parse_limit_minutes, parse_tres, parse_version
from support import ROOT


@pytest.mark.parametrize(
    ("gres", "gpus"),
    [
        ("(null)", {}),
        ("gpu", {"": 1}),
        ("gpu:4(S:0-1)", {"": 4}),
        ("gpu:a100", {"a100": 1}),
        ("gpu:2080:8(S:0,2),mps:2080:800", {"2080": 8}),
        ("gpu:a100_1g.10gb:7(S:0),gpu:a100_3g.40gb:2(S:1)", {"a100_1g.10gb": 7, "a100_3g.40gb": 2}),
        ("gpu:k80:no_consume:2,gpu_mem:11G,shard:k80:16", {"k80": 2}),
        ("gres/gpu:h100:4,gres:gpu:h100:4", {"h100": 8}),
    ],
)
def test_gres(gres, gpus):
    assert parse_gpus(gres) == gpus


def test_times_tres_and_versions():
    limits = ["30:00", "2:00:00", "7-00:00:00", "infinite", "UNLIMITED", "n/a", ""]
    assert list(map(parse_limit_minutes, limits)) == [30, 120, 10080, None, None, None, None]
    assert parse_tres("cpu=2K,mem=62.50G,gres/gpu:a100=4") == {"cpu": 2048, "mem": 64000, "gres/gpu:a100": 4}
    versions = ["slurm 20.11.9", "slurm-wlm 22.05.8", "slurm 25.05.0-0rc1", ""]
    assert list(map(parse_version, versions)) == [(20, 11), (22, 5), (25, 5), None]


@given(st.text("|\n:,()=-+ 019gpuG", max_size=80), st.text("PartitionName=g \n1", max_size=40))
def test_no_output_breaks_the_parsers(text, pairs):
    parse_partitions(text + "\ng|" + text, pairs)
    parse_accounting(text, text, text)


@pytest.mark.parametrize("file", sorted(ROOT.glob("tests/cluster/recorded/slurm-*.txt")), ids=lambda file: file.stem)
def test_what_other_versions_printed(file):
    """Each file has the output of sinfo and scontrol for one slurm.conf."""
    live = parse_partitions(file.read_text(), file.read_text())
    config = compose(["cluster=carbono", "job=gpucheck", "partition=gpu", "cluster.default_mem=1T"]).config
    assert (live["gpu"].gpus_per_node, live["gpu"].gpu_types, live["gpu"].max_time) == (4, ["a100"], "2d")
    assert resolve_resources(config, live).mem == "100000M"
    assert not resolve_resources(dataclasses.replace(config, partition="cpu"), live).cluster.mem_flag
    for change, said in (({"nodes": 2}, "MaxNodes"), ({"cpus": 49}, "MaxCPUs"), ({"partition": "test"}, "DRAIN")):
        with pytest.raises(RequestError, match=said):
            resolve_resources(dataclasses.replace(config, **change), live)


def test_auto_asks_for_what_one_kind_of_node_has_all_of():
    live = parse_partitions("CLUSTER: x\nmetano|infinite|2|64|8000|gpu:2|(null)\nmetano|infinite|1|4|64000|gpu:2|fat\n")
    config = compose(["cluster=carbono", "job=gpucheck"]).config
    for changes, expected in (({}, (4, "24G")), ({"cpus": 32}, (32, "8000M")), ({"nodes": 2}, (4, "8000M"))):
        resolved = resolve_resources(dataclasses.replace(config, **changes), live)
        assert (resolved.cpus, resolved.mem) == expected
    with pytest.raises(RequestError, match="Only 0 of the 1 node"):
        resolve_resources(dataclasses.replace(config, cpus=32, mem="32G"), live)


def test_the_default_qos_is_not_assumed_where_a_filter_may_choose_another():
    (metano,) = (live := parse_partitions("metano|infinite|2|64|8000|gpu:2|(null)")).values()
    metano.accounting = parse_accounting("lab", "lab||normal,long|||||", "normal||1:00:00||||||\nlong||||||||")
    config = compose(["cluster=carbono", "job=gpucheck"]).config
    assert resolve_resources(config, live).time == "1h"
    metano.accounting = dataclasses.replace(metano.accounting, has_filter=True)
    assert resolve_resources(config, live).time == "1d"


@pytest.mark.parametrize(
    ("word", "template", "said"),
    [
        ("cluster.directives=[--time=5]", "", "set time"),
        ("cluster.directives=[--gres=gpu:2]", "", "set gpus"),
        ("cluster.directives=[-C fast]", "", "--option=value"),
        ("cluster.setup=[export HF_TOKEN=abc]", "", "access token"),
        ("cluster.template=absent.j2", "", "check the path"),
        ("cluster.template=t.j2", "#!/bin/bash\n{{ directives }}\n{% if %}", "line 3"),
        ("cluster.template=t.j2", "#!/bin/bash\n{{ directives }}\n{{ comands }}", "comands"),
        ("cluster.template=t.j2", "#!/bin/bash\necho\n{{ directives }}\n{{ commands }}", "before any command"),
    ],
)
def test_a_wrong_cluster_file_is_refused(retorta, word, template, said):
    retorta.write("t.j2", template)
    assert said in retorta.refuses("+cluster=carbono", "job=gpucheck", word, "--dry-run")


def test_a_gres_of_the_site_joins_the_gpus_and_a_total_counts_all_nodes(retorta):
    words = "script", "+cluster=carbono", "job=gpucheck", "gpus=2", "nodes=2", "cluster.directives=[--gres=tmp:9G]"
    assert "#SBATCH --gres=gpu:2,tmp:9G\n" in retorta(*words).stdout
    assert "#SBATCH --gres=tmp:9G\n#SBATCH --gpus=4\n" in retorta(*words, "cluster.gpu_flag=gpus").stdout


WORDS = st.lists(st.text("ab1 =<>,.*#'\"$[]/:-", min_size=1).filter(lambda text: text.strip() == text), max_size=4)


@settings(max_examples=60)
@given(WORDS, WORDS, st.booleans(), st.sampled_from(["\n", "\r\n"]), st.sampled_from(["", "\ufeff"]))
def test_bash_reads_lists_as_yaml_does(tmp_path_factory, modules, pip, is_flow, newline, mark):
    text = yaml.safe_dump({"modules": modules, "z": ["no"]}, default_flow_style=None if is_flow else False, width=9999)
    text += yaml.safe_dump({"dependencies": ["python", {"pip": pip}, "zlib"]}, width=9999)
    file = tmp_path_factory.getbasetemp() / "lists.yaml"
    file.write_bytes((mark + text.replace("\n", newline)).encode())
    script = 'source "$0"; yaml_values "$1" modules; yaml_values "$1" dependencies'
    read = subprocess.check_output(["bash", "-c", script, ROOT / "launcher/environments/yaml.sh", file], text=True)
    assert read.splitlines() == [*modules, "python", *(f"pip: {word}" for word in pip), "zlib"]


def test_bash_reads_wrapped_lists_and_blocks(tmp_path):
    file = tmp_path / "cluster.yaml"
    file.write_text("modules: [a,  # one\n  b]\nsetup:\n  - |\n    if x; then\n      y\n    fi\n  - z\nqos: long\n")
    script = 'source "$0"; yaml_values "$1" modules; yaml_values "$1" setup'
    read = subprocess.check_output(["bash", "-c", script, ROOT / "launcher/environments/yaml.sh", file], text=True)
    assert read.splitlines() == ["a", "b", "if x; then", "  y", "fi", "z"]
