"""A teacher that reads the data in its own tokens and template, beside a student that reads it in others."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from retorta_ml.data.examples import Example
from retorta_ml.data.splits import Split, Splits
from retorta_ml.data.token_cache import Tokens, batches, tokenize
from retorta_ml.data.tokenizing import Encoded, Encoder
from retorta_ml.generation.answering import ends_of
from retorta_ml.models.loading import Model
from retorta_ml.tasks.byte_alignment import UNMATCHED, SharedVocabulary, spell_tokens
from retorta_ml.tasks.on_policy import Unlabelled, prompt_of, with_answer


class OwnReading:
    """`data` are the student's tokens of `splits`, by `encoder`. Classifiers need no `vocabulary`."""

    def __init__(
        self, teacher: Model, student: Model, splits: Splits, data: Mapping[str, Tokens], encoder: Encoder, cache: Path
    ) -> None:
        self._teacher, self._student = teacher, student
        self._encoder = Encoder(teacher.tokenizer, teacher.network.family, encoder.max_length, teacher.labels)
        self._tokens: dict[str, tuple[Tokens, NDArray[np.int64]]] = {}
        for split in splits:
            ours = data[split.name]
            theirs = tokenize(Split(split.name, ours.key, _parts(split, encoder)), self._encoder, cache)
            self._tokens[ours.key] = theirs, theirs.first_of_rows()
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
        decode, ids = self._student.tokenizer.decode, self._encoder.answer_ids
        if family == self._student.network.family == "causal" and source.target_count == len(source.inputs):
            # Plain text: the two would halve it at different bytes.
            prompt = ids.whole([decode(prompt_of(source, "causal"), skip_special_tokens=True)])[0] or [end or 0]
        else:
            prompt = prompt_of(theirs, family)
        (tokens,) = ids.bare([decode(answer, skip_special_tokens=True)])
        tokens += [end or 0] * (answer[-1] in self._student_ends or not tokens)
        return with_answer(prompt[-self._encoder.max_length :], tokens, family, self._encoder.max_length)


def _parts(split: Split, encoder: Encoder) -> Iterator[Example]:
    """One for each example that the student has: a row may have become several, or none."""
    for batch in batches(split):
        for example, pieces in zip(batch, encoder.encode_rows(batch), strict=True):
            parts = zip(encoder.parts(example, pieces), pieces, strict=True)
            yield from (part for part, piece in parts if piece.target_count and len(piece.inputs))


def _ends(model: Model) -> list[int]:
    return ends_of(model.network, Encoder(model.tokenizer, model.network.family, 0, model.labels))


def _spellings(model: Model) -> list[bytes]:
    return spell_tokens(model.tokenizer, _ends(model), model.network.logits_width)
