import json

import pytest

from support import wait_until

pytestmark = pytest.mark.slow


def files_in(retorta):
    return {
        str(path.relative_to(retorta.folder / "runs")) for path in retorta.folder.glob("runs/**/*") if path.is_file()
    }


def cleaned(retorta, *words):
    """The files that go."""
    before = files_in(retorta)
    retorta("clean", "--yes", *words)
    return before - files_in(retorta)


@pytest.fixture
def live(retorta, score):
    processes = []

    def start(*words):
        processes.append(retorta.start("job=score", "device=cpu", "name=live", "job.end=never", *words))
        wait_until(lambda: retorta.events("live", "sample"))

    yield start
    for process in processes:
        process.terminate()
        process.wait()


def test_it_only_shows_until_told_and_then_removes_just_that(retorta, score):
    (score("done") / ".draft-1").mkdir()
    retorta.write("runs/done/.draft-1/half", "x")
    before = files_in(retorta)
    assert "add --yes to free 8 KiB" in retorta("clean").stdout
    shown = [json.loads(line) for line in retorta("clean", "--json").stdout.splitlines()]
    assert files_in(retorta) == before
    assert [(item["path"].partition("/runs/")[2], item["bytes"], item["removed"]) for item in shown] == [
        ("done/.draft-1", 1, False),
        ("done/checkpoints", 4096, False),
        (".retorta-cache/teachers", 2048, False),
        (".retorta-cache/tokens", 2048, False),
    ]
    assert cleaned(retorta, "done") == {"done/.draft-1/half", "done/checkpoints/state"}
    assert cleaned(retorta) == {".retorta-cache/teachers/for-done/rows", ".retorta-cache/tokens/t/rows"}
    assert retorta("clean").stdout == "Nothing to remove.\n"
    assert retorta.status("done")["state"] == "completed"


def test_a_stopped_run_keeps_what_it_needs_unless_told(retorta, score):
    score("done")
    score("stopped", "job.end=badly")
    assert cleaned(retorta) == {
        "done/checkpoints/state",
        ".retorta-cache/teachers/for-done/rows",
        ".retorta-cache/tokens/t/rows",
    }
    assert cleaned(retorta, "stopped") == set()
    assert cleaned(retorta, "--stopped") == {"stopped/checkpoints/state", ".retorta-cache/teachers/for-stopped/rows"}
    assert (score("stopped", "job.end=badly") / "checkpoints/state").exists()


def test_a_live_run_keeps_its_own_the_cache_and_what_it_reads(retorta, score, live):
    score("done")
    score("read", "seed=1")
    live("job.word=runs/read/checkpoints/state")
    retorta.write("runs/live/.draft-1/being-written", "x")
    assert cleaned(retorta, "--stopped") == {"done/checkpoints/state"}
    assert cleaned(retorta, "live", "read", "--stopped") == set()
    assert "the running run live may use it" in retorta("clean").stdout


def test_checkpoints_that_may_be_the_result_stay(retorta, score):
    score("modelless", "job.end=quietly")
    (score("linked") / "model/best").symlink_to("../checkpoints/state")
    base = score("base")
    (score("adapted", f"job.word={base}/checkpoints") / "model/adapter_config.json").write_text("{}")
    assert cleaned(retorta, "modelless", "linked", "base", "--stopped") == set()


def test_no_link_is_followed(retorta, score):
    precious = retorta.write("elsewhere/precious", "mine")
    (score("a") / "checkpoints/data").symlink_to(precious.parent)
    for folder in (score("b") / "checkpoints", retorta.folder / "runs/.retorta-cache"):
        folder.rename(retorta.folder / f"moved-{folder.name}")
        folder.symlink_to(precious.parent)
    assert "it is a link" in retorta("clean", "--yes").stdout
    assert precious.read_text() == "mine"
    assert list(retorta.folder.glob("runs/a/checkpoints/*")) == []


def test_a_folder_without_runs_is_left_alone(retorta):
    theirs = retorta.write("home/.cache/pip/wheel", "x")
    retorta("clean", "--yes", "runs_dir=home")
    assert theirs.exists()
