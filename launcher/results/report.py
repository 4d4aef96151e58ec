"""A run or a sweep as one HTML page, which has no script and asks the network for nothing."""

import dataclasses
import datetime
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from launcher import __version__
from launcher.config.overrides import format_setting
from launcher.errors import RequestError
from launcher.results.charts import Chart, Line, make_chart, make_timeline
from launcher.results.comparison import Comparison, brief_setting, compare
from launcher.results.history import USUAL_FIGURES, Figure, History, format_figure
from launcher.results.usage import format_seconds, read_usage, usage_rows

_SIGNATURE = b'<meta name="generator" content="Retorta'
_COLOURS = 8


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


def check_replaceable(path: Path) -> None:
    """An earlier report is replaced, and nothing else is."""
    if path.is_file():
        with path.open("rb") as file:
            if not (start := file.read(256)) or _SIGNATURE in start:
                return
    if path.exists():
        raise RequestError(f"{path} exists and is not a report: choose another file with --to.")


def _describe(history: History) -> str:
    """As in `JOB: gpt2 → distilgpt2, on menu.csv`."""
    models = list(map(_last_name, _models(history).values()))
    data = _last_name(history.settings.get("data.train") or "the built-in sample")
    return str(history.settings["job.name"]) + (f": {' → '.join(models)}, on {data}" if models else "")


def _models(history: History) -> dict[str, str]:
    """The names of those that the job loaded, by their roles. `model`, the one that it trained, comes last."""
    loaded = {event["event"]: event["name"] for event in history.events if {"name", "parameters"} <= event.keys()}
    return {role: str(loaded[role]) for role in sorted(loaded, key=lambda role: role == "model")}


def _last_name(path: str) -> str:
    return path.removesuffix("/model").rpartition("/")[2]


def _tiles_of_one(history: History) -> list[Tile]:
    figures, status = history.figures, history.status
    headlines = [figure for figure in _described(history).values() if figure.label and figure.name in figures]
    headlines = headlines or [Figure(name, None) for name in figures if not name.endswith("_before")]
    tiles = [_figure_tile(figure, figures) for figure in headlines[:4]]
    if "parameters" in figures:
        others = {name.removesuffix("_parameters"): n for name, n in figures.items() if name.endswith("_parameters")}
        remark = ", ".join(f"{whose} {_count(count)}" for whose, count in others.items())
        tiles.append(Tile("Parameters", _count(figures["parameters"]), remark))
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
        tiles.append(_figure_tile(_described(histories[0]).get(by, Figure(by, None)), histories[0].figures))
    completed = sum(history.status.state == "completed" for history in histories)
    tiles.append(Tile("Completed", f"{completed} of {len(histories)}"))
    if seconds := sum(usage.seconds for history in histories if (usage := read_usage(history.run))):
        attempts = sum(len(history.status.attempts) for history in histories)
        tiles.append(Tile("Time in all", format_seconds(seconds), f"in {attempts} attempts"))
    return tiles


def _described(history: History) -> dict[str, Figure]:
    return history.described or {figure.name: figure for figure in USUAL_FIGURES}


def _figure_tile(figure: Figure, figures: dict[str, float]) -> Tile:
    show = "{:.1%}".format if figure.is_share else format_figure
    before = figures.get(f"{figure.name}_before")
    remark = "" if before is None else f"from {show(before)}"
    return Tile(figure.label or figure.name, show(figures[figure.name]), remark)


def _count(parameters: float) -> str:
    size, suffix = next((pair for pair in ((1e9, "B"), (1e6, "M")) if parameters >= pair[0]), (1e3, "k"))
    return f"{parameters / size:.3g} {suffix}"


def _charts_of_one(history: History) -> list[Chart | None]:
    marks = [(event["step"], "resumed") for event in history.all("resumed") if "step" in event]
    marks += [(event["step"], "refit") for event in history.latest_attempt_of("refit_done") if event.get("step")]
    # A loss that other models have a part in does not continue the validation loss.
    training = "training" + "".join(f", with the {role}'s term" for role in _models(history) if role != "model")
    losses = [
        Line(training, 0, history.series("step", "loss")),
        Line("validation", 1, _validation(history, "loss")),
        Line("test", 2, history.series("eval", "loss", split="test")),
    ]
    shares = [figure for figure in _described(history).values() if figure.is_share and figure.name.startswith("valid_")]
    percentages = [
        Line(
            share.label or share.name, _colour(index), [(step, 100 * y) for step, y in _validation(history, share.name)]
        )
        for index, share in enumerate(shares, 1)
    ]
    memory = [
        Line(f"{place} {kind}", colour, _gibibytes(history, f"{place.lower()}_{kind}_bytes"), kind == "limit")
        for colour, place in ((0, "host"), (2, "GPU"))
        for kind in ("peak", "limit")
    ]
    speed = Line("training", 0, history.series("step", "tokens_per_s"))
    return [
        make_chart("Loss", "", losses, marks),
        make_chart("Validation", "%", percentages, marks),
        make_chart("Throughput", "tokens a second", [speed], marks, from_zero=True),
        make_chart("Memory", "GiB", memory, marks, from_zero=True, merge=max),
    ]


def _charts_of_many(histories: Sequence[History], by: str | None) -> list[Chart | None]:
    def lines(series: list[list[tuple[float, float]]]) -> list[Line]:
        return [Line(histories[index].name, _colour(index), points) for index, points in enumerate(series)]

    figure = (by or "").removeprefix("valid_")
    figure = figure if any(_validation(history, figure) for history in histories) else "loss"
    place = "GPU" if any(history.series("step", "gpu_peak_bytes") for history in histories) else "Host"
    memory = lines([_gibibytes(history, f"{place.lower()}_peak_bytes") for history in histories])
    speed = lines([history.series("step", "tokens_per_s") for history in histories])
    return [
        make_chart(f"Validation {figure.replace('_', ' ')}", "", lines([_validation(h, figure) for h in histories])),
        make_chart("Training loss", "", lines([history.series("step", "loss") for history in histories])),
        make_chart("Throughput", "tokens a second", speed, from_zero=True),
        make_chart(f"{place} memory", "GiB at the peak", memory, from_zero=True, merge=max),
    ]


def _colour(index: int) -> int | None:
    return index if index < _COLOURS else None


def _validation(history: History, figure: str) -> list[tuple[float, float]]:
    figure = figure.removeprefix("valid_")
    return history.series("eval", figure, split="valid") or history.series("eval", figure, split=None)


def _gibibytes(history: History, figure: str) -> list[tuple[float, float]]:
    return [(step, size / 2**30) for step, size in history.series("step", figure)]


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
