"""Comparing two models that cut the same text into different tokens.

Both predict what follows a byte of the text. So wherever both begin a token at the same byte, their predictions are
of the same thing, in different units. The common unit is the longest beginning of a token that both vocabularies have.
"""

import difflib
import itertools
import json
import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

UNMATCHED = -1
_END = b"\xff"  # of an answer; no UTF-8 text has this byte
_OTHER = 0
_WORD = re.compile(rb"\xff|[^\s\xff]{1,32}|\s+")
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


def spell_tokens(tokenizer: Any, ends: Collection[int], width: int) -> list[bytes]:
    """The bytes that each of a model's `width` outputs adds to a text. Special tokens and padding rows add none."""
    backend = getattr(tokenizer, "backend_tokenizer", None)  # those without one use SentencePiece
    decoder = json.loads(backend.decoder.__getstate__()) if backend and backend.decoder else {}
    kinds = {part.get("type") for part in decoder.get("decoders", [decoder])}
    spell = _of_byte_level if "ByteLevel" in kinds else _of_word_piece if "WordPiece" in kinds else _of_sentence_piece
    spelled = {index: spell(token) for token, index in tokenizer.get_vocab().items()}
    added = tokenizer.added_tokens_decoder
    spelled |= {index: b"" if token.special else token.content.encode() for index, token in added.items()}
    return [_END if index in ends else spelled.get(index, b"") for index in range(width)]


class SharedVocabulary:
    """`student_units` and `teacher_units` give each token's unit, of which there are `size`."""

    def __init__(self, student: Sequence[bytes], teacher: Sequence[bytes]) -> None:
        self._spellings = student, teacher
        units = {spelling: unit for unit, spelling in enumerate(sorted({b""} | (set(student) & set(teacher))))}

        def unit_of(spelling: bytes) -> int:
            while spelling not in units:
                spelling = spelling[:-1]
            return units[spelling]

        self.size = len(units)
        self.student_units, self.teacher_units = (np.array(list(map(unit_of, own))) for own in self._spellings)

    def match(self, student: Sequence[int], teacher: Sequence[int]) -> NDArray[np.int64]:
        """For each of the student's tokens, the index of the teacher's that begins at its byte and with its unit."""
        ours, theirs = (
            [spellings[token] for token in tokens]
            for spellings, tokens in zip(self._spellings, (student, teacher), strict=True)
        )
        same_byte = _same_bytes(b"".join(ours), b"".join(theirs))
        begins_at = {start: index for index, start in enumerate(_starts(theirs)[:-1])}
        matches = np.full(len(student), UNMATCHED)
        for index, (token, start) in enumerate(zip(student, _starts(ours), strict=False)):
            other = begins_at.get(same_byte[start])
            # With another unit, the teacher would lead the student to a spelling that its tokenizer never writes.
            if other is not None and _OTHER != self.student_units[token] == self.teacher_units[teacher[other]]:
                matches[index] = other
        return matches


def _same_bytes(ours: bytes, theirs: bytes) -> Sequence[int]:
    """For each of our bytes, and the end, where theirs has it. Templates, truncation and unknown letters differ."""
    if ours == theirs:
        return range(len(ours) + 1)
    our_words, their_words = _WORD.findall(ours), _WORD.findall(theirs)
    our_starts, their_starts = _starts(our_words), _starts(their_words)
    same = [UNMATCHED] * (len(ours) + 1)
    for first, other, count in difflib.SequenceMatcher(None, our_words, their_words).get_matching_blocks():
        same[our_starts[first] : our_starts[first + count]] = range(their_starts[other], their_starts[other + count])
    return same


def _starts(pieces: Sequence[bytes]) -> list[int]:
    return [0, *itertools.accumulate(map(len, pieces))]


def _byte_level_alphabet() -> dict[str, int]:
    """A printable byte stands for itself, and the others take the characters from 256 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = (byte for byte in range(256) if byte not in printable)
    return {chr(byte): byte for byte in printable} | {chr(256 + index): byte for index, byte in enumerate(others)}


_BYTE_OF = _byte_level_alphabet()


def _of_byte_level(token: str) -> bytes:
    return bytes(map(_BYTE_OF.__getitem__, token)) if _BYTE_OF.keys() >= set(token) else token.encode()


def _of_word_piece(token: str) -> bytes:
    return (token.removeprefix("##") if token.startswith("##") else f" {token}").encode()


def _of_sentence_piece(token: str) -> bytes:
    byte = _FALLBACK_BYTE.fullmatch(token)
    return bytes.fromhex(byte[1]) if byte else token.replace("▁", " ").encode()
