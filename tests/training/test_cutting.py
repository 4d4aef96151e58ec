"""The layers that a cut student keeps."""

import copy
from types import SimpleNamespace

import pytest
import torch
import transformers

import tiny
from launcher.api import JobError
from results import assert_same_bits
from retorta_ml.data.examples import Example
from retorta_ml.models import importance
from retorta_ml.models.layers import evenly_spaced_layers, keep_layers, layer_stacks
from retorta_ml.models.loading import Model
from retorta_ml.models.network import Network
from retorta_ml.stages import cutting
from support import events_of

DEEP = {
    "gpt2": dict(n_layer=5),
    "llama": dict(num_hidden_layers=5),
    "windowed": dict(num_hidden_layers=5),
    "t5": dict(num_layers=5),
    "bart": dict(encoder_layers=5, decoder_layers=4, init_std=0.2),
    "bert-teacher": dict(num_hidden_layers=5, initializer_range=0.2),
    "distilbert": dict(dim=32, hidden_dim=48, n_heads=4, n_layers=5, initializer_range=0.2),
}


def deep_model(kind):
    if kind != "distilbert":
        return tiny.make_model(kind, **DEEP[kind]).eval(), tiny.KINDS[kind][1]
    torch.manual_seed(0)
    config = transformers.DistilBertConfig(vocab_size=400, **DEEP[kind])
    return transformers.DistilBertForSequenceClassification(config).eval(), "classifier"


@torch.no_grad()
def log_probabilities(model, family, examples):
    """By plain transformers, one example at a time."""
    rows = []
    for example in examples:
        labels = {"labels": torch.tensor(example.targets).long()[None]} if family == "seq2seq" else {}
        rows.append(model(torch.tensor(example.inputs).long()[None], **labels).logits.flatten(0, -2))
    return torch.cat(rows).double().log_softmax(-1)


def really_cut(model, kept):
    keep_layers(model := copy.deepcopy(model), kept)
    return model


def greedy_reference(model, family, examples, count):
    whole = log_probabilities(model, family, examples)
    kept = [list(range(len(stack))) for stack in layer_stacks(model)]

    def harm(kept):
        return float((whole.exp() * (whole - log_probabilities(really_cut(model, kept), family, examples))).sum())

    for at in range(len(kept)):
        while len(kept[at]) > count:
            fewer = ([index for index in kept[at] if index != dropped] for dropped in kept[at][1:])
            kept = min(([*kept[:at], own, *kept[at + 1 :]] for own in fewer), key=harm)
    return kept


@pytest.mark.parametrize("kind", DEEP)
def test_the_choice_is_that_of_really_dropping_layers_whether_packed_or_padded(kind):
    model, family = deep_model(kind)
    network = Network(copy.deepcopy(model), family, torch.float32, 64)
    examples = [network.example(length, seed=length) for length in (3, 17, 6)]
    expected = greedy_reference(model, family, examples, 2)
    assert importance.most_important_layers(network, examples, 2) == expected
    with network.unpacked():
        assert importance.most_important_layers(network, examples, 2) == expected


def test_idle_layers_of_a_deep_model_are_found_in_a_few_passes_for_each():
    model, useful, passes = tiny.make_model("llama", num_hidden_layers=16), [0, 1, 2, 7, 8, 13], []
    for index in set(range(16)) - set(useful):
        layer = model.model.layers[index]
        layer.mlp.down_proj.weight.data *= 0.01
        layer.self_attn.o_proj.weight.data *= 0.01
    network = Network(model, "causal", torch.float32, 64)
    network.before_pass = lambda: passes.append(1)
    assert importance.most_important_layers(network, [network.example(9, seed=0)], 6) == [useful]
    assert len(passes) <= 16 + 3 * 10


NEO = dict(hidden_size=32, num_heads=4, num_layers=4, window_size=3, attention_types=[[["global", "local"], 2]])
GEMMA = dict(hidden_size=32, intermediate_size=48, head_dim=8, num_hidden_layers=4, sliding_window=3, vocab_size=400)


@pytest.mark.parametrize(
    ("model_type", "family", "values", "kept"),
    [
        ("gemma2", "causal", GEMMA, [[0, 1, 3]]),
        ("gpt_neo", "causal", NEO | dict(vocab_size=400), [[0, 1, 3]]),
        ("t5gemma", "seq2seq", dict(encoder=GEMMA, decoder=GEMMA, vocab_size=400), [[0, 2], [0, 3]]),
    ],
)
def test_a_cut_model_is_built_again_with_its_own_kinds_of_layers(tmp_path, model_type, family, values, kept):
    auto = transformers.AutoModelForCausalLM if family == "causal" else transformers.AutoModelForSeq2SeqLM
    model = auto.from_config(transformers.AutoConfig.for_model(model_type, **values)).eval()
    examples = [SimpleNamespace(inputs=list(range(5, 15)), targets=list(range(20, 30)))]
    stacks = layer_stacks(model)
    masks = [torch.tensor([i not in own for i in range(4)]) for own in kept]
    with importance._skipping(stacks, masks):
        expected = log_probabilities(model, family, examples)
    really_cut(model, kept).save_pretrained(tmp_path)
    torch.testing.assert_close(log_probabilities(auto.from_pretrained(tmp_path), family, examples), expected)


def test_more_layers_than_a_stack_has_are_refused():
    with pytest.raises(JobError, match="Cannot keep 5 layers"):
        evenly_spaced_layers(deep_model("bart")[0], 5)


def test_few_tokens_are_measured_and_only_of_examples_with_a_target():
    model = Model(None, Network(tiny.make_model("gpt2"), "causal", torch.float32, 256), tiny.make_tokenizer(), None)
    examples = [Example("long " * 500, "lost"), *[Example("Why?", "Because. " * 100)] * 100]
    taken = importance.few_examples(model, examples, 256)
    assert {example.target_count for example in taken} == {48}
    assert 1024 <= sum(len(example.inputs) for example in taken) < 1024 + 256


def test_each_teacher_of_a_run_gets_its_own_choice_once(tmp_path, monkeypatch):
    decisions, events, choices = {}, [], iter([[[0, 1]], [[0, 2]]])
    job = SimpleNamespace(remember=decisions.__setitem__, recall=decisions.get, checkpoints_dir=tmp_path)
    job.config = SimpleNamespace(data=SimpleNamespace(max_length=64))
    job.event = lambda *_, kept, reason: events.append(kept)
    network = Network(tiny.make_model("gpt2-teacher"), "causal", torch.float32, 64)
    tokenizer, splits = tiny.make_tokenizer(), SimpleNamespace(sample=[Example("Why?", "Because.")])
    monkeypatch.setattr(cutting, "most_important_layers", lambda *_: next(choices))

    def choose(pin):
        return cutting.choose_layers(job, Model(SimpleNamespace(pin=pin), network, tokenizer, None), splits, 2)

    assert choose("as it came") == [[0, 1]]
    (tmp_path / "step-3").mkdir()
    assert [choose("tuned"), choose("as it came"), choose("tuned")] == [[[0, 2]], [[0, 1]], [[0, 2]]]
    assert events == [[[0, 1]], [[0, 2]]]


def test_a_stored_run_without_a_choice_goes_on_with_evenly_spaced_layers(train, monkeypatch):
    """Under LoRA, where the checkpoint does not hold the layers themselves."""
    words = "job=distill", "job.teacher={gpt2-teacher}", "job.student_layers=2", "train.lora_rank=2"
    with monkeypatch.context() as patch:
        patch.setattr(cutting, "most_important_layers", lambda *_: [[0, 3]])
        whole, stopped = train(*words, "name=whole"), train(*words, "name=stopped", stop_at=3)
    for decision in list(stopped.rglob("decision-*layers*")):
        decision.unlink()
    assert_same_bits(train(*words, "name=stopped"), whole)
    assert "evenly spaced" in events_of(stopped, "layers")[-1]["reason"]


@pytest.mark.slow
def test_a_sharded_teacher_gives_the_choice_of_a_whole_one(train):
    words = "job=distill", "job.teacher={t5-teacher}", "job.student_layers=2", "train.max_steps=1"
    alone, sharded = train(*words, "name=alone"), train(*words, "name=sharded", "train.parallel=fsdp", ranks=2)
    assert events_of(sharded, "teacher")[0]["sharded"]
    assert [event["kept"] for event in events_of(sharded, "layers")] == [events_of(alone, "layers")[0]["kept"]]
