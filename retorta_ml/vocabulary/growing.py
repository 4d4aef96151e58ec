"""The way of a growth: mend the missing characters, count words, append tokens."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from tokenizers import Tokenizer

from retorta_ml.vocabulary.bpe import append_merges, expands_exactly
from retorta_ml.vocabulary.counting import Word, WordRules, count_words
from retorta_ml.vocabulary.guard import Guard
from retorta_ml.vocabulary.mending import mend
from retorta_ml.vocabulary.pieces import append_pieces
from retorta_ml.vocabulary.pool import count_in_workers
from retorta_ml.vocabulary.result import Growth
from retorta_ml.vocabulary.vocabulary import Vocabulary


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
    guard = Guard(memory_is_short, on_fallback, 0 if mend_only else min(workers, len(texts)))
    vocabulary = Vocabulary(tokenizer)
    vocabulary.open()
    mend(tokenizer, vocabulary, texts if mend_texts is None else mend_texts, new_tokens, guard)
    mended = len(vocabulary.parts)

    if not mend_only and mended < new_tokens:
        words = _count(vocabulary.build() if mended else tokenizer, WordRules.of(vocabulary), texts, guard)
        if vocabulary.kind == "BPE":
            append_merges(vocabulary, words, new_tokens, max(1, min_frequency), guard)
        else:
            append_pieces(tokenizer, vocabulary, words, new_tokens, max(1, min_frequency), guard)

    if not vocabulary.parts:
        return Growth(tokenizer.to_str(), parts=[], mended=0, exact=True)
    # A new Unigram or WordPiece piece can also match across the old boundaries.
    exact = not mended and vocabulary.kind == "BPE" and expands_exactly(vocabulary)
    return Growth(vocabulary.to_json(), vocabulary.parts, mended, exact)


def _count(tokenizer: Tokenizer, rules: WordRules, texts: Sequence[str], guard: Guard) -> Counter[Word]:
    words = count_in_workers(tokenizer, rules, texts, guard) if guard.parallel else None
    guard.workers = 0
    return count_words(tokenizer, rules, texts, guard) if words is None else words
