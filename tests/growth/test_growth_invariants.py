"""What holds for every kind of tokenizer, on seeded random text."""

import dataclasses
import json

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from growth_samples import BPE_KINDS, KINDS, edited, expand, grown, ids, noise, portuguese, tiny
from retorta_ml.vocabulary import CannotGrow, Growth, count_unknown, grow


@pytest.fixture(scope="module", params=[(k, s) for k in KINDS for s in range(3)], ids=lambda p: f"{p[0]}-{p[1]}")
def case(request):
    kind, seed = request.param
    old, texts = tiny(kind), portuguese(60, seed) + noise(60, seed)
    growth = grow(old, texts, new_tokens=(70, 150, 900)[seed], min_frequency=(3, 2, 1)[seed])
    assert len(growth.parts) > growth.mended
    return old, growth, texts


def test_only_appends(case):
    old, growth, _ = case
    new = grown(growth)
    assert old.get_vocab().items() <= new.get_vocab().items()
    assert sorted(new.get_vocab().values()) == list(range(old.get_vocab_size() + len(growth.parts)))
    before, after = json.loads(old.to_str()), json.loads(new.to_str())
    old_merges, new_merges = (spec.pop("model").get("merges", []) for spec in (before, after))
    assert new_merges[: len(old_merges)] == old_merges
    assert after == before
    assert all(parts and max(parts) < old.get_vocab_size() for parts in growth.parts)


def test_every_new_token_is_reachable(case):
    old, growth, texts = case
    new = grown(growth)
    seen = {index for text in texts for index in ids(new, text)}
    for index in set(range(old.get_vocab_size(), new.get_vocab_size())) - seen:
        token = new.id_to_token(index)
        if token.startswith("##") and isinstance(new.model, models.WordPiece):
            assert any(index in ids(new, digit + token[2:]) for digit in "0123456789"), token
        else:
            assert [t.id for t in new.model.tokenize(token)] == [index]


def test_text_decodes_as_before(case):
    old, growth, texts = case
    new = grown(growth)
    known = [text for text in texts + noise(300, seed=99) if not count_unknown(old, [text])]
    assert len(known) > 10
    for text in known:
        assert new.decode(ids(new, text), False) == old.decode(ids(old, text), False)


def test_unseen_text_gets_shorter(case):
    old, growth, _ = case
    new = grown(growth)
    mended = grown(grow(old, portuguese(60), new_tokens=99, min_frequency=2, mend_only=True))
    before, after = (sum(len(ids(t, text)) for text in portuguese(50, seed=7)) for t in (mended, new))
    assert after < 0.9 * before


@pytest.mark.parametrize("kind", BPE_KINDS)
@pytest.mark.parametrize("seed", range(3))
def test_bpe_expands_to_the_old_ids(kind, seed):
    old = tiny(kind)
    growth = grow(old, noise(150, seed), new_tokens=300, min_frequency=1, mend_texts=[])
    new = grown(growth)
    assert growth.exact
    for text in noise(300, seed + 50):
        assert expand(ids(new, text), old, growth) == ids(old, text)


@pytest.mark.parametrize("kind", ["unigram_fallback", "wordpiece"])
def test_pieces_do_not_claim_to_be_exact(kind):
    assert not grow(tiny(kind), portuguese(50), new_tokens=40, min_frequency=2, mend_texts=[]).exact


@pytest.mark.parametrize("kind", KINDS)
def test_grows_again_from_its_own_result(kind):
    tokenizer, lengths = tiny(kind), []
    for seed in range(3):
        growth = grow(tokenizer, portuguese(100, seed), new_tokens=25, min_frequency=2)
        new = grown(growth)
        assert tokenizer.get_vocab().items() <= new.get_vocab().items()
        assert new.get_vocab_size() == tokenizer.get_vocab_size() + len(growth.parts)
        if seed and kind in BPE_KINDS:
            assert growth.exact
            assert all(expand(ids(new, t), tokenizer, growth) == ids(tokenizer, t) for t in noise(50, seed))
        lengths.append(sum(len(ids(new, text)) for text in portuguese(50, seed=9)))
        tokenizer = new
    assert lengths[0] > lengths[1] > lengths[2]


@pytest.mark.parametrize("kind", KINDS)
def test_ignores_text_order_truncation_and_padding(kind):
    old, texts = tiny(kind), portuguese(50)
    plain = grow(old, texts, new_tokens=50, min_frequency=2)
    old.enable_truncation(2)
    old.enable_padding(length=30)
    untouched = old.to_str()
    other = grow(old, texts[::-1], new_tokens=50, min_frequency=2)
    assert json.loads(other.tokenizer_json)["model"] == json.loads(plain.tokenizer_json)["model"]
    assert old.to_str() == untouched


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("texts", "new_tokens"), [([], 10), (["", " "], 10), (["não não"], 0)])
def test_nothing_to_learn_changes_nothing(kind, texts, new_tokens):
    old = tiny(kind)
    assert grow(old, texts, new_tokens=new_tokens, min_frequency=2) == Growth(old.to_str(), [], 0, True)


def test_survives_json():
    growth = grow(tiny("unigram"), portuguese(20), new_tokens=30, min_frequency=2)
    assert Growth(**json.loads(json.dumps(dataclasses.asdict(growth)))) == growth


class _Custom:
    def pre_tokenize(self, text):
        """Leaves the text whole."""


def _with_python_step():
    tokenizer = tiny("byte_level")
    tokenizer.pre_tokenizer = pre_tokenizers.PreTokenizer.custom(_Custom())
    return tokenizer


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Tokenizer(models.WordLevel({"a": 0, "?": 1}, unk_token="?")), "WordLevel"),
        (lambda: edited(tiny("byte_level"), dropout=0.1), "dropout"),
        (lambda: edited(tiny("byte_level"), end_of_word_suffix="</w>"), "end of words"),
        (lambda: edited(tiny("unigram"), unk_id=None), "no unknown token"),
        (lambda: Tokenizer(models.BPE({"a": 0, "b": 2}, [])), "gaps"),
        (_with_python_step, "JSON"),
    ],
)
def test_refuses_what_it_cannot_grow_soundly(make, reason):
    with pytest.raises(CannotGrow, match=reason):
        grow(make(), ["ab ab"], new_tokens=5, min_frequency=1)
