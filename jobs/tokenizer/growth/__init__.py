"""Growing a tokenizer on the user's text, so that every old id keeps its meaning. Needs no torch."""

from jobs.tokenizer.growth.corpus import bounded_corpus, estimate_bytes
from jobs.tokenizer.growth.growing import grow
from jobs.tokenizer.growth.installing import install
from jobs.tokenizer.growth.mending import count_unknown
from jobs.tokenizer.growth.result import CannotGrow, Growth, OutOfBudget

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
