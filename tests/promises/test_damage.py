"""What is recorded survives a crash, and a damaged run breaks nothing for the others."""

import contextlib
import io
import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, given, settings, strategies as st

from launcher import cli, files
from launcher.config.overrides import expand, parse_overrides
from launcher.config.stored import load_yaml
from launcher.errors import RequestError
from launcher.runs import events
from launcher.runs.state import cause_in_log, last_lines
from launcher.slurm import tools
from support import Retorta

pytestmark = pytest.mark.slow

EFFORT = int(os.environ.get("RETORTA_EFFORT", 1))
RECORDS = ["run.json", "config.yaml", "state/attempt-1.json", "state/submission.json", "state/progress.json"]
RECORDS += ["metrics.json", "events.jsonl", "state/ranks-1/rank-0.json", "state/decision-step.json", "../s/sweep.json"]
VERBS = [["status"], ["status", "b"], ["status", "--json"], ["compare"], ["compare", "a", "b", "s"], ["show", "a", "b"]]
VERBS += [["clean"], ["report", "b"], ["report", "a", "b", "s"], ["logs", "b"], ["cancel", "b"], ["rm", "b", "s"]]
JOB = """
    def run(job):
        job.remember("step", job.recall("step") or 1)
        job.progress(1, 1, loss=1.0)
        job.describe_figure("valid_loss", better="lower", label="Loss")
        job.event("step", step=1, loss=1.0, tokens_per_s=5, host_peak_bytes=5)
        job.event("eval", step=1, split="valid", loss=1.0)
        job.event("checkpoint", step=1)
        job.report(valid_loss=job.config.seed)
        assert job.config.seed != 1 or job.attempt > 1
"""
SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | st.sampled_from(["completed", -1])
)
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=3,
)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """The completed run `a`, the failed `b`, and the sweep `s`."""
    retorta = Retorta(tmp_path_factory.mktemp("made"))
    retorta.add_job(code=JOB)
    retorta("job=count", "device=cpu", "name=a")
    retorta("job=count", "device=cpu", "name=b", "seed=1", expect=1)
    retorta("job=count", "device=cpu", "name=s", "-m", "seed=2")
    return retorta.folder


@pytest.fixture
def copied(retorta, made):
    shutil.copytree(made, retorta.folder, dirs_exist_ok=True)
    return retorta


@pytest.mark.parametrize("name", RECORDS)
def test_an_empty_file_leaves_the_other_runs_served_and_its_own_able_to_go_on(copied, name):
    (copied.folder / "runs/b" / name).write_text("")
    for verb in ("status", "compare", "clean"):
        result = copied(verb)
        assert "s-0" in result.stdout or verb == "clean"
        assert name not in RECORDS[:5] or name in result.stderr
    if name in ("run.json", "config.yaml"):
        assert "retorta rm b" in copied.refuses("resume", "b")
        copied("rm", "b", "--yes")
    else:
        copied("resume", "b")
        assert [attempt["number"] for attempt in copied.status("b")["attempts"]] == [1, 2]


def test_a_completed_run_stays_completed_without_its_attempts_file(copied):
    (copied.folder / "runs/a/state/attempt-1.json").write_text("")
    assert "already completed" in copied("job=count", "device=cpu", "name=a").stdout


def test_a_file_reaches_the_disk_before_its_name(tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: seen.append((os.fstat(descriptor).st_size, target.exists())))
    files.write_text(target := tmp_path / "state.json", "abc")
    assert seen == [(3, False)]


def mutated(data, text, name):
    """Cut short, or replaced, or with one value changed or dropped."""
    how = data.draw(st.sampled_from(["value", "value", "value", "cut", "bytes"]))
    if how != "value":
        return text[: data.draw(st.integers(0, len(text)))] if how == "cut" else data.draw(st.binary(max_size=20))
    lines = [json.loads(line) for line in text.splitlines()] if name.endswith(".jsonl") else [load_yaml(text)]
    owner, key = lines, data.draw(st.integers(0, len(lines) - 1))
    while isinstance(owner[key], dict) and owner[key] and (owner is lines or data.draw(st.booleans())):
        owner, key = owner[key], data.draw(st.sampled_from(sorted(owner[key])))
    if owner is not lines and data.draw(st.booleans()):
        del owner[key]
    else:
        owner[key] = data.draw(VALUES)
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


@settings(max_examples=10 * EFFORT, suppress_health_check=list(HealthCheck), phases=[Phase.generate])
@given(name=st.sampled_from(RECORDS + ["events.jsonl"] * 4), data=st.data())
def test_no_damage_gives_a_traceback(made, name, data):
    original = (file := made / "runs/b" / name).read_bytes()
    file.write_bytes(mutated(data, original, name))
    try:
        for words in VERBS:
            with (
                contextlib.chdir(made),
                contextlib.redirect_stdout(io.StringIO()),
                contextlib.redirect_stderr(io.StringIO()),
            ):
                assert cli.main(words) in ((0,) if len(words) == 1 else (0, 2))
    finally:
        file.write_bytes(original)


FRAGMENTS = [
    "gpu",
    ":",
    ",",
    "(",
    ")",
    "=",
    "|",
    "\t",
    "\n",
    "1",
    "²",
    "٣",
    "-",
    "G",
    ".",
    "_",
    "[",
    "]",
    " ",
    "mem",
    "\0",
]
SLURM_TEXT = st.lists(st.sampled_from([*FRAGMENTS, "RUNNING", "job.sbatch", "retorta: "]) | st.text(max_size=3)).map(
    "".join
)


@settings(max_examples=300 * EFFORT)
@given(SLURM_TEXT)
def test_slurms_output_is_read_whatever_it_is(text):
    queue = tools.parse_queue(f"{text}\n7\tRUNNING\tNone\tN/A\t/a\tjob.sbatch\n")
    assert queue.jobs["7"].is_running
    assert all(count >= 0 for count in (*tools.parse_gpus(text).values(), *tools.parse_tres(text).values()))
    assert (tools.parse_limit_minutes(text) or 0) >= 0 <= tools.leading_number(text)
    assert all(row.keys() == {"a", "b"} for row in tools.parse_table(text, ("a", "b")))
    assert all(key in text for key in tools.parse_pairs(text))
    assert len(last_lines(text)) <= 8
    assert (cause_in_log(text) is None) == (not text.strip())


PIECES = [
    *"=,[](){}'\"\\ +~$.:*-",
    "seed",
    "job",
    "range",
    "choice",
    "sort",
    "glob",
    "shuffle",
    "int",
    "1",
    "0",
    "1e9",
    "é",
]


@settings(max_examples=300 * EFFORT)
@given(
    st.sampled_from(["", "seed=", "job.x=", "job.x=range("]),
    st.lists(st.sampled_from(PIECES), max_size=10).map("".join),
)
def test_an_override_is_read_or_refused(start, text):
    with contextlib.suppress(RequestError):
        assert len(parse_overrides([start + text])) == 1
    with contextlib.suppress(RequestError):
        shared, points = expand([start + text])
        assert points
        assert len(shared) + len(points[0]) == 1


LINES = st.builds(
    lambda kind, rest, spaced: json.dumps({"event": kind, **rest}, separators=None if spaced else (",", ":")).encode(),
    st.sampled_from(["step", "eval", "warning", "ação", 'a"b', "steps"]),
    st.dictionaries(st.sampled_from(["a", "step"]), st.integers()),
    st.booleans(),
)


@settings(max_examples=100 * EFFORT)
@given(st.lists(st.lists(LINES | st.binary(max_size=9) | LINES.map(lambda line: line[:-3]), max_size=9), max_size=4))
def test_events_read_in_steps_through_the_index_are_those_read_plainly(batches):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(events, "_INDEXED_BYTES", 0)
        file, index, expected = Path(folder, "events"), Path(folder, "index"), []
        for batch in batches:
            with file.open("ab") as opened:
                opened.writelines(line + b"\n" for line in batch)
            for line in batch:
                with contextlib.suppress(ValueError, TypeError, LookupError):
                    expected += [json.loads(line)] * bool(json.loads(line)["event"])
            assert events.summary(file, index) == list(events.thinned(file, index, 100)) == expected
