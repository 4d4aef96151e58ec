"""A run as `show`, `compare` and `report` see it: its settings, its inputs, and its figures, step by step."""

import dataclasses
import functools
import math
import re
from collections.abc import Sequence
from typing import Any

from launcher.config.fields import flatten
from launcher.runs.folder import NOT_FIGURES, RunFolder
from launcher.runs.status import Status, read_statuses

Event = dict[str, Any]
_HIGHER_IS_BETTER = re.compile(
    r"(^|_)(acc|accuracy|f1|agreement|precision|recall|au(ro)?c|bleu|rouge\w*|score|reward|top\d+|r2|m?iou|map|dice)($|_)"
)
_LOWER_IS_BETTER = re.compile(r"(^|_)(loss|bits|perplexity|ppl|kl|error|r?mse|mae|wer|cer|parameters)($|_)")


@dataclasses.dataclass(frozen=True)
class Figure:
    """The arguments of `Job.describe_figure`."""

    name: str
    better: str | None
    label: str | None = None
    is_share: bool = False


# For a run whose job described none. A loss is per token, so it would favour the vocabulary with the shortest tokens.
USUAL_RANKING = ("valid_bits_per_byte", "valid_loss")
USUAL_FIGURES = (
    Figure("valid_loss", "lower", "Validation loss"),
    Figure("valid_bits_per_byte", "lower", "Bits per byte"),
    Figure("valid_accuracy", "higher", "Accuracy", is_share=True),
    Figure("valid_macro_f1", "higher", "Macro F1", is_share=True),
    Figure("valid_agreement", "higher", "Agreement", is_share=True),
    Figure("test_loss", "lower", "Test loss"),
)


@dataclasses.dataclass(frozen=True)
class History:
    run: RunFolder
    status: Status

    @property
    def name(self) -> str:
        return self.run.name

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        return self.run.stored_config()

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        return dict(flatten(self.config))

    @functools.cached_property
    def manifest(self) -> dict[str, Any]:
        return self.run.manifest()

    @functools.cached_property
    def events(self) -> list[Event]:
        return self.run.events()

    def all(self, kind: str, **fields: Any) -> list[Event]:
        return [e for e in self.events if e["event"] == kind and all(e.get(k) == v for k, v in fields.items())]

    def last(self, kind: str, **fields: Any) -> Event:
        """Empty if there is none."""
        return next(reversed(self.all(kind, **fields)), {})

    @functools.cached_property
    def figures(self) -> dict[str, float]:
        """What the job reported, over its last evaluation of each split."""
        evaluated = {
            f"{event.get('split', 'valid')}_{name}": value
            for event in self.all("eval")
            for name, value in event.items()
            if name not in NOT_FIGURES
        }
        return {name: value for name, value in (evaluated | self.status.metrics).items() if is_number(value)}

    @functools.cached_property
    def described(self) -> dict[str, Figure]:
        """In the job's order."""
        events = self.latest_attempt_of("figure_described")
        return {e["name"]: Figure(e["name"], e["better"], e["label"], e["is_share"]) for e in events}

    def series(self, kind: str, figure: str, **fields: Any) -> list[tuple[float, float]]:
        """By step. Of steps that were done twice, the later counts."""
        events = (e for e in self.all(kind, **fields) if is_number(e.get("step")) and is_number(e.get(figure)))
        return sorted({event["step"]: event[figure] for event in events}.items())

    def latest_attempt_of(self, *kinds: str) -> list[Event]:
        """For what each attempt tells anew, such as the refit's rounds."""
        found = [event for event in self.events if event["event"] in kinds]
        return [event for event in found if event.get("attempt") == found[-1].get("attempt")]

    @property
    def versions(self) -> dict[str, str]:
        environment = self.last("environment")
        python = {"python": environment["python"]} if "python" in environment else {}
        return {"retorta": self.manifest["retorta"], **python, **environment.get("packages", {})}

    @property
    def inputs(self) -> dict[str, str]:
        """Revisions of models and hashes of data. The job's hash is of a whole file, the submission's may not be."""
        code = {key: value for key, value in self.manifest["identity"].items() if key == "code"}
        return {**self.manifest["inputs"], **self.last("data").get("hashes", {}), **code}


def read_histories(runs: Sequence[RunFolder]) -> list[History]:
    runs = list(dict.fromkeys(runs))
    return [History(run, status) for run, status in zip(runs, read_statuses(runs), strict=True)]


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def format_figure(value: float) -> str:
    if not 1e-3 <= abs(value) < 1e15 and value:
        return f"{value:.2e}"
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 10_000 else f"{value:.4f}"


def guess_direction(name: str) -> str | None:
    """Which way a figure is better, where its job did not say."""
    return "higher" if _HIGHER_IS_BETTER.search(name) else "lower" if _LOWER_IS_BETTER.search(name) else None
