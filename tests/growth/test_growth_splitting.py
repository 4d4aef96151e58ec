from collections import Counter

import pytest
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers

from growth_samples import KINDS, LATE_SPECIALS, ids, noise, tiny
from retorta_ml.vocabulary.memory_monitor import MemoryMonitor
from retorta_ml.vocabulary.words import Splitter

TEXTS = noise(300, seed=3)


def with_pattern(pattern):
    tokenizer = tiny("byte_level")
    steps = [
        pre_tokenizers.Split(Regex(pattern), "isolated"),
        pre_tokenizers.ByteLevel(False, use_regex=False),
    ]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return tokenizer


@pytest.mark.parametrize(
    "tokenizer",
    [
        *map(tiny, KINDS),
        with_pattern(r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s+(?!\S)|\s+"),
        with_pattern(r"\S+ ?"),
    ],
)
def test_counting_in_chunks_finds_the_same_words(tokenizer):
    split = Splitter(tokenizer)
    assert split.count(TEXTS, MemoryMonitor()) == Counter(word for text in TEXTS for word in split(text))


@pytest.mark.parametrize("kind", ["byte_level", "unsplit_legacy", "unigram", "wordpiece"])
def test_words_are_those_that_encoding_gives_the_model(kind):
    tokenizer = tiny(kind)
    split, specials = Splitter(tokenizer), set(map(tokenizer.token_to_id, LATE_SPECIALS))
    for text in TEXTS:
        by_word = [token.id for word in split(text) for token in tokenizer.model.tokenize(word)]
        assert by_word == [index for index in ids(tokenizer, text) if index not in specials]


def test_leaves_out_added_tokens_that_match_after_normalizing():
    tokenizer = tiny("wordpiece")
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.add_tokens([AddedToken("Rio", normalized=True)])
    assert Splitter(tokenizer)("No RIO<|end|>hoje") == ["no", "hoje"]
