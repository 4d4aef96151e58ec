"""`report --plots`: each chart as PDF and PNG, at the width of a thesis's text, with its data as CSV.

Only this module imports matplotlib, which is slow to load. A plot has no title, as its caption is the document's.
"""

import dataclasses
import functools
import itertools
import re
import textwrap
import unicodedata
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from launcher.results.charts import COLOURS, Chart, Timeline, make_timeline
from launcher.results.comparison import Comparison
from launcher.results.confusion import Matrix, make_matrix
from launcher.results.curves import make_curves
from launcher.results.evaluation import Evaluation
from launcher.results.figures import Interval
from launcher.results.interval_charts import IntervalChart, make_interval_charts, make_lineup_chart
from launcher.results.plot_folder import SIGNATURE
from launcher.results.tables import Cell, format_csv
from launcher.text import printable

_WIDTH_IN, _DPI = 6.0, 300
_LONGEST_LABEL, _LONGEST_NAME = 32, 60
_MOST_CLASSES, _MOST_LANES = 30, 30
_PALETTE = ("#2563c9", "#d9640d", "#0f8f6f", "#b8479a", "#a88600", "#2b9fc9", "#6d4fc7", "#8a5a3c")
_GREY = "#b4b4b4"
_MARKERS = "osD^vPXp"  # for a page that is printed in black
_OUTCOMES = {"completed": "#17703f", "failed": "#b3261e", "running": "#1f5fbf"}
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "axes.formatter.useoffset": False,
    "pdf.fonttype": 42,  # many publishers refuse the default, Type 3
    "font.size": 10,
    "xtick.labelsize": 9,
    "ytick.labelsize": 9,
    "legend.fontsize": 9,
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e4e4e4",
}


@dataclasses.dataclass(frozen=True)
class _Plot:
    name: str
    height_in: float
    draw: Callable[[Axes], None]
    data: Sequence[Sequence[Cell]]


def draw_plots(comparison: Comparison, prefix: str, folder: Path) -> None:
    """Into an empty folder. The names of the files begin with `prefix`."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        for plot in _plots(comparison):
            name = f"{_slug(prefix) or 'report'}-{_slug(plot.name)}"
            numbered = itertools.chain([name], (f"{name}-{count}" for count in itertools.count(2)))
            stem = next(stem for stem in numbered if not (folder / f"{stem}.csv").exists())
            figure = Figure((_WIDTH_IN, plot.height_in), layout="constrained")
            plot.draw(figure.subplots())
            figure.savefig(folder / f"{stem}.pdf", metadata={"Creator": SIGNATURE, "CreationDate": None})
            figure.savefig(folder / f"{stem}.png", dpi=_DPI, metadata={"Software": SIGNATURE})
            (folder / f"{stem}.csv").write_bytes(format_csv(plot.data).encode(errors="replace"))


def _plots(comparison: Comparison) -> Iterator[_Plot]:
    histories = comparison.histories
    if by_model := make_lineup_chart(histories[0]):
        yield _interval_plot(by_model)
    yield from map(_interval_plot, make_interval_charts(comparison))
    for history in histories[:COLOURS]:
        for split, evaluation in history.evaluations.items():
            if evaluation.confusion:
                whose = f" {history.name}" if len(histories) > 1 else ""
                yield _confusion_plot(f"{split} confusion{whose}", evaluation)
                yield _class_plot(f"{split} classes{whose}", evaluation)
    for chart in make_curves(comparison):
        rows: list[Sequence[Cell]] = [(line.label, *point) for line in chart.data for point in line.points]
        data = [("line", "step", _with_unit(chart.title, chart.unit)), *rows]
        yield _Plot(chart.title, 3.4, functools.partial(_draw_curves, chart), data)
    if timeline := make_timeline(histories[:_MOST_LANES]):
        yield _timeline_plot(timeline)


def _draw_curves(chart: Chart, axes: Axes) -> None:
    handles, labels = [], []
    for line in reversed(chart.lines):
        (drawn,) = axes.plot(
            *zip(*line.points, strict=True),
            color=_colour(line.colour),
            linestyle="--" if line.is_dashed else "-",
            linewidth=0.8 if line.colour is None else 1.4,
            marker="" if line.colour is None or line.is_dashed else _MARKERS[line.colour],
            markevery=1 if chart.dots(line) else max(len(line.points) // 10, 1),
            markersize=4,
            clip_on=False,
        )
        if line.colour is not None:
            handles.append(drawn)
            labels.append(_label(line.label))
    for step, label in chart.marks:
        drawn = axes.axvline(step, color="#666666", linewidth=0.8, linestyle=":" if label == "resumed" else "-.")
        if label not in labels:
            handles.insert(0, drawn)
            labels.insert(0, label)
    axes.set(xlabel="Step", ylabel=_with_unit(chart.title, chart.unit))
    axes.set(xlim=(chart.x.low, chart.x.high), ylim=(chart.y.low, chart.y.high))
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    axes.grid(axis="y")
    _legend(axes, handles[::-1], labels[::-1])


def _interval_plot(chart: IntervalChart) -> _Plot:
    def draw(axes: Axes) -> None:
        for place, dot in enumerate(chart.dots):
            ends, colour = [chart.scale * dot.extent.low, chart.scale * dot.extent.high], _colour(dot.colour)
            axes.plot(ends, [place, place], color=colour, marker="|", markersize=7, clip_on=False)
            trained = axes.plot(chart.scale * dot.estimate.value, place, "o", color=colour, clip_on=False)
        if before := [(chart.scale * d.before, place) for place, d in enumerate(chart.dots) if d.before is not None]:
            untrained = axes.plot(*zip(*before, strict=True), "o", color="#666666", fillstyle="none", clip_on=False)
            _legend(axes, [*untrained, *trained], ["before training", "after training"])
        _name_rows(axes, [dot.label for dot in chart.dots])
        title = _with_unit(_label(chart.title, 50), "%" if chart.scale > 1 else "")
        axes.set(xlabel=f"{title}, with 95% intervals", xlim=(chart.axis.low, chart.axis.high))

    rows = [(d.label, d.figure.name, d.estimate.value, *_ends(d.estimate.interval), d.before) for d in chart.dots]
    height = 0.8 + 0.3 * (len(rows) + any(dot.before is not None for dot in chart.dots))
    return _Plot(chart.name, height, draw, [("name", "figure", "value", "low", "high", "before"), *rows])


def _confusion_plot(name: str, evaluation: Evaluation) -> _Plot:
    matrix = make_matrix(evaluation, _MOST_CLASSES)
    rows = [(reference, prediction, count) for (reference, prediction), count in evaluation.confusion.items()]
    height = min(2.8 + 0.3 * len(matrix.labels), 5.6)
    return _Plot(name, height, functools.partial(_draw_matrix, matrix), [("reference", "prediction", "count"), *rows])


def _draw_matrix(matrix: Matrix, axes: Axes) -> None:
    size, shares = len(matrix.labels), matrix.shares
    edges = [place - 0.5 for place in range(size + 1)]
    percentages = [[100 * share for share in row] for row in shares]
    cells = axes.pcolormesh(edges, edges, percentages, cmap="Blues", vmin=0, vmax=100, edgecolors="white", lw=0.5)
    for edge in edges[:-1]:  # in a large matrix, the eye loses the diagonal
        axes.add_patch(Rectangle((edge, edge), 1, 1, fill=False, edgecolor="#444444", linewidth=0.6, clip_on=False))
    digits = len(str(max(map(max, matrix.counts))))
    if (points := min(10, 330 / size / max(digits, 2))) >= 4.5:
        for row, column in itertools.product(range(size), repeat=2):
            if count := matrix.counts[row][column]:
                ink = "white" if shares[row][column] > 0.6 else "black"
                axes.text(column, row, str(count), ha="center", va="center", color=ink, fontsize=points)
    labels = [textwrap.fill(_label(label, 40 if size <= 8 else 22), 22) for label in matrix.labels]
    slanted: dict[str, Any] = dict(rotation=45 if size <= 15 else 90, ha="right", rotation_mode="anchor")
    slanted |= {"va": "center"} if size > 15 else {}
    axes.set_xticks(range(size), labels, **(slanted if size * max(map(len, labels)) > 36 else {}))
    axes.set_yticks(range(size), labels)
    axes.tick_params(length=0, labelsize=min(9, 200 / size))
    axes.set(xlabel="Prediction", ylabel="Reference", aspect="equal", ylim=(edges[-1], edges[0]))
    axes.spines[:].set_visible(False)
    axes.figure.colorbar(cells, axes.inset_axes((1.04, 0, 0.035, 1)), label="Share of the reference's rows (%)")


def _class_plot(name: str, evaluation: Evaluation) -> _Plot:
    classes = evaluation.worst_classes()
    titles = {"precision": "precision", "recall": "recall", "f1": "F1"}
    shown = classes[:_MOST_CLASSES]

    def draw(axes: Axes) -> None:
        handles = []
        for index, figure in enumerate(titles):
            style: dict[str, Any] = dict(color=_PALETTE[index], clip_on=False, markersize=4, linewidth=1)
            points = [
                (own.figures[figure], at + (index - 1) / 4) for at, own in enumerate(shown) if figure in own.figures
            ]
            for estimate, place in points:
                if interval := estimate.interval:
                    axes.plot([100 * interval.low, 100 * interval.high], [place, place], **style)
            values, places = [100 * estimate.value for estimate, _ in points], [place for _, place in points]
            handles += axes.plot(values, places, _MARKERS[index], **style)
        _name_rows(axes, [own.label for own in shown])
        which = f"The {len(shown)} worst of {len(classes):,} classes" if len(shown) < len(classes) else "By class"
        axes.set(xlabel=f"{which} (%), with 95% intervals", xlim=(0, 100))
        _legend(axes, handles, list(titles.values()))

    rows = [
        (own.label, own.support, figure, estimate.value, *_ends(estimate.interval))
        for own in classes
        for figure, estimate in own.figures.items()
    ]
    height = min(1.1 + 0.4 * len(shown), 8.5)
    return _Plot(name, height, draw, [("class", "support", "figure", "value", "low", "high"), *rows])


def _timeline_plot(timeline: Timeline) -> _Plot:
    axis, lanes = timeline.axis, timeline.lanes

    def draw(axes: Axes) -> None:
        bars = {}
        for place, lane in enumerate(lanes):
            for span in lane.spans:
                colour = _OUTCOMES.get(span.outcome, "#e5a53a")
                bars[span.outcome] = axes.barh(place, span.end - span.start, 0.6, span.start, color=colour, ec="white")
        _name_rows(axes, [lane.name for lane in lanes])
        axes.set_xticks(*zip(*axis.ticks, strict=True))
        axes.set(xlabel="Time since submission", xlim=(axis.low, axis.high))
        _legend(axes, list(bars.values()), list(bars))

    rows = [
        (lane.name, span.outcome, round(span.start - axis.low, 3), round(span.end - axis.low, 3))
        for lane in lanes
        for span in lane.spans
    ]
    return _Plot("attempts", 1.1 + 0.25 * len(lanes), draw, [("run", "outcome", "start_s", "end_s"), *rows])


def _name_rows(axes: Axes, labels: Sequence[str]) -> None:
    axes.set_yticks(range(len(labels)), list(map(_label, labels)))
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0, pad=7)
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x")


def _legend(axes: Axes, handles: Sequence[Any], labels: Sequence[str]) -> None:
    columns = max(min(80 // (max(map(len, labels), default=0) + 8), len(labels)), 1)
    axes.figure.legend(handles, labels, loc="outside upper center", ncols=columns)


def _ends(interval: Interval | None) -> tuple[float | None, float | None]:
    return (interval.low, interval.high) if interval else (None, None)


def _colour(place: int | None) -> str:
    return _GREY if place is None else _PALETTE[place]


def _with_unit(title: str, unit: str) -> str:
    return f"{title} ({unit})" if unit else title


def _label(text: str, longest: int = _LONGEST_LABEL) -> str:
    """The middle goes, as the names of a sweep's runs differ at the end."""
    text = unicodedata.normalize("NFC", printable(text)).encode(errors="replace").decode()
    return text if len(text) <= longest else f"{text[: longest // 2]}…{text[1 - longest // 2 :]}"


def _slug(text: str) -> str:
    """A name that any file system and `\\includegraphics` take."""
    plain = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode().lower()
    return "-".join(re.findall(r"[a-z0-9]+", plain))[:_LONGEST_NAME].rstrip("-")
