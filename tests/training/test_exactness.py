"""A step's loss and gradient, against a plain padded computation by the untouched transformers model."""

import copy

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy, kl_div, mse_loss, softmax
from torch.nn.utils.rnn import pad_sequence

import tiny
from retorta_ml.data.examples import Example
from retorta_ml.data.splits import Split
from retorta_ml.data.token_cache import tokenize
from retorta_ml.data.tokenizing import Encoder
from retorta_ml.memory.micro_batches import MicroBatchLimit
from retorta_ml.models import chunks
from retorta_ml.models.loading import Model
from retorta_ml.models.network import Network
from retorta_ml.tasks.distillation import Distillation
from retorta_ml.tasks.supervised import Supervised
from retorta_ml.training.micro_batching import MicroBatcher

CUTS = [MicroBatchLimit(10**6), MicroBatchLimit(70), MicroBatchLimit(10**6, examples=1)]
STEP = list(range(7))


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch, request):
    if "hub" not in request.keywords:
        monkeypatch.setitem(chunks.CHUNK_LOGITS, "cpu", 400 * 25)


def family_of(kind):
    return {"encoder": "classifier"}.get(tiny.KINDS[kind][1], tiny.KINDS[kind][1])


def make(kind, dtype=torch.float64):
    model = tiny.make_model(kind)
    if tiny.KINDS[kind][1] == "encoder":
        from transformers import AutoModelForSequenceClassification

        model = AutoModelForSequenceClassification.from_config(model.config)
    with torch.no_grad():  # freshly initialised models predict almost uniformly, which would hide mistakes
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    return model.to(dtype).eval()


def tokens_for(family, folder):
    rows = tiny.labelled_rows() if family == "classifier" else tiny.sample_rows()
    encoder = Encoder(tiny.make_tokenizer(family), family, 64, tiny.CLASSES)
    return tokenize(Split("train", family, [Example(**row) for row in rows[:7]]), encoder, folder)


def plain_logits(model, family, tokens):
    def padded(rows, filler):
        return pad_sequence([torch.tensor(row).long() for row in rows], batch_first=True, padding_value=filler)

    inputs, targets = [tokens[i].inputs for i in STEP], padded([tokens[i].targets for i in STEP], -100)
    arguments = {"input_ids": padded(inputs, 0), "attention_mask": padded(map(np.ones_like, inputs), 0)}
    if family == "classifier":
        return model(**arguments).logits, targets[:, 0]
    logits = model(**arguments, **({"labels": targets} if family == "seq2seq" else {})).logits
    return logits[targets != -100], targets[targets != -100]


def plain_distillation(name, student, teacher, temperature):
    p, q = softmax(teacher / temperature, -1), softmax(student / temperature, -1)

    def divergence(p, q):
        return kl_div(q.log(), p, reduction="batchmean") * temperature**2

    return {
        "kl": divergence(p, q),
        "reverse_kl": divergence(q, p),
        "jsd": (divergence(p, (p + q) / 2) + divergence(q, (p + q) / 2)) / 2,
        "mse": mse_loss(student, teacher),
    }[name]


def gradient(model):
    flat = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
    model.zero_grad()
    return flat


def as_model(network, tokenizer=None):
    labels = tiny.CLASSES[: network.logits_width] if network.family == "classifier" else None
    return Model(None, network, tokenizer or tiny.make_tokenizer(network.family), labels)


def supervised(network, **options):
    return Supervised(as_model(network), None, **options)


def backward(batcher, examples, scale=1.0):
    return batcher.backward(batcher.local_batch(examples), torch.full((), scale, device=batcher.task.network.device))


def assert_exact(task, tokens, loss, reference, tolerance=1e-9):
    loss.backward()
    expected = gradient(reference)
    for limit in CUTS:
        found = backward(MicroBatcher(task, limit), [tokens[index] for index in STEP])
        assert found.item() == pytest.approx(loss.item(), rel=tolerance)
        assert (gradient(task.network.module) - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize(
    ("kind", "packs"),
    [("gpt2", True), ("llama", True), ("scaled", True), ("multiplied", True), ("t5", True), ("bert", True),
     ("roberta", True), ("capped", False), ("windowed", False), ("convolved", False), ("bart", False)],
)  # fmt: skip
def test_fine_tuning(kind, packs, tmp_path):
    family, reference = family_of(kind), make(kind)
    tokens = tokens_for(family, tmp_path)
    network = Network(copy.deepcopy(reference), family, torch.float64, 64)
    assert (network.packs, network.head.layer is not None) == (packs, family != "classifier")
    # Gemma takes its softmax, and Cohere its layer norm's gradient, in fp32 whatever the weights are.
    tolerance = 1e-6 if kind in ("capped", "multiplied") else 1e-9
    loss = cross_entropy(*plain_logits(reference, family, tokens))
    assert_exact(supervised(network), tokens, loss, reference, tolerance)


@pytest.mark.parametrize("name", ["kl", "reverse_kl", "jsd", "mse"])
@pytest.mark.parametrize("kind", ["gpt2", "t5", "bert"])
def test_distillation(kind, name, tmp_path):
    family, reference, teacher = family_of(kind), make(kind), make(f"{kind}-teacher")
    tokens = tokens_for(family, tmp_path)
    logits, targets = plain_logits(reference, family, tokens)
    shared = logits.shape[1]  # gpt2-teacher pads its vocabulary further
    taught = plain_logits(teacher, family, tokens)[0].detach()[:, :shared]
    loss = 0.3 * plain_distillation(name, logits, taught, 2.0) + 0.7 * cross_entropy(logits, targets)
    student, frozen = (Network(model, family, torch.float64, 64) for model in (copy.deepcopy(reference), teacher))
    task = Distillation(as_model(student), as_model(frozen), None, loss=name, temperature=2.0, alpha=0.3)
    assert_exact(task, tokens, loss, reference)
    assert all(parameter.grad is None for parameter in teacher.parameters())


@pytest.mark.parametrize("kind", ["gpt2", "t5", "bert"])
def test_a_loss_of_ones_own(kind, tmp_path):
    def smoothed(logits, targets):
        return cross_entropy(logits, targets, label_smoothing=0.3, reduction="none")

    family, reference = family_of(kind), make(kind)
    tokens = tokens_for(family, tmp_path)
    task = supervised(Network(copy.deepcopy(reference), family, torch.float64, 64), loss=smoothed)
    assert_exact(task, tokens, smoothed(*plain_logits(reference, family, tokens)).mean(), reference)


@pytest.mark.parametrize("kind", ["gpt2", "t5", "bert"])
def test_recomputed_activations(kind, tmp_path):
    family, reference = family_of(kind), make(kind)
    tokens = tokens_for(family, tmp_path)
    network = Network(copy.deepcopy(reference), family, torch.float64, 64)
    network.module.activation_checkpointing_enable({"use_reentrant": False})
    for module in network.module.modules():  # layers recompute only while training, but dropout must stay off
        module.training = hasattr(module, "gradient_checkpointing") and not hasattr(module, "dropout")
    assert_exact(supervised(network), tokens, cross_entropy(*plain_logits(reference, family, tokens)), reference)


def test_a_model_that_changes_its_logits_in_an_unknown_way_keeps_its_own_head(tmp_path):
    def shift(_model, _inputs, output):
        output.logits = output.logits.clamp(max=100) * 3
        return output

    reference, tokens = make("gpt2"), tokens_for("causal", tmp_path)
    reference.register_forward_hook(shift)
    network = Network(copy.deepcopy(reference), "causal", torch.float64, 64)
    assert network.head.layer is None
    assert_exact(supervised(network), tokens, cross_entropy(*plain_logits(reference, "causal", tokens)), reference)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 5e-2), (torch.float16, 1e-2)])
def test_lower_precisions_stay_close_to_float64(dtype, tolerance, tmp_path):
    reference, tokens = make("llama"), tokens_for("causal", tmp_path)
    network = Network(copy.deepcopy(reference).float(), "causal", dtype, 64)
    assert network.packs
    loss = cross_entropy(*plain_logits(reference, "causal", tokens))
    assert_exact(supervised(network), tokens, loss, reference, tolerance)


@pytest.mark.hub
def test_in_fp32_a_real_model_is_as_close_to_float64_as_transformers_own_loss(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    examples = [Example(**row) for row in tiny.sample_rows()[:7]]
    tokens = tokenize(
        Split("train", "real", examples), Encoder(AutoTokenizer.from_pretrained(name), "causal", 64), tmp_path
    )
    gradients = []
    for dtype in (torch.float64, torch.float32):
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        cross_entropy(*plain_logits(model, "causal", tokens)).backward()
        gradients.append(gradient(model).double())
    exact, theirs = gradients
    task = supervised(Network(model, "causal", torch.float32, 64))
    backward(MicroBatcher(task, CUTS[0]), [tokens[index] for index in STEP])
    ours = gradient(model).double()
    assert (ours - exact).norm() <= 2 * (theirs - exact).norm()
