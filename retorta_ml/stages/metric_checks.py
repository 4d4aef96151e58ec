"""What is checked of `eval.metrics` before the queue. Nothing here imports torch."""

from collections.abc import Sequence

from launcher.api import Config, Preflight, RequestError
from retorta_ml.data.examples import Example, Family, label_kind
from retorta_ml.evaluation.final_number import has_number
from retorta_ml.evaluation.metrics import OF_ANSWERS, OF_LABELS, choose_figures, parse_metrics
from retorta_ml.evaluation.own_metric import Better


def answer_figures(config: Config, family: Family, examples: Sequence[Example]) -> dict[str, Better]:
    """Named without their split, in the order in which runs are ranked. Plain text has none."""
    return choose_figures(config.eval.metrics, family, examples)


def check_metrics(preflight: Preflight, family: Family, examples: Sequence[Example]) -> None:
    """Refuse figures that do not suit the model or the first `examples`, and have the user's own frozen."""
    asked, figures = parse_metrics(preflight.config.eval.metrics), answer_figures(preflight.config, family, examples)
    if asked and not figures:
        raise RequestError(
            "eval.metrics compares answers with references, and the data has none: drop it, or give data with "
            "prompts and responses."
        )
    for name, own in asked.items():
        if not own:
            _check_suits(name, family, examples)
        elif not preflight.is_frozen:
            preflight.copies |= own.files_to_freeze()
    if "chrf" in figures:
        preflight.packages.append("sacrebleu")


def _check_suits(name: str, family: Family, examples: Sequence[Example]) -> None:
    of_labels = any(name in own for own in OF_LABELS.values())
    if family == "classifier" and name not in (suited := OF_LABELS[label_kind(examples)]):
        cause = "another kind of label" if of_labels else "written answers, but the model is a classifier"
        raise RequestError(f"eval.metrics has {name}, which judges {cause}: choose from {', '.join(suited)}.")
    if family != "classifier" and of_labels:
        raise RequestError(
            f"eval.metrics has {name}, which judges a classifier, but the model writes its answers: "
            f"choose from {', '.join(OF_ANSWERS)}."
        )
    if name == "number_match":
        numeric = sum(any(map(has_number, example.references())) for example in examples)
        if numeric < len(examples) / 2:
            raise RequestError(
                f"eval.metrics has number_match, but only {numeric} of the first {len(examples)} references have "
                "a number in digits: drop it, or check data.response."
            )
