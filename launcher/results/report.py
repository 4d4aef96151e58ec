"""A run or a sweep as one HTML page, which has no script and asks the network for nothing."""

import dataclasses
import datetime
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from launcher import __version__
from launcher.results.charts import Chart, Line, make_chart
from launcher.results.comparison import Comparison, brief_setting, compare
from launcher.results.history import History, format_figure, format_setting
from launcher.results.timeline import make_timeline
from launcher.results.usage import format_seconds, read_usage, usage_rows

SIGNATURE = '<meta name="generator" content="Retorta'
_COLOURS = 8
_HEADLINES = {
    "valid_loss": "Validation loss",
    "valid_bits_per_byte": "Bits per byte",
    "valid_accuracy": "Accuracy",
    "valid_macro_f1": "Macro F1",
    "valid_agreement": "Agreement",
    "test_loss": "Test loss",
}
_SHARES = ("valid_accuracy", "valid_agreement")


@dataclasses.dataclass(frozen=True)
class Tile:
    label: str
    value: str
    remark: str = ""


def render_report(title: str, histories: Sequence[History], by: str | None = None) -> str:
    comparison = compare(histories, by)
    by_path = {str(history.run.path): history for history in histories}
    ordered = [by_path[row.path] for row in comparison.rows]
    is_one = len(ordered) == 1
    charts = _charts_of_one(ordered[0]) if is_one else _charts_of_many(ordered, comparison.by)
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": format_figure, "setting": format_setting, "brief": brief_setting}
    environment.globals |= {"usage_rows": usage_rows, "refit_of": _refit, "colour_of": _colour}
    page = environment.get_template("report.html.j2").render(
        title=title,
        subtitle=_describe(ordered[0]) if len({_describe(history) for history in ordered}) == 1 else "",
        version=__version__,
        written=f"{datetime.datetime.now().astimezone():%Y-%m-%d %H:%M %Z}",
        histories=ordered,
        comparison=None if is_one else comparison,
        tiles=_tiles_of_one(ordered[0]) if is_one else _tiles_of_many(ordered, comparison),
        charts=[chart for chart in charts if chart],
        timeline=make_timeline(ordered),
    )
    return page.encode(errors="replace").decode()  # a cut answer may end in half a character


def _describe(history: History) -> str:
    """As in `distill: gpt2 → distilgpt2, on menu.csv`."""
    models = [_last_name(event["name"]) for kind in ("teacher", "model") if "name" in (event := history.last(kind))]
    data = _last_name(history.settings.get("data.train") or "the built-in sample")
    return str(history.settings["job.name"]) + (f": {' → '.join(models)}, on {data}" if models else "")


def _last_name(path: str) -> str:
    return path.removesuffix("/model").rpartition("/")[2]


def _tiles_of_one(history: History) -> list[Tile]:
    figures, status, tiles = history.figures, history.status, []
    own = {name: name for name in figures if not name.endswith("_before")}
    for name, label in list(({n: text for n, text in _HEADLINES.items() if n in figures} or own).items())[:4]:
        show = "{:.1%}".format if name in _SHARES else format_figure
        before = figures.get(f"{name}_before")
        tiles.append(Tile(label, show(figures[name]), "" if before is None else f"from {show(before)}"))
    if "parameters" in figures:
        teacher = figures.get("teacher_parameters")
        tiles.append(Tile("Parameters", _count(figures["parameters"]), f"teacher {_count(teacher)}" if teacher else ""))
    if status.total_steps:
        tiles.append(Tile("Steps", f"{status.step:,}", f"of {status.total_steps:,}"))
    if usage := read_usage(history.run):
        attempts = len(status.attempts)
        tiles.append(Tile("Time", format_seconds(usage.seconds), f"in {attempts} attempts" if attempts > 1 else ""))
    return tiles


def _tiles_of_many(histories: Sequence[History], comparison: Comparison) -> list[Tile]:
    best, by, tiles = comparison.rows[0], comparison.by, []
    if best.rank and by:
        settings = " ".join(f"{key}={brief_setting(value)}" for key, value in best.settings.items())
        tiles.append(Tile("Best run", best.name, settings if len(settings) < 80 else ""))
        before = histories[0].figures.get(f"{by}_before")
        remark = "" if before is None else f"from {format_figure(before)}"
        tiles.append(Tile(_HEADLINES.get(by, by), format_figure(best.figures[by]), remark))
    completed = sum(history.status.state == "completed" for history in histories)
    tiles.append(Tile("Completed", f"{completed} of {len(histories)}"))
    if seconds := sum(usage.seconds for history in histories if (usage := read_usage(history.run))):
        attempts = sum(len(history.status.attempts) for history in histories)
        tiles.append(Tile("Time in all", format_seconds(seconds), f"in {attempts} attempts"))
    return tiles


def _count(parameters: float) -> str:
    size, suffix = next((pair for pair in ((1e9, "B"), (1e6, "M")) if parameters >= pair[0]), (1e3, "k"))
    return f"{parameters / size:.3g} {suffix}"


def _charts_of_one(history: History) -> list[Chart | None]:
    marks = [(event["step"], "resumed") for event in history.all("resumed") if "step" in event]
    marks += [(event["step"], "refit") for event in history.latest_attempt_of("refit_done") if event.get("step")]
    # A student's training loss is a blend with the teacher's term, so it does not continue the validation loss.
    training = "training, with the teacher's term" if history.last("teacher") else "training"
    losses = [
        Line(training, 0, history.course("step", "loss")),
        Line("validation", 1, _validation(history, "loss")),
        Line("test", 2, history.course("eval", "loss", split="test")),
    ]
    shares = [
        Line(label, colour, [(step, 100 * share) for step, share in _validation(history, figure)])
        for colour, (figure, label) in enumerate(
            {"agreement": "agrees with teacher", "accuracy": "accuracy", "macro_f1": "macro F1"}.items(), 1
        )
    ]
    memory = [
        Line(f"{place} {kind}", colour, _gibibytes(history, f"{place.lower()}_{kind}_bytes"), kind == "limit")
        for colour, place in ((0, "host"), (2, "GPU"))
        for kind in ("peak", "limit")
    ]
    speed = Line("training", 0, history.course("step", "tokens_per_s"))
    return [
        make_chart("Loss", "", losses, marks),
        make_chart("Validation", "%", shares, marks),
        make_chart("Throughput", "tokens a second", [speed], marks, from_zero=True),
        make_chart("Memory", "GiB", memory, marks, from_zero=True, merge=max),
    ]


def _charts_of_many(histories: Sequence[History], by: str | None) -> list[Chart | None]:
    def lines(courses: list[list[tuple[float, float]]]) -> list[Line]:
        return [Line(histories[index].name, _colour(index), course) for index, course in enumerate(courses)]

    figure = (by or "").removeprefix("valid_")
    figure = figure if any(_validation(history, figure) for history in histories) else "loss"
    place = "GPU" if any(history.course("step", "gpu_peak_bytes") for history in histories) else "Host"
    memory = lines([_gibibytes(history, f"{place.lower()}_peak_bytes") for history in histories])
    speed = lines([history.course("step", "tokens_per_s") for history in histories])
    return [
        make_chart(f"Validation {figure.replace('_', ' ')}", "", lines([_validation(h, figure) for h in histories])),
        make_chart("Training loss", "", lines([history.course("step", "loss") for history in histories])),
        make_chart("Throughput", "tokens a second", speed, from_zero=True),
        make_chart(f"{place} memory", "GiB at the peak", memory, from_zero=True, merge=max),
    ]


def _colour(index: int) -> int | None:
    return index if index < _COLOURS else None


def _validation(history: History, figure: str) -> list[tuple[float, float]]:
    return history.course("eval", figure, split="valid") or history.course("eval", figure, split=None)


def _gibibytes(history: History, figure: str) -> list[tuple[float, float]]:
    return [(step, size / 2**30) for step, size in history.course("step", figure)]


def _refit(history: History) -> dict[str, Any]:
    """Empty for a job that has no refit."""
    rounds = history.latest_attempt_of("refit_done", "refit_skipped")
    if not rounds:
        return {}
    kept = 1.0
    for event in rounds:
        kept *= 1 - event["tokens_saved"]
    before, after = rounds[0]["vocabulary_before"], rounds[-1]["vocabulary_after"]
    effects = []
    if after > before:
        effects = [("Vocabulary", before, after, "{:,}"), ("Tokens for the same text", 1, kept, "{:.1%}")]
        if bits := rounds[0]["event"] == "refit_done" and rounds[0].get("bits_per_byte"):
            effects.append(("Bits per byte, untrained", bits[0], bits[1], "{:.3f}"))
    return {"rounds": rounds, "effects": effects, "adopted": history.last("tokenizer_adopted").get("tokens")}
