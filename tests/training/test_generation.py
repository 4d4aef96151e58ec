"""Our answers against those of transformers' `generate`, which is given one prompt at a time."""

import collections
import dataclasses
import random

import pytest
import torch
from scipy import stats

import tiny
from launcher.api import Stopped
from retorta_ml.data.examples import Example
from retorta_ml.data.tokenizing import IGNORED, Encoder
from retorta_ml.generation.answering import Answerer
from retorta_ml.generation.choosing import Decoding, Sampler
from retorta_ml.models.loading import Model
from retorta_ml.models.locate import ModelFiles
from retorta_ml.models.lora import Lora, add_lora
from retorta_ml.models.network import Network

NEW_TOKENS = 40
SMALL = dict(hidden_size=32, intermediate_size=48, num_attention_heads=4, num_hidden_layers=2)
GROUPED = SMALL | dict(num_key_value_heads=2, head_dim=8)
PAIR = dict(d_model=32, encoder_layers=1, decoder_layers=2, encoder_ffn_dim=48, decoder_ffn_dim=48)
OTHERS = {
    "gpt_neox": ("causal", SMALL),
    "gpt_neo": ("causal", dict(hidden_size=32, num_heads=4, num_layers=2, window_size=9,
                               attention_types=[[["global", "local"], 1]])),
    "opt": ("causal", SMALL | dict(ffn_dim=48, word_embed_proj_dim=32)),
    "bloom": ("causal", dict(hidden_size=32, n_head=4, n_layer=2)),
    "falcon": ("causal", dict(hidden_size=32, num_attention_heads=4, num_hidden_layers=2)),
    "qwen3": ("causal", GROUPED),
    "gemma3_text": ("causal", GROUPED | dict(sliding_window=9, layer_types=["sliding_attention", "full_attention"])),
    "mixtral": ("causal", GROUPED | dict(num_local_experts=3)),
    "mamba": ("causal", dict(hidden_size=32, num_hidden_layers=2, state_size=4)),
    "rwkv": ("causal", dict(hidden_size=32, num_hidden_layers=2)),
    "marian": ("seq2seq", PAIR | dict(decoder_start_token_id=0, decoder_vocab_size=400)),
    "mbart": ("seq2seq", PAIR),
    "m2m_100": ("seq2seq", PAIR | dict(decoder_start_token_id=1)),
}  # fmt: skip
TOKENIZERS = {family: tiny.make_tokenizer(family) for family in ("causal", "seq2seq", "encoder")}


@pytest.fixture(autouse=True)
def _more_kinds(monkeypatch):
    for kind, (family, values) in OTHERS.items():
        monkeypatch.setitem(tiny.KINDS, kind, (kind, family, values))


def make(kind, tmp_path, tokenizer=None, dtype=torch.float32, **changes):
    """Its weights are large enough to make it heed its prompt, and a tenth of its tokens end an answer."""
    module, family = tiny.make_model(kind, tie_word_embeddings=False, **changes).eval(), tiny.KINDS[kind][1]
    with torch.no_grad():
        for weight in module.parameters():
            if weight.ndim == 2:
                weight.normal_(0, 0.25)
    module.generation_config.eos_token_id = list(range(1, 400, 14))
    module.config.save_pretrained(tmp_path)
    return Model(
        ModelFiles(kind, tmp_path, None), Network(module, family, dtype, 64), tokenizer or TOKENIZERS[family], None
    )


def prompts_for(answerer, count=12):
    rows = tiny.sample_rows()[:count]
    return [answerer.prompt(row, Example(values["prompt"][: 4 + 5 * (row % 7)])) for row, values in enumerate(rows)]


def plain_answer(answerer, prompt):
    network, ids = answerer.network, torch.tensor([prompt.tokens])
    with network.unpacked():
        output = network.module.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=prompt.room, do_sample=False, num_beams=1
        )
    return output[0, len(prompt.tokens) if network.family == "causal" else 1 :].tolist()


def answers_by_row(answerer, prompts, fits=lambda *_: True):
    batches = answerer.batches(prompts, fits)
    return {p.row: answer for batch in batches for p, answer in zip(batch, answerer.answer(batch), strict=True)}


def assert_plain(answerer, prompts):
    answers, ends = answers_by_row(answerer, prompts), answerer.network.module.generation_config.eos_token_id
    for prompt in prompts:
        plain = plain_answer(answerer, prompt)
        text = answerer.model.tokenizer.decode(plain[: len(plain) - (plain[-1] in ends)], skip_special_tokens=True)
        assert (answers[prompt.row].text, answers[prompt.row].tokens) == (text, len(plain))
    return answers


@pytest.mark.parametrize("kind", ["gpt2", "llama", "capped", "windowed", "convolved", "t5", "bart", *OTHERS])
def test_greedy_answers_are_those_of_transformers(kind, tmp_path):
    answerer = Answerer(make(kind, tmp_path), 64, Decoding(NEW_TOKENS))
    answers = assert_plain(answerer, prompts_for(answerer, 4 if kind in ("rwkv", "mamba") else 8))
    assert len({answer.text for answer in answers.values()}) > 1


@pytest.mark.filterwarnings("ignore:Unfeasible length")
@pytest.mark.parametrize(
    ("kind", "rules"),
    [("llama", dict(repetition_penalty=1.8)), ("gpt2", dict(no_repeat_ngram_size=1, min_length=20)),
     ("llama", dict(min_new_tokens=9, suppress_tokens=list(range(100, 300)))),
     ("bart", dict(forced_bos_token_id=7, no_repeat_ngram_size=2, min_length=NEW_TOKENS + 5)),
     ("marian", dict(bad_words_ids=[[token] for token in range(100, 300)]))],
)  # fmt: skip
def test_a_models_own_rules_hold(kind, rules, tmp_path):
    answerer = Answerer(make(kind, tmp_path), 64, Decoding(NEW_TOKENS))
    free = answers_by_row(answerer, prompts_for(answerer))
    answerer.network.module.generation_config.update(**rules)
    ruled = assert_plain(answerer, prompts_for(answerer))
    assert ruled != free
    if kind == "bart":
        assert not any(answer.finished for answer in ruled.values())  # though its config forces an end on them


def test_an_adapter_is_heeded(tmp_path):
    model = make("llama", tmp_path)
    answerer = Answerer(model, 64, Decoding(NEW_TOKENS))
    before = answers_by_row(answerer, prompts_for(answerer))
    add_lora(model.network.module, model.files.family, Lora(4))
    for name, weight in model.network.module.named_parameters():
        if "lora_B" in name:
            weight.data.normal_()
    assert assert_plain(answerer, prompts_for(answerer)) != before


def test_finished_answers_leave_the_batch(tmp_path):
    answerer, rows = Answerer(make("llama", tmp_path), 64, Decoding(NEW_TOKENS)), []
    (batch,) = answerer.batches(prompts_for(answerer, 40))
    answerer.network.module.get_input_embeddings().register_forward_pre_hook(lambda _, ids: rows.append(len(ids[0])))
    useful = sum(answer.tokens for answer in answerer.answer(batch))
    assert useful <= sum(rows) < useful * 8 / 7 < len(batch) * len(rows) / 1.5


def test_an_answer_ends_with_the_context(tmp_path):
    answerer = Answerer(make("gpt2", tmp_path, n_positions=14), 64, Decoding(8))
    prompts = prompts_for(answerer, 21)
    assert {False, True} == {prompt.fits for prompt in prompts}
    assert all(len(prompt.tokens) + prompt.room <= 14 for prompt in prompts)
    assert_plain(answerer, [prompt for prompt in prompts if prompt.fits])
    assert [text is not None for text in answerer.texts(prompts)] == [prompt.fits for prompt in prompts]


def test_an_answer_stops_at_the_templates_end_of_turn(tmp_path):
    tokenizer = tiny.make_tokenizer(chat_template=tiny.CHAT_TEMPLATE)
    tokenizer.eos_token = "<pad>"
    model = make("llama", tmp_path, tokenizer)
    model.network.module.generation_config.update(eos_token_id=0, suppress_tokens=[0, *range(2, 400)])
    answerer = Answerer(model, 64, Decoding(NEW_TOKENS))
    assert dataclasses.astuple(answerer.answer(prompts_for(answerer, 1))[0]) == ("", True, 1, None)


@pytest.mark.parametrize(
    "template",
    [None, tiny.CHAT_TEMPLATE, tiny.CHAT_TEMPLATE.replace("\n{{", ": {{").replace("assistant\n", "assistant: ")],
)
def test_a_prompt_is_what_precedes_the_answer_in_training(template):
    encoder = Encoder(tiny.make_tokenizer(chat_template=template), "causal", 4096)
    for row in tiny.sample_rows()[:20]:
        examples = [Example(row["prompt"] + ending, "Amanhã, " + row["response"]) for ending in ("", "\n")]
        if template:
            turns = [("system", "Seja breve."), ("user", row["prompt"]), ("assistant", "Amanhã.")]
            examples.append(Example(messages=[dict(role=role, content=content) for role, content in turns]))
        for example, encoded in zip(examples, encoder.encode(examples), strict=True):
            before_answer = encoded.inputs[: (encoded.targets != IGNORED).argmax() + 1].tolist()
            unlabeled = Example(example.prompt, messages=example.conversation()[0] or None)
            assert encoder.encode_prompt(example)[0] == encoder.encode_prompt(unlabeled)[0] == before_answer


def test_batches_hold_each_prompt_once_within_their_limit(tmp_path):
    answerer, draw = Answerer(make("gpt2", tmp_path, n_positions=256), 64, Decoding(20)), random.Random(0)
    for _ in range(50):
        prompts = [answerer.prompt_of_tokens(row, [5] * draw.randint(1, 255)) for row in range(draw.randint(1, 80))]
        batches = answerer.batches(prompts, lambda rows, width, room: rows * (width + room) <= 900)
        assert sorted(prompt.row for batch in batches for prompt in batch) == list(range(len(prompts)))
        lengths = [len(prompt.tokens) for batch in batches for prompt in batch]
        assert lengths == sorted(lengths, reverse=True)
        for batch in batches:
            span = len(batch[0].tokens) + max(prompt.room for prompt in batch)
            assert span <= 256
            assert len(batch) * span <= 900


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_a_sampled_answer_depends_on_its_seed_and_row_alone(kind, tmp_path):
    model, decoding = make(kind, tmp_path), Decoding(NEW_TOKENS, temperature=1.3, top_p=0.9, seed=4)
    answerer = Answerer(model, 64, decoding)
    prompts = prompts_for(answerer, 24)
    together = answers_by_row(answerer, prompts)
    assert answers_by_row(answerer, prompts, lambda rows, *_: rows <= 1) == together
    assert answers_by_row(answerer, prompts[::-1], lambda rows, *_: rows <= 5) == together
    assert answers_by_row(Answerer(model, 64, dataclasses.replace(decoding, seed=5)), prompts) != together
    assert len(set(answerer.texts([dataclasses.replace(prompts[0], row=row) for row in range(8)]))) > 4
    assert model.tokenizer.decode(list(answerer.stream(prompts[3])), skip_special_tokens=True) == together[3].text


@pytest.mark.parametrize(("temperature", "top_p"), [(1, 1), (0.6, 1), (1.5, 0.7), (1e-30, 0.5)])
def test_samples_follow_transformers_distribution(temperature, top_p):
    from transformers import TopPLogitsWarper

    logits = torch.randn(1, 23, generator=torch.Generator().manual_seed(0))
    expected = TopPLogitsWarper(top_p)(None, logits.double() / temperature).softmax(-1)[0]
    sampler = Sampler(Decoding(1, temperature, top_p), range(500))
    counts = collections.Counter(t for _ in range(40) for t in sampler.choose(logits.expand(500, -1)).tolist())
    possible = expected.nonzero().flatten().tolist()
    assert set(counts) == set(possible)
    if len(possible) > 1:
        assert stats.chisquare([counts[token] for token in possible], 20_000 * expected[possible]).pvalue > 0.01


def test_a_batch_that_runs_out_of_memory_is_halved(tmp_path):
    answerer = Answerer(make("gpt2", tmp_path), 64, Decoding(NEW_TOKENS))
    whole = answers_by_row(answerer, prompts_for(answerer))

    def refuse(_module, ids):
        if len(ids[0]) > 3:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    answerer.network.module.get_input_embeddings().register_forward_pre_hook(refuse)
    assert answers_by_row(answerer, prompts_for(answerer)) == whole


def test_a_stop_leaves_the_model_ready_to_train(tmp_path):
    answerer = Answerer(make("llama", tmp_path, dtype=torch.bfloat16), 64, Decoding(NEW_TOKENS))
    with pytest.raises(Stopped):
        answerer.answer(prompts_for(answerer, 1), lambda: True)
    assert answerer.network.packs
    assert torch.is_grad_enabled()
    assert not torch.is_autocast_enabled("cpu")


def test_a_frozen_output_layer_is_not_copied_for_each_prompt(tmp_path):
    model = make("gpt2", tmp_path, dtype=torch.bfloat16, vocab_size=20_000)
    model.network.module.to(torch.bfloat16).requires_grad_(False)
    answerer = Answerer(model, 64, Decoding(1))
    with torch.profiler.profile(profile_memory=True) as profile:
        answerer.write([answerer.prompt_of_tokens(row, [7] * 5) for row in range(16)])
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) <= 4 * 16 * 20_000 * 2
