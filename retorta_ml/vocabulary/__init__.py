"""Growing a tokenizer on the user's text, so that every old id keeps its meaning. Needs no torch."""

from retorta_ml.vocabulary.corpus import bounded_corpus, estimate_bytes
from retorta_ml.vocabulary.growth import Growth, grow, install
from retorta_ml.vocabulary.memory_monitor import OutOfBudget
from retorta_ml.vocabulary.missing_characters import count_unknown
from retorta_ml.vocabulary.vocabulary import CannotGrow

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
