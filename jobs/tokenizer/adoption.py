"""A student takes on a teacher's tokenizer that extends its own, as after the teacher's own refit."""

import copy

from jobs.models import embeddings
from jobs.models.loading import Model


def adopt(student: Model, teacher: Model) -> int:
    """The number of tokens that the student gained."""
    old, size = student.tokenizer, len(student.tokenizer)
    if len(teacher.tokenizer) <= size:
        return 0
    spellings = teacher.tokenizer.convert_ids_to_tokens(range(size, len(teacher.tokenizer)))
    parts = [[piece.id for piece in old.backend_tokenizer.model.tokenize(token)] or [0] for token in spellings]
    embeddings.reserve(student.network, size, size + len(parts))
    embeddings.start_as_mean_of_parts(student.network, size, parts)
    student.tokenizer = copy.deepcopy(teacher.tokenizer)
    student.tokenizer.chat_template, student.tokenizer.eos_token = old.chat_template, old.eos_token
    return len(parts)
