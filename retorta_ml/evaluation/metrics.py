"""The figures of answers and of classes, and which of them a run gives."""

from collections.abc import Iterable, Sequence

from launcher.api import RequestError, suggest
from retorta_ml.data.examples import Example, Family, LabelKind, label_kind
from retorta_ml.evaluation.faults import FAULTS
from retorta_ml.evaluation.final_number import is_numeric_answer, number_match
from retorta_ml.evaluation.overlap import exact_match, rouge_l, token_f1
from retorta_ml.evaluation.own_metric import Better, OwnMetric, Score

OF_ANSWERS = {
    "number_match": "Final number",
    "rouge_l": "ROUGE-L",
    "chrf": "chrF",
    "token_f1": "Token F1",
    "exact_match": "Exact match",
}
OF_CLASSES = {
    "macro_f1": "Macro F1",
    "accuracy": "Accuracy",
    "macro_precision": "Macro precision",
    "macro_recall": "Macro recall",
}
OF_LABELS: dict[LabelKind, dict[str, str]] = {
    "class": OF_CLASSES,
    "classes": {"label_f1": "Label F1", "accuracy": "Accuracy"},
    "score": {"absolute_error": "Absolute error"},
}
_OF_FAULTS = {name: f"{name.removesuffix('_share').capitalize()} answers" for name in FAULTS}
SHARES = OF_ANSWERS | OF_CLASSES | OF_LABELS["classes"] | _OF_FAULTS
"""The figures that run from 0 to 1, which one of the user's need not."""
LABELS = SHARES | OF_LABELS["score"]
"""Of every built-in figure."""


def _label_f1(prediction: str, reference: str) -> float:
    chosen, right = (set(text.split(", ")) for text in (prediction, reference))
    return 2 * len(chosen & right) / (len(chosen) + len(right))


ROW_SCORES: dict[str, Score] = {
    "number_match": number_match,
    "rouge_l": rouge_l,
    "token_f1": token_f1,
    "exact_match": exact_match,
    "accuracy": lambda prediction, reference: float(prediction == reference),
    "label_f1": _label_f1,
    "absolute_error": lambda prediction, reference: abs(float(prediction) - float(reference)),
}
"""The figures that are means of these over the rows."""

_OF_TRAINING = ("loss", "perplexity", "bits_per_byte", "kl", "agreement")
_NUMERIC_SHARE = 0.9


def parse_metrics(entries: Iterable[str]) -> dict[str, OwnMetric | None]:
    """`eval.metrics` by the figures' names, in its order. A built-in one has None."""
    metrics: dict[str, OwnMetric | None] = {}
    for word in filter(None, (word.strip() for entry in entries for word in entry.split(","))):
        own = OwnMetric.parse(word) if ":" in word or word.endswith(".py") else None
        name = own.name if own else word
        if not own and name not in LABELS:
            raise RequestError(f"eval.metrics has {word}, which {_describe_unknown(word)}")
        if own and (name in LABELS or name in _OF_TRAINING or metrics.get(name, own) != own):
            raise RequestError(f"eval.metrics has {word}, but another figure is called {name}: rename the function.")
        metrics[name] = own
    return metrics


def _describe_unknown(word: str) -> str:
    if word in _OF_TRAINING:
        return "is no figure of the answers: drop it, as a run gives it anyway where it applies."
    hint = suggest(word.lower().replace("-", "_"), LABELS)
    return f"is not known: {hint} A function of your own is written FILE.py:FUNCTION."


def choose_figures(entries: Iterable[str], family: Family, examples: Sequence[Example]) -> dict[str, Better]:
    """In the order in which runs are ranked. Examples without references, such as plain text, have none."""
    references = [found[0] for example in examples if (found := example.references())]
    if not references:
        return {}
    usual = OF_LABELS[label_kind(examples)] if family == "classifier" else _usual_figures(references)
    metrics = parse_metrics(entries) or dict.fromkeys(usual)
    figures: dict[str, Better] = {
        name: own.better if own else "higher" if name in SHARES else "lower"
        for name, own in metrics.items()
        if name not in FAULTS
    }
    return figures if family == "classifier" else figures | dict.fromkeys(FAULTS, "lower")


def _usual_figures(references: list[str]) -> list[str]:
    are_numbers = sum(map(is_numeric_answer, references)) >= _NUMERIC_SHARE * len(references)
    return [name for name in OF_ANSWERS if are_numbers or name != "number_match"]
