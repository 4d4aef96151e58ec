"""The models that one run set side by side, as its job left them under `comparison` in `evaluation.json`."""

import dataclasses
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from launcher import files
from launcher.config.units import format_bytes
from launcher.results.evaluation import Estimate, read_estimates
from launcher.results.figures import GAP_CLOSED, SPLITS, Figure, format_count, guess_direction, is_flaw, is_number

Events = Iterable[dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class Model:
    role: str
    name: str
    """Of a folder, only its last part or the name of its run."""
    note: str
    parameters: float | None
    memory_bytes: float | None
    tokens_per_s: float | None
    figures: dict[str, Estimate]
    """By their names without the split."""


@dataclasses.dataclass(frozen=True)
class Lineup:
    verdict: str
    helped: bool | None
    split: str
    rows: int | None
    main_figure: str
    gap_closed: float | None
    models: list[Model]
    stored: dict[str, Any]

    def figures(self, events: Events) -> dict[str, Figure]:
        """By their names without the split, the main one first, as the run's `events` describe them."""
        described = {event.get("name"): event for event in events if event.get("event") == "figure_described"}
        names = dict.fromkeys(name for model in self.models for name in model.figures)
        figures = {}
        for name in sorted(names, key=lambda name: (name != self.main_figure, is_flaw(name))):
            # A job may label a figure on one split only.
            events = [described[key] for split in (self.split, *SPLITS) if (key := f"{split}_{name}") in described]
            guessed: dict[str, Any] = {"better": guess_direction(name), "is_share": is_flaw(name)}
            own = events[0] if events else guessed
            plain = f"{name.removesuffix('_share')} answers".capitalize() if is_flaw(name) else name
            label = next((event["label"] for event in events if event["label"]), plain)
            figures[name] = Figure(f"{self.split}_{name}", own["better"], label, own["is_share"])
        return figures

    def table(self, events: Events) -> list[list[str]]:
        """With a header and a column for each model. A row that would say nothing is left out."""
        rows = [["", *(model.role for model in self.models)], ["Model", *(model.name for model in self.models)]]
        rows.append(["", *(model.note for model in self.models)])
        for name, figure in self.figures(events).items():
            estimates = [model.figures.get(name) for model in self.models]
            if not is_flaw(name) or any(own and own.value for own in estimates):
                rows.append([figure.short_title, *(_format_estimate(figure, own) for own in estimates)])
        costs: list[tuple[str, str, Callable[[float], str]]] = [
            ("Parameters", "parameters", format_count),
            ("Memory to answer", "memory_bytes", format_bytes),
            ("Tokens a second", "tokens_per_s", "{:,.1f}".format),
        ]
        for label, key, format_value in costs:
            values = [getattr(model, key) for model in self.models]
            rows.append([label, *("-" if value is None else format_value(value) for value in values)])
        return [rows[0], *(row for row in rows[1:] if set(row[1:]) - {"", "-"})]

    def caption(self) -> str:
        rows = f"{self.rows:,} {SPLITS[self.split]} row{'s' * (self.rows != 1)}" if self.rows else None
        has_intervals = any(own.interval for model in self.models for own in model.figures.values())
        text = f"On {rows or f'the {SPLITS[self.split]} rows'}{', with 95% intervals' * has_intervals}."
        if self.gap_closed is not None:
            text += f" {GAP_CLOSED.title}: {GAP_CLOSED.format(self.gap_closed)}."
        return text


def read_lineup(run: Path) -> Lineup | None:
    """None unless the run has a sound one: a user's job may have written anything there."""
    try:
        text = json.dumps(files.read_json(run / "evaluation.json")["comparison"], ensure_ascii=False)
        return _parse(json.loads(text.encode(errors="replace")))  # half a character cannot be printed
    except (OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        return None


def _parse(stored: dict[str, Any]) -> Lineup | None:
    names = [own.get("name") or "" for own in stored["models"]]
    folders = sorted((name for name in names if name.startswith("/")), key=len, reverse=True)

    def text(value: str | None) -> str:
        """On one line, and without the models' folders, as it may go into a model card."""
        value = value or ""
        for folder in folders:
            value = value.replace(folder, Path(folder.removesuffix("/model")).name)
        return " ".join(value.split())

    models = [
        Model(
            role=text(own["role"]),
            name=text(own.get("name")),
            note=text(own.get("note")),
            parameters=_number(own.get("parameters")),
            memory_bytes=_number(own.get("memory_bytes")),
            tokens_per_s=_number(own.get("tokens_per_s")),
            figures=read_estimates(own.get("figures") or {}),
        )
        for own in stored["models"]
    ]
    lineup = Lineup(
        verdict=text(stored["verdict"]),
        helped=helped if isinstance(helped := stored.get("helped"), bool) else None,
        split=stored["split"],
        rows=int(stored["rows"]) if is_number(stored.get("rows")) else None,
        main_figure=text(stored.get("figure")),
        gap_closed=_number(stored.get("gap_closed")),
        models=models,
        stored=stored,
    )
    return lineup if lineup.verdict and lineup.split in SPLITS and models and all(m.role for m in models) else None


def _number(value: Any) -> float | None:
    return value if is_number(value) else None


def _format_estimate(figure: Figure, estimate: Estimate | None) -> str:
    return f"{figure.format(estimate.value)} {figure.format_interval(estimate.interval)}".rstrip() if estimate else "-"
