"""`compare`, `status` and `show` on runs whose answers were judged."""

import csv
import io
import itertools
import json

import numpy as np
import pytest
from scipy.stats import binomtest

from judged_runs import add_answering_job, compared
from launcher.results.comparison import compare
from launcher.results.history import read_histories
from launcher.runs.folder import RunFolder

pytestmark = pytest.mark.slow


def said(retorta, *words):
    return " ".join(retorta(*words).stdout.split())


@pytest.mark.parametrize(
    ("names", "by", "ranked"),
    [
        (["blank", "good"], "valid_rouge_l", ["good", "blank"]),
        (["blank", "good", "teacher"], "test_rouge_l", ["teacher", "good", "blank"]),
        (["silent", "blank", "good"], "valid_rouge_l", ["good", "blank"]),
        (["silent", "teacher", "good"], "test_rouge_l", ["teacher", "good"]),
        (["silent", "good"], "valid_loss", ["silent", "good"]),
    ],
)
def test_answers_rank_the_runs_in_whatever_order_they_are_named(retorta, judged, names, by, ranked):
    histories = read_histories([RunFolder(retorta.folder / "runs" / name) for name in judged(*names)])
    for order in itertools.permutations(histories):
        comparison = compare(order)
        assert (comparison.by.name, [row.name for row in comparison.rows if row.rank]) == (by, ranked)


def test_a_run_without_answers_is_named_with_the_way_to_get_them(retorta, judged):
    judged("good", "close", "silent")
    assert "Not ranked, for lack of valid_rouge_l: silent. `retorta job=evaluate" in said(retorta, "compare")
    assert "the answers of silent were not judged" in said(retorta, "compare", "good", "silent")


def test_each_figure_ranks_in_its_own_direction(retorta, judged):
    judged("good", "blank")
    for by, best in (("valid_loss", "blank"), ("test_chrf", "good"), ("valid_empty_share", "good")):
        assert compared(retorta, "--by", by)[0]["name"] == best


def test_a_lead_is_told_from_noise(retorta, judged):
    judged("good", "close", "blank")
    good, close, blank = compared(retorta, "--by", "test_exact_match")
    assert good["lead_of_best"] is None
    assert good["intervals"]["test_exact_match"]["low"] < 0.8 < good["intervals"]["test_exact_match"]["high"]
    for row, wins in ((close, 4), (blank, 28)):
        lead = row["lead_of_best"]
        assert (lead["best"], lead["rows"], lead["significant"]) == ("good", 40, wins == 28)
        assert (lead["value"], lead["p_value"]) == pytest.approx((wins / 40, binomtest(wins, wins).pvalue))
    text = said(retorta, "compare", "--by", "test_exact_match")
    assert "good is ahead of close by 10.0 points [" in text
    assert "on the 40 rows that both answered: this may be noise (p = 0.125, paired test)." in text
    assert "more than noise (p < 0.001" in text
    assert "blank is ahead of close by 60.0 points [" in said(retorta, "compare", "--by", "test_exact_match:min")

    sheet = list(csv.DictReader(io.StringIO(retorta("compare", "--by", "test_exact_match", "--csv").stdout)))
    assert float(sheet[0]["valid_chrf_low"]) == good["intervals"]["valid_chrf"]["low"]
    assert float(sheet[1]["lead_of_best_p_value"]) == close["lead_of_best"]["p_value"]


def test_what_spoils_a_comparison_is_said(retorta, judged):
    judged("good", "close", "sampled", "elsewhere", "blank")
    rows = {row["name"]: row for row in compared(retorta)}
    assert [name for name, row in rows.items() if row["other_data"]] == ["elsewhere"]
    assert (rows["elsewhere"]["lead_of_best"], rows["sampled"]["lead_of_best"]["rows"]) == (None, 20)
    text = said(retorta, "compare")
    for name, words in (
        ("elsewhere", "other data"),
        ("sampled", "from 20 to 40 of the validation rows"),
        ("sampled", "different generate.temperature"),
        ("sampled", "3 of the 40 test rows also occur in the training data"),
        ("blank", "50% of the validation answers are empty"),
    ):
        assert any(words in warning for warning in rows[name]["warnings"])
        assert words in text
    assert [row["warnings"] for row in compared(retorta, "good", "close")] == [[], []]
    answer = retorta("compare", "--format", "csv")
    assert "other data" in answer.stderr
    assert len(list(csv.reader(io.StringIO(answer.stdout)))) == 1 + len(rows)


def test_the_same_rows_under_another_name_are_the_same_data(retorta, judged):
    judged("good", "teacher")
    config = retorta.folder / "runs/teacher/config.yaml"
    config.write_text(config.read_text().replace("test: null", "test: copy.csv"))
    teacher, good = compared(retorta)
    assert teacher["settings"]["data.test"] == "copy.csv"
    assert teacher["other_data"] == good["other_data"] == []


def test_the_table_fits_the_terminal_and_says_what_it_left_out(retorta, judged):
    judged("good", "close", "teacher", "marked")
    retorta.environment["COLUMNS"] = "80"
    lines = retorta("compare").stdout.splitlines()
    assert max(map(len, lines)) <= 80
    assert "test_rouge_l" in lines[0]
    assert "% [" in lines[1]
    assert any(line.startswith("No room for") for line in lines)
    lines = retorta("compare", "--columns", "train.lr,valid_loss,test_empty_share").stdout.splitlines()
    assert lines[0].split() == ["#", "name", "train.lr", "valid_loss", "test_empty_share"]
    assert "did you mean test_chrf?" in retorta.refuses("compare", "--columns", "test_chrff")
    assert "choose one" in retorta.refuses("compare", "--format", "latex", "--json")
    assert "drop --columns" in retorta.refuses("compare", "--csv", "--columns", "seed")


def test_seeds_are_averaged_for_each_setting(retorta, judged):
    add_answering_job(retorta)
    retorta("job=answer", "device=cpu", "name=s", "job.splits=valid", "-m", "job.right=2,6", "seed=0,1,3")
    words = "s", "--over", "seed", "--by", "valid_exact_match"
    for group, right in zip(compared(retorta, *words), (6, 2), strict=True):
        values = (right + np.array([0, 1, 3])) / 10
        assert (group["settings"], group["over"], group["warnings"]) == ({"job.right": right}, {"seed": [0, 1, 3]}, [])
        found = [group[kind]["valid_exact_match"] for kind in ("figures", "deviations", "counts")]
        assert found == pytest.approx([values.mean(), values.std(ddof=1), 3])
    assert "1 6 3 73.3% ± 15.3" in said(retorta, "compare", *words)
    assert "| 1 | 6 | 3 | **73.3%** ± 15.3 |" in said(retorta, "compare", *words, "--format", "markdown")
    assert r"1 & 6 & 3 & \textbf{73.3\%} $\pm$ 15.3 &" in said(retorta, "compare", *words, "--format", "latex")
    best, _ = csv.DictReader(io.StringIO(retorta("compare", *words, "--csv").stdout))
    assert float(best["valid_exact_match_deviation"]) == pytest.approx(0.15275, abs=1e-5)
    assert [group["runs"] for group in compared(retorta, "s", "--over", "job.right")][-1] == ["s-0", "s-3"]
    assert len(compared(retorta, "s", "--over", "job.right,seed")) == 1

    (retorta.folder / "runs/s-5/state/attempt-1.json").unlink()
    text = said(retorta, "compare", *words)
    assert "Left out, as they have not completed: s-5." in text
    assert "not all over the same values of seed" in text
    assert compared(retorta, "s-0", "--over", "seed")[0]["deviations"]["valid_loss"] is None
    assert "did you mean seed?" in retorta.refuses("compare", "s", "--over", "sead")


def test_status_and_show_tell_the_figures_with_their_intervals_and_warnings(retorta, judged):
    judged("blank", "_$three$")
    interval = json.loads(retorta("show", "blank", "--json").stdout)["intervals"]["test_exact_match"]
    brackets = f"[{100 * interval['low']:.1f}, {100 * interval['high']:.1f}]"
    status, shown = said(retorta, "status", "blank"), said(retorta, "show", "blank")
    assert f"test_exact_match 10.0% {brackets}" in status
    assert f"test_exact_match 10.0% 95% interval {brackets}" in shown
    assert "test_repeating_share" not in status
    for text in (status, shown):
        assert "runs/blank/predictions.jsonl" in text
        assert text.count("answers are empty") == 2
        assert text.count("train it for longer") == 1
    assert "Classes, on 40 test rows class rows precision recall f1" in said(retorta, "show", "_$three$")


@pytest.mark.parametrize("content", ['{"test": ', '{"test": {"accuracy": 0.9}}'])
def test_files_of_those_names_that_a_users_job_wrote_trouble_no_verb(retorta, judged, content):
    judged("good", "close")
    for name in ("evaluation.json", "predictions.jsonl"):
        retorta.write(f"runs/good/{name}", content)
    for verb in ("status", "show", "report"):
        retorta(verb, "good")
    retorta("report", "close", "good")
    assert [row["name"] for row in compared(retorta)] == ["good", "close"]


def test_the_rows_that_a_model_got_wrong_go_to_a_spreadsheet(retorta, judged):
    judged("many", "good", "silent")
    rows = list(csv.DictReader(retorta("show", "many", "--mistakes").stdout.splitlines()))
    assert [int(row["row"]) for row in rows] == [row for row in range(40) if row % 10 >= 3]
    assert rows[0] == dict(row="3", prompt="x a test 3?", reference="x3", prediction="x4", probability="0.53")
    written = [json.loads(line) for line in retorta("show", "good", "--mistakes", "--json").stdout.splitlines()]
    assert [(row["row"], row["score"] < 1) for row in written] == [(row, True) for row in range(40) if row % 10 >= 8]
    assert "has no judged answers" in retorta("show", "silent", "--mistakes", expect=2).stderr
    assert "for one run" in retorta("show", "many", "good", "--mistakes", expect=2).stderr
