import dataclasses
import json

from hypothesis import given, strategies as st

from launcher.config.compose import compose
from launcher.config.schema import Config
from launcher.config.stored import dump_yaml
from launcher.config.units import parse_mib, parse_minutes
from launcher.results.tables import format_table
from launcher.results.usage import Usage, enough_for, usage_rows
from launcher.runs.folder import Attempt, RunFolder

GIB = 2**30


def recorded_run(folder, last_outcome):
    """Two attempts on a GPU, of one hour and of three."""
    run = RunFolder(folder)
    run.state_dir.mkdir()
    config = compose(["cluster=carbono", "job=finetune", "mem=64G", "time=1d", "cpus=8", "partition=etileno"]).config
    run.config_file.write_text(dump_yaml(dataclasses.asdict(config)))
    run.append_event("step", attempt=1, step=1, gpu_limit_bytes=44 * GIB)
    for number, hours, outcome, busy in ((1, 1, "interrupted", 0.1), (2, 3, last_outcome, 0.5)):
        run.save_attempt(Attempt(number, "n1", "7", 1, 1e5 * number, 1e5 * number + 3600 * hours, outcome))
        peaks = dict(host_peak_bytes=(12 - 2 * number) * GIB, gpu_peak_bytes=11 * GIB)
        run.append_event("attempt_ended", attempt=number, cpu_seconds=5400 * hours, gpu_busy=busy, **peaks)
    return run


def describe_usage(run):
    return format_table(list(usage_rows(run).items())).splitlines()


def test_use_is_set_against_the_request(tmp_path):
    assert describe_usage(recorded_run(tmp_path, "completed")) == [
        "time         4h in 2 attempts, 17% of time=1d",
        "host memory  10.0 GiB at the peak, 16% of mem=64G",
        "CPUs         1.5 busy, 19% of cpus=8",
        "GPU memory   11.0 GiB at the peak, 25% of its 44.0 GiB",
        "GPU use      40% of the time; a larger train.batch_size may keep it busier",
        "would do     time=5h30m mem=13G cpus=2 partition=metano,etileno",
    ]


def test_a_run_that_failed_does_not_show_what_is_enough(tmp_path):
    assert describe_usage(recorded_run(tmp_path, "failed"))[-1].startswith("GPU use")


@given(st.floats(0, 1e7), st.integers(1, 64 * GIB), st.floats(0, 8))
def test_the_advice_covers_what_was_used_and_can_be_typed(seconds, peak, cpus):
    request = enough_for(Usage(seconds, peak, cpus, None, None, None), Config(mem="64G", cpus=8))
    assert parse_minutes(request["time"]) * 60 >= seconds + 600
    assert peak <= parse_mib(request["mem"]) * 2**20 <= 64 * GIB
    assert max(cpus, 1) <= int(request["cpus"]) <= 8


def test_show_tells_how_to_repeat_a_run(retorta, score):
    score("older")
    score("a", "train.lr=2e-4", "job.word=pão de queijo", "mem=4G")
    shown = json.loads(retorta("show", "a", "--json").stdout)
    assert (shown["config"]["train"]["lr"], shown["usage"]["host_peak_bytes"]) == (2e-4, GIB)
    assert {"retorta", "python", "torch"} <= set(shown["versions"])
    text = retorta("show").stdout
    for expected in ("Run a\n", "job.word='pão de queijo'", "25% of mem=4G", shown["inputs"]["code"]):
        assert expected in text
