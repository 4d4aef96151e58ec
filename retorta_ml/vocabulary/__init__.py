"""Growing a tokenizer on the user's text, so that every old id keeps its meaning. Needs no torch."""

from retorta_ml.vocabulary.corpus import bounded_corpus, estimate_bytes
from retorta_ml.vocabulary.growing import grow
from retorta_ml.vocabulary.installing import install
from retorta_ml.vocabulary.mending import count_unknown
from retorta_ml.vocabulary.result import CannotGrow, Growth, OutOfBudget

__all__ = [
    "CannotGrow",
    "Growth",
    "OutOfBudget",
    "bounded_corpus",
    "count_unknown",
    "estimate_bytes",
    "grow",
    "install",
]
