"""Sweeps and chains on a laptop, and the Python API."""

import json
import os
import signal
import sys

import pytest

from support import wait_until

pytestmark = pytest.mark.slow

COUNT = ("job=count", "device=cpu")
SCRIPT = ("job=script", "device=cpu")


def states(retorta, name):
    return [json.loads(line)["state"] for line in retorta("status", name, "--json").stdout.splitlines()]


def gated(retorta, then="true"):
    """A command that runs until the test lets it go."""
    return "--", "sh", "-c", f'until [ -e "$0" ]; do sleep 0.05; done; {then}', retorta.folder / "go"


def test_points_run_in_turn_and_asking_again_finds_them(retorta):
    retorta.add_job()
    words = (*COUNT, "-m", "job.word=olá,1.10", "seed=range(2)", "--json")
    sweep = json.loads(retorta(*words).stdout)
    assert [tuple(point["values"].values()) for point in sweep["points"]] == [
        ("olá", "0"), ("olá", "1"), ("1.10", "0"), ("1.10", "1")
    ]  # fmt: skip
    times = [point["attempts"][0][moment] for point in sweep["points"] for moment in ("started", "ended")]
    assert times == sorted(times)
    assert states(retorta, sweep["name"]) == ["completed"] * 4
    assert json.loads(retorta(*words).stdout) == sweep
    assert json.loads(retorta(*COUNT, "job.word=olá", "seed=1", "--json").stdout)["name"] == sweep["points"][1]["name"]


def test_resume_reruns_only_what_failed(retorta):
    command = "--", "sh", "-c", '[ "$RETORTA_SEED" != 1 ] || [ -e "$0" ]', retorta.folder / "mended"
    printed = retorta(*SCRIPT, "name=s", "-m", "seed=0,1,2", *command, expect=1).stdout
    assert "2 completed, 1 failed" in printed
    assert "retorta resume s" in printed
    retorta.write("mended", "")
    points = json.loads(retorta("resume", "s", "--json").stdout)["points"]
    assert [(point["name"], len(point["attempts"])) for point in points] == [("s-0", 1), ("s-1", 2), ("s-2", 1)]


def test_a_named_sweep_can_be_extended_but_not_replaced(retorta):
    retorta(*SCRIPT, "name=s", "-m", "seed=0,1", "--", "true")
    assert "2 point(s) are already" in retorta(*SCRIPT, "name=s", "-m", "seed=2,1,0", "--", "true").stdout
    assert states(retorta, "s") == ["completed"] * 3
    assert "job.command was" in retorta.refuses(*SCRIPT, "name=s", "-m", "seed=0,1", "--", "false")
    assert "is not a run" in retorta.refuses(*SCRIPT, "name=s", "--", "true")
    assert "is not a sweep" in retorta.refuses(*SCRIPT, "name=s-0", "-m", "seed=0,1", "--", "true")


def test_points_that_differ_only_in_resources_are_runs_and_repeats_are_not(retorta):
    words = (*SCRIPT, "-m", "mem=1G,2G", "train.lr=1e-4,0.0001", "--dry-run", "--json", "--", "true")
    points = json.loads(retorta(*words).stdout)["points"]
    assert [point["config"]["mem"] for point in points] == ["1G", "2G"]
    assert len({point["name"] for point in points}) == 2
    assert not (retorta.folder / "runs").exists()


def test_a_sweep_of_a_fresh_job_starts_afresh(retorta):
    for _ in range(2):
        retorta("job=gpucheck", "device=cpu", "-m", "seed=0,1")
    assert len(list(retorta.folder.glob("runs/*/run.json"))) == 4


def test_one_wrong_point_refuses_the_sweep(retorta):
    assert "At the point seed=-1:" in retorta.refuses(*SCRIPT, "-m", "seed=0,-1", "--", "true")
    assert "add -m" in retorta.refuses(*SCRIPT, "seed=0,1", "--", "true")


def test_cancel_skips_a_point_and_ctrl_c_stops_them_all(retorta):
    process = retorta.start(*SCRIPT, "name=s", "-m", "seed=range(4)", *gated(retorta))
    wait_until(lambda: retorta.events("s-0", "command"))
    assert states(retorta, "s") == ["running", "pending", "pending", "pending"]
    retorta("cancel", "s-1", "s-0")
    wait_until(lambda: retorta.events("s-2", "command"))
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(60) == 1
    assert states(retorta, "s") == ["cancelled"] * 4
    assert [bool(retorta.events(f"s-{number}")) for number in range(4)] == [True, False, True, False]
    retorta.write("go", "")
    retorta("resume", "s")


def test_a_child_waits_for_its_parent_and_gets_its_result(retorta):
    save = 'mkdir "$RETORTA_RUN_DIR/model"; echo pesos > "$RETORTA_RUN_DIR/model/w"'
    parent = retorta.start(*SCRIPT, "name=parent", *gated(retorta, save))
    wait_until(lambda: retorta.events("parent", "command"))
    words = (*SCRIPT, "name=child", "job.model=run:parent", "--", "cat", "{job.model}/w")
    child = retorta.start(*words)
    wait_until((retorta.folder / "runs/child/state/submission.json").exists)
    assert retorta.status("child")["state"] == "pending"
    retorta.write("go", "")
    assert (parent.wait(60), child.wait(60)) == (0, 0)
    assert "pesos" in retorta("logs", "child").stdout
    assert "already completed" in retorta(*words).stdout


def test_a_child_is_checked_again_on_its_parents_result(retorta):
    retorta.add_job(
        code="""
        from launcher.api import RequestError

        def check(preflight):
            if preflight.settings.word not in preflight.unfinished:
                raise RequestError("The result does not suit.")

        def run(job): ...
        """
    )
    parent = retorta.start(*SCRIPT, "name=parent", *gated(retorta))
    wait_until(lambda: retorta.events("parent", "command"))
    child = retorta.start(*COUNT, "name=child", "job.word=run:parent")
    wait_until((retorta.folder / "runs/child/state/submission.json").exists)
    retorta.write("go", "")
    assert (parent.wait(60), child.wait(60)) == (0, 1)
    assert retorta.status("child")["cause"] == "The result does not suit."


def test_a_parents_failure_cancels_the_child_with_its_cause(retorta):
    parent = retorta.start(*SCRIPT, "name=parent", *gated(retorta, "exit 5"))
    wait_until(lambda: retorta.events("parent", "command"))
    child = retorta.start(*SCRIPT, "name=child", "after=parent", "--", "true")
    wait_until((retorta.folder / "runs/child/state/submission.json").exists)
    retorta.write("go", "")
    assert (parent.wait(60), child.wait(60)) == (1, 1)
    status = retorta.status("child")
    assert (status["state"], status["attempts"]) == ("cancelled", [])
    assert "parent" in status["cause"]
    assert "status 5" in status["cause"]
    assert "resume it first" in retorta.refuses("resume", "child")
    assert "resume it first" in retorta.refuses(*SCRIPT, "after=parent", "--", "echo")
    retorta("resume", "child", "after=null")


@pytest.mark.parametrize(
    ("word", "said"),
    [
        ("after=s-9", "no run s-9"),
        ("job.model=run:s", "must name one run"),
        ("job.model=run:", "must name one run"),
        ("job.model=run:s-0", "has no model/"),
    ],
)
def test_wrong_parents(retorta, word, said):
    retorta(*SCRIPT, "name=s", "-m", "--", "true")
    assert said in retorta.refuses("job=finetune", word)


def test_the_python_api_sees_edits_and_raises_refusals(retorta):
    retorta.add_job(code="def run(job):\n    1 / 0\n")
    notebook = retorta.write(
        "notebook.py",
        """
        import pathlib, pytest
        from launcher import api

        run = api.submit("job=count", "device=cpu", "name=a")
        assert (run.wait(0).state, run.config().job["steps"]) == ("failed", 2)
        assert "ZeroDivisionError" in run.log()
        pathlib.Path("jobs/count.py").write_text("def run(job):\\n    job.event('eval', loss=job.config.seed)\\n")
        run.resume("mem=2G", refreeze=True)
        assert api.get_run("a").status().state == "completed"
        with pytest.raises(api.RequestError, match="did you mean seed"):
            api.submit("job=count", "sed=1")
        with pytest.raises(api.RequestError, match="list of words"):
            api.submit("job=script", command="echo 1")
        points = api.sweep("job=count", "device=cpu", "name=s", "seed=3,4")
        assert [point.events("eval")[0]["loss"] for point in points] == [3, 4]
        assert api.list_runs("s") == points
        assert api.list_runs() == [run, *points]
        api.submit("job=script", "device=cpu", command=["echo", "olá"]).cancel()
        """,
    )
    result = retorta.call(sys.executable, notebook)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "\nolá\n" in result.stdout
