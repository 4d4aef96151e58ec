"""Finding the characters that a tokenizer cannot write, and giving each a token."""

import functools
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable

from tokenizers import Tokenizer

from retorta_ml.vocabulary.memory_monitor import MemoryMonitor
from retorta_ml.vocabulary.vocabulary import Vocabulary
from retorta_ml.vocabulary.words import Splitter

# Counts matter only to rank characters when there is no room for all.
_ENOUGH_SIGHTINGS = 100
_REMEMBERED_WORDS, _REMEMBERED_WORD_LENGTH = 20_000, 40
_HANGUL_JAMO = range(0x1100, 0x1200)
# Letters and signs that Unicode does not decompose.
_LOOKALIKES = str.maketrans(
    {
        **dict.fromkeys("\u201c\u201d\u201e\u00ab\u00bb", '"'),
        **dict.fromkeys("\u2018\u2019\u201a`", "'"),
        **dict.fromkeys("\u2010\u2013\u2014\u2212", "-"),
        **dict(zip("{}øØłŁđĐ\u0131", "()oOlLdDi", strict=True)),
        "æ": "ae",
        "œ": "oe",
        "ß": "ss",
    }
)


def count_unknown(tokenizer: Tokenizer, texts: Iterable[str]) -> int:
    """Unknown tokens in the encoded texts; for a tokenizer that has none, the characters that it loses."""
    vocabulary = Vocabulary(tokenizer)
    if vocabulary.writes_everything():
        return 0
    split, losses = Splitter(vocabulary.original), _loss_counter(vocabulary)
    return sum(losses(word) for text in texts for word in split(text))


def append_missing_characters(vocabulary: Vocabulary, texts: Iterable[str], room: int, monitor: MemoryMonitor) -> None:
    """At most `room` of them, the commonest first."""
    if room <= 0 or vocabulary.writes_everything():
        return
    sightings = _find_missing(vocabulary, monitor.watch(texts, every=64))
    for token in sorted(sightings, key=lambda token: (-sightings[token], token))[:room]:
        vocabulary.append(token, nearest_spelling(vocabulary, token))


def nearest_spelling(vocabulary: Vocabulary, token: str) -> list[int]:
    """Old ids for a one-character token that has none: its unaccented letter if possible."""
    prefix, character = token[:-1], token[-1]
    bare = "".join(c for c in unicodedata.normalize("NFKD", character) if not unicodedata.combining(c))
    plain = bare.translate(_LOOKALIKES)
    # A byte-level character stands for a byte, and only looks like a letter.
    for spelling in () if vocabulary.byte_level else (bare, plain, plain.swapcase()):
        tokens = [(vocabulary.prefix if index else prefix) + c for index, c in enumerate(spelling)]
        ids = [vocabulary.ids.get(token, vocabulary.old_size) for token in tokens]
        if ids and max(ids) < vocabulary.old_size:
            return ids
    if vocabulary.unknown_id is not None:
        return [vocabulary.unknown_id]
    return vocabulary.expand("?") if "?" in vocabulary.ids else [0]


def _loss_counter(vocabulary: Vocabulary) -> Callable[[str], int]:
    model = vocabulary.original.model

    def losses(word: str) -> int:
        if vocabulary.unknown_id is not None:
            return sum(token.id == vocabulary.unknown_id for token in model.tokenize(word))
        return len(vocabulary.missing(word))

    remembered = functools.lru_cache(_REMEMBERED_WORDS)(losses)
    return lambda word: remembered(word) if len(word) <= _REMEMBERED_WORD_LENGTH else losses(word)


def _find_missing(vocabulary: Vocabulary, texts: Iterable[str]) -> Counter[str]:
    """The stream may be gigabytes long, so a text is tokenized only if it could show something new."""
    split, losses = Splitter(vocabulary.original), _loss_counter(vocabulary)
    longest_word = vocabulary.model.get("max_input_chars_per_word", float("inf"))
    sightings: Counter[str] = Counter()
    settled: set[str] = set()
    replacements = [step["content"] for step in vocabulary.steps("normalizer", "Replace")]

    @functools.cache
    def could_need(character: str) -> set[str]:
        # Doubled, to be seen both at the start of a word and inside it.
        probes = [character * 2, *replacements]
        return {token for probe in probes for word in split(probe) for token in vocabulary.missing(word)}

    for text in texts:
        if not (unsettled := set(text) - settled):
            continue
        for word in split(text):
            if len(word) <= longest_word and losses(word):
                sightings.update(vocabulary.missing(word))
        settled.update(
            character
            for character in unsettled
            if not _combines(character)
            and all(sightings[token] >= _ENOUGH_SIGHTINGS for token in could_need(character))
        )
    return sightings


def _combines(character: str) -> bool:
    """Whether normalizing could fuse it with its neighbour into another character."""
    first = unicodedata.normalize("NFKD", character)[0]
    return unicodedata.category(first).startswith("M") or (
        ord(first) in _HANGUL_JAMO and not "\uac00" <= character <= "\ud7a3"
    )
