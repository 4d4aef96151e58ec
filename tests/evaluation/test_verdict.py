"""Whether a teacher would help, and whether it did."""

import numpy as np
import pytest

from retorta_ml.evaluation.verdict import Scored, give_verdict, why_no_help

BETTER = {"accuracy": "higher"}


@pytest.fixture
def scored(tmp_path):
    def of(right, loss=1.0, **faults):
        """A model that has the first `right` of 100 rows right."""
        rows = [(row, row < right) for row in range(100)]
        np.save(file := tmp_path / f"{right}.npy", np.array(rows, [("row key", "i8"), ("accuracy", "f8")]))
        others = {name: {"value": value} for name, value in ({"loss": loss} | faults).items()}
        return Scored({"accuracy": {"value": right / 100, "low": 0, "high": 1}, **others}, file)

    return of


@pytest.mark.parametrize(
    ("right", "loss", "helps"), [(70, 2.0, True), (30, 0.5, False), (51, 2.0, False), (49, 0.5, True)]
)
def test_answers_decide_and_the_loss_only_within_noise(scored, right, loss, helps):
    assert (why_no_help(scored(right, loss), scored(50), BETTER) is None) == helps


def test_a_teacher_that_seldom_stops_would_not_help_whatever_it_scores(scored):
    sound = dict(empty_share=0, unfinished_share=0, repeating_share=0)
    teacher = scored(90, **sound | {"unfinished_share": 0.8})
    assert why_no_help(teacher, scored(50, **sound), BETTER) == "gives unfinished answers to 80% of the prompts"


@pytest.mark.parametrize(
    ("right", "opening", "helped"),
    [(80, "The teacher helped:", True), (52, "The teacher did not help beyond noise:", None),
     (40, "The teacher did not help:", False)],
)  # fmt: skip
def test_the_verdict_opens_with_whether_the_teacher_helped(scored, right, opening, helped):
    sides = {"teacher": scored(90), "student": scored(right), "baseline": scored(50)}
    verdict = give_verdict(sides, BETTER, None, is_ignored=False)
    assert verdict.verdict.startswith(opening)
    assert (verdict.helped, verdict.gap_closed) == (helped, pytest.approx((right - 50) / 40))


def test_without_a_baseline_no_help_is_claimed(scored):
    verdict = give_verdict({"teacher": scored(90), "student": scored(80)}, BETTER, None, is_ignored=False)
    assert (verdict.helped, verdict.gap_closed) == (None, None)
    assert "job.baseline=true" in verdict.verdict
