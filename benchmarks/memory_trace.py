"""The peak of the training loop's tensors, traced without weights. benchmarks/memory.py makes a table of it.

The model, LoRA, packing, the head and the losses are the project's own, on fake CPU tensors in fp32. AdamW's state is
tensors of its size, and its update is not traced.
"""

import weakref
from unittest import mock

import numpy as np
import torch
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from retorta_ml.data.tokenizing import Encoded
from retorta_ml.memory.estimate import Method, Workload
from retorta_ml.memory.micro_batches import MicroBatchLimit
from retorta_ml.models import head, loading
from retorta_ml.models.lora import Lora, add_lora
from retorta_ml.models.network import Network
from retorta_ml.tasks.distillation import Distillation
from retorta_ml.tasks.supervised import Supervised
from retorta_ml.training.micro_batching import MicroBatcher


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
            if isinstance(tensor, torch.Tensor):
                self.add(tensor)
        return result


def _model(config, family, method):
    """`method` is None for a teacher."""
    dtype = torch.float32
    with mock.patch.object(transformers.PreTrainedModel, "init_weights", lambda model: model.tie_weights()):
        model = loading._CLASSES[family].from_config(config, dtype=dtype)
    if method is None:
        model.requires_grad_(False)
    elif method.lora_rank:
        # Module.to cannot swap fake tensors. The adapters are made in fp32, which is where they end anyway.
        with mock.patch.object(torch.nn.Module, "_apply", lambda module, *_: module):
            add_lora(model, family, Lora(method.lora_rank))
    # These two trials compare values, which fake tensors lack. Every traced architecture passes them.
    with mock.patch.object(Network, "_find_head"), mock.patch.object(Network, "_try_packing"):
        network = Network(model, family, dtype, max_length=4)
    network._set_packing(True)
    if family != "classifier":
        network.head = head.Head(dtype, model.get_output_embeddings())
    tokenizer = mock.MagicMock(chat_template=None, get_vocab=dict)  # only its size matters here
    tokenizer.__len__.return_value = network.rows
    return loading.Model(None, network, tokenizer, None)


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
    family = work.shape.family
    # T5 checks its labels' values while it shifts them.
    unshifted = mock.patch("retorta_ml.models.batch._decoder_inputs", lambda _model, targets: targets)
    with FakeTensorMode(allow_non_fake_inputs=True), unshifted:
        model = _model(transformers.AutoConfig.for_model(**config), family, method)
        network, task = model.network, Supervised(model, None)
        if teacher_config:
            task = Distillation(model, _model(transformers.AutoConfig.for_model(**teacher_config), family, None), None)
        models = [network.module.train(), *(frozen.module for frozen in task.frozen)]
        if recomputes:
            network.recompute_activations()
        batcher = MicroBatcher(task, MicroBatchLimit(tokens))
        with LiveBytes() as live:
            for model in models:
                for tensor in (*model.parameters(), *model.buffers()):
                    live.add(tensor)
            trained = [parameter for parameter in network.module.parameters() if parameter.requires_grad]
            state = [torch.empty_like(parameter) for parameter in trained * 2]
            for parameter in trained:  # on the CPU, gradients outlive the step
                parameter.grad = torch.zeros_like(parameter)
            batcher.backward(batcher.local_batch(_examples(work)), torch.ones(()))
            del state
    return live.peak
