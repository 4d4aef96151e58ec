import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from growth_samples import noise, portuguese, tiny
from retorta_ml.vocabulary import OutOfBudget, grow

TEXTS = portuguese(100) + noise(50, seed=0)


def run(kind="byte_level", **settings):
    return grow(tiny(kind), TEXTS, new_tokens=80, min_frequency=2, **settings)


@pytest.fixture
def started(monkeypatch):
    """The processes that the test has started."""
    processes = []

    class Recorded(subprocess.Popen):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            processes.append(self)

    monkeypatch.setattr(subprocess, "Popen", Recorded)
    return processes


@pytest.mark.parametrize(
    ("kind", "workers"), [("byte_level", 3), ("byte_fallback", 2), ("unigram", 2), ("wordpiece", 2)]
)
def test_workers_give_the_serial_result(kind, workers, started):
    assert run(kind, workers=workers, on_fallback=pytest.fail) == run(kind)
    assert [process.returncode for process in started] == [0] * workers


def test_falls_back_when_a_worker_dies(started):
    reasons, killed = [], []

    def kill_the_first():
        if started and not killed:
            killed.append(started[0].pid)
            os.kill(started[0].pid, signal.SIGKILL)
        return False

    assert run(workers=2, memory_is_short=kill_the_first, on_fallback=reasons.append) == run()
    assert reasons == ["a counting worker was killed by signal 9"]
    assert all(process.returncode is not None for process in started)


def test_falls_back_when_the_workers_take_too_much_memory(started):
    reasons = []

    def both_are_running():
        return sum(process.returncode is None for process in started) == 2

    assert run(workers=2, memory_is_short=both_are_running, on_fallback=reasons.append) == run()
    assert reasons == ["memory is too short for counting in workers"]


def test_falls_back_when_no_worker_can_start(monkeypatch, tmp_path):
    reasons = []
    monkeypatch.setattr(sys, "executable", str(tmp_path / "missing"))
    assert run(workers=2, on_fallback=reasons.append) == run()
    assert ["could not start" in reason for reason in reasons] == [True]


@pytest.mark.parametrize("kind", ["byte_level", "unigram"])
def test_gives_up_the_workers_and_then_the_work(kind, started):
    reasons = []
    with pytest.raises(OutOfBudget):
        run(kind, workers=2, memory_is_short=lambda: True, on_fallback=reasons.append)
    assert (len(reasons), started) == (1, [])


@pytest.mark.parametrize("kind", ["byte_level", "unigram"])
def test_stops_at_whichever_poll_finds_memory_short(kind):
    polls = []
    run(kind, memory_is_short=lambda: polls.append(None) or False)
    assert len(polls) > 5
    for last in range(len(polls)):
        answers = itertools.chain([False] * last, [True])
        with pytest.raises(OutOfBudget):
            run(kind, memory_is_short=answers.__next__)


SCRIPT = """
import sys
print("main module ran")
events = []
starts = ("os.fork", "os.posix_spawn", "subprocess.Popen")
sys.addaudithook(lambda event, _: events.append(event) if event in starts else None)
sys.path[:0] = sys.argv[2:]
from growth_samples import portuguese, tiny
from retorta_ml.vocabulary import grow
workers = int(sys.argv[1])
grow(tiny("unigram"), portuguese(9), new_tokens=30, min_frequency=2, workers=workers, on_fallback=print)
print(events.count("subprocess.Popen"), "os.fork" in events)
"""


@pytest.mark.parametrize(("workers", "processes"), [(0, 0), (1, 0), (2, 2)])
def test_no_process_forks_or_imports_torch_or_the_main_module(workers, processes, tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    here = Path(__file__).parent
    result = subprocess.run(
        [sys.executable, script, str(workers), here, here.parents[1]],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert result.stdout.splitlines() == ["main module ran", f"{processes} False"]
    imported = [line.rpartition("|")[2].strip() for line in result.stderr.splitlines()]
    assert imported.count("retorta_ml.vocabulary.words") == 1 + processes
    assert not {"torch", "transformers"} & set(imported)
