"""Intervals and the paired test: against SciPy, and by how often they are wrong in simulations."""

import dataclasses
import io

import numpy as np
import pytest
from scipy import stats

from judged import Judged, answers, classes
from launcher.results.significance import mean_difference, paired_test
from retorta_ml.evaluation.intervals import Moments
from retorta_ml.evaluation.metrics import OF_CLASSES
from retorta_ml.evaluation.tally import FullTally, Tally


def moments(values):
    found = Moments()
    for value in values:
        found.add(float(value))
    return found


def tallied(predictions, names):
    """The figures, and the rows' values."""
    tally = FullTally(dict.fromkeys(names, "higher"), {}, io.BytesIO(), of_classes="chrf" not in names)
    for prediction in predictions:
        tally.add(prediction)
    figures = tally.finish(table := io.BytesIO(), lambda: None)
    return figures, np.load(io.BytesIO(table.getvalue()))


def value_of(predictions, name):
    tally = Tally({name: "higher"}, {}, of_classes=name != "chrf")
    for prediction in predictions:
        tally.add(prediction)
    return tally.values()[name]


def guesses(generator, labels, skill=0.7):
    return np.where(generator.random(len(labels)) < skill, labels, generator.integers(3, size=len(labels)))


@pytest.mark.parametrize(("right", "rows"), [(0, 1), (1, 1), (0, 16), (16, 16), (3, 16), (412, 1000)])
def test_a_shares_interval_is_wilsons(right, rows):
    found = moments([1] * right + [0] * (rows - right)).bounded(right / rows)
    assert (found.low, found.high) == pytest.approx(stats.binomtest(right, rows).proportion_ci(method="wilson"))


@pytest.mark.parametrize("rows", [2, 3, 4, 5, 6, 12, 500])
def test_an_unbounded_scores_interval_is_students(rows):
    values = np.random.default_rng(rows).normal(30, 8, rows)
    found, expected = moments(values).unbounded(), stats.ttest_1samp(values, 0).confidence_interval()
    assert found.high - found.low == pytest.approx(expected.high - expected.low, rel=2e-3)
    assert found.high + found.low == pytest.approx(2 * values.mean())


@pytest.mark.parametrize("rows", [5, 16, 200])
@pytest.mark.parametrize("shape", [(5, 5), (0.3, 0.3), (0.2, 2), (4, 0.3)])
def test_a_mean_scores_interval_holds_the_truth(rows, shape):
    samples = map(moments, np.random.default_rng(0).beta(*shape, size=(600, rows)))
    found = [sample.bounded(sample.mean) for sample in samples]
    coverage = np.mean([figure.low <= shape[0] / sum(shape) <= figure.high for figure in found])
    assert 0.93 <= coverage <= (0.99 if rows == 200 else 1)


@pytest.mark.parametrize("shares", [(0.4, 0.3, 0.3), (0.85, 0.1, 0.05)])
def test_macro_f1s_interval_holds_the_truth(shares):
    generator, shares = np.random.default_rng(0), np.array(shares)
    truth = np.mean(2 * 0.8 * shares / (shares + 0.7 * shares + 0.1))
    samples = generator.choice(3, size=(300, 40), p=shares)
    found = [tallied(classes(guesses(generator, labels), labels), ["macro_f1"])[0]["macro_f1"] for labels in samples]
    assert np.mean([figure.low <= truth <= figure.high for figure in found]) >= 0.92


@pytest.mark.parametrize("name", ["chrf", "macro_f1", "macro_precision", "macro_recall"])
def test_a_pooled_figures_row_values_are_the_jackknifes(name):
    generator = np.random.default_rng(0)
    if name in OF_CLASSES:
        predictions = classes(guesses(generator, labels := generator.integers(3, size=20)), labels)
    else:
        predictions = answers([["".join(generator.choice(list("abç"), size)) for _ in "12"] for size in range(1, 21)])
    left_out = np.array([value_of(predictions[:row] + predictions[row + 1 :], name) for row in range(20)])
    expected = value_of(predictions, name) + 19 * (left_out.mean() - left_out)
    assert tallied(predictions, [name])[1][name] == pytest.approx(expected)


@pytest.mark.parametrize(("wins", "losses"), [(5, 0), (6, 0), (3, 3), (9, 21), (50_400, 50_000)])
def test_right_and_wrong_get_mcnemars_exact_test(wins, losses):
    found = mean_difference(np.repeat([1.0, -1.0, 0.0], [wins, losses, 40]))
    assert found.p_value == pytest.approx(stats.binomtest(wins, wins + losses).pvalue)
    assert (found.low > 0 or found.high < 0) == (found.p_value < 0.05)


@pytest.mark.parametrize(("rows", "tolerance"), [(4, 1e-9), (12, 1e-9), (60, 0.02), (2100, 0.03)])
def test_scores_get_scipys_permutation_test(rows, tolerance):
    differences = np.random.default_rng(rows).normal(0.4 / rows**0.5, 0.3, rows).round(2)
    expected = stats.permutation_test(
        [differences], np.mean, permutation_type="samples", n_resamples=5000, batch=500, rng=0
    )
    found = mean_difference(differences)
    assert found.p_value == pytest.approx(expected.pvalue, abs=tolerance)
    assert mean_difference(-differences[::-1]).p_value == pytest.approx(found.p_value)


def test_two_classifiers_that_are_as_good_seldom_seem_to_differ():
    generator, p_values = np.random.default_rng(0), []
    for labels in generator.choice(3, size=(200, 40), p=(0.7, 0.2, 0.1)):
        first, second = (tallied(classes(guesses(generator, labels), labels), ["macro_f1"])[1] for _ in "12")
        p_values.append(mean_difference(first["macro_f1"] - second["macro_f1"]).p_value)
    assert 0.01 <= np.mean(np.array(p_values) < 0.05) <= 0.09


def test_runs_are_paired_by_their_rows_content():
    right = answers([("sim", "sim")] * 10)
    wrong = [dataclasses.replace(prediction, text="não") for prediction in right]
    first = Judged([*right[:8], right[0], wrong[0]]).record().run
    second = Judged([right[9], *wrong[7:1:-1], right[0], wrong[0]]).record().run
    found = paired_test(first, second, "test_exact_match")
    assert (found.rows, found.value, found.p_value) == (8, 7 / 8, pytest.approx(2 / 2**7))
    assert 0 < found.low < found.value < found.high <= 1
    assert paired_test(second, first, "test_exact_match").high == -found.low
    same = paired_test(first, first, "test_chrf")
    assert (same.rows, same.value, same.p_value, same.low) == (10, 0, 1, -same.high)


def test_the_difference_in_a_pooled_figure_is_that_of_the_printed_figures():
    labels = [0, 0, 0, 0, 0, 1, 1, 2]
    first, second = (Judged(classes(given, labels)).record() for given in ([0, 0, 0, 1, 0, 1, 1, 2], [0] * 8))
    found = paired_test(first.run, second.run, "test_macro_f1")
    assert found.value == pytest.approx(first.values["macro_f1"] - second.values["macro_f1"])


def test_runs_that_cannot_be_paired_have_no_test():
    first, other = (Judged(answers([("sim", reference)])).record().run for reference in ("sim", "não"))
    assert paired_test(first, other, "test_rouge_l") is None
    assert paired_test(first, first, "test_loss") is paired_test(first, first, "valid_rouge_l") is None
    table = first.path / "scores/test.npy"
    table.write_bytes(table.read_bytes()[:-5])
    assert paired_test(first, first, "test_rouge_l") is None
