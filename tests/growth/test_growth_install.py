import json

import pytest
import transformers
from transformers import AutoConfig, AutoTokenizer

from growth_samples import ENGLISH, LATE_SPECIALS, grown, ids, noise, portuguese, tiny
from retorta_ml.vocabulary import count_unknown, grow, install

TEMPLATE = "{% for m in messages %}<|start|>{{ m.content }}<|end|>{% endfor %}"
CLASSES = [
    ("GPT2Tokenizer", "byte_level", "gpt2"),
    ("Qwen2Tokenizer", "byte_level", "qwen2"),
    ("TokenizersBackend", "ignore_merges", "llama"),
    ("LlamaTokenizer", "byte_fallback", "llama"),
    ("GemmaTokenizer", "byte_fallback", "gemma"),
    ("T5Tokenizer", "unigram", "t5"),
    ("BertTokenizer", "wordpiece", "bert"),
]


def load_tiny(class_name, kind, folder):
    """As from a model's folder, through the class's own constructor."""
    folder.mkdir()
    tiny(kind).save(str(folder / "tokenizer.json"))
    tokenizer = getattr(transformers, class_name).from_pretrained(folder)
    tokenizer.add_special_tokens({"extra_special_tokens": LATE_SPECIALS}, replace_extra_special_tokens=False)
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def grow_and_reload(old, config, folder):
    untouched, texts = old.backend_tokenizer.to_str(), portuguese(30, seed=5) + noise(50, seed=5)
    growth = grow(old.backend_tokenizer, portuguese(200), new_tokens=60, min_frequency=2)
    new, reference = install(old, growth), grown(growth)
    assert old.backend_tokenizer.to_str() == untouched
    config.save_pretrained(folder)
    new.save_pretrained(folder)
    assert not [*folder.glob("*.model"), *folder.glob("vocab.*"), *folder.glob("merges.*")]
    assert "vocab_size" not in json.loads((folder / "tokenizer_config.json").read_text())
    reloaded = AutoTokenizer.from_pretrained(folder)
    for tokenizer in (new, reloaded):
        assert type(tokenizer) is type(old)
        assert len(tokenizer) == len(old) + len(growth.parts) > len(old)
        assert tokenizer.get_vocab() == reference.get_vocab()
        assert tokenizer(texts, add_special_tokens=False).input_ids == [ids(reference, t) for t in texts]
        assert tokenizer("").input_ids == old("").input_ids
        assert tokenizer.special_tokens_map == old.special_tokens_map
        assert set(tokenizer.all_special_ids) == set(old.all_special_ids)
        assert (tokenizer.chat_template, tokenizer.model_max_length) == (
            old.chat_template,
            old.model_max_length,
        )
    return reloaded, growth


@pytest.mark.parametrize(("class_name", "kind", "model_type"), CLASSES)
def test_survives_saving_twice(class_name, kind, model_type, tmp_path):
    old, config = load_tiny(class_name, kind, tmp_path / "old"), AutoConfig.for_model(model_type)
    once, _ = grow_and_reload(old, config, tmp_path / "once")
    twice, _ = grow_and_reload(once, config, tmp_path / "twice")
    chat = twice.apply_chat_template([{"role": "user", "content": "não"}])["input_ids"]
    assert [chat[0], chat[-1]] == old.convert_tokens_to_ids(LATE_SPECIALS)


def test_keeps_splitting_special_tokens(tmp_path):
    old = load_tiny("GPT2Tokenizer", "byte_level", tmp_path / "old")
    old.split_special_tokens = old.backend_tokenizer.encode_special_tokens = True
    new = install(old, grow(old.backend_tokenizer, portuguese(9), new_tokens=5, min_frequency=2))
    assert len(ids(new.backend_tokenizer, "<|end|>")) > 1


def test_refuses_the_growth_of_another_tokenizer(tmp_path):
    old = load_tiny("GPT2Tokenizer", "byte_level", tmp_path / "old")
    with pytest.raises(ValueError, match="extends"):
        install(old, grow(tiny("unigram"), portuguese(9), new_tokens=5, min_frequency=2))


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "exact", "written"),
    [
        ("openai-community/gpt2", True, "não informações"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", True, "não informações"),
        ("google-t5/t5-small", False, "não informações"),
        ("google-bert/bert-base-uncased", False, "nao informacoes"),
        ("google-bert/bert-base-cased", False, "não informações"),
    ],
)
def test_public_tokenizers(name, exact, written, tmp_path):
    old = AutoTokenizer.from_pretrained(name)
    new, growth = grow_and_reload(old, AutoConfig.from_pretrained(name), tmp_path)
    assert growth.exact == exact
    assert new.decode(new("não informações").input_ids, skip_special_tokens=True) == written
    assert count_unknown(new.backend_tokenizer, portuguese(50)) == 0
    assert new.decode(new(ENGLISH).input_ids) == old.decode(old(ENGLISH).input_ids)
    assert len(new(portuguese(1)[0]).input_ids) < len(old(portuguese(1)[0]).input_ids)
