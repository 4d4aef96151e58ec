"""Deciding whether labels are classes, sets of classes or scores, by the labels and the model. No torch."""

import contextlib
import dataclasses
from typing import Literal

from launcher.api import Data, Preflight, RequestError
from retorta_ml.data.examples import LabelKind
from retorta_ml.data.labels import SEPARATOR, as_score
from retorta_ml.data.limits import SAMPLE_ROWS
from retorta_ml.data.reading import open_reader
from retorta_ml.models.locate import ModelFiles
from retorta_ml.stages.inputs import find_model

KINDS: dict[LabelKind, str] = {"class": "one class", "classes": "several classes", "score": "a score"}


def settle_label_kind(preflight: Preflight, key: str, source: str) -> None:
    """Write it in the config, by which the job reads the data."""
    data = preflight.config.data
    if data.label_kind != "auto" or getattr(data, source.removeprefix("data.")) in (None, *preflight.unfinished):
        return
    with contextlib.suppress(RequestError):  # the checks of the data and the model tell of these, in their order
        if (kind := choose_label_kind(data, find_model(preflight, key), source)) != "auto":
            preflight.config.data = dataclasses.replace(data, label_kind=kind)
            if source == "data.train":
                preflight.notes.append(f"Each label is taken for {KINDS[kind]}; data.label_kind=class would not.")


def choose_label_kind(data: Data, files: ModelFiles, source: str) -> LabelKind | Literal["auto"]:
    """`auto` leaves it to the cells, which hold one class or a list."""
    if files.family != "classifier":
        return "auto"
    if source != "data.train":
        return "auto" if files.label_kind == "class" else files.label_kind
    examples = open_reader(data.train or "", data, source).first_examples(SAMPLE_ROWS)
    if not (labels := {example.label for example in examples if example.label and example.labels is None}):
        return "auto"
    known, scores = set(files.labels or ()), list(map(as_score, labels))
    if None not in scores and (
        files.label_kind == "score" or (any((s or 0) % 1 for s in scores) and not labels <= known)
    ):
        return "score"
    parts = {part for label in labels for part in SEPARATOR.split(label)}
    return "classes" if files.label_kind == "classes" and parts != labels and not labels <= known else "auto"
