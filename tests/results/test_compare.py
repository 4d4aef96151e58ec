import csv
import io
import json

import pytest
from hypothesis import given, strategies as st

from judged_runs import compared
from launcher.results.tables import format_csv

pytestmark = pytest.mark.slow


def test_completed_runs_are_ranked_with_only_what_differs(retorta, score):
    score("worse", "job.score=3", "train.lr=1e-4")
    score("broken", "job.score=0", "job.end=badly")
    score("better", "job.score=2", "train.lr=1e-4")
    rows = compared(retorta)
    assert [(row["rank"], row["name"]) for row in rows] == [(1, "better"), (2, "worse"), (None, "broken")]
    assert rows[0]["settings"] == {"job.score": 2, "job.end": "well", "train.lr": 1e-4}
    assert rows[0]["figures"] == {"valid_loss": 3, "valid_accuracy": 0.2}
    assert [row["settings"] for row in compared(retorta, "worse", "better")] == [{"job.score": 2}, {"job.score": 3}]

    assert compared(retorta, "--by", "valid_accuracy")[0]["name"] == "worse"
    assert compared(retorta, "--by", "valid_accuracy:min")[0]["name"] == "better"
    assert "did you mean valid_loss?" in retorta.refuses("compare", "--by", "valid_los")
    lines = retorta("compare").stdout.splitlines()
    assert [line.split()[:3] for line in lines[1:4:2]] == [["1", "better", "completed"], ["-", "broken", "failed"]]
    assert lines[-1] == "Ranked by valid_loss, lowest first."


def test_bits_per_byte_rank_runs_whose_tokens_differ(retorta, score):
    for name, loss, bits in (("long-tokens", 5, 1.5), ("short-tokens", 2, 2.5)):
        (score(name) / "metrics.json").write_text(json.dumps({"valid_loss": loss, "valid_bits_per_byte": bits}))
    assert compared(retorta)[0]["name"] == "long-tokens"


def test_runs_judged_on_other_examples_are_flagged(retorta, score):
    score("a")
    score("b", "train.lr=1e-3")
    score("reseeded", "seed=1")
    score("given", "data.valid=v.jsonl")
    score("given-reseeded", "data.valid=v.jsonl", "seed=1")
    flags = {row["name"]: row["other_data"] for row in compared(retorta, "a", "b", "reseeded", "given")}
    assert flags == {"a": [], "b": [], "reseeded": ["seed"], "given": ["data.valid"]}
    assert not any(row["other_data"] for row in compared(retorta, "given", "given-reseeded"))
    assert "other data, through seed" in retorta("compare", "a", "b", "reseeded").stdout


def test_a_file_that_changed_under_its_name_is_flagged(retorta, score):
    for name, digest in (("monday", "a" * 64), ("friday", "b" * 64)):
        with (score(name, "data.train=menu.csv") / "events.jsonl").open("a") as events:
            print(json.dumps({"event": "data", "time": 0, "hashes": {"data.train": digest}}), file=events)
    monday, friday = compared(retorta)
    assert (monday["settings"], monday["other_data"]) == ({"data.train": "menu.csv (aaaaaaaa)"}, [])
    assert friday["other_data"] == ["data.train"]


def test_csv_keeps_numbers_and_defuses_text(retorta, score):
    score("=1+1", "job.score=-3", "job.word=@SUM(A1)")
    score("ação", "job.word=a,b\x1b[2J")
    first, second = csv.DictReader(io.StringIO(retorta("compare", "--csv").stdout))
    assert (first["name"], first["job.word"], first["job.score"], first["valid_loss"]) == (
        "'=1+1",
        "'@SUM(A1)",
        "-3",
        "-2",
    )
    assert (second["name"], second["job.word"]) == ("ação", "a,b\x1b[2J")
    assert "\x1b" not in retorta("compare").stdout


@given(st.lists(st.text("=+-@;,\t\r\n \"'a1", max_size=6), min_size=2, max_size=3), st.sampled_from(",;\t"))
def test_no_cell_is_a_formula_whatever_the_spreadsheet_splits_at(texts, delimiter):
    written = format_csv([["1", *texts]])
    cells = [cell for row in csv.reader(io.StringIO(written, newline=""), delimiter=delimiter) for cell in row]
    assert not any(cell.strip().startswith(tuple("=+-@")) for cell in cells)
    (read,) = csv.reader(io.StringIO(written, newline=""))
    assert [cell.replace("'", "") for cell in read[1:]] == [text.replace("'", "") for text in texts]


def test_nothing_to_compare_is_said(retorta):
    assert "No run here has been evaluated" in retorta.refuses("compare")


def test_a_run_that_diverged_or_left_half_a_file_troubles_no_verb(retorta):
    code = "def run(job):\n    job.event('eval', loss=float('inf'))\n    job.report(valid_loss=float('nan'))\n"
    retorta.add_job(code=code)
    retorta("job=count", "device=cpu", "name=a")
    assert retorta.status("a")["metrics"] == {"valid_loss": None}
    for content in ('{"valid_loss": ', "[1]"):
        retorta.write("runs/a/metrics.json", content)
        assert (retorta.status("a")["metrics"], compared(retorta, "a")[0]["rank"]) == ({}, None)
    retorta.write("runs/a/config.yaml", "{")
    assert "config.yaml is missing or damaged" in retorta.refuses("show", "a")


def test_a_damaged_run_does_not_keep_the_others_from_being_compared(retorta):
    retorta.add_job(code="def run(job):\n    job.report(valid_loss=job.config.seed)\n")
    retorta("job=count", "device=cpu", "name=s", "-m", "seed=1,2")
    retorta.write("runs/s-0/config.yaml", "{")
    answer = retorta("compare", "--json")
    assert json.loads(answer.stdout)["name"] == "s-1"
    assert "s-0 is left out" in answer.stderr


def test_export_does_not_guess_which_way_a_figure_is_good(retorta):
    retorta.add_job(code="def run(job):\n    job.report(valid_charm=job.config.seed)\n")
    retorta("job=count", "device=cpu", "name=s", "-m", "seed=1,2")
    assert "--by valid_charm:max" in retorta.refuses("export", "s")
