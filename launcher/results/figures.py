"""What a figure is called, which way it is better, and how it is written."""

import dataclasses
import re
from typing import Any

SPLITS = {"valid": "validation", "test": "test"}

_HIGHER_IS_BETTER = re.compile(
    r"(^|_)(acc|accuracy|f1|agreement|precision|recall|au(ro)?c|bleu|rouge\w*|chrf|match|score|reward|top\d+|r2|m?iou"
    r"|map|dice)($|_)"
)
_SPLIT_IN_TITLE = re.compile(r"^(Validation |Test |valid_|test_)|, (validation|test)$")
_LOSS = re.compile(r"(^|_)(loss|bits|perplexity|ppl|kl)($|_)")
_SPEED = re.compile(r"_per_s(ec|econd)?$|(^|_)throughput$")
_FLAW = re.compile(r"(^|_)(empty|unfinished|repeating)_share$")
_LOWER_IS_BETTER = re.compile(rf"{_LOSS.pattern}|{_FLAW.pattern}|(^|_)(error|r?mse|mae|wer|cer|parameters)($|_)")


@dataclasses.dataclass(frozen=True)
class Interval:
    """Of 95%."""

    low: float
    high: float


@dataclasses.dataclass(frozen=True)
class Figure:
    """The arguments of `Job.describe_figure`."""

    name: str
    better: str | None
    label: str | None = None
    is_share: bool = False

    @property
    def title(self) -> str:
        return self.label or self.name

    @property
    def short_title(self) -> str:
        """Without the split, which some labels name."""
        title = _SPLIT_IN_TITLE.sub("", self.title)
        return title.capitalize() if self.label and title != self.label and title.islower() else title

    @property
    def full_title(self) -> str:
        """With the split."""
        if not self.label or not self.name.startswith(("valid_", "test_")):
            return self.title
        return f"{self.short_title}, {SPLITS[split_of(self.name)]}"

    def format(self, value: float) -> str:
        return f"{value:.1%}" if self.is_share else format_figure(value)

    def format_spread(self, value: float) -> str:
        """For what stands beside a value, which has said its unit."""
        return self.format(value).removesuffix("%")

    def format_interval(self, interval: Interval | None) -> str:
        return f"[{self.format_spread(interval.low)}, {self.format_spread(interval.high)}]" if interval else ""


SHARE = Figure("share", "higher", is_share=True)
GAP_CLOSED = Figure("gap_closed", "higher", "Gap closed", is_share=True)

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


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e100


def format_figure(value: float) -> str:
    if not 1e-3 <= abs(value) < 1e15 and value:
        return f"{value:.2e}"
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 10_000 else f"{value:.4f}"


def format_count(count: float) -> str:
    size, suffix = next((pair for pair in ((1e9, "B"), (1e6, "M")) if count >= 0.9995 * pair[0]), (1e3, "k"))
    return f"{count / size:.3g} {suffix}"


def guess_direction(name: str) -> str | None:
    """Which way a figure is better, where its job did not say."""
    is_higher, is_lower = bool(_HIGHER_IS_BETTER.search(name)) or is_speed(name), bool(_LOWER_IS_BETTER.search(name))
    return None if is_higher == is_lower else "higher" if is_higher else "lower"


def is_speed(name: str) -> bool:
    return bool(_SPEED.search(name))


def split_of(name: str | None) -> str:
    return "test" if (name or "").startswith("test_") else "valid"


def is_loss(name: str) -> bool:
    return bool(_LOSS.search(name))


def is_flaw(name: str) -> bool:
    """A share of the answers that are unusable. It explains a bad result, but a low one is no merit."""
    return bool(_FLAW.search(name))
