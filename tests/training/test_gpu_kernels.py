"""The attention and loss kernels of a GPU against float64 on the CPU, and what a step asks of the card."""

import copy

import pytest
import torch
from torch.nn.functional import cross_entropy, linear
from torch.utils._python_dispatch import TorchDispatchMode

import tiny
from gpus import NEEDS_CUDA, needs_card
from launcher.api import Train
from retorta_ml.memory.micro_batches import MicroBatchLimit
from retorta_ml.models import chunks
from retorta_ml.models.compiler import set_up_compiler
from retorta_ml.models.head import ChunkedLoss, Head, label_loss
from retorta_ml.models.lora import Lora, add_lora
from retorta_ml.models.network import Network
from retorta_ml.tasks.divergences import DistillationLoss
from retorta_ml.training.micro_batching import MicroBatcher
from retorta_ml.training.optimizer import Updater
from test_exactness import (
    STEP,
    backward,
    family_of,
    gradient,
    make,
    plain_distillation,
    plain_logits,
    supervised,
    tokens_for,
)

pytestmark = NEEDS_CUDA

TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}
EAGER_AND_COMPILED = pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=needs_card)])


@pytest.fixture(autouse=True, scope="module")
def _compiler(tmp_path_factory):
    set_up_compiler(tmp_path_factory.mktemp("compiled"), 4)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.calls.append((operation.__name__, args, kwargs or {}))
        return operation(*args, **kwargs or {})

    def named(self, word):
        return [call for call in self.calls if word in call[0]]


def batcher_of(kind, dtype=torch.bfloat16, **changes):
    model = make(kind, torch.float32) if family_of(kind) == "classifier" else tiny.make_model(kind, **changes)
    return MicroBatcher(supervised(Network(model.cuda(), family_of(kind), dtype, 64)), MicroBatchLimit())


def take_step(batcher, lengths):
    examples = [batcher.task.network.example(length, seed) for seed, length in enumerate(lengths)]
    return backward(batcher, examples)


def assert_step_is_near_float64(kind, dtype, folder, *, compiles=False):
    family, reference = family_of(kind), make(kind)
    tokens, scale = tokens_for(family, folder), 256.0
    network = Network(copy.deepcopy(reference).float().cuda(), family, dtype, 64)
    batcher = MicroBatcher(supervised(network), MicroBatchLimit(), compiles=compiles)
    found = backward(batcher, [tokens[index] for index in STEP], scale)
    (loss := cross_entropy(*plain_logits(reference, family, tokens))).backward()
    expected = gradient(reference)
    assert network.packs
    assert found.item() == pytest.approx(loss.item(), rel=TOLERANCES[dtype] / 5)
    # T5 does not scale its scores, so in 16 bits even the plain model is further off than the others.
    with torch.autocast("cpu", dtype, enabled=dtype.itemsize == 2):
        logits, targets = plain_logits(reference.float(), family, tokens)
    (scale * cross_entropy(logits.float(), targets)).backward()
    ours, plain = ((gradient(model).cpu() / scale - expected).norm() for model in (network.module, reference))
    assert ours <= max(TOLERANCES[dtype] * expected.norm(), 2 * plain)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5", "bert"])
def test_packed_attention_gives_the_gradient_of_a_padded_batch_in_float64(kind, dtype, tmp_path):
    assert_step_is_near_float64(kind, dtype, tmp_path)


@needs_card
def test_so_do_compiled_layers(tmp_path):
    assert_step_is_near_float64("llama", torch.bfloat16, tmp_path, compiles=True)


@EAGER_AND_COMPILED
@pytest.mark.parametrize("name", ["labels", "kl", "reverse_kl", "jsd", "mse"])
def test_each_loss_over_a_padded_vocabulary_in_chunks(name, compiles, monkeypatch):
    monkeypatch.setitem(chunks.CHUNK_LOGITS, "cuda", 1003 * 10)
    torch.manual_seed(0)
    layer, features = torch.nn.Linear(64, 1003).bfloat16().float(), torch.randn(50, 64).bfloat16().float()
    taught, targets = 3 * torch.randn(50, 1003), torch.randint(990, 1003, (50,))
    exact = [tensor.detach().double().requires_grad_() for tensor in (features, layer.weight, layer.bias)]
    expected = cross_entropy(logits := linear(*exact), targets)
    loss, arguments = label_loss, [targets.cuda()]
    if name != "labels":
        expected = 0.3 * plain_distillation(name, logits, taught.double(), 2.0) + 0.7 * expected
        loss, arguments = DistillationLoss(name, 2.0, 0.3, 1003).mixed, [taught.cuda(), *arguments, *arguments]
    expected.backward()

    head, factor = Head(torch.bfloat16, layer.cuda()), torch.full((), 1 / 50, device="cuda")
    assert head.projection().weight.shape == (1024, 64)
    chunked = ChunkedLoss(head, features.cuda(), loss, lambda rows: tuple(tensor[rows] for tensor in arguments))
    total, feature_grad = chunked.differentiate(factor, compiles=compiles)
    assert total.item() / 50 == pytest.approx(expected.item(), rel=1e-3)
    for found, reference in zip((feature_grad, layer.weight.grad, layer.bias.grad), exact, strict=True):
        assert (found.cpu() - reference.grad).norm() <= 1e-2 * reference.grad.norm()


@pytest.mark.parametrize(("kind", "attentions"), [("gpt2", 2), ("llama", 2), ("bert", 2), ("t5", 6)])
def test_each_attention_is_one_call_whatever_the_number_of_examples(kind, attentions):
    batcher = batcher_of(kind)
    with Operations() as seen:
        take_step(batcher, range(3, 30))
    assert len(seen.named("attention")) == 2 * attentions  # forward and backward


@pytest.mark.parametrize(("dtype", "capability"), [(torch.float32, (8, 6)), (torch.float16, (7, 5))], ids=str)
def test_without_flash_attention_memory_grows_only_with_the_length(dtype, capability, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: capability)
    batcher = batcher_of("llama", dtype, num_hidden_layers=1)

    def kept_bytes(length):
        before = torch.cuda.memory_allocated()
        _features = batcher.task.network.features(
            batcher.task.network.collate([batcher.task.network.example(length, 0)])
        )
        return torch.cuda.memory_allocated() - before

    with torch.nn.attention.sdpa_kernel(
        [torch.nn.attention.SDPBackend(number) for number in (0, 2)]
    ):  # math, efficient
        assert kept_bytes(1024) <= 4 * kept_bytes(256)


def test_the_gradient_of_a_frequent_token_is_summed_in_fp32():
    table = Network(tiny.make_model("llama").to("cuda", torch.bfloat16), "causal", torch.bfloat16, 64).module.model
    with Operations() as seen:
        table.embed_tokens(torch.full((1000,), 7, device="cuda")).sum().backward()
    assert seen.named("embedding_dense_backward")
    assert not seen.named("index_add")


def test_lora_casts_no_activation_to_fp32_but_in_the_norms():
    model = tiny.make_model("llama").to("cuda", torch.bfloat16)
    add_lora(model, "causal", Lora(4))
    network = Network(model, "causal", torch.bfloat16, 64)
    with Operations() as seen:
        network.features(network.collate([network.example(20, 0)]))
    widened = [args[0] for _, args, options in seen.named("_to_copy") if options.get("dtype") == torch.float32]
    assert sum(tensor.dtype == torch.bfloat16 and tensor.ndim == 3 for tensor in widened) == 2 * 2 + 1


@pytest.mark.parametrize("kind", ["llama", "t5", "bert"])
def test_nothing_in_a_step_waits_for_the_gpu(kind):
    batcher = batcher_of(kind)
    updater = Updater(
        list(batcher.task.network.module.train().parameters()), Train(optimizer="adamw"), torch.bfloat16, print
    )
    batcher.limit = MicroBatchLimit(50)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = take_step(batcher, range(20, 24))
        updater.update(1e-3)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


def test_one_compilation_serves_all_layers_and_lengths():
    from torch._dynamo.utils import counters

    torch.compiler.reset()
    counters.clear()
    batcher = batcher_of("llama", num_hidden_layers=3, vocab_size=403)
    batcher.task.network.module.train()
    batcher.compiles = True
    take_step(batcher, [16, 16])
    assert counters["stats"]["unique_graphs"] == 2  # a layer, and the loss
    with torch.compiler.set_stance("fail_on_recompile"):
        for lengths in ([2], [32], [5, 9, 1], [60] * 100):
            take_step(batcher, lengths)
        with pytest.raises(RuntimeError, match="recompile"):  # so the stance does notice
            take_step(MicroBatcher(batcher_of("gpt2").task, batcher.limit, compiles=True), [16])
