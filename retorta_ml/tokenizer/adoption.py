"""Two tokenizers of which one extends the other, as after an earlier refit of the teacher or of the student."""

import copy
from typing import Any

from retorta_ml.models import embeddings
from retorta_ml.models.loading import Model


def parts_in(smaller: Any, larger: Any) -> list[list[int]]:
    """For each token that only `larger` has, how `smaller` spells it."""
    tokens = larger.convert_ids_to_tokens(range(len(smaller), len(larger)))
    return [[piece.id for piece in smaller.backend_tokenizer.model.tokenize(token)] or [0] for token in tokens]


def adopt(student: Model, teacher: Model) -> int:
    """Give the student the teacher's further tokens, and return how many."""
    old, size = student.tokenizer, len(student.tokenizer)
    if not (parts := parts_in(old, teacher.tokenizer)):
        return 0
    embeddings.reserve(student.network, size, size + len(parts))
    embeddings.start_as_mean_of_parts(student.network, size, parts)
    student.tokenizer = copy.deepcopy(teacher.tokenizer)
    student.tokenizer.chat_template, student.tokenizer.eos_token = old.chat_template, old.eos_token
    return len(parts)
