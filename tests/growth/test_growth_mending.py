import pytest
from tokenizers import Tokenizer, models, normalizers

from growth_samples import MENDABLE_KINDS, edited, grown, ids, noise, portuguese, tiny
from retorta_ml.vocabulary import count_unknown, grow


def mend(tokenizer, texts, new_tokens=100):
    return grow(tokenizer, [], new_tokens=new_tokens, min_frequency=5, mend_only=True, mend_texts=iter(texts))


@pytest.mark.parametrize("kind", MENDABLE_KINDS)
def test_counts_what_encoding_shows(kind):
    old, texts = tiny(kind), noise(100, seed=1)
    unknown = old.token_to_id("[UNK]" if kind == "wordpiece" else "<unk>")
    assert count_unknown(old, texts) == sum(ids(old, text).count(unknown) for text in texts) > 0


@pytest.mark.parametrize("kind", MENDABLE_KINDS)
def test_mends_a_character_seen_once_at_the_end_of_the_stream(kind):
    old, stream = tiny(kind), [*portuguese(1000), "o pingüim"]
    growth = grow(old, stream[:20], new_tokens=60, min_frequency=2, mend_texts=iter(stream))
    new = grown(growth)
    assert count_unknown(new, stream) == 0
    assert new.decode(ids(new, "não informações pingüim")) == "não informações pingüim"
    assert 0 < growth.mended < len(growth.parts) <= 60
    assert not growth.exact


@pytest.mark.parametrize("kind", MENDABLE_KINDS)
def test_mending_leaves_known_text_alone(kind):
    old = tiny(kind)
    growth = grow(old, portuguese(50), new_tokens=100, min_frequency=2, mend_only=True)
    assert growth.mended == len(growth.parts) > 0
    new, known = grown(growth), [text for text in noise(300, seed=2) if not count_unknown(old, [text])]
    assert [ids(new, text) for text in known] == [ids(old, text) for text in known] != []


@pytest.mark.parametrize(
    ("kind", "parts"),
    [("unigram", ["a", "<unk>"]), ("bpe_with_unknown", ["a", "<unk>"]), ("wordpiece", ["##a", "[UNK]"])],
)
def test_parts_are_the_plain_letter_or_else_the_unknown_token(kind, parts):
    old = tiny(kind)
    assert mend(old, ["não não 語"]).parts == [[old.token_to_id(token)] for token in parts]


def test_the_commonest_characters_get_the_room():
    new = grown(mend(tiny("unigram"), ["é õ õ ã ã ã"], new_tokens=2))
    assert [count_unknown(new, [character]) for character in "ãõé"] == [0, 0, 1]


def test_finds_a_character_that_only_normalizing_composes():
    old = tiny("unigram")
    old.normalizer = normalizers.NFC()
    new = grown(mend(old, ["o"] + ["a\u0303"] * 200 + ["o\u0303"]))
    assert count_unknown(new, ["ã õ"]) == 0


def test_finds_a_known_wordpiece_letter_in_a_new_position():
    texts = ["não"] * 300 + ["ão"]
    assert count_unknown(grown(mend(tiny("wordpiece"), texts)), texts) == 0


def test_a_word_too_long_for_wordpiece_is_counted_but_not_mended():
    old = tiny("wordpiece")
    assert count_unknown(old, ["ã" * 200]) == 1
    assert mend(old, ["ã" * 200]).parts == []


def test_mends_characters_that_were_dropped_in_silence():
    old = edited(tiny("bpe_with_unknown"), unk_token=None)
    assert (old.decode(ids(old, "não")), count_unknown(old, ["não"])) == ("no", 1)
    new = grown(mend(old, ["não"]))
    assert new.decode(ids(new, "não")) == "não"


@pytest.mark.parametrize("kind", ["byte_level", "byte_fallback", "unigram_fallback"])
def test_does_not_read_the_stream_when_nothing_can_be_missing(kind):
    stream = iter(["語"])
    assert mend(tiny(kind), stream).parts == []
    assert list(stream) == ["語"]


def test_counts_for_a_tokenizer_that_cannot_grow():
    assert count_unknown(Tokenizer(models.WordLevel({"a": 0, "?": 1}, unk_token="?")), ["a", "b"]) == 1
