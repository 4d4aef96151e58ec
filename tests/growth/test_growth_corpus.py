import itertools

from growth_samples import portuguese, tiny
from retorta_ml.vocabulary import bounded_corpus, estimate_bytes
from retorta_ml.vocabulary.corpus import MAX_TEXT_BYTES, MEAN_TEXT_BYTES


def test_takes_the_first_texts_of_an_endless_stream():
    assert bounded_corpus(itertools.cycle(["um", "", " \n", "dois"]), 3) == ["um", "dois", "um"]
    assert bounded_corpus(itertools.repeat("um"), 0) == []


def test_cuts_a_long_text_between_words_or_else_between_characters():
    spaced, solid = bounded_corpus(["coração " * 9000, "語" * 90_000], 100)
    assert set(spaced.split(" ")) == {"coração"}
    assert set(solid) == {"語"}
    assert all(MAX_TEXT_BYTES - 12 < len(text.encode()) <= MAX_TEXT_BYTES for text in (spaced, solid))


def test_shortens_long_texts_so_that_all_fit():
    corpus = bounded_corpus(["não " * 9000] * 49 + ["curto"], 50)
    assert (len(corpus), corpus[-1]) == (50, "curto")
    assert 25 * MEAN_TEXT_BYTES < sum(len(text.encode()) for text in corpus) <= 50 * MEAN_TEXT_BYTES


def test_drops_lone_surrogates():
    assert bounded_corpus(["a\ud83db", "\ud83d"], 5) == ["ab"]


def test_the_estimate_follows_distinct_words_and_workers():
    tokenizer, repeated = tiny("byte_level"), portuguese(1) * 500
    varied = [text.replace(" ", f"{index} ") for index, text in enumerate(repeated)]
    none, few, many = (estimate_bytes(tokenizer, texts) for texts in ([], repeated, varied))
    assert 0 < 5 * (few - none) < many - none
    assert estimate_bytes(tokenizer, varied, workers=1) == many < estimate_bytes(tokenizer, varied, workers=2)
