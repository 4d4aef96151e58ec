"""What a step reads, its loss, and how it is judged. What stands here is for checks and plans, which have no torch."""

from retorta_ml.data.examples import Family
from retorta_ml.evaluation.own_metric import Better

LOSS_BYTES = {"kl": 29, "reverse_kl": 29, "jsd": 37, "mse": 20}
"""The distillation losses, with their `Frozen.loss_bytes`."""
FOLDING_BYTES = 16
"""What comparing across tokenizers adds to them."""
DISTILLATION_FIGURES: dict[str, Better] = {"kl": "lower", "agreement": "higher"}


def figures_of(family: Family) -> dict[str, Better]:
    """That validating any transformer gives."""
    if family == "classifier":
        return {"loss": "lower", "accuracy": "higher", "macro_f1": "higher"}
    return {"loss": "lower", "perplexity": "lower", "bits_per_byte": "lower"}
