"""What is checked of a training on preferences before it is queued. Nothing here imports torch."""

import dataclasses

from launcher.api import Preflight, RequestError
from retorta_ml.data.preferences import sides_of
from retorta_ml.stages.checks import check_best_by, check_model, check_settings, check_trainable
from retorta_ml.stages.inputs import DataSample, check_data, sample_source
from retorta_ml.stages.metric_checks import answer_figures, check_metrics
from retorta_ml.tasks import PREFERENCE_FIGURES


def check_preferences(preflight: Preflight, key: str = "model") -> None:
    """As `check_training`, for data with a chosen and a rejected answer in each row."""
    config = preflight.config
    check_settings(preflight)
    if config.refit.mode == "always" or config.refit.every_samples:
        raise RequestError("Preferences cannot teach new tokens: drop the refit. keys, and refit in an earlier run.")
    if config.train.class_weights:
        raise RequestError("train.class_weights is for classifiers: drop it.")
    if config.train.dropout is None:  # or the model would differ from its reference before any step
        config.train = dataclasses.replace(config.train, dropout=0.0)
    if not config.data.train:
        raise RequestError("Training on preferences needs pairs of answers: add data.train=FILE.")
    data = check_data(preflight)
    _check_pairs(data, "data.train")
    for source in (f"data.{name}" for name in ("valid", "test") if getattr(config.data, name)):
        _check_pairs(sample_source(preflight, config.data, source), source)
    check_trainable(preflight, files := check_model(preflight, key, data))
    check_metrics(preflight, files.family, data.examples)
    check_best_by(config, [*PREFERENCE_FIGURES, *answer_figures(config, files.family, data.examples)])


def _check_pairs(sample: DataSample, key: str) -> None:
    if sample.is_guess:
        return
    if not (pairs := list(filter(None, map(sides_of, sample.examples)))):
        raise RequestError(
            f"{key} has no chosen and rejected answer to one prompt ({sample.columns.describe()}): name their "
            "columns with data.chosen and data.rejected, or train on good answers alone with job=finetune."
        )
    if all(chosen == rejected for chosen, rejected in pairs):
        raise RequestError(f"In {key}, each rejected answer is the chosen one: check data.chosen and data.rejected.")
