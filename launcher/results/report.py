"""A run or a sweep as one HTML page, which has no script and asks the network for nothing."""

import dataclasses
import datetime
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from launcher import __version__
from launcher.config.overrides import format_setting
from launcher.credentials import hide_secrets
from launcher.errors import RequestError
from launcher.results import caveats
from launcher.results.answers import SideBySide, read_side_by_side
from launcher.results.charts import COLOURS, colour_of, make_timeline
from launcher.results.comparison import Comparison
from launcher.results.confusion import commonest_mistakes, make_matrix
from launcher.results.curves import make_curves
from launcher.results.figures import GAP_CLOSED, SHARE, SPLITS, Figure, format_count, format_figure, is_flaw, split_of
from launcher.results.history import History
from launcher.results.interval_charts import make_interval_charts, make_lineup_chart
from launcher.results.layout import Table, lay_out_runs
from launcher.results.settings import brief_setting
from launcher.results.usage import format_seconds, read_usage, usage_rows

_SIGNATURE = b'<meta name="generator" content="Retorta'
_MOST_SIDE_BY_SIDE = 4
_MOST_CASES, _MOST_CASES_APART = 50, 5


@dataclasses.dataclass(frozen=True)
class Tile:
    label: str
    value: str
    remark: str = ""


def render_report(title: str, comparison: Comparison, notices: Sequence[str] = ()) -> str:
    histories = comparison.histories
    is_one = len(histories) == 1
    together, apart = _answers(comparison)
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: hide_secrets(value) if type(value) is str else value,  # wherever it came from
    )
    environment.filters |= {"figure": format_figure, "setting": format_setting}
    environment.globals |= {"usage_rows": usage_rows, "refit_of": _refit, "colour_of": colour_of, "splits": SPLITS}
    environment.globals |= {"make_matrix": make_matrix, "commonest_mistakes": commonest_mistakes}
    environment.globals |= {"warnings_of": _warnings, "histories": histories, "share": SHARE}
    page = environment.get_template("report.html.j2").render(
        title=title,
        notices=notices,
        subtitle=_describe(histories[0]) if len(set(map(_describe, histories))) == 1 else "",
        version=__version__,
        written=f"{datetime.datetime.now().astimezone():%Y-%m-%d %H:%M %Z}",
        ranking=None if is_one else _ranking(comparison),
        rows=comparison.rows,
        tiles=_tiles_of_one(histories[0]) if is_one else _tiles_of_many(comparison),
        interval_charts=make_interval_charts(comparison),
        lineup_chart=make_lineup_chart(histories[0]),
        split=split_of(comparison.by.name if comparison.by else None),
        answers=together,
        answers_apart=apart,
        charts=make_curves(comparison),
        timeline=make_timeline(histories),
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


def _ranking(comparison: Comparison) -> Table:
    """Less the other figures of the same answers, whose charts follow it."""
    table, by = lay_out_runs(comparison), comparison.by.name if comparison.by else None
    charted = {name for h in comparison.histories for name in h.qualities if split_of(name) == split_of(by)} - {by}
    return dataclasses.replace(table, columns=[column for column in table.columns if column.name not in charted])


def _answers(comparison: Comparison) -> tuple[SideBySide | None, list[SideBySide | None]]:
    """Those of the best runs side by side, and for each of the other runs a few of its own."""
    histories = comparison.histories
    by = comparison.by.name if comparison.by and len(histories) > 1 else None
    comparable = [row.history for row in comparison.rows if row.history.predictions and not row.other_data]
    together = read_side_by_side(comparable[:_MOST_SIDE_BY_SIDE], by, _MOST_CASES)
    shown = {history.run for history in together.histories} if together else set()
    return together, [
        read_side_by_side([history], by, _MOST_CASES_APART) if place < COLOURS and history.run not in shown else None
        for place, history in enumerate(histories)
    ]


def _warnings(history: History) -> list[str]:
    others = (
        str(event.get("message", "")) for event in history.all("warning") if not event.keys() & {"answers", "inputs"}
    )
    return [*caveats.warnings_of(history), *dict.fromkeys(others)]


def _describe(history: History) -> str:
    """As in `JOB: gpt2 → distilgpt2, on menu.csv`."""
    models, settings = list(map(_last_name, history.models.values())), history.settings
    keys = ("data.unlabeled", "data.test", "data.valid") if history.only_answers else ("data.train", "data.unlabeled")
    data = _last_name(str(next(filter(None, map(settings.get, keys)), "the built-in sample")))
    return str(settings["job.name"]) + (f": {' → '.join(models)}, on {data}" if models else "")


def _last_name(path: str) -> str:
    return path.removesuffix("/model").rpartition("/")[2]


def _tiles_of_one(history: History) -> list[Tile]:
    figures = {name: value for name, value in history.figures.items() if not history.is_of_another(name)}
    status = history.status
    headlines = [figure for figure in history.headlines if figure.label and figure.name in figures]
    headlines = headlines or [Figure(name, None) for name in figures if not name.endswith("_before")]
    # The figures of answers have a chart, so only the first of each split is repeated here.
    firsts = {split_of(name): name for name in reversed(history.qualities)}.values()
    charted = [name for name in figures if name not in firsts and (name in history.qualities or is_flaw(name))]
    tiles = [_figure_tile(figure, history) for figure in headlines if figure.name not in charted][: 3 if firsts else 4]
    if GAP_CLOSED.name in figures and all(tile.label != history.figure(GAP_CLOSED.name).title for tile in tiles):
        tiles.append(_figure_tile(history.figure(GAP_CLOSED.name), history))
    if "parameters" in figures and not history.lineup:
        others = {name.removesuffix("_parameters"): n for name, n in figures.items() if name.endswith("_parameters")}
        remark = ", ".join(f"{whose} {format_count(count)}" for whose, count in others.items())
        tiles.append(Tile("Parameters", format_count(figures["parameters"]), remark))
    if status.total_steps and not history.only_answers:
        tiles.append(Tile("Steps", f"{status.step:,}", f"of {status.total_steps:,}"))
    if usage := read_usage(history.run):
        attempts = len(status.attempts)
        tiles.append(Tile("Time", format_seconds(usage.seconds), f"in {attempts} attempts" if attempts > 1 else ""))
    return tiles


def _tiles_of_many(comparison: Comparison) -> list[Tile]:
    best, histories, tiles = comparison.rows[0], comparison.histories, []
    if best.rank and comparison.by:
        settings = " ".join(f"{key}={brief_setting(value)}" for key, value in best.telling_settings.items())
        tiles.append(Tile("Best run", best.name, settings if len(settings) < 80 else ""))
        headlines = {figure.name: figure for figure in best.history.headlines}
        tiles.append(_figure_tile(headlines.get(comparison.by.name, comparison.by), best.history))
    completed = sum(history.status.state == "completed" for history in histories)
    tiles.append(Tile("Completed", f"{completed} of {len(histories)}"))
    if seconds := sum(usage.seconds for history in histories if (usage := read_usage(history.run))):
        attempts = sum(len(history.status.attempts) for history in histories)
        tiles.append(Tile("Time in all", format_seconds(seconds), f"in {attempts} attempts"))
    return tiles


def _figure_tile(figure: Figure, history: History) -> Tile:
    before = history.figures.get(f"{figure.name}_before")
    interval = figure.format_interval(history.intervals.get(figure.name))
    remark = interval if before is None else f"{interval}\nfrom {figure.format(before)}".lstrip()
    return Tile(figure.title, figure.format(history.figures[figure.name]), remark)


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
