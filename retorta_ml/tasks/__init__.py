"""What a step reads, its loss, and how it is judged. What stands here is for checks and plans, which have no torch."""

from retorta_ml.data.examples import Family, LabelKind
from retorta_ml.evaluation.own_metric import Better

LOSS_BYTES = {"kl": 29, "reverse_kl": 29, "jsd": 37, "mse": 20}
"""The distillation losses, with their `Frozen.loss_bytes`."""
FOLDING_BYTES = 16
"""What comparing across tokenizers adds to them."""
DISTILLATION_FIGURES: dict[str, Better] = {"kl": "lower", "agreement": "higher"}
PREFERENCE_FIGURES: dict[str, Better] = {
    "loss": "lower",
    "preference_accuracy": "higher",
    "reward_margin": "higher",
    "chosen_reward": "higher",
    "chosen_likelier": "higher",
}


def figures_of(family: Family, kind: LabelKind = "class") -> dict[str, Better]:
    """That validating any transformer gives."""
    if family == "classifier" and kind == "score":
        return {"loss": "lower", "absolute_error": "lower", "correlation": "higher"}
    if family == "classifier":
        of_classes: dict[str, Better] = {"loss": "lower", "accuracy": "higher", "macro_f1": "higher"}
        return of_classes | {"micro_f1": "higher"} if kind == "classes" else of_classes
    return {"loss": "lower", "perplexity": "lower", "bits_per_byte": "lower"}
