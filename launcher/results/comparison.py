"""Runs side by side: the settings that differ, the held-out figures, and a ranking."""

import dataclasses
import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from launcher.config.overrides import format_setting
from launcher.errors import RequestError, suggest
from launcher.results.history import USUAL_RANKING, History, guess_direction

_DIRECTIONS = {":min": "lower", ":max": "higher"}
_BOOKKEEPING = re.compile(r"(name|runs_dir|planned|after|throttle|tensorboard|cluster\.(?!name$).*)$")
_READING_KEYS = ("prompt", "response", "context", "text", "label", "messages", "normalize")


@dataclasses.dataclass(frozen=True)
class Row:
    rank: int | None
    """None unless the run completed and has the figure."""
    name: str
    path: str
    state: str
    settings: dict[str, Any]
    figures: dict[str, float]
    other_data: list[str]
    """The keys by which its held-out examples differ from those of most of the runs."""


@dataclasses.dataclass(frozen=True)
class Comparison:
    by: str | None
    better: str | None
    """`lower` or `higher`; None if nothing tells, and then the lowest comes first."""
    rows: list[Row]
    """The best first."""

    @property
    def settings(self) -> list[str]:
        return list(dict.fromkeys(key for row in self.rows for key in row.settings))

    @property
    def figures(self) -> list[str]:
        names = dict.fromkeys(name for row in self.rows for name in row.figures)
        return sorted(names, key=lambda name: (name != self.by, name.startswith("test_")))

    def notes(self) -> list[str]:
        direction = "highest" if self.better == "higher" else "lowest"
        is_ranked = any(row.rank for row in self.rows)
        notes = [f"Ranked by {self.by}, {direction} first." if is_ranked else "No run has completed with a figure yet."]
        for keys in dict.fromkeys(tuple(row.other_data) for row in self.rows if row.other_data):
            names = ", ".join(row.name for row in self.rows if tuple(row.other_data) == keys)
            fix = ": give all the runs one data.valid" if "seed" in keys else ""
            notes.append(f"* Evaluated on other data, through {', '.join(keys)}, so not comparable ({names}){fix}.")
        return notes


def compare(histories: Sequence[History], by: str | None = None) -> Comparison:
    """`by` is a figure's name, which may end in :min or :max."""
    figure, better = _choose_figure(histories, by)
    sign = -1 if better == "higher" else 1
    ranked = [h for h in histories if h.status.state == "completed" and figure in h.figures]
    ranked.sort(key=lambda history: sign * history.figures[figure or ""])
    ordered = list({history.run: history for history in (*ranked, *histories)}.values())
    settings = differing_settings(ordered)
    other_data = _other_data(ordered, "test" if (figure or "").startswith("test_") else "valid")
    rows = [
        Row(
            rank=index + 1 if index < len(ranked) else None,
            name=history.name,
            path=str(history.run.path),
            state=history.status.state,
            settings=settings[index],
            figures={name: value for name, value in history.figures.items() if name == figure or _is_shown(name)},
            other_data=other_data[index],
        )
        for index, history in enumerate(ordered)
    ]
    return Comparison(figure, better, rows)


def differing_settings(histories: Sequence[History]) -> list[dict[str, Any]]:
    """For each run. Where one path or name stood for different contents, their hash or revision is added."""
    values = [{k: v for k, v in history.settings.items() if not _BOOKKEEPING.match(k)} for history in histories]
    for key in {key for history in histories for key in history.inputs}:
        # Only runs that have begun: until then a large file's hash is of samples, and a parent's result has none.
        pins = {(format_setting(h.settings.get(key)), h.inputs[key]) for h in histories if key in h.inputs and h.events}
        if len(pins) > len({name for name, _ in pins}):
            for own, history in zip(values, histories, strict=True):
                if key in history.inputs:
                    pin = re.split("[@ ]", history.inputs[key])[-1][:8]
                    own[key] = f"{format_setting(own[key])} ({pin})" if own.get(key) else f"({pin})"
    keys = dict.fromkeys(key for own in values for key in own)
    differing = [key for key in keys if len({format_setting(own[key]) for own in values if key in own}) > 1]
    return [{key: own[key] for key in differing if key in own} for own in values]


def brief_setting(value: Any) -> str:
    """A path is shortened to what leads there from the working folder."""
    return "auto" if value is None else format_setting(value).removeprefix(f"{Path.cwd()}/")


def _choose_figure(histories: Sequence[History], by: str | None) -> tuple[str | None, str | None]:
    """Its name, and which way it is better, if that is known."""
    known = dict.fromkeys(name for history in histories for name in history.figures)
    described = {name: figure.better for history in histories for name, figure in history.described.items()}
    directions = {name: described.get(name) or guess_direction(name) for name in known}
    if by is None:
        preferred = [*described, *USUAL_RANKING]
        evaluated = [h.figures for h in histories if any(name in h.figures for name in preferred)]
        shared = [name for name in preferred if evaluated and all(name in figures for figures in evaluated)]
        shown = [name for name in known if _is_shown(name) and name != "parameters"]
        by = next(iter(shared or sorted(shown, key=lambda name: not directions[name])), "")
    name, asked = (by[:-4], _DIRECTIONS[by[-4:]]) if by[-4:] in _DIRECTIONS else (by, None)
    if name and name not in known:
        raise RequestError(f"No run has the figure {name}: {suggest(name, known) if known else 'none has any yet.'}")
    return name or None, asked or directions.get(name)


def _is_shown(figure: str) -> bool:
    """Perplexity only repeats the loss."""
    is_held_out = figure.startswith(("valid_", "test_")) and not figure.endswith(("_before", "_perplexity"))
    return is_held_out or figure == "parameters"


def _other_data(histories: Sequence[History], split: str) -> list[list[str]]:
    held_out = [_held_out(history, split) for history in histories]
    counts = Counter(json.dumps(own, sort_keys=True) for own in held_out if own)
    usual = json.loads(counts.most_common(1)[0][0]) if counts else {}
    return [_differences(own, usual) if own else [] for own in held_out]


def _differences(own: dict[str, Any], usual: dict[str, Any]) -> list[str]:
    keys = [key for key in own | usual if own.get(key) != usual.get(key)]
    sources = [key for key in keys if key in ("data.valid", "data.test")] or [k for k in keys if k == "data.train"]
    return sources or keys


def _held_out(history: History, split: str) -> dict[str, Any]:
    """What decides the examples that a run is judged on, by config key. Empty if it has not been judged."""
    if not any(name.startswith(f"{split}_") for name in history.figures):
        return {}
    settings, inputs, tokens = history.settings, history.inputs, history.last("tokens", split=split)
    source = f"data.{split}" if settings.get(f"data.{split}") else "data.train"
    found = {source: inputs.get(source, settings.get(source)), "debug": settings["debug"]}
    found |= {f"data.{key}": settings.get(f"data.{key}") for key in _READING_KEYS}
    if source == "data.train" and tokens:
        found |= {"seed": settings["seed"], "the number held out": tokens["examples"] + tokens["dropped"]}
    if tokens.get("truncated") or tokens.get("dropped"):
        found["data.max_length"] = settings["data.max_length"]
    return found
