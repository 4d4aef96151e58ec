"""Which tokens are read, and which are learned."""

import functools

import pytest
from hypothesis import given, strategies as st
from tokenizers import processors

import tiny
from launcher.api import RequestError
from retorta_ml.data.examples import Example
from retorta_ml.data.token_cache import Counts
from retorta_ml.data.tokenizing import IGNORED, Encoder

CHAT = [
    {"role": "system", "content": "Seja breve."},
    {"role": "user", "content": "Sim?"},
    {"role": "assistant", "content": " Sim? "},
    {"role": "user", "content": "E agora?"},
    {"role": "assistant", "content": "Não."},
    {"role": "user", "content": "Obrigado."},
]
tokenizer_for = functools.cache(tiny.make_tokenizer)


def encode(example, family="causal", max_length=200, template=None, tokenizer=None):
    tokenizer = tokenizer or tokenizer_for(family, chat_template=template)
    (encoded,) = Encoder(tokenizer, family, max_length, tiny.CLASSES).encode([example])
    learned = encoded.targets[encoded.targets != IGNORED].tolist()
    return tokenizer.decode(encoded.inputs.tolist()), tokenizer.decode(learned), encoded


def test_only_the_answer_and_its_end_are_learned():
    read, learned, encoded = encode(Example("O que é um nó?", "Um computador."))
    assert (read, learned) == ("O que é um nó?\nUm computador.", "Um computador.<end>")
    answered = encoded.targets[:-1] != IGNORED
    assert (encoded.targets[:-1][answered] == encoded.inputs[1:][answered]).all()


def test_the_end_is_learned_when_it_is_also_the_pad_token():
    tokenizer = tiny.make_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    assert encode(Example("a", "b"), tokenizer=tokenizer)[1] == "b<end>"


def test_no_token_spans_prompt_and_answer():
    template = "{{ messages[0].content }}{% if messages[1] %}{{ messages[1].content }}{% endif %}"
    assert tokenizer_for("causal").tokenize(" job") == ["Ġjob"]
    assert encode(Example("o j", "ob"), template=template)[:2] == ("o job", "ob<end>")


def test_every_assistant_turn_is_learned_with_the_token_that_ends_it():
    read, learned, _ = encode(Example(messages=CHAT), template=tiny.CHAT_TEMPLATE)
    assert learned == "Sim?<end>Não.<end>"
    assert read.startswith("<start>system\nSeja breve.<end>\n<start>user\nSim?<end>")


def test_a_template_that_refuses_a_row_says_why():
    with pytest.raises(RequestError, match="no system role"):
        encode(Example(messages=CHAT), template="{{ raise_exception('no system role') }}")


def test_a_truncated_answer_is_not_taught_to_end_there():
    _, learned, encoded = encode(Example("a", "um " * 50), max_length=10)
    assert (encoded.truncated, "<end>" in learned, len(encoded.inputs)) == (True, False, 9)


def test_an_encoder_keeps_its_closing_token():
    read, learned, encoded = encode(Example("um " * 50, "dois"), "seq2seq", max_length=10)
    assert (read.endswith("<end>"), learned, len(encoded.inputs), encoded.truncated) == (True, "dois<end>", 10, True)
    assert encode(Example(text="um " * 50, label="pt"), "classifier", max_length=10)[2].targets.tolist() == [1]


def test_an_encoder_decoder_continues_plain_text():
    assert encode(Example(text="um dois três quatro"), "seq2seq")[:2] == ("um dois<end>", "três quatro<end>")


@given(st.text(st.characters(codec="utf-8", exclude_characters="<"), min_size=1), st.text("aão 😀.\n", min_size=1))
def test_the_whole_answer_is_learned_whatever_the_text(prompt, response):
    read, learned, _ = encode(Example(prompt, response), max_length=10**4)
    assert read == f"{prompt}\n{response}"
    assert learned == response + "<end>"


def with_bos():
    tokenizer = tiny.make_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<start> $A", None, [("<start>", 2)])
    return tokenizer


@pytest.mark.parametrize("text", ["Um nó.", "<start>Um nó.", "<start>Um nó.<end>"])
def test_a_text_has_one_bos_and_one_eos(text):
    assert encode(Example(text=text), tokenizer=with_bos())[:2] == ("<start>Um nó.", "Um nó.<end>")


@given(st.text("aão 😀.\n", min_size=1, max_size=200), st.integers(4, 40), st.booleans())
def test_windows_predict_each_token_once(text, max_length, has_bos):
    tokenizer = functools.cache(with_bos)() if has_bos else tokenizer_for("causal")
    ids = [*tokenizer(text).input_ids, 1]
    windows = Encoder(tokenizer, "causal", max_length, long="auto").encode([Example(text=text)])
    assert [token for window in windows for token in window.answer()] == ids[1:]
    for window in windows:
        assert len(window.inputs) == len(window.targets) < max_length
        assert (window.inputs[0] == 2) == has_bos
        is_trained = window.targets[:-1] != IGNORED
        assert (window.targets[:-1][is_trained] == window.inputs[1:][is_trained]).all()


def test_an_encoder_decoder_reads_or_writes_all_of_a_long_text():
    tokenizer, text = tokenizer_for("seq2seq"), "um dois três " * 30
    windows = Encoder(tokenizer, "seq2seq", 16, long="auto").encode([Example(text=text)])
    assert max(len(side) for window in windows for side in (window.inputs, window.targets)) <= 16
    sides = [token for window in windows for token in (*window.inputs, *window.targets)]
    assert tokenizer.decode(sides, skip_special_tokens=True) == text


@pytest.mark.parametrize(("long", "kept"), [("split", None), ("truncate", 10), ("drop", 0)])
def test_what_is_lost_is_counted(long, kept):
    tokenizer, counts, texts = tokenizer_for("causal"), Counts(), ["um " * 50, "dois"]
    whole, short = (len(tokenizer(text).input_ids) + 1 for text in texts)
    counts.add(Encoder(tokenizer, "causal", 10, long=long).encode_rows([Example(text=t) for t in texts]), "causal")
    assert counts.lost_share == (0 if kept is None else (whole - kept) / (whole + short))
    assert (counts.warning("train", 10) is None) == (kept is None)


@pytest.mark.hub
def test_a_real_chat_template():
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert encode(Example(messages=CHAT), tokenizer=tokenizer)[1].replace(" ", "") == "Sim?<|im_end|>Não.<|im_end|>"
