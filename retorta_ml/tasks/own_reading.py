"""A teacher that reads the data in its own tokens and template, beside a student that reads it in others."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from retorta_ml.data.splits import Splits
from retorta_ml.data.token_cache import Tokens, tokenize
from retorta_ml.data.tokenizing import Encoded, Encoder
from retorta_ml.generation.answering import ends_of
from retorta_ml.models.loading import Model
from retorta_ml.tasks.byte_alignment import UNMATCHED, SharedVocabulary, spell_tokens
from retorta_ml.tasks.on_policy import Unlabelled, prompt_of, with_answer


class OwnReading:
    """`data` are the student's tokens of `splits`. Classifiers need no `vocabulary`, as they predict classes."""

    def __init__(
        self, teacher: Model, student: Model, splits: Splits, data: Mapping[str, Tokens], max_length: int, cache: Path
    ) -> None:
        self._teacher, self._student = teacher, student
        self._encoder = Encoder(teacher.tokenizer, teacher.network.family, max_length, teacher.labels)
        self._tokens: dict[str, tuple[Tokens, NDArray[np.int64]]] = {}
        for split in splits:
            ours, theirs = data[split.name], tokenize(split, self._encoder, cache)
            indices = np.full(len(theirs) + len(theirs.dropped), UNMATCHED)
            indices[np.delete(np.arange(len(indices)), theirs.dropped)] = np.arange(len(theirs))
            self._tokens[ours.key] = theirs, np.delete(indices, ours.dropped)
        self._student_ends = _ends(student)
        self.vocabulary = None if teacher.labels else SharedVocabulary(_spellings(student), _spellings(teacher))

    def read(self, example: Encoded) -> tuple[Encoded, NDArray[np.int64]]:
        """The teacher's tokens, and for each of the student's targets the teacher's that it is compared with."""
        source = example.source if isinstance(example, Unlabelled) else None
        address = (source or example).address
        assert address, "an example that is in no token cache has no text for the teacher to read"
        tokens, indices = self._tokens[address[0]]
        if (index := indices[address[1]]) == UNMATCHED:  # its prompt fills all that the teacher may read
            return self._teacher.network.example(1, seed=0), np.full(example.target_count, UNMATCHED)
        theirs = self._with_students_answer(tokens[index], example, source) if source else tokens[index]
        if not self.vocabulary:
            return theirs, np.zeros(1, np.int64)
        return theirs, self.vocabulary.match(example.answer(), theirs.answer())

    def _with_students_answer(self, theirs: Encoded, sampled: Encoded, source: Encoded) -> Encoded:
        family, answer, end = self._teacher.network.family, sampled.answer(), self._encoder.end_of_turn()
        decode, encode = self._student.tokenizer.decode, self._teacher.tokenizer.backend_tokenizer.encode
        if family == self._student.network.family == "causal" and source.target_count == len(source.inputs):
            # Plain text: the two would halve it at different bytes.
            prompt = encode(decode(prompt_of(source, "causal"), skip_special_tokens=True)).ids or [end or 0]
        else:
            prompt = prompt_of(theirs, family)
        tokens = encode(decode(answer, skip_special_tokens=True), add_special_tokens=False).ids
        tokens += [end or 0] * (answer[-1] in self._student_ends or not tokens)
        return with_answer(prompt[-self._encoder.max_length :], tokens, family, self._encoder.max_length)


def _ends(model: Model) -> list[int]:
    return ends_of(model.network, Encoder(model.tokenizer, model.network.family, 0, model.labels))


def _spellings(model: Model) -> list[bytes]:
    return spell_tokens(model.tokenizer, _ends(model), model.network.logits_width)
