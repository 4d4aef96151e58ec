import dataclasses
import functools

import pytest

from launcher.config.compose import compose
from launcher.config.site import Partition
from launcher.errors import RequestError
from launcher.requests.resources import known_partitions, resolve_resources
from launcher.slurm.partitions import parse_partitions

LIVE = parse_partitions(
    "metano|2-00:00:00|2|64|128000|gpu:a30:2(S:0-1)|(null)\n"
    "metano|2-00:00:00|1|32|64000|gpu:a30:2,gpu:a100:2,shard:8|(null)\n"
    "etileno|6:00:00|1|16|16000|gpu:a40:2|(null)\n"
    "grafeno|infinite|9|16+|1|(null)|(null)\n"
)


@functools.cache
def carbono():
    return compose(["cluster=carbono", "job=distill"]).config


def resolved(live=LIVE, **settings):
    return resolve_resources(dataclasses.replace(carbono(), **settings), live)


def test_a_partition_gets_the_largest_of_its_nodes():
    assert dataclasses.astuple(LIVE["metano"])[:7] == (None, None, 4, 64, "125G", 3, "2d")
    assert dataclasses.astuple(LIVE["grafeno"])[:7] == (None, None, 0, 16, None, 9, None)


def test_auto_asks_every_gpu_partition_for_what_all_of_them_have():
    config = resolved()
    assert (config.partition, config.gpus, config.mem, config.time) == ("metano,etileno", 1, "16000M", "6h")


def test_the_file_tells_what_slurm_does_not_know_of_a_gpu():
    partition = known_partitions(carbono(), LIVE)["etileno"]
    assert (partition.gpu, partition.gpu_memory, partition.cpus_per_node) == ("A40", "44.35G", 16)


@pytest.mark.parametrize(("needed", "asked"), [("3G", "3G"), ("40G", "16000M")])
def test_auto_asks_for_the_memory_that_is_needed_as_far_as_a_node_has_it(needed, asked):
    assert resolve_resources(carbono(), LIVE, needed_mem=needed).mem == asked


def test_auto_leaves_out_partitions_that_are_too_small():
    assert resolved(time="12h").partition == resolved(gpus=4).partition == "metano"


@pytest.mark.parametrize("settings", [{"device": "cpu"}, {"gpus": 0}, {"partition": "grafeno"}])
def test_a_cpu_job_holds_no_gpu(settings):
    config = resolved(**settings)
    assert (config.partition, config.gpus) == ("grafeno", 0)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"gpus": 5}, "gpus=4 or less"),
        ({"gpus": 3, "live": None}, "gpus=2 or less"),
        ({"time": "3d"}, "time=2d or less"),
        ({"cpus": 17, "partition": "metano,etileno"}, "etileno has, which is 16"),
        ({"mem": "1T"}, "mem=125G or less"),
        ({"nodes": 4}, "nodes=3 or less"),
        ({"gpus": 1, "partition": "grafeno"}, "choose a partition that has some"),
        ({"partition": "metan"}, "did you mean metano?"),
        ({"device": "cuda", "gpus": 0}, "drop one"),
        ({"live": {"other": Partition()}}, "none of carbono's partitions"),
    ],
)
def test_what_slurm_would_never_start_is_refused(settings, said):
    with pytest.raises(RequestError) as refusal:
        resolved(**settings)
    assert said in str(refusal.value)
