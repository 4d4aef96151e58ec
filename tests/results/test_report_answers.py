"""Answers, intervals and classes in the report, and its plots."""

import csv
import json
import tracemalloc

import pytest
from PIL import Image
from sklearn.metrics import confusion_matrix

from browsing import open_report, texts
from judged_runs import MARKUP
from launcher.results.answers import read_side_by_side
from launcher.results.history import read_histories
from launcher.runs.folder import RunFolder
from support import write_jsonl

pytestmark = pytest.mark.slow


def predictions_of(retorta, name, file="predictions.jsonl"):
    return list(map(json.loads, (retorta.folder / "runs" / name / file).read_text().splitlines()))


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_answers_stand_side_by_side_with_the_worst_first(retorta, judged, chromium):
    retorta("report", *judged("blank", "elsewhere", "good", "teacher", "marked"))
    open_report(chromium, retorta.folder / "report.html", 340)
    assert chromium.find_elements("css selector", "script, img, [onerror]") == []
    together = "main > .answers .case"
    rows = zip(*(predictions_of(retorta, name) for name in ("teacher", "good", "blank")), strict=True)
    worst = sorted(rows, key=lambda row: sum(own["scores"]["rouge_l"] for own in row))
    assert texts(chromium, f"{together} > .said") == [row[0]["prompt"] for row in worst]
    first = chromium.find_element("css selector", together)
    assert texts(first, "dt") == ["Reference", "teacher · 0.0%", "good · 0.0%", "blank · 0.0%"]
    assert texts(first, "dd") == ["x é pão quente", "nada", "nada", ""]
    assert texts(chromium, "#runs .case > .said").count(f"{MARKUP} a test 5?") == 1
    assert texts(chromium, ".verdict")[0].startswith("teacher is ahead of good by")


def test_runs_that_answered_different_numbers_of_rows_show_the_shared_ones_first(retorta, judged):
    histories = read_histories([RunFolder(retorta.folder / "runs" / name) for name in judged("good", "sampled")])
    cases = read_side_by_side(histories, "valid_rouge_l", 25).cases
    assert [case.answers[1] is not None for case in cases] == [True] * 20 + [False] * 5
    assert all(case.prompt == f"x a valid {case.row}?" for case in cases)


def test_an_interval_is_drawn_where_its_axis_says_and_a_run_without_steps_has_no_curves(retorta, judged, chromium):
    retorta("report", *judged("teacher"))
    open_report(chromium, retorta.folder / "teacher.html")
    assert chromium.find_elements("id", "training") == []
    figure = json.loads((retorta.folder / "runs/teacher/evaluation.json").read_text())["test"]["figures"]["rouge_l"]
    ticks = chromium.find_elements("css selector", ".intervals .ticks span")
    (left, low), (right, high) = ((t.rect["x"] + t.rect["width"] / 2, float(t.text) / 100) for t in ticks[1:3])
    box = chromium.find_element("css selector", ".whisker").rect
    drawn = [low + (x - left) / (right - left) * (high - low) for x in (box["x"], box["x"] + box["width"])]
    assert drawn == pytest.approx([figure["low"], figure["high"]], abs=0.003)


def test_the_confusion_matrix_is_scikit_learns_and_sure_mistakes_come_first(retorta, judged, chromium):
    retorta("report", *judged("_$three$"), "--to", "a.html")
    open_report(chromium, retorta.folder / "a.html", 340)
    rows, matrix = predictions_of(retorta, "_$three$"), chromium.find_element("css selector", ".matrix")
    labels = [th.get_attribute("textContent") for th in matrix.find_elements("css selector", "tbody th")]
    expected = confusion_matrix([row["reference"] for row in rows], [row["prediction"] for row in rows], labels=labels)
    cells = [td.get_attribute("textContent") for td in matrix.find_elements("tag name", "td")]
    assert [int(cell or 0) for cell in cells] == expected.flatten().tolist()
    assert texts(chromium, ".case dt")[1] == "Answer · wrong · 89% sure"
    assert chromium.find_elements("css selector", "script, img, [onerror]") == []


def test_many_classes_are_merged_on_the_page_and_lose_no_row(retorta, judged, chromium):
    retorta("report", *judged("many"))
    open_report(chromium, retorta.folder / "many.html")
    script = "return [...document.querySelector('.matrix').querySelectorAll('td')].map(cell => +cell.textContent)"
    cells = chromium.execute_script(script)
    assert (len(cells), sum(cells)) == (20 * 20, 40)
    assert "(16 others)" in texts(chromium, ".matrix tbody tr:last-child th")


def test_a_long_file_of_long_answers_takes_little_memory_and_makes_a_small_page(retorta, judged):
    judged("teacher")
    rows = [dict(row=n, prompt=f"{n}", prediction="a " * 2000, scores={"rouge_l": 1 / (n + 1)}) for n in range(5000)]
    write_jsonl(retorta.folder / "runs/teacher/predictions.jsonl", rows)
    histories = read_histories([RunFolder(retorta.folder / "runs/teacher")])
    tracemalloc.start()
    found = read_side_by_side(histories, None, 50)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [case.row for case in found.cases] == list(range(4999, 4949, -1))
    assert peak < 2_000_000
    retorta("report")
    assert (retorta.folder / "teacher.html").stat().st_size < 150_000


def test_answers_that_nothing_judged_are_shown_in_their_order(retorta, judged, chromium):
    judged("teacher")
    (retorta.folder / "runs/teacher/evaluation.json").unlink()
    turns = [dict(role="user", content="Oi"), dict(role="assistant", content="Olá"), dict(role="user", content="E aí?")]
    rows = [dict(prompt="E aí?", prediction="Tudo", messages=turns, finished=False), dict(prompt="b", prediction="c")]
    write_jsonl(retorta.folder / "runs/teacher/predictions.jsonl", rows)
    retorta("report")
    open_report(chromium, retorta.folder / "teacher.html")
    assert texts(chromium, ".case .said") == ["user: Oi", "assistant: Olá", "E aí?", "Tudo", "b", "c"]
    assert texts(chromium, ".case dt") == ["Answer · cut off", "Answer"]


def test_each_chart_is_written_with_its_data(retorta, judged):
    judged("_$three$")
    file = retorta.folder / "runs/_$three$/evaluation.json"
    stored = json.loads(file.read_text())["test"]
    file.write_text(json.dumps({"test": stored}))
    mine = retorta.write("my figures/notes.csv", "mine")
    answer = retorta("report", "--plots", "my figures", "--json")
    assert answer.stderr == ""
    names = "test-figures", "test-confusion", "test-classes", "loss", "attempts"
    files = {f"three-{name}.{kind}" for name in names for kind in ("pdf", "png", "csv")}
    assert {path.name for path in mine.parent.iterdir()} == files | {"notes.csv"}
    assert set(json.loads(answer.stdout)["plots"]) == {str(mine.with_name(name)) for name in files}
    assert Image.open(mine.with_name("three-test-confusion.png")).width == 1800
    assert b"/Type3" not in mine.with_name("three-loss.pdf").read_bytes()
    counts = read_csv(mine.with_name("three-test-confusion.csv"))
    assert [[row["reference"], row["prediction"], int(row["count"])] for row in counts] == stored["confusion"]


def test_plots_across_runs_replace_only_earlier_plots(retorta, judged):
    judged("good", "teacher")
    for name in ("good", "teacher"):  # one figure is enough, and each plot takes a while
        file = retorta.folder / "runs" / name / "evaluation.json"
        test = json.loads(file.read_text())["test"]
        file.write_text(json.dumps({"test": test | {"figures": {"rouge_l": test["figures"]["rouge_l"]}}}))
    with (retorta.folder / "runs/good/events.jsonl").open("a") as events:
        events.writelines(json.dumps(dict(event="step", time=0, step=n, loss=1 / n)) + "\n" for n in range(1, 1001))
    words = "report", "good", "teacher", "--plots", "figures"
    mine = retorta.write("figures/report-training-loss.csv", "mine")
    assert "is not one of Retorta's plots" in retorta.refuses(*words)
    assert [(path, path.read_text()) for path in mine.parent.iterdir()] == [(mine, "mine")]
    assert "is not a folder" in retorta.refuses(*words[:-1], mine)
    mine.unlink()
    retorta(*words)
    retorta(*words)
    assert [float(row["Training loss"]) for row in read_csv(mine)] == [1 / n for n in range(1, 1001)]
    teacher, good = read_csv(mine.with_name("report-test-rouge-l.csv"))
    assert (teacher["name"], good["name"]) == ("teacher", "good")
    assert {key: float(teacher[key]) for key in ("value", "low", "high")} == test["figures"]["rouge_l"]
