"""What a run's figures mean: as its job described them, or else as their names suggest."""

import dataclasses
import re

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


def guess_direction(name: str) -> str | None:
    return "higher" if _HIGHER_IS_BETTER.search(name) else "lower" if _LOWER_IS_BETTER.search(name) else None
