"""Growing a tokenizer: add its missing characters, count words, append tokens, and put the result in its wrapper."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, TypeVar

from tokenizers import Tokenizer

from retorta_ml.vocabulary.bpe import append_merges, candidates, expands_exactly
from retorta_ml.vocabulary.memory_monitor import MemoryMonitor
from retorta_ml.vocabulary.missing_characters import append_missing_characters
from retorta_ml.vocabulary.unigram_wordpiece import append_pieces
from retorta_ml.vocabulary.vocabulary import Vocabulary
from retorta_ml.vocabulary.words import count_words
from retorta_ml.vocabulary.workers import count_in_workers

if TYPE_CHECKING:
    from transformers import TokenizersBackend

_Wrapper = TypeVar("_Wrapper", bound="TokenizersBackend")
# They describe the old vocabulary, and saving would copy them or write them into the config.
_STALE = ("vocab_file", "merges_file", "tokenizer_file", "vocab", "merges", "vocab_size")


@dataclasses.dataclass(frozen=True)
class Growth:
    tokenizer_json: str
    parts: list[list[int]]
    """For each new token in the order of its id, the old ids that it stands for, or that come nearest."""
    mended: int
    """How many of the new tokens, the first ones, are characters that the old tokenizer could not write."""
    exact: bool
    """Whether expanding the new ids by `parts` gives the old tokenizer's ids, for any text."""


def grow(
    tokenizer: Tokenizer,
    texts: Sequence[str],
    *,
    new_tokens: int,
    min_frequency: int,
    workers: int = 0,
    mend_only: bool = False,
    mend_texts: Iterable[str] | None = None,
    memory_is_short: Callable[[], bool] = lambda: False,
    on_fallback: Callable[[str], None] = lambda reason: None,
) -> Growth:
    """Append at most `new_tokens` tokens to a copy of `tokenizer`.

    The missing characters of `mend_texts` (by default `texts`) come first, however rare. The rest are learned
    from `texts`. When `memory_is_short`, workers are given up and `on_fallback` hears why; without workers it
    raises `OutOfBudget`. Raises `CannotGrow` for a tokenizer that appending would harm.
    """
    monitor = MemoryMonitor(memory_is_short, on_fallback, 0 if mend_only else min(workers, len(texts)))
    vocabulary = Vocabulary(tokenizer)
    vocabulary.prepare_to_append()
    append_missing_characters(vocabulary, texts if mend_texts is None else mend_texts, new_tokens, monitor)
    mended = len(vocabulary.parts)

    if not mend_only and mended < new_tokens:
        complete = vocabulary.build() if mended else tokenizer
        words = count_in_workers(complete, texts, monitor) or count_words(complete, vocabulary, texts, monitor)
        del complete  # a second copy of the vocabulary
        proposed = candidates(vocabulary, words, max(1, min_frequency), monitor)
        if vocabulary.kind == "BPE":
            append_merges(vocabulary, proposed, new_tokens)
        else:
            append_pieces(vocabulary, proposed, words, new_tokens, monitor)

    if not vocabulary.parts:
        return Growth(tokenizer.to_str(), parts=[], mended=0, exact=True)
    # A new Unigram or WordPiece piece can also match across the old boundaries.
    exact = not mended and vocabulary.kind == "BPE" and expands_exactly(vocabulary)
    return Growth(vocabulary.to_json(), vocabulary.parts, mended, exact)


def install(tokenizer: _Wrapper, growth: Growth) -> _Wrapper:
    """A grown copy of `tokenizer`, of the same class and with the same settings."""
    backend = Tokenizer.from_str(growth.tokenizer_json)
    old_size = backend.get_vocab_size(with_added_tokens=True) - len(growth.parts)
    if old_size != len(tokenizer):
        raise ValueError(f"the growth extends {old_size:,} tokens, but the tokenizer has {len(tokenizer):,}")
    grown = copy.deepcopy(tokenizer)
    # Growth changes only the model, which is also all that a class's constructor takes from a saved file.
    grown.backend_tokenizer.model = backend.model
    grown.backend_tokenizer.encode_special_tokens = tokenizer.backend_tokenizer.encode_special_tokens
    for name in _STALE:
        grown.init_kwargs.pop(name, None)
    if getattr(grown, "vocab_file", None):
        grown.vocab_file = None
    return grown
