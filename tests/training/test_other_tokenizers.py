"""Distilling across tokenizers and on-policy, against references that share no code with the library."""

import copy
import functools
import itertools
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, strategies as st

import tiny
from retorta_ml.data.examples import Example
from retorta_ml.data.splits import Split
from retorta_ml.memory.micro_batches import MicroBatchLimit
from retorta_ml.models.loading import Model
from retorta_ml.models.locate import ModelFiles
from retorta_ml.models.network import Network
from retorta_ml.tasks.byte_alignment import UNMATCHED, SharedVocabulary, spell_tokens
from retorta_ml.tasks.distillation import Distillation
from retorta_ml.tasks.on_policy import is_on_policy
from retorta_ml.training.micro_batching import MicroBatcher
from test_exactness import backward, gradient, make, plain_distillation

PORTUGUESE = st.text("aãáçéeoõnsd ,\n😀", min_size=1, max_size=40)
END = b"\xff"


@functools.cache
def tokenizers():
    return tiny.make_tokenizer(), tiny.make_foreign_tokenizer()


@functools.cache
def spellings():
    return [spell_tokens(tokenizer, [1], 400) for tokenizer in tokenizers()]


def encode(tokenizer, text):
    return tokenizer(text, add_special_tokens=False).input_ids


def starts(pieces):
    return [0, *itertools.accumulate(map(len, pieces))][:-1]


@given(PORTUGUESE)
def test_tokens_spell_the_bytes_of_their_text(text):
    for tokenizer, spelled in zip(tokenizers(), spellings(), strict=True):
        assert b"".join(spelled[token] for token in encode(tokenizer, text)) == text.encode()


@given(PORTUGUESE)
def test_tokens_are_compared_only_at_the_same_byte_and_always_if_they_are_equal(text):
    ids = [encode(tokenizer, text) for tokenizer in tokenizers()]
    ours, theirs = ([spelled[token] for token in own] for spelled, own in zip(spellings(), ids, strict=True))
    their_pieces = set(zip(starts(theirs), theirs, strict=True))
    for start, piece, match in zip(starts(ours), ours, SharedVocabulary(*spellings()).match(*ids), strict=True):
        assert starts(theirs)[match] == start if match != UNMATCHED else (start, piece) not in their_pieces


@pytest.mark.hub
@pytest.mark.parametrize(
    "other", ["EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"]
)
def test_real_tokenizers_align_before_and_after_accents(other):
    text = " A informação não é a explicação, and the end"
    pair = [transformers.AutoTokenizer.from_pretrained(name) for name in ("openai-community/gpt2", other)]
    spelled = [spell_tokens(tokenizer, [tokenizer.eos_token_id], len(tokenizer)) for tokenizer in pair]
    ids = [[*encode(tokenizer, text), tokenizer.eos_token_id] for tokenizer in pair]
    matches = SharedVocabulary(*spelled).match(*ids)
    pairs = [(spelled[0][own], spelled[1][ids[1][at]]) for own, at in zip(ids[0], matches, strict=True) if at >= 0]
    assert [ours for ours, theirs in pairs[-4:] if ours == theirs] == [b" and", b" the", b" end", END]
    assert all(ours[:1] == theirs[:1] for ours, theirs in pairs)
    assert "t5" in other or any(not ours.isascii() for ours, _ in pairs[:-1])  # T5 lacks these letters


@given(st.integers(8, 500), st.floats(0, 1))
def test_the_share_of_on_policy_steps_comes_after_the_warm_up(total, share):
    steps = [step for step in range(1, total + 1) if is_on_policy(step, total, share)]
    assert all(step > total / 4 for step in steps)
    assert abs(len(steps) - share * total * 3 / 4) <= 1.75


def distillation(folder, teacher_kind, **options):
    """The task on five examples, and untouched copies of its two models."""
    plain, models = [make("gpt2"), make(teacher_kind)], []
    for name, module, tokenizer in zip(
        "st", plain, (tokenizers()[0], tokenizers()[teacher_kind == "foreign"]), strict=True
    ):
        module.config.save_pretrained(folder / name)
        network = Network(copy.deepcopy(module), "causal", torch.float64, 128)
        models.append(Model(ModelFiles(name, folder / name, None), network, tokenizer, None))
    rows = [row for row in tiny.sample_rows() if "ã" in row["response"]][:5]
    split = Split("train", "five", [Example(**row) for row in rows])
    splits = mock.MagicMock(shape="pair", long="auto", __iter__=lambda _: iter([split]))
    splits.without_training_examples.return_value = splits
    task = Distillation(*models, splits, **options)
    task.tokenize(128, folder, mock.Mock())
    return task, *plain, rows


def answer_logits(model, prompt, answer):
    return model(torch.tensor([[*prompt, *answer]])).logits[0, len(prompt) - 1 : -1, :400]


def prompt_of(example):
    return example.inputs[: len(example.inputs) - example.target_count + 1].tolist()


def assert_exact(task, batch, loss, reference):
    loss.backward()
    expected = gradient(reference)
    for limit in (MicroBatchLimit(10**6), MicroBatchLimit(10**6, examples=2)):
        assert backward(MicroBatcher(task, limit), batch).item() == pytest.approx(loss.item(), rel=1e-6)
        assert (gradient(task.network.module) - expected).norm() <= 1e-6 * expected.norm()


def foreign_loss(student, teacher, prompt, question, answer, their_answer, alpha):
    """One example's sum, position by position. Without `alpha` it has no labels."""
    shared = sorted(set(spellings()[0]) & set(spellings()[1]) | {b""})
    units = [[shared.index(max(filter(own.startswith, shared), key=len)) for own in side] for side in spellings()]
    folds = [torch.nn.functional.one_hot(torch.tensor(side), len(shared)).double() for side in units]
    turns = [{"role": "user", "content": question}]
    their_prompt = encode(
        tokenizers()[1], tokenizers()[1].apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    )
    own, taught = answer_logits(student, prompt, answer).softmax(-1), answer_logits(teacher, their_prompt, their_answer)
    their_starts, total = starts([spellings()[1][token] for token in their_answer]), 0
    for row, (token, start) in enumerate(zip(answer, starts([spellings()[0][t] for t in answer]), strict=True)):
        surprise, at = -own[row, token].log(), their_starts.index(start) if start in their_starts else None
        if at is None or units[0][token] != units[1][their_answer[at]]:
            total += surprise * (alpha is not None)
            continue
        p, q = taught[at].detach().softmax(-1) @ folds[1], own[row] @ folds[0]
        divergence, within_unit = (p * (p / q).log()).sum(), surprise + q[units[0][token]].log()
        total += divergence if alpha is None else alpha * (divergence + within_unit) + (1 - alpha) * surprise
    return total


@pytest.mark.parametrize("alpha", [0.3, 1])
def test_the_loss_across_tokenizers_and_templates(tmp_path, alpha):
    task, student, teacher, rows = distillation(tmp_path, "foreign", temperature=1, alpha=alpha)
    batch = [task.data["train"][index] for index in range(5)]
    sums = [
        foreign_loss(
            student,
            teacher,
            prompt_of(example),
            row["prompt"],
            *[[*encode(t, row["response"]), 1] for t in tokenizers()],
            alpha,
        )
        for example, row in zip(batch, rows, strict=True)
    ]
    assert_exact(task, batch, sum(sums) / sum(example.target_count for example in batch), student)


def sampled(task):
    task.total_steps, examples = 4, [task.data["train"][index] for index in range(5)]
    assert task.batch(1, examples) == examples
    batch = task.batch(2, examples)
    assert list(map(prompt_of, batch)) == list(map(prompt_of, examples))
    assert all(own.answer() != given.answer() for own, given in zip(batch, examples, strict=True))
    return batch


@pytest.mark.parametrize("name", ["kl", "reverse_kl", "jsd"])
def test_the_on_policy_loss_is_the_teachers_alone_at_the_students_tokens(tmp_path, name):
    task, *models, _ = distillation(tmp_path, "gpt2-teacher", loss=name, temperature=2, alpha=0.3, on_policy=1)
    batch = sampled(task)
    own, taught = (torch.cat([answer_logits(m, prompt_of(e), e.answer()) for e in batch]) for m in models)
    assert_exact(task, batch, plain_distillation(name, own, taught.detach(), 2), models[0])


def test_the_on_policy_loss_across_tokenizers(tmp_path):
    task, student, teacher, rows = distillation(tmp_path, "foreign", temperature=1, alpha=0.3, on_policy=1)
    texts = ["Não sei.", "A fila é longa", "ação", "o job", "é"]
    answers = [[[*encode(tokenizer, text), 1] for tokenizer in tokenizers()] for text in texts]
    with mock.patch("retorta_ml.tasks.on_policy.Answerer.write", lambda _, some: [answers[p.row][0] for p in some]):
        batch = sampled(task)
    sums = [
        foreign_loss(student, teacher, prompt_of(example), row["prompt"], *answer, None)
        for example, row, answer in zip(batch, rows, answers, strict=True)
    ]
    assert_exact(task, batch, sum(sums) / sum(example.target_count for example in batch), student)


def test_on_policy_answers_are_drawn_from_the_students_own_distribution(tmp_path):
    task, student, _, _ = distillation(tmp_path, "gpt2-teacher", on_policy=1)
    for module in (student, task.network.module):
        module.transformer.ln_f.weight.data *= 4  # so that a few tokens are likely
    task.total_steps, example = 4, task.data["train"][0]
    torch.manual_seed(0)
    firsts = [own.answer()[0] for own in task.batch(2, [example] * 200)]
    expected = answer_logits(student, prompt_of(example), [0])[0].softmax(-1).detach().numpy()
    assert np.abs(np.bincount(firsts, minlength=400) / 200 - expected).max() < 0.1 < expected.max()
