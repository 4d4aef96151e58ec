"""`resume`, and asking twice, on a laptop."""

import json
import os
import signal
import subprocess

import pytest
import yaml

from support import COUNTING_JOB, wait_until

pytestmark = pytest.mark.slow

COUNT = ("job=count", "device=cpu")
BROKEN = "def run(job):\n    1 / 0\n"
PICKY = """
    import dataclasses
    from launcher.api import JobError, JobSettings, setting

    @dataclasses.dataclass
    class Settings(JobSettings):
        steps: int = setting(1, "")
        pause: float = setting(0.0, "", affects_result=False)
        word: str = setting("", "")

    def run(job):
        if not job.settings.pause:
            raise JobError("Too hasty.")
"""


def stored_config(retorta, name):
    return yaml.safe_load((retorta.folder / "runs" / name / "config.yaml").read_text())


def test_a_stopped_run_goes_on_with_new_resources_and_its_frozen_code(retorta):
    retorta.add_job()
    process = retorta.start(*COUNT, "name=a", "job.steps=400", "job.pause=0.1")
    wait_until(lambda: retorta.events("a", "step"))
    assert "cancel it first" in retorta.refuses("resume", "a", "mem=2G")
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(60) == 1
    retorta.add_job(code=BROKEN)
    retorta.hurry("a")
    result = retorta("resume", "a", "mem=2G", "seed=0", "--json")
    assert json.loads(result.stdout)["state"] == "completed"
    assert "mem was auto, is 2G" in result.stderr
    assert [event["step"] for event in retorta.events("a", "step")] == list(range(1, 401))
    assert stored_config(retorta, "a")["mem"] == "2G"
    assert "already completed" in retorta("resume", "a").stdout
    assert len(retorta.status("a")["attempts"]) == 2


def test_only_changes_that_leave_the_result_alone_are_taken(retorta):
    retorta.add_job(code=PICKY)
    retorta(*COUNT, "name=a", expect=1)
    before = stored_config(retorta, "a")
    for word, said in [
        ("seed=1", "change the result of a (seed was 0, is 1)"),
        ("job.steps=9", "job.steps was 2, is 9"),
        ("train.lora_rank=8", "change the result"),
        ("name=b", "another run"),
        ("+cluster=carbono", "another run"),
        ("job=finetune", "keeps its job"),
        ("mme=2G", "no key mme"),
        ("mem.x=2G", "does not fit"),
        ("mem=2", "give it a unit"),
        ("env=other", "drop env="),
        ("after=a", "wait for itself"),
    ]:
        assert said in retorta.refuses("resume", "a", word)
    assert stored_config(retorta, "a") == before
    assert "Name the run" in retorta.refuses("resume", "mem=2G")
    retorta("resume", "a", expect=1)
    retorta("resume", "a", "job.pause=0.5", "job=count", "cluster=local")


def test_refreeze_takes_mended_code_from_anywhere_and_records_it(retorta):
    retorta.add_job(code=BROKEN)
    retorta(*COUNT, "name=a", expect=1)
    retorta.add_job(code=COUNTING_JOB)
    assert "your code has changed" in (refusal := retorta.refuses(*COUNT, "name=a"))
    assert "--refreeze" in refusal
    retorta("resume", "a", expect=1)

    command = [*retorta.command, "resume", str(retorta.folder / "runs/a"), "--refreeze"]
    subprocess.run(command, cwd=retorta.folder / "conf", env=retorta.environment, check=True)
    (event,) = retorta.events("a", "refrozen")
    assert event["code"] != event["code_before"]
    assert event["after_attempt"] == 2
    assert "already completed" in retorta(*COUNT, "name=a").stdout


def test_mended_code_may_have_other_keys(retorta):
    retorta.add_job(code=PICKY)
    retorta(*COUNT, "name=a", expect=1)
    retorta.add_job(
        code=PICKY.replace("pause: float = setting(0.0,", "rest: float = setting(1.0,").replace("pause", "rest")
    )
    retorta("resume", "a", "--refreeze")
    assert "pause" not in stored_config(retorta, "a")["job"]


def test_a_request_without_a_name_finds_a_named_run(retorta):
    retorta.add_job()
    retorta(*COUNT, "name=a")
    assert json.loads(retorta(*COUNT, "--json").stdout)["name"] == "a"
    assert json.loads(retorta(*COUNT, "name=b", "--json").stdout)["name"] == "b"


def test_commands_at_the_same_moment_start_one_run(retorta):
    retorta.add_job()
    processes = [retorta.start(*COUNT, "job.steps=5", "job.pause=0.1") for _ in range(4)]
    assert [process.wait(120) for process in processes] == [0] * 4
    (run,) = retorta.folder.glob("runs/count-*")
    assert len(retorta.status(run.name)["attempts"]) == 1


@pytest.mark.parametrize("holder", ["dead", "old"])
def test_a_command_that_died_while_submitting_blocks_nobody(retorta, holder):
    retorta.add_job()
    ended = subprocess.Popen(["true"])
    ended.wait()
    node = os.uname().nodename if holder == "dead" else "elsewhere"
    claim = retorta.write("runs/.submitting", json.dumps({"node": node, "pid": ended.pid}))
    if holder == "old":
        os.utime(claim, (0, 0))
    retorta(*COUNT)
    assert not claim.exists()


def test_other_data_under_a_used_name_is_refused_and_a_moved_file_is_the_same(retorta):
    data = retorta.write("a.csv", "x\n1\n")
    retorta("job=script", "device=cpu", "name=a", "data.train=a.csv", "--", "true")
    data = data.rename(retorta.folder / "b.csv")
    words = ("job=script", "device=cpu", "name=a", "data.train=b.csv", "--", "true")
    assert "already completed" in retorta(*words).stdout
    data.write_text("x\n2\n")
    assert "data.train has other content" in retorta.refuses(*words)


def test_resume_follows_data_that_has_moved_but_takes_no_other(retorta):
    data = retorta.write("a.csv", "x\n1\n")
    retorta("job=script", "device=cpu", "name=a", "data.train=a.csv", "--", "grep", "-l", "2", "{data.train}", expect=1)
    retorta.write("other.csv", "x\n2\n")
    assert "change the result" in retorta.refuses("resume", "a", "data.train=other.csv")
    data.rename(retorta.folder / "b.csv")
    retorta("resume", "a", "data.train=b.csv", expect=1)
    assert retorta.events("a", "command")[1]["command"][-1] == str(retorta.folder / "b.csv")
