"""The launcher on a laptop, with real processes and signals, and a job that needs no torch."""

import json
import os
import signal
import sys

import pexpect
import psutil
import pytest

from support import wait_until

COUNT = ("job=count", "device=cpu")
LONG = (*COUNT, "name=long", "job.steps=400", "job.pause=0.1")


@pytest.fixture(autouse=True)
def own_job(retorta):
    retorta.add_job()


def start_long(retorta):
    process = retorta.start(*LONG)
    wait_until(lambda: retorta.events("long", "step"))
    return process


def test_a_run_is_reported_by_the_command_status_and_logs(retorta):
    printed = json.loads(retorta(*COUNT, "name=first", "job.word=olá", "--json").stdout)
    assert printed == retorta.status("first")
    assert (printed["state"], printed["step"], printed["metrics"]["word"]) == ("completed", 2, "olá")
    assert [attempt["cause"] for attempt in printed["attempts"]] == [None]
    assert "counted 2" in retorta("logs", "first").stdout
    assert retorta("status").stdout.splitlines()[1].split() == ["first", "completed", "-", "2/2", "1.0000", "-"]


def test_a_run_ends_with_its_figures_before_and_after(retorta):
    retorta.add_job(code="def run(job):\n    job.report(valid_loss_before=3.5, valid_loss=2.25)\n")
    assert "valid_loss  3.5 before, 2.25 after" in retorta(*COUNT).stdout


def test_asking_twice_finds_the_same_run(retorta):
    retorta(*COUNT)
    assert "already completed" in retorta(*COUNT, "mem=2G").stdout
    retorta(*COUNT, "seed=1")
    assert len(list(retorta.folder.glob("runs/count-*"))) == 2


def test_a_name_is_not_reused_for_other_settings(retorta):
    retorta(*COUNT, "name=a")
    assert "job.steps was 2, is 3" in retorta.refuses(*COUNT, "name=a", "job.steps=3")


@pytest.mark.parametrize("how", ["ctrl-c", "cancel", "sigterm"])
def test_a_stopped_run_saves_and_the_same_command_continues_it(retorta, how):
    process = start_long(retorta)
    if how == "cancel":
        retorta("cancel", "long")
    else:
        os.killpg(process.pid, signal.SIGINT) if how == "ctrl-c" else process.terminate()
    assert process.wait(60) == 1
    assert retorta.status("long")["state"] == "cancelled"
    retorta.hurry("long")
    assert "Continuing long" in retorta(*LONG).stdout
    assert [event["step"] for event in retorta.events("long", "step")] == list(range(1, 401))


def test_a_running_run_is_not_started_again(retorta):
    process = start_long(retorta)
    assert "already running" in retorta(*LONG).stdout
    retorta.hurry("long")
    assert process.wait(60) == 0
    assert len(retorta.status("long")["attempts"]) == 1


def test_a_killed_supervisor_leaves_no_orphan_and_blocks_nobody(retorta):
    process = start_long(retorta)
    supervisor, worker = psutil.Process(process.pid).children(recursive=True)
    supervisor.kill()
    assert process.wait(60) == 1
    wait_until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    assert len(retorta.events("long", "step")) < 400
    assert "killed" in retorta.status("long")["cause"]
    retorta.hurry("long")
    retorta(*LONG)


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("1 / 0", "ZeroDivisionError: division by zero"),
        ("import absent_package", "lacks absent_package"),
        ("import os; os.kill(os.getpid(), 9)", "SIGKILL"),
        ("import os; os.abort()", "SIGABRT"),
        ("raise SystemExit(3)", "status 3"),
        ("open('/dev/full', 'wb', 0).write(b'x')", "disk or quota is full"),
    ],
)
def test_a_failure_is_explained_with_exit_status_1(retorta, statement, cause):
    retorta.add_job(code=f"def run(job):\n    {statement}\n")
    assert cause in retorta(*COUNT, "name=bad", expect=1).stdout
    assert retorta.status("bad")["state"] == "failed"


def test_debug_runs_in_the_process_that_was_started_and_always_afresh(retorta):
    retorta.add_job(code="import os\ndef run(job):\n    job.report(pid=os.getpid())\n")
    for name in ("debug-count", "debug-count-2"):
        process = retorta.start(*COUNT, "debug=true")
        assert process.wait(60) == 0
        assert retorta.status(name)["metrics"]["pid"] == process.pid


def test_pdb_works_under_debug(retorta):
    retorta.add_job(code="def run(job):\n    answer = 6 * 7\n    breakpoint()\n")
    words = ["-m", "launcher", *COUNT, "debug=true"]
    terminal = pexpect.spawn(sys.executable, words, cwd=retorta.folder, env=retorta.environment, timeout=60)
    terminal.expect_exact("(Pdb)")
    terminal.sendline("p answer + 1000")
    terminal.expect("1042")
    terminal.sendline("c")
    terminal.expect("completed")


def test_a_terminal_gets_a_progress_bar_and_the_log_plain_lines(retorta):
    environment = retorta.environment | {"TERM": "xterm"}
    terminal = pexpect.spawn(sys.executable, ["-m", "launcher", *LONG], cwd=retorta.folder, env=environment, timeout=60)
    terminal.expect(r"step \d+/400  loss 1.0000  1,234 tokens/s  0:0\d:\d\d left")
    retorta.hurry("long")
    terminal.expect(pexpect.EOF)
    assert not set((retorta.folder / "runs/long/logs/run.log").read_bytes()) & set(b"\r\x1b")


def test_files_in_the_working_folder_shadow_nothing(retorta):
    retorta.may_fork = False
    for name in ("yaml", "psutil", "jinja2"):
        retorta.write(f"{name}.py", "raise SystemExit('shadowed')")
    retorta.write("jobs/__init__.py", "raise SystemExit('shadowed')")
    assert "using the CPU" in retorta("job=gpucheck", "device=cpu").stdout


def test_a_run_on_another_machine_counts_as_live_only_while_its_heart_beats(retorta):
    retorta(*COUNT, "name=a")
    record = retorta.folder / "runs/a/state/attempt-1.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"node": "other", "outcome": None}))
    assert retorta.status("a")["state"] == "running"
    os.utime(record, (0, 0))
    assert retorta.status("a")["state"] == "failed"


def test_a_run_of_a_newer_format_is_not_misread(retorta):
    retorta(*COUNT, "name=a")
    manifest = retorta.folder / "runs/a/run.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    assert "upgrade Retorta" in retorta.refuses("status", "a")


def test_submission_and_supervisor_load_no_torch(retorta, models):
    retorta.environment["PYTHONPROFILEIMPORTTIME"] = "1"
    pair = f"job.teacher={models['gpt2-teacher']}", f"job.student={models['gpt2']}"
    imports = retorta("job=distill", *pair, "+cluster=carbono", "--dry-run").stderr
    assert "retorta_ml.models.locate" in imports
    imports += retorta.call(sys.executable, "-c", "import launcher.runtime.supervisor").stderr
    assert "launcher.runtime.supervisor" in imports
    assert not {"torch", "transformers", "numpy"} & {line.rpartition("|")[2].strip() for line in imports.splitlines()}


@pytest.mark.parametrize(("chosen", "found"), [(None, ["NO", False]), ("YES", ["YES", True])])
def test_no_library_can_fetch_kernels_from_the_hub_unless_the_user_allows_it(retorta, chosen, found):
    retorta.add_job(
        code="""
        import importlib.util, os
        seen = [os.environ.get("USE_HUB_KERNELS"), bool(importlib.util.find_spec("kernels"))]
        def run(job):
            job.report(seen=seen)
        """
    )
    retorta.environment.pop("USE_HUB_KERNELS", None)
    retorta.environment |= {"USE_HUB_KERNELS": chosen} if chosen else {}
    retorta("job=count", "device=cpu", "name=a")
    assert retorta.status("a")["metrics"]["seen"] == found
