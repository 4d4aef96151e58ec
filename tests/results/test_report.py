"""The report, as Chromium shows it."""

import json

import pytest
from hypothesis import given, strategies as st

from browsing import open_report, texts
from launcher.results.charts import Line, make_chart

MARKUP = """<img src=x.png onerror="document.title='ran'"></style><script>document.title='ran'</script>&amp;"""
NAME = "<b onclick=\"x\">não & 'sim'" + "x" * 60


def add_events(run, *events):
    with (run / "events.jsonl").open("a") as file:
        file.writelines(json.dumps({"time": 0, "attempt": 2} | event) + "\n" for event in events)


@pytest.mark.slow
def test_a_run_with_markup_in_all_its_text(retorta, score, chromium):
    for _ in range(2):
        run = score(NAME, f"job.word={MARKUP}", "job.end=badly")
    refit = dict(step=0, reason=MARKUP, vocabulary_before=400, vocabulary_after=500, tokens_saved=0.25)
    add_events(run, refit | {"event": "refit_done"}, {"event": "warning", "message": MARKUP})
    retorta("report", "--to", "out/a.html")
    backgrounds = set()
    for width, scheme in ((1200, "light"), (340, "dark")):
        open_report(chromium, retorta.folder / "out/a.html", width, scheme)
        backgrounds.add(chromium.find_element("tag name", "body").value_of_css_property("background-color"))
        assert chromium.find_elements("css selector", "script, img, [onclick], [onerror]") == []
        assert (chromium.title, texts(chromium, "h1")) == (f"{NAME} · Retorta", [NAME])
        assert texts(chromium, ".sample .said") == [MARKUP, MARKUP, MARKUP, "sim"]
        assert texts(chromium, ".sample dt") == ["Student", "Teacher", "Expected"]
        assert texts(chromium, ".notice") == [f"No good: {MARKUP}", MARKUP]
        assert texts(chromium, "figcaption b") == ["Loss", "Validation", "Throughput", "Memory"]
        assert texts(chromium, ".effects p > :last-child") == ["400", "500", "100.0%", "75.0%"]
        first, second = (span.rect for span in chromium.find_elements("css selector", ".span.failed"))
        assert first["x"] < second["x"] < width
    assert len(backgrounds) == 2


@pytest.mark.slow
def test_a_point_is_drawn_where_its_axes_say(retorta, score, chromium):
    score("a")
    retorta("report", "a")
    open_report(chromium, retorta.folder / "a.html")
    loss = chromium.find_element("tag name", "figure")

    def centre(element, axis):
        box = chromium.execute_script("return arguments[0].getBoundingClientRect()", element)
        return box[axis] + box["width" if axis == "x" else "height"] / 2

    dot = loss.find_elements("css selector", "circle.c1")[1]  # the validation loss of step 2 is 4
    (step,) = (text for text in loss.find_elements("css selector", "text[dy='18']") if text.text == "2")
    (value,) = (text for text in loss.find_elements("css selector", "text[dx]") if text.text == "4")
    assert centre(dot, "x") == pytest.approx(centre(step, "x"), abs=3)
    assert centre(dot, "y") == pytest.approx(centre(value, "y"), abs=3)
    line = loss.find_element("css selector", "polyline.c1")
    assert centre(line, "y") == pytest.approx(
        (centre(dot, "y") + centre(loss.find_elements("css selector", "circle.c1")[2], "y")) / 2, abs=3
    )


@pytest.mark.slow
def test_many_runs_are_ranked_and_each_has_its_line(retorta, score, chromium):
    score("worse", "job.score=5", f"job.word={MARKUP}")
    score(NAME, "job.score=2")
    score("broken", "job.end=badly")
    written = json.loads(retorta("report", "worse", "broken", NAME, "--json").stdout)
    open_report(chromium, retorta.folder / written["path"], 340)
    names = [link.get_attribute("textContent") for link in chromium.find_elements("css selector", "#ranking a")]
    assert names == [NAME, "worse", "broken"]
    assert texts(chromium, ".tiles b")[:3] == [NAME, "3", "2 of 3"]
    assert len(chromium.find_elements("tag name", "polyline")) == 4 * 3
    assert len(chromium.find_elements("css selector", ".lane")) == 3
    assert chromium.find_elements("css selector", "script, img, [onclick], [onerror]") == []


def test_a_run_that_has_told_nothing_yet_has_a_report(retorta, score):
    run = score("a")
    for path in (run / "events.jsonl", run / "logs/run.log", *run.glob("state/*.json")):
        path.unlink()
    retorta("report")
    assert "never started" in (retorta.folder / "a.html").read_text()


def test_a_long_run_makes_a_small_file(retorta, score):
    steps = ({"event": "step", "step": step, "loss": 1 / step, "tokens_per_s": step % 7} for step in range(1, 50_000))
    add_events(score("a"), *steps)
    retorta("report")
    assert (retorta.folder / "a.html").stat().st_size < 60_000


def test_only_a_report_is_overwritten(retorta, score):
    score("a")
    retorta("report", "a")
    retorta("report", "a")
    mine = retorta.write("a.html", "<p>my page")
    assert "is not a report" in retorta.refuses("report", "a")
    assert mine.read_text() == "<p>my page"
    assert "Cannot write" in retorta.refuses("report", "a", "--to", "a.html/b.html")


@given(st.lists(st.floats(-1e30, 1e30), min_size=1, max_size=8), st.booleans())
def test_every_point_lies_within_distinct_ticks(values, from_zero):
    chart = make_chart("", "", [Line("", 0, list(enumerate(values)))], from_zero=from_zero)
    assert all(0 <= chart.x.at(x) <= 100 and 0 <= chart.y.at(y) <= 100 for x, y in chart.lines[0].points)
    for axis in (chart.x, chart.y):
        assert 2 <= len({label for _, label in axis.ticks}) == len(axis.ticks) <= 8
