"""A stored run goes on with the values that it began with, and its command still finds it."""

import json
import sys

import pytest

from launcher.commands import launch
from launcher.errors import RequestError
from launcher.requests.sweep import check_sweep
from launcher.submission.freeze import Freezer
from launcher.submission.resuming import Resumer
from launcher.submission.starting import _Changes
from launcher.submission.undo import Undo

# Its code is the same in both releases, as a built-in job's counts for nothing in the identity.
JOB = """
import dataclasses, json, os
from launcher.api import JobError, JobSettings, setting

@dataclasses.dataclass
class Settings(JobSettings):
    if os.environ["RELEASE"] == "old":
        heat: float = setting(2.0, "")
        share: float = setting(0.5, "")
    else:
        heat: float = setting(1.0, "", formerly=2.0)
        share: float | None = setting(None, "", formerly=0.5)
        tune: str = setting("auto", "", formerly="never")

def check(preflight):
    preflight.notes.append(f"checked with {preflight.settings.heat}")

def run(job):
    if os.environ["RELEASE"] == "old":
        raise JobError("Not yet.")
    open("seen.json", "w").write(json.dumps([job.settings.heat, job.settings.share, job.settings.tune]))
"""
WORDS = ("job=warm", "device=cpu", "cluster=local")


@pytest.fixture
def release(tmp_path, monkeypatch):
    for name, text in {"jobs/warm.py": JOB, "conf/job/warm.yaml": "name: warm\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)

    def write_only(starts):
        for one in starts:
            _Changes({one.run: Undo(one.run.path)} if one.run.exists() else {}).write(one)
        return {}

    monkeypatch.setattr(launch, "start", write_only)
    monkeypatch.setattr(launch, "read_existing", lambda runs: {})

    def install(which):
        monkeypatch.setenv("RELEASE", which)
        sys.modules.pop("jobs.warm", None)

    install("old")
    return install


def submit(*words):
    return launch.launch([*WORDS, *words])


def values(run):
    return [run.config().job.get(key) for key in ("heat", "share", "tune")]


@pytest.mark.parametrize("name", [(), ("name=a",)])
@pytest.mark.parametrize(("given", "heat"), [((), 2), (("job.heat=2",), 2), (("job.heat=1",), 1), (("job.heat=3",), 3)])
def test_the_command_that_made_a_run_finds_it_and_leaves_its_values(release, capsys, name, given, heat):
    run = submit(*name, *given)
    release("new")
    capsys.readouterr()
    assert submit(*name, *given, "mem=2G") == run
    assert (values(run), run.config().mem) == ([heat, 0.5, None], "2G")
    said = capsys.readouterr().out
    assert f"checked with {heat}.0" in said
    assert said.count("job.share=0.5 job.tune=never, as it began") == 1
    assert "job.share=auto job.tune=auto), start another with name=NEW" in said
    assert ("job.heat=" in said) == (not given)


def test_other_values_are_other_runs(release, capsys):
    old = submit("name=a")
    release("new")
    with pytest.raises(RequestError, match=r"job\.heat was 2\.0, is the default"):
        submit("name=a", "job.heat=1")
    with pytest.raises(RequestError, match=r"job\.tune was never"):
        submit("name=a", "job.tune=auto")
    today, former = submit("job.heat=1"), submit("name=b", "job.heat=2")
    assert (values(today), values(former)) == ([1, None, "auto"], [2, None, "auto"])
    assert today.manifest()["identity"] != former.manifest()["identity"]
    assert values(submit("name=c")) == values(today)
    assert submit("job.heat=1") == today
    assert "today's defaults" not in capsys.readouterr().out
    assert submit() == submit("job.tune=never") == old


@pytest.mark.parametrize("name", [(), ("name=s",)])
def test_a_sweep_finds_itself_and_its_points(release, name):
    words = [*WORDS, *name, "job.heat=1,2,3"]
    before = check_sweep(words, [], may_download=False)
    for run, point in before.points.items():
        Freezer().create(point.request, run)
    before.sweep.add(before.values, None)
    release("new")
    now = check_sweep(words, [], may_download=False)
    assert (now.sweep.path, now.values) == (before.sweep.path, before.values)
    assert [point.request.config.job["share"] for point in now.points.values()] == [0.5] * 3
    assert sum("today's defaults" in note for note in now.notes) == 1


@pytest.mark.parametrize("refreeze", [False, True])
def test_resume_gives_a_newer_key_its_former_value(release, refreeze):
    run = submit("name=a")
    release("new")
    one, notes = Resumer(["mem=2G"], refreeze).prepare(run)
    assert [one.config.job[key] for key in ("heat", "share", "tune")] == [2, 0.5, "never"]
    assert not any("job." in note for note in notes)
    with pytest.raises(RequestError, match=r"job\.tune was never, is auto"):
        Resumer(["job.tune=auto"], refreeze).prepare(run)


@pytest.mark.slow
def test_the_worker_gives_a_newer_key_its_former_value(release, retorta):
    run = submit("name=a")
    retorta.environment["RELEASE"] = "new"
    retorta("resume", "a")
    assert json.loads((run.path / "seen.json").read_text()) == [2, 0.5, "never"]
