"""A command does what it says, or says that it did not; and what it costs does not grow with a run's length."""

import json
import shutil
import subprocess
import sys

import pytest

from launcher.runs import events
from support import wait_until

pytestmark = pytest.mark.slow

SCRIPT = ("job=script", "device=cpu")


def reporting(**figures):
    return "--", "sh", "-c", 'echo "$0" > $RETORTA_RUN_DIR/metrics.json', json.dumps(figures)


def test_a_sweep_with_missing_points_says_so_until_its_command_is_repeated(retorta):
    words = *SCRIPT, "name=s", "-m", "seed=range(3)", *reporting(valid_loss=1)
    retorta(*words)
    shutil.rmtree(retorta.folder / "runs/s-1")
    for verb in (("status",), ("status", "s"), ("compare", "s"), ("show", "s"), ("report", "s")):
        assert "lacks 1 of its 3 points" in retorta(*verb).stderr
    assert "lacks 1 of its 3 points" in (retorta.folder / "s.html").read_text()
    assert "seed=range(3)" in retorta("resume", "s", expect=1).stdout
    assert "lacks 1" in retorta.refuses("export", "s")
    assert "lacks 1" in retorta.refuses(*SCRIPT, "after=s", "--", "true")
    points = json.loads(retorta("--json", *words).stdout)["points"]
    assert [point["name"] for point in points] == ["s-0", "s-1", "s-2"]
    assert retorta("status").stderr == ""


@pytest.mark.parametrize("name", [(), ("name=s",)], ids=["unnamed", "named"])
def test_a_point_is_the_same_run_whatever_its_neighbours(retorta, name):
    def runs(*values):
        points = json.loads(retorta(*SCRIPT, *name, "-m", *values, "--json", "--", "true").stdout)["points"]
        return [point["name"] for point in points]

    (alone,) = runs("mem=2G")
    small, middle = runs("mem=1G,2G")
    assert middle == alone != small
    assert runs("mem=1G") == [small]
    assert runs("mem=2G,3G", "seed=0,1")[0] == middle


def test_resume_straight_after_cancel_goes_on(retorta):
    line = 'trap "sleep 2; touch saved; exit" TERM; [ -e saved ] || { touch begun; sleep 300 & wait; }'
    first = retorta.start(*SCRIPT, "name=a", "--", "sh", "-c", line)
    wait_until((retorta.folder / "runs/a/work/begun").exists)
    retorta("cancel", "a")
    retorta("resume", "a")
    first.wait(60)
    assert [attempt["outcome"] for attempt in retorta.status("a")["attempts"]] == ["cancelled", "completed"]


def test_a_change_to_a_completed_run_is_refused(retorta):
    retorta(*SCRIPT, "name=a", "--", "true")
    assert "train.epochs was not changed" in retorta.refuses("resume", "a", "train.epochs=3")
    assert "the code was not changed" in retorta.refuses("resume", "a", "--refreeze")
    assert "not applied" not in retorta(*SCRIPT, "name=a", "--", "true").stdout


def test_a_failed_programs_last_lines_are_in_status(retorta):
    retorta(*SCRIPT, "name=a", "--", "python", "-c", 'print("\\x1b[2J"); open("absent.csv")', expect=1)
    for words in (("status",), ("status", "a")):
        assert "No such file or directory: 'absent.csv'" in (printed := retorta(*words).stdout)
        assert "\x1b" not in printed


def test_an_errors_escape_codes_do_not_reach_the_terminal(retorta):
    retorta.add_job(code='def run(job):\n    raise ValueError("\\x1b[2Jbad")')
    printed = retorta("job=count", "device=cpu", "name=a", expect=1).stdout
    printed += "".join(retorta(*words).stdout for words in (("status",), ("status", "a"), ("show", "a")))
    assert "[2Jbad" in printed
    assert "\x1b" not in printed


def test_a_programs_own_figures_are_ranked_and_no_direction_is_guessed(retorta):
    for name, value in (("low", 1), ("high", 2)):
        retorta(*SCRIPT, f"name={name}", *reporting(tokens_per_s=value, exact_match=value / 4, zorp=value))

    def ranks(*words):
        return {
            row["name"]: row["rank"]
            for row in map(json.loads, retorta("compare", "--json", *words).stdout.splitlines())
        }

    for words in ((), ("--by", "exact_match"), ("--by", "tokens_per_s"), ("--by", "zorp:max")):
        assert ranks(*words) == {"high": 1, "low": 2}
    assert ranks("--by", "zorp") == {"high": None, "low": None}
    assert "--by zorp:max" in retorta("compare", "--by", "zorp").stdout


def test_a_forked_pool_can_be_terminated_without_stopping_the_run(retorta):
    retorta.add_job(
        code="""
        import multiprocessing, time

        def run(job):
            for pause in (0, 0.3):
                with multiprocessing.get_context("fork").Pool(2) as pool:
                    pool.map_async(time.sleep, [1000, 1000])
                    time.sleep(pause)
            job.report(stopped=job.stop_requested)
        """
    )
    assert retorta.start("job=count", "device=cpu", "name=a").wait(120) == 0
    assert retorta.status("a")["metrics"] == {"stopped": False}


def test_a_long_run_is_read_in_little_memory_and_status_reads_it_only_once(retorta, monkeypatch):
    retorta(*SCRIPT, "name=a", *reporting(valid_loss=1))
    file, count = retorta.folder / "runs/a/events.jsonl", 150_000
    step = {"event": "step", "time": 1, "attempt": 1, "loss": 1.5, "lr": 0.1, "tokens_per_s": 9.0, "step": "STEP"}
    with file.open("a") as lines:
        lines.write(json.dumps({"event": "sample", "prompt": "x" * 2**21, "answer": "y", "expected": "z"}) + "\n")
        lines.writelines(json.dumps(step).replace('"STEP"', str(number)) + "\n" for number in range(count))
    measuring = "import resource, sys, launcher.cli as c; c.main(sys.argv[1:]); print(resource.getrusage(0).ru_maxrss)"
    peak = {}
    for verb in ("logs", "status", "compare", "report"):
        printed = subprocess.check_output(
            [sys.executable, "-c", measuring, verb, "a"], cwd=retorta.folder, env=retorta.environment
        )
        peak[verb] = int(printed.split()[-1]) / 1024
    assert max(peak.values()) < peak["logs"] + 50
    assert (retorta.folder / "a.html").stat().st_size < 2**18

    parsed = []
    monkeypatch.setattr(events, "_kind_of", parsed.append)
    assert events.summary(file, file.parent / "state/events-index.json")[-1]["step"] == count - 1
    assert parsed == []
