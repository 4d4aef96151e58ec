import copy
import random

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from sklearn.utils.class_weight import compute_class_weight
from torch.nn.functional import cross_entropy
from transformers import pipeline

from launcher.api import Data, RequestError
from results import COMPARABLE, assert_same_bits, assert_same_training
from retorta_ml.models.network import Network
from retorta_ml.stages.class_weights import balanced_weights, parse_weights
from retorta_ml.tasks.distillation import Distillation
from retorta_ml.tasks.supervised import Supervised
from support import events_of, write_jsonl
from test_exactness import as_model, assert_exact, make, plain_distillation, plain_logits, tokens_for

BERT = ("job=finetune", "job.model={bert}")


@given(
    st.dictionaries(st.from_regex(r"[aã][aã :1]{0,4}[aã]|a, ã|[0-9]", fullmatch=True), st.floats(0.001, 99), min_size=1)
)
def test_weights_come_back_whatever_the_labels_hold(weights):
    assert parse_weights(",".join(f"{label}:{weight}" for label, weight in weights.items()), Data()) == weights


def test_labels_are_spelt_as_cells_are():
    assert parse_weights(" NA\u0303O : 2, Sim:1,", Data(normalize=["lower"])) == {"não": 2, "sim": 1}


def test_balanced_is_scikit_learn_s():
    counts = {"a": 90, "b": 7, "c": 3}
    expected = compute_class_weight("balanced", classes=np.array([*counts]), y=np.repeat([*counts], [*counts.values()]))
    assert list(balanced_weights(counts).values()) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["train.class_weights=ptt:5"], "'ptt', which data.train does not have: did you mean pt"),
        (["train.class_weights=pt:1,5,en:1"], "decimal comma"),
        (["train.class_weights=pt:-1"], "above 0"),
        (["train.class_weights=pt:nan"], "above 0"),
        (["train.class_weights=pt:1,pt:2"], "twice"),
        (["train.class_weights=balance"], "write `balanced`"),
        (["train.class_weights=balanced", "data.text=text"], "is for a classifier"),
    ],
)
def test_mistakes_are_refused_before_the_queue(train, tmp_path, words, message):
    with pytest.raises(RequestError, match=message):
        train(*BERT, *words)
    assert not (tmp_path / "runs").exists()


def test_a_class_that_first_comes_late_is_known(train, tmp_path):
    rows = [{"text": "a", "label": "ham"}] * 1200 + [{"text": "b", "label": "spam"}] * 9
    words = (*BERT, f"data.train={write_jsonl(tmp_path / 'late.jsonl', rows)}", "train.max_steps=1")
    with pytest.raises(RequestError, match="did you mean spam"):
        train(*words, "train.class_weights=span:5")
    assert events_of(train(*words, "train.class_weights=spam:5"), "class_weights")[0]["weights"] == {
        "ham": 1,
        "spam": 5,
    }


@pytest.mark.parametrize("kind", ["labels", "own loss", "distillation"])
def test_the_gradient_is_that_of_a_plain_weighted_loss(kind, tmp_path):
    model, teacher, tokens = make("bert"), make("bert-teacher"), tokens_for("classifier", tmp_path)
    logits, targets = plain_logits(reference := copy.deepcopy(model), "classifier", tokens)
    expected = (torch.tensor([0.25, 5.0]).double()[targets] * cross_entropy(logits, targets, reduction="none")).mean()
    student = as_model(Network(model, "classifier", torch.float64, 64))
    if kind == "distillation":
        taught = plain_logits(teacher, "classifier", tokens)[0].detach()
        expected = 0.3 * plain_distillation("kl", logits, taught, 2) + 0.7 * expected
        task = Distillation(
            student, as_model(Network(teacher, "classifier", torch.float64, 64)), None, temperature=2, alpha=0.3
        )
    elif kind == "own loss":
        task = Supervised(student, None, loss=lambda *rows: cross_entropy(*rows, reduction="sum"))
    else:
        task = Supervised(student, None)
    task.weigh_classes([0.25, 5.0])
    assert_exact(task, tokens, expected, reference)


def test_weights_of_one_change_no_bit_and_ranks_change_nothing(train):
    plain = train(*BERT, *COMPARABLE)
    assert_same_bits(plain, train(*BERT, *COMPARABLE, "train.class_weights=pt:1"))
    words = (*BERT, *COMPARABLE, "train.class_weights=pt:3,en:0.5")
    weighted = train(*words)
    assert_same_training(weighted, train(*words, "name=two", "ranks=2", "train.micro_batch=1", ranks=2))
    assert events_of(weighted, "step")[0]["loss"] != events_of(plain, "step")[0]["loss"]
    assert events_of(weighted, "eval")[0]["loss"] == events_of(plain, "eval")[0]["loss"]


def test_balancing_raises_the_recall_of_the_rare_class(train, tmp_path):
    """All spam has the word, but most texts that have it are ham."""
    kinds = [("promo", "spam")] * 20 + [("promo", "ham")] * 60 + [("hello", "ham")] * 240
    rows = [{"text": text, "label": label} for text, label in random.Random(0).sample(kinds, len(kinds))]
    words = (*BERT, f"data.train={write_jsonl(tmp_path / 'mail.jsonl', rows)}", "train.max_steps=40")

    def classes(*more):
        run = train(*words, "train.batch_size=32", *more)
        return [found["label"] for found in pipeline("text-classification", str(run / "model"))(["promo", "hello"])]

    assert classes() == ["ham", "ham"]
    assert classes("train.class_weights=balanced") == ["spam", "ham"]
