import itertools
import json
import random
from collections import Counter

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from growth_samples import edited, grown, ids, portuguese, tiny
from retorta_ml.vocabulary import count_unknown, grow


def naive_merges(tokenizer, texts, count, min_frequency):
    """After every merge, rebuild the tokenizer, encode everything with it and count again."""
    spec, merges = json.loads(tokenizer.to_str()), []
    vocabulary = spec["model"]["vocab"] = tokenizer.get_vocab()
    while len(merges) < count:
        pairs = Counter()
        for encoding in map(Tokenizer.from_str(json.dumps(spec)).encode, texts):
            for (a, word), (b, other) in itertools.pairwise(zip(encoding.tokens, encoding.word_ids, strict=True)):
                if word == other and a + b not in vocabulary:
                    pairs[a, b] += 1
        best = min(pairs, key=lambda pair: (-pairs[pair], pair), default=None)
        if best is None or pairs[best] < min_frequency:
            break
        vocabulary["".join(best)] = len(vocabulary)
        spec["model"]["merges"].append(best)
        merges.append(list(best))
    return merges


def new_tokens_of(old, growth):
    new = grown(growth)
    return [new.id_to_token(index) for index in range(old.get_vocab_size(), new.get_vocab_size())]


@pytest.mark.parametrize("kind", ["byte_level", "ignore_merges"])
@pytest.mark.parametrize("seed", range(4))
def test_merges_match_a_naive_reference(kind, seed):
    rng, old = random.Random(seed), tiny(kind)
    # Few letters give overlapping pairs, ties, and several ways to spell a token.
    texts = portuguese(15, seed) + ["".join(rng.choices("aaabã ", k=40)) for _ in range(15)]
    growth = grow(old, texts, new_tokens=70, min_frequency=1 + 2 * seed)
    merges = json.loads(growth.tokenizer_json)["model"]["merges"]
    assert merges[-len(growth.parts) :] == naive_merges(old, texts, 70, 1 + 2 * seed)


def test_a_frequent_fallback_character_becomes_a_token():
    old = tiny("byte_fallback")
    growth = grow(old, ["não\nnão\nnão 語"], new_tokens=20, min_frequency=2)
    tokens = new_tokens_of(old, growth)
    assert growth.parts[tokens.index("ã")] == [old.token_to_id("<0xC3>"), old.token_to_id("<0xA3>")]
    assert "não" in tokens
    assert not any(mark in token for token in tokens for mark in ("0x", "\n", "語"))
    assert growth.mended == 0


def test_is_not_exact_where_old_merges_join_fallback_bytes():
    old = tiny("byte_fallback")
    model = json.loads(old.to_str())["model"]
    vocabulary = model["vocab"] | {"<0xA3>o": len(model["vocab"])}
    old = edited(old, vocab=vocabulary, merges=[*model["merges"], ["<0xA3>", "o"]])
    assert not grow(old, ["irmã irmã"], new_tokens=9, min_frequency=2).exact


@pytest.mark.parametrize("kind", ["byte_fallback", "unsplit_legacy", "unigram"])
def test_tokens_stay_inside_words_without_pre_splitting(kind):
    old = tiny(kind)
    tokens = new_tokens_of(old, grow(old, ["de que, de que, de que,"] * 5, new_tokens=50, min_frequency=2))
    assert {"▁de", "▁que"} <= {*tokens, *old.get_vocab()}
    assert not any("▁" in token[1:] or "," in token for token in tokens)


def test_digits_join_only_where_the_old_vocabulary_has_numbers():
    old, texts = tiny("byte_level"), ["in 1899 and 1899"] * 5
    assert not any(map(str.isdigit, "".join(new_tokens_of(old, grow(old, texts, new_tokens=9, min_frequency=2)))))
    vocabulary = json.loads(old.to_str())["model"]["vocab"]
    old = edited(old, vocab=vocabulary | {"10": len(vocabulary)})
    assert "Ġ1899" in new_tokens_of(old, grow(old, texts, new_tokens=9, min_frequency=2))


def test_special_tokens_in_the_text_teach_nothing():
    assert grow(tiny("byte_level"), ["<|start|><|end|>"] * 9, new_tokens=9, min_frequency=2).parts == []


def test_an_endless_word_gives_bounded_tokens():
    old = tiny("byte_level")
    tokens = new_tokens_of(old, grow(old, ["z" * 20_000], new_tokens=50, min_frequency=2))
    assert max(map(len, tokens)) == 32


def test_a_new_piece_does_not_strand_wordpiece():
    vocabulary = {"?": 0, "a": 1, "##b": 2, "##bc": 3}
    old = Tokenizer(models.WordPiece(vocabulary, unk_token="?"))
    old.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    new = grown(grow(old, ["ab ab"], new_tokens=5, min_frequency=2))
    assert len(ids(new, "ab")) == 1
    assert count_unknown(new, ["abc"]) == count_unknown(old, ["abc"]) == 0
    assert grow(old, ["ab ab"], new_tokens=1, min_frequency=2).parts == []
