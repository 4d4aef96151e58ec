"""Each architecture, against its own padded forward pass."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers

import architectures
import tiny
from retorta_ml.data.tokenizing import IGNORED, Encoded
from retorta_ml.memory.micro_batches import MicroBatchLimit
from retorta_ml.memory.shapes import shape_of
from retorta_ml.models.layers import keep_layers, layer_stacks, survives_cutting
from retorta_ml.models.loading import LoadOptions, Model, load_weights, model_class
from retorta_ml.models.locate import ModelFiles
from retorta_ml.models.lora import Lora
from retorta_ml.models.network import Network
from retorta_ml.models.saving import write_model
from retorta_ml.tasks.supervised import Supervised
from retorta_ml.training.micro_batching import MicroBatcher

LENGTHS = (24, 22, 21, 19)  # near enough for one padded micro-batch, over which a router's loss is taken


@pytest.fixture(scope="module")
def tokenizer():
    return tiny.make_tokenizer()


@pytest.fixture
def load(tmp_path, tokenizer):
    def load(kind, lora=None, **changes):
        architectures.build(kind, **changes).save_pretrained(folder := tmp_path / "base")
        files = ModelFiles(str(folder), folder, None)
        assert files.family == architectures.family_of(kind)
        options = LoadOptions(torch.float32, False, files.labels, is_trained=True, lora=lora, dropout=0.0)
        weights, adapter = load_weights(files, "cpu", options)
        return Model(files, Network(weights, files.family, torch.float32, 64), tokenizer, files.labels, adapter=adapter)

    return load


def plain(folder, family):
    return model_class(transformers.AutoConfig.from_pretrained(folder), family).from_pretrained(folder).eval()


def draw(family):
    """The same examples as we take them, and as transformers does."""
    rng, ours, ids, labels = np.random.default_rng(0), [], [], []
    for number, length in enumerate(LENGTHS):
        tokens = rng.integers(10, architectures.VOCABULARY, length, dtype=np.int32)
        if family == "causal":
            own = np.where(np.arange(length) < 5 + number, IGNORED, tokens)
            ours.append(Encoded(tokens[:-1], own[1:]))
            tokens, own = tokens[:-1], own[1:]
        else:
            own = np.array([number % 3] if family == "classifier" else [*tokens[: 5 + number][::-1], 1], np.int32)
            ours.append(Encoded(tokens, own))
        ids.append(torch.tensor(tokens).long())
        labels.append(torch.tensor(own).long())
    ids, labels = (torch.nn.utils.rnn.pad_sequence(rows, True, pad) for rows, pad in ((ids, 0), (labels, IGNORED)))
    return ours, {"input_ids": ids, "attention_mask": (ids != 0).long()}, labels


def own_loss(model, family, inputs, labels):
    if family != "causal":
        return model(**inputs, labels=labels[:, 0] if family == "classifier" else labels).loss
    outputs = model(**inputs, use_cache=False)
    loss = torch.nn.functional.cross_entropy(outputs.logits.flatten(0, 1), labels.flatten())
    # Its own loss shifts the labels, so it is compared with itself: with and without the router's share.
    shifted = model(**inputs, use_cache=False, labels=torch.nn.functional.pad(labels, (1, -1), value=IGNORED))
    unshifted = torch.nn.functional.cross_entropy(shifted.logits[:, :-1].flatten(0, 1), labels[:, :-1].flatten())
    return loss + shifted.loss - unshifted


def step(model, examples):
    batcher = MicroBatcher(Supervised(model, None), MicroBatchLimit())
    model.network.module.train()
    return batcher.backward(batcher.local_batch(examples), torch.ones(()))


@pytest.mark.parametrize("kind", architectures.ALL)
def test_loss_gradient_size_and_saved_model(load, tmp_path, kind):
    model = load(kind)
    family, reference = model.files.family, plain(model.files.folder, model.files.family)
    examples, inputs, labels = draw(family)
    (expected := own_loss(reference, family, inputs, labels)).backward()

    assert step(model, examples).item() == pytest.approx(expected.item(), rel=1e-5)
    scale = max(weight.grad.abs().max() for weight in reference.parameters() if weight.grad is not None)
    for (name, ours), theirs in zip(model.network.module.named_parameters(), reference.parameters(), strict=True):
        found, wanted = (torch.zeros_like(w) if w.grad is None else w.grad for w in (ours, theirs))
        assert (found - wanted).abs().max() <= 1e-4 * scale, name

    write_model(model, saved := tmp_path / "saved")
    assert own_loss(plain(saved, family), family, inputs, labels).item() == pytest.approx(expected.item(), rel=1e-6)
    assert json.loads((saved / "config.json").read_text())["model_type"] == kind


@pytest.mark.parametrize("kind", architectures.ALL)
def test_an_adapter_learns_and_loads_in_peft(load, tmp_path, kind):
    model = load(kind, Lora(2))
    family, weights = model.files.family, model.network.trained_weights()
    examples, inputs, labels = draw(family)
    before = step(model, examples)
    with torch.no_grad():
        for weight in (weight for weight in weights.values() if weight.grad is not None):
            weight -= 0.003 * weight.grad.sign()
    assert (after := step(model, examples)) < before
    assert not [name for name in weights if "vis" in name or "projector" in name]

    write_model(model, saved := tmp_path / "saved")
    base = json.loads((saved / "adapter_config.json").read_text())["base_model_name_or_path"]
    loaded = peft.PeftModel.from_pretrained(plain(base, family), saved)
    assert own_loss(loaded, family, inputs, labels).item() == pytest.approx(after.item(), rel=1e-5)


@pytest.mark.parametrize(("kind", "packs"), [("llama", True), ("qwen2", True), ("mamba", False), ("gpt_oss", False)])
def test_packing_is_decided_by_a_check(load, kind, packs):
    assert load(kind).network.packs == packs


@pytest.mark.parametrize("kind", architectures.ALL)
def test_a_cut_model_loads_as_it_ran(tmp_path, kind):
    model, family = architectures.build(kind).eval(), architectures.family_of(kind)
    if kind in ("albert", "mpnet", "jamba"):  # transformers marks no layers of two, and the third's go by a period
        deeper = architectures.build(kind, num_hidden_layers=4)
        assert not survives_cutting(deeper.to("meta"))
        return
    keep_layers(model, [[len(stack) - 1 if family == "causal" else 0] for stack in layer_stacks(model)])
    _, inputs, labels = draw(family)
    model.save_pretrained(tmp_path)
    expected = own_loss(model, family, inputs, labels).item()
    assert own_loss(plain(tmp_path, family), family, inputs, labels).item() == pytest.approx(expected, rel=1e-6)
    assert survives_cutting(architectures.build(kind).to("meta"))


@pytest.mark.parametrize("kind", [kind for kind in architectures.ALL if kind not in architectures.SEEING])
def test_the_plan_counts_the_parameters_of_a_real_size(tmp_path, kind):
    config, family = transformers.AutoConfig.for_model(kind), architectures.family_of(kind)
    with torch.device("meta"):
        model = model_class(config, family).from_config(config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(tmp_path)
    shape = shape_of(ModelFiles(kind, tmp_path, None), None)
    assert shape.is_known
    assert shape.parameters == pytest.approx(model.num_parameters(), rel=0.05)
