"""The pure decisions behind `status`."""

import pytest

from launcher.runs.folder import Attempt, RunFolder, Submission
from launcher.runs.state import Record, decide
from launcher.slurm.tools import FORGOTTEN, UNREACHABLE, JobState


def attempt(outcome=None, job="7"):
    return Attempt(1, "metano1", job, 1, 0.0, outcome=outcome)


@pytest.mark.parametrize(
    ("submission", "attempts", "job", "state"),
    [
        (Submission("7"), [], UNREACHABLE, "pending"),
        (Submission("7"), [attempt()], UNREACHABLE, "running"),
        (Submission("7"), [attempt()], FORGOTTEN, "failed"),
        (Submission("7"), [attempt()], JobState("PENDING"), "pending"),
        (Submission("7"), [attempt("requeued")], JobState("COMPLETING"), "running"),
        (Submission("7"), [attempt("completed")], FORGOTTEN, "completed"),
        (Submission("7", cancelled=True), [], FORGOTTEN, "cancelled"),
        (Submission("7", cancelled=True), [attempt(job="8")], JobState("RUNNING"), "running"),
        (Submission("8", attempts_before=1), [attempt("failed")], JobState("PENDING"), "pending"),
    ],
)
def test_a_runs_state(submission, attempts, job, state):
    assert decide(Record(submission, attempts), job, alive=False, log="")[0] == state


def test_a_line_cut_short_by_a_crash_costs_no_other_event(tmp_path):
    run = RunFolder(tmp_path)
    run.events_file.write_text('{"event": "one"}\n{"event": "tw')
    run.append_event("three")
    assert [event["event"] for event in run.events()] == ["one", "three"]
