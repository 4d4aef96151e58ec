"""Scores of an answer by the words that it shares with a reference.

rouge-score drops accented letters and SQuAD's script drops the word "a", so neither suits Portuguese.
"""

import collections
import functools
import re
import unicodedata

_MINUS = re.compile(r"(?<![\w%)])[-\u2212](?=\d)")
_UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA")


def words(text: str, *, keep_minus: bool = False) -> list[str]:
    """In lower case, with their accents, and without punctuation. A text that has none counts by its symbols."""
    text = unicodedata.normalize("NFC", text.casefold())
    pieces = _MINUS.split(text) if keep_minus else [text]
    return " -".join("".join(map(_in_word, piece)) for piece in pieces).split() or list(visible(text))


def visible(text: str) -> str:
    return "".join(filter(str.isprintable, "".join(text.split())))


@functools.cache
def _in_word(character: str) -> str:
    category = unicodedata.category(character)
    if category[0] in "LMN":
        return f" {character} " if unicodedata.name(character, "").startswith(_UNSPACED_SCRIPTS) else character
    return "" if category == "Cf" else " "  # a soft hyphen, for one, does not end a word


def exact_match(prediction: str, reference: str) -> float:
    return float(words(prediction, keep_minus=True) == words(reference, keep_minus=True))


def token_f1(prediction: str, reference: str) -> float:
    given, expected = (collections.Counter(words(text, keep_minus=True)) for text in (prediction, reference))
    return _f1((given & expected).total(), given.total(), expected.total())


def rouge_l(prediction: str, reference: str) -> float:
    given, expected = words(prediction), words(reference)
    return _f1(_longest_common_subsequence(given, expected), len(given), len(expected))


def _f1(shared: int, given: int, expected: int) -> float:
    return 2 * shared / (given + expected) if given + expected else 1.0


def _longest_common_subsequence(first: list[str], second: list[str]) -> int:
    """Bit-parallel: an integer holds a row of the usual table, with a zero wherever that row grows."""
    places: dict[str, int] = collections.defaultdict(int)
    for index, word in enumerate(first):
        places[word] |= 1 << index
    row = ones = (1 << len(first)) - 1
    for word in second:
        matches = row & places.get(word, 0)
        row = ((row + matches) | (row - matches)) & ones
    return len(first) - row.bit_count()
