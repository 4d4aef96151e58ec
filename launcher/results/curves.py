"""The charts by step, of one run or of several."""

from collections.abc import Sequence

from launcher.results.charts import Chart, Line, colour_of, make_chart
from launcher.results.comparison import Comparison
from launcher.results.figures import Figure, is_flaw
from launcher.results.history import History


def make_curves(comparison: Comparison) -> list[Chart]:
    histories = comparison.histories
    if all(history.only_answers for history in histories):
        return []
    charts = _charts_of_one(histories[0]) if len(histories) == 1 else _charts_of_many(histories, comparison.by)
    return [chart for chart in charts if chart]


def _charts_of_one(history: History) -> list[Chart | None]:
    marks = [(event["step"], "resumed") for event in history.all("resumed") if "step" in event]
    marks += [(event["step"], "refit") for event in history.latest_attempt_of("refit_done") if event.get("step")]
    # A loss that other models have a part in does not continue the validation loss.
    training = "training" + "".join(f", with the {role}'s term" for role in history.models if role != "model")
    losses = [
        Line(training, 0, history.series("step", "loss")),
        Line("validation", 1, _validation(history, "loss")),
        Line("test", 2, history.series("eval", "loss", split="test")),
    ]
    shares = [figure for figure in history.headlines if figure.is_share and figure.name.startswith("valid_")]
    shares = [share for share in shares if _validation(history, share.name) and not is_flaw(share.name)]
    percentages = [
        Line(share.short_title, colour_of(index), [(step, 100 * y) for step, y in _validation(history, share.name)])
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


def _charts_of_many(histories: Sequence[History], by: Figure | None) -> list[Chart | None]:
    def lines(series: list[list[tuple[float, float]]]) -> list[Line]:
        return [Line(histories[index].name, colour_of(index), points) for index, points in enumerate(series)]

    if not (by and any(_validation(history, by.name) for history in histories)):
        by = Figure("valid_loss", "lower")
    scale, title = 100 if by.is_share else 1, f"Validation {by.name.removeprefix('valid_').replace('_', ' ')}"
    followed = lines([[(step, scale * y) for step, y in _validation(history, by.name)] for history in histories])
    place = "GPU" if any(history.series("step", "gpu_peak_bytes") for history in histories) else "Host"
    memory = lines([_gibibytes(history, f"{place.lower()}_peak_bytes") for history in histories])
    speed = lines([history.series("step", "tokens_per_s") for history in histories])
    return [
        make_chart(title, "%" if by.is_share else "", followed),
        make_chart("Training loss", "", lines([history.series("step", "loss") for history in histories])),
        make_chart("Throughput", "tokens a second", speed, from_zero=True),
        make_chart(f"{place} memory", "GiB at the peak", memory, from_zero=True, merge=max),
    ]


def _validation(history: History, figure: str) -> list[tuple[float, float]]:
    figure = figure.removeprefix("valid_")
    return history.series("eval", figure, split="valid") or history.series("eval", figure, split=None)


def _gibibytes(history: History, figure: str) -> list[tuple[float, float]]:
    return [(step, size / 2**30) for step, size in history.series("step", figure)]
