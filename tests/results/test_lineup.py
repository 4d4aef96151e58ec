"""Teacher and student side by side, wherever a run is shown."""

import copy
import functools
import json
import operator
import os
import shutil
import types

import pytest
import yaml

from browsing import open_report, texts
from launcher.commands import clean, show, status
from launcher.results.comparison import compare
from launcher.results.history import read_histories
from launcher.results.interval_charts import make_lineup_chart
from launcher.results.layout import lay_out_runs
from launcher.results.lineup import read_lineup
from launcher.results.report import render_report
from launcher.results.summary import describe_lineup
from launcher.runs.folder import RunFolder
from retorta_ml.export.card import write_card
from retorta_ml.export.origin import read_origin

VERDICT = "The teacher did not help: <b>x</b> & *y*."


def model(role, name, rouge, empty, **others):
    figures = {
        "loss": {"value": 2 - rouge},
        "empty_share": {"value": empty},
        "repeating_share": {"value": 0.0},
        "rouge_l": {"value": rouge, "low": rouge - 0.04, "high": rouge + 0.04},
    }
    return dict(role=role, name=name, parameters=81_912_576, memory_bytes=180_000_000, figures=figures) | others


COMPARISON = {
    **dict(verdict=VERDICT, helped=False, split="test", rows=200, figure="rouge_l", gap_closed=-0.25),
    "models": [
        model("teacher", "/home/ana/runs/big/model", 0.61, 0.0, note="tuned first", tokens_per_s=61.5),
        model("student", "distilbert/distilgpt2", 0.485, 0.0, tokens_per_s=98),
        model("baseline", "distilbert/distilgpt2", 0.51, 0.02, tokens_per_s=None),
    ],
}
OTHERS = dict(teacher_test_rouge_l=0.61, student_tokens_per_s=98, tuning_valid_loss=1.5, baseline_valid_loss_before=3.0)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def run(retorta, judged, monkeypatch):
    judged("good")
    monkeypatch.chdir(retorta.folder)
    run = RunFolder(retorta.folder / "runs/good")
    edit(run.path / "evaluation.json", comparison=COMPARISON)
    edit(run.path / "metrics.json", gap_closed=-0.25, **OTHERS)
    for event, name in (("teacher", "big"), ("tuning_model", "big"), ("model", "small")):
        run.append_event(event, name=name, parameters=1)
    return run


@pytest.fixture
def verb(capsys):
    def call(module, *runs, **flags):
        module.main(types.SimpleNamespace(runs=list(runs), **{"json": False, "mistakes": False} | flags))
        return capsys.readouterr().out

    return call


def card_of(run):
    files = types.SimpleNamespace(folder=run.model_dir, family="causal", has_chat_template=False)
    write_card(run.path, "out", files, read_origin(run.path), "A remark.")
    return (run.path / "README.md").read_text()


def report_of(*runs):
    return render_report("A title", compare(read_histories(runs)))


def test_the_terminal_begins_with_the_verdict_and_the_table(run, verb):
    summary, shown = verb(status, "good"), verb(show, "good")
    for text in (summary, shown):
        assert [" ".join(line.split()) for line in text.splitlines()[:12]] == [
            VERDICT,
            "",
            "teacher student baseline",
            "Model big distilbert/distilgpt2 distilbert/distilgpt2",
            "tuned first",
            "rouge l 61.0% [57.0, 65.0] 48.5% [44.5, 52.5] 51.0% [47.0, 55.0]",
            "Loss 1.3900 1.5150 1.4900",
            "empty share 0.0% 0.0% 2.0%",
            "Parameters 81.9 M 81.9 M 81.9 M",
            "Memory to answer 172 MiB 172 MiB 172 MiB",
            "Tokens a second 61.5 98.0 -",
            "On 200 test rows, with 95% intervals. Gap closed: -25.0%.",
        ]
    assert "valid_rouge_l" in summary
    assert [name for name in (*OTHERS, "gap_closed", "test_rouge_l") if name in summary] == []
    assert all(name in shown for name in OTHERS)
    for module in (status, show):
        assert json.loads(verb(module, "good", json=True))["comparison"] == COMPARISON


def test_compare_shows_the_gap_and_the_other_models_only_when_asked(run, judged):
    judged("close")
    run.append_event("figure_described", attempt=1, name="tuning_valid_loss", better="lower", label="T", is_share=False)
    comparison = compare(read_histories([run, RunFolder(run.path.with_name("close"))]))
    assert comparison.by.name == "valid_rouge_l"
    assert not comparison.figures.keys() & OTHERS.keys()
    for asked, name, text in [
        ((), "gap_closed", "-25.0%"),
        (["teacher_test_rouge_l"], "teacher_test_rouge_l", "61.0%"),
    ]:
        (column,) = [column for column in lay_out_runs(comparison, asked).columns if column.name == name]
        assert [entry.text for entry in column.entries] == [text, "-"]


def test_the_report_begins_with_the_verdict(run, chromium, tmp_path):
    (page := tmp_path / "report.html").write_text(report_of(run))
    open_report(chromium, page, width=380)
    assert texts(chromium, "header p") == [VERDICT, "answer: big → small, on the built-in sample"]
    assert texts(chromium, ".lineup thead th") == ["", "teacher", "student", "baseline"]
    assert texts(chromium, ".lineup .intervals > :nth-child(3n + 1)")[:3] == ["baseline", "student", "teacher"]
    page.write_text(report_of(run, RunFolder(shutil.copytree(run.path, run.path.with_name("twin")))))
    open_report(chromium, page)
    assert texts(chromium, "header p")[0] == f"good: {VERDICT}"
    assert [len(texts(chromium, f".lineup {part}")) for part in ("table", "figure")] == [2, 1]


@pytest.mark.parametrize(("train", "data"), [(None, ""), ("/home/ana/menu.csv", "menu.csv and ")])
def test_the_card_has_the_verdict_the_recipe_and_no_folder(run, train, data):
    config = run.stored_config()
    config["job"] |= dict(alpha=None, loss="auto", temperature=3.0, on_policy=0.0, tune_teacher="auto")
    config["data"] |= dict(train=train, unlabeled="/home/ana/asks.txt")
    run.config_file.write_text(yaml.safe_dump(config))
    edit(run.path / "evaluation.json", comparison=COMPARISON | {"verdict": "/home/ana/runs/big/model *helped*."})
    run.append_event("train", total_steps=4)
    run.append_event("recipe", loss="kl", temperature=1.0, alpha=0.9, on_policy=0.5, teacher_answers=True)
    card = card_of(run)
    assert (
        f"# out\n\nbig \\*helped\\*.\n\nsmall, distilled from big on {data}the teacher's answers to asks.txt," in card
    )
    assert "|  | teacher | student | baseline |" in card
    for row in ("loss | kl", "temperature | 3", "alpha | 0.9", "on_policy | 0", "tune_teacher | auto"):
        assert f"| job.{row} |" in card
    assert "/home/ana" not in card


def places_in(value, above=()):
    for key in value if isinstance(value, dict) else range(1) if isinstance(value, list) else ():
        yield (*above, key)
        yield from places_in(value[key], (*above, key))


def test_a_damaged_comparison_is_ignored_or_shown_and_never_a_traceback(run):
    (history,), shown = read_histories([run]), 0
    for *above, key in places_in({"comparison": COMPARISON}):
        for junk in (None, "\ud83d\x1b", [1], {"a": 1}, True, float("nan"), -1e308, 10**400):
            stored = {"comparison": copy.deepcopy(COMPARISON)}
            functools.reduce(operator.getitem, above, stored)[key] = junk
            (run.path / "evaluation.json").write_text(json.dumps(stored))
            vars(history).pop("lineup", None)
            assert "\x1b" not in describe_lineup(history).encode().decode()
            if chart := make_lineup_chart(history):
                shown += all(0 <= chart.at(dot.extent.low) <= 100 for dot in chart.dots)
    assert shown > 100
    edit(run.path / "evaluation.json", comparison={"of": "my own"})
    assert read_lineup(run.path) is None
    assert "Side by side" not in report_of(run) + card_of(run)


def test_clean_takes_the_cached_teacher_and_leaves_the_runs_own(run, retorta, verb):
    cached = retorta.write("runs/.retorta-cache/tuned-teachers/abc/model.safetensors", "weights")
    answers = retorta.write("runs/.retorta-cache/teacher-answers/def/answers.jsonl", "{}")
    (run.path / "teacher").mkdir()
    os.link(cached, own := run.path / "teacher/model.safetensors")
    items = map(json.loads, verb(clean, json=True, yes=True, stopped=False).splitlines())
    freed = {item["path"].rpartition("/")[2]: item["bytes"] for item in items if item["removed"]}
    assert freed == {"teacher-answers": 2, "tuned-teachers": 0}
    assert (cached.exists(), answers.exists(), own.read_text()) == (False, False, "weights")


def test_over_seeds_each_model_gets_a_row_and_with_several_settings_a_column(retorta, run):
    for seed, name, lr in ((1, "good-1", "auto"), (2, "good-2", "auto"), (0, "other", 0.5)):
        folder = shutil.copytree(run.path, run.path.with_name(name))
        config = yaml.safe_load(run.config_file.read_text())
        config["seed"], config["train"]["lr"] = seed, config["train"]["lr"] if lr == "auto" else lr
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
        comparison = copy.deepcopy(COMPARISON)
        comparison["models"][1]["figures"]["rouge_l"]["value"] += seed / 100
        edit(folder / "evaluation.json", comparison=comparison)
    seeds = "good", "good-1", "good-2", "--over", "seed"
    rows = [line.split(" & ") for line in retorta("compare", *seeds, "--format", "latex").stdout.splitlines()]
    assert [row[:3] for row in rows if len(row) > 1][1:] == [
        ["teacher", "big", r"\textbf{61.0\%} $\pm$ 0.0"],
        ["student", "distilbert/distilgpt2", r"49.5\% $\pm$ 1.0"],
        ["baseline", "distilbert/distilgpt2", r"51.0\% $\pm$ 0.0"],
    ]
    assert "Gap closed: -25.0% ± 0.0." in retorta("compare", *seeds).stdout
    head, _, *rows = retorta("compare", "other", *seeds, "--format", "markdown").stdout.split("\n\n")[0].splitlines()
    assert "teacher_test_rouge_l" in head.split("|")[-2]
    assert [row.split("|")[-2].split()[0] for row in rows] == ["61.0%"] * 2
