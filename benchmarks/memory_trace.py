"""The peak of the training loop's tensors, traced without weights. benchmarks/memory.py makes a table of it.

The model, LoRA, packing, the head and the losses are the project's own, on fake CPU tensors. Stand-ins are:
the optimizer's state, as tensors of its size; quantized layers, as packed bytes that are unpacked for each
product; and for a GPU, the CPU's kernels under bf16 autocast, with the GPU's chunk of logits.
"""

import weakref
from unittest import mock

import numpy as np
import torch
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from jobs.data.encoding import Encoded
from jobs.memory.estimate import Method, Workload
from jobs.models import head, loading
from jobs.models.network import Network
from jobs.training.batches import MicroBatchLimit
from jobs.training.losses import Distillation
from jobs.training.objective import Objective
from jobs.training.teacher import Teacher


class LiveBytes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.now = self.peak = 0
        self._seen = set()

    def add(self, tensor):
        storage = tensor.untyped_storage()
        if id(storage) not in self._seen:
            self._seen.add(id(storage))
            self.now += storage.nbytes()
            self.peak = max(self.peak, self.now)
            weakref.finalize(storage, self._remove, id(storage), storage.nbytes())

    def _remove(self, key, size):
        self._seen.discard(key)
        self.now -= size

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not tensor.is_sparse:  # those share their rows' storage
                self.add(tensor)
        return result


class _UnpackedProduct(torch.autograd.Function):
    @staticmethod
    def forward(context, inputs, shape):
        context.shape = shape
        return inputs @ inputs.new_empty(shape)

    @staticmethod
    def backward(context, gradient):
        return gradient @ gradient.new_empty(context.shape).T, None


def _quantize(model, bits):
    spared = model._keep_in_fp32_modules or ()
    for name, layer in list(model.named_modules()):
        if hasattr(layer, "lora_A") and name.rpartition(".")[2] not in spared:
            base, shape = layer.base_layer, (layer.in_features, layer.out_features)
            count = base.weight.numel()
            del base.weight
            base.register_buffer("weight", torch.empty(count * bits // 8, dtype=torch.uint8))
            base.register_buffer("scales", torch.empty(count // 64 if bits == 4 else shape[1]))
            base.forward = lambda inputs, shape=shape: _UnpackedProduct.apply(inputs, shape)


def _state(parameter, optimizer):
    if not optimizer.endswith("_8bit") or parameter.numel() < 4096:
        return [torch.empty_like(parameter) for _ in range(2)]
    count = parameter.numel()
    return [torch.empty(2 * count, dtype=torch.uint8), torch.empty(2 * count // 256)]


def _network(config, family, dtype, method):
    """`method` is None for a teacher."""
    is_full = method and not method.lora_rank
    with mock.patch.object(transformers.PreTrainedModel, "init_weights", lambda model: model.tie_weights()):
        model = loading._CLASSES[family].from_config(config, dtype=torch.float32 if is_full else dtype)
    if method is None:
        model.requires_grad_(False)
    elif method.lora_rank:
        # Module.to cannot swap fake tensors. The adapters are made in fp32, which is where they end anyway.
        with mock.patch.object(torch.nn.Module, "_apply", lambda module, *_: module):
            loading._add_lora(model, mock.Mock(family=family), method.lora_rank)
        if method.quantize != "none":
            _quantize(model, int(method.quantize[0]))
    # These two trials compare values, which fake tensors lack. Every traced architecture passes them.
    with mock.patch.object(Network, "find_head"), mock.patch.object(Network, "_try_packing"):
        network = Network(model, family, dtype, max_length=4)
    network._set_packing(True)
    if family != "classifier":
        network.head = head.Head(dtype, model.get_output_embeddings())
    return network


def _examples(work):
    length, family = work.lengths.longest, work.shape.family
    answer = round(length * work.lengths.target_share)
    inputs = np.ones(length - answer * (family == "seq2seq"), np.int32)
    targets = np.ones({"causal": length, "seq2seq": answer, "classifier": 1}[family], np.int32)
    if family == "causal":
        targets[: length - answer] = -100
    return [Encoded(inputs, targets)] * work.batch_size


def trace_peak(config, work: Workload, method: Method, tokens: int, *, recomputes: bool, teacher_config=None) -> int:
    """The most bytes that tensors hold at once in a step after the first. Configs are dictionaries."""
    dtype, family = torch.float32 if work.value_bytes == 4 else torch.bfloat16, work.shape.family
    chunk = {"cpu": head.CHUNK_LOGITS[work.device]}
    # T5 checks its labels' values while it shifts them.
    unshifted = mock.patch("jobs.models.batch._decoder_inputs", lambda _model, targets: targets)
    with FakeTensorMode(allow_non_fake_inputs=True), mock.patch.dict(head.CHUNK_LOGITS, chunk), unshifted:
        network = _network(transformers.AutoConfig.for_model(**config), family, dtype, method)
        models, teacher, distillation = [network.model.train()], None, None
        if teacher_config:
            frozen = _network(transformers.AutoConfig.for_model(**teacher_config), family, dtype, None)
            teacher, distillation = Teacher(frozen), Distillation("kl", 2.0, 0.5, work.shape.vocabulary)
            teacher.cached_count = lambda _tokens: 0
            models.append(frozen.model)
        if recomputes:
            network.model.activation_checkpointing_enable({"use_reentrant": False})
        objective = Objective(network, MicroBatchLimit(tokens), teacher, distillation)
        with LiveBytes() as live:
            for model in models:
                for tensor in (*model.parameters(), *model.buffers()):
                    live.add(tensor)
            state = [_state(p, method.optimizer) for p in network.model.parameters() if p.requires_grad]
            if work.device == "cuda":
                network.expect_gradients = lambda: None
            else:  # where gradients outlive the step
                for parameter in (p for p in network.model.parameters() if p.requires_grad):
                    parameter.grad = torch.zeros_like(parameter)
                network.model.get_input_embeddings().weight.grad = None
                network.model.get_input_embeddings().padding_idx = None  # leaving it out looks at values
            objective.backward(objective.prepare(_examples(work), range(work.batch_size)), torch.ones(()))
            del state
    return live.peak
