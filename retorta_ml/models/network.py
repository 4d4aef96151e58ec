"""One way to run any family of model: examples in, and a row of features out for each target."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from retorta_ml.data.encoding import Encoded
from retorta_ml.models.attention import PACKED_ATTENTION, has_flash_attention
from retorta_ml.models.batch import Batch, PackingStyle, collate
from retorta_ml.models.compiler import compiled
from retorta_ml.models.head import Head, find_head
from retorta_ml.models.layers import fuse_activations, layer_stacks
from retorta_ml.models.linear import multiply_into_fp32
from retorta_ml.models.locate import Family
from retorta_ml.models.lookup import add_gradients_in_place
from retorta_ml.models.packing import add_packing_hooks


class Network:
    """A transformers model with the shortcuts that it proves to allow: packing, and a head applied apart."""

    def __init__(self, model: Any, family: Family, dtype: torch.dtype, max_length: int) -> None:
        self.model, self.family, self.dtype = model.eval(), family, dtype
        self.device: torch.device = model.device
        self.head, self.packs = Head(dtype), False
        self.is_sharded = any(isinstance(parameter, DTensor) for parameter in model.parameters())
        self.wait_for_turn: Callable[[], None] = lambda: None
        """Called before each pass. A sharded network needs all ranks for one."""
        self.with_tables: Callable[[Callable[[], Tensor]], Tensor] = lambda run_pass: run_pass()
        """Runs each pass. Sharded embeddings are fetched for it, and stay until its backward pass ends."""
        self._layers: list[Any] = [layer for stack in layer_stacks(model) for layer in stack]
        self._own_attention = model.config._attn_implementation
        fuse_activations(model)
        for module in model.modules():  # this looks at the input's values, and so would wait for the GPU
            if hasattr(module, "warn_if_padding_and_no_attention_mask"):
                module.warn_if_padding_and_no_attention_mask = lambda *_: None
        add_gradients_in_place(model)
        multiply_into_fp32(self._layers)
        has_bias = add_packing_hooks(model, is_classifier=family == "classifier")
        flash_dtype = dtype if has_flash_attention(self.device, dtype) else None
        self._style = PackingStyle(flash_dtype, with_grid=has_bias and self.device.type == "cuda")
        self.find_head()
        if not _has_window_below(model.config.get_text_config(), max_length):
            self._try_packing()

    def tables(self) -> list[torch.nn.Parameter]:
        """Input embeddings, and the output layer's weight and bias unless they are tied or absent."""
        layers = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        found = (getattr(layer, name, None) for layer in layers for name in ("weight", "bias"))
        return list({id(table): table for table in found if table is not None}.values())

    def collate(self, examples: Sequence[Encoded]) -> Batch:
        return collate(examples, self.model, self.family, self._style if self.packs else None)

    def features(self, batch: Batch) -> Tensor:
        """What `head` turns into logits."""
        self.wait_for_turn()
        return self.features_out_of_turn(batch)

    def features_out_of_turn(self, batch: Batch) -> Tensor:
        return self.with_tables(lambda: self._features(batch))

    def _features(self, batch: Batch) -> Tensor:
        if self.head.layer is None:
            outputs = self._call(batch)
        else:
            layer, taken = self.head.layer, []

            def take(inputs: Tensor) -> Tensor:
                """In place of the model's own head, which would cast its weights even for no tokens."""
                taken.append(inputs)
                return inputs.new_empty((len(inputs), 0, layer.out_features))

            layer.forward = take  # type: ignore[method-assign, assignment]
            try:
                self._call(batch)
            finally:
                del layer.forward
            (outputs,) = taken
        return outputs.flatten(0, -2).index_select(0, batch.positions)

    @torch.no_grad()
    def find_head(self) -> None:
        """Call again after replacing the model's output layer."""
        if self.family != "classifier":
            batch = self.collate([self.example(4, seed=0)])

            def run_model() -> Tensor:
                self.wait_for_turn()
                return self._call(batch)

            self.head = find_head(self.model, self.dtype, run_model)

    def recompute_activations(self) -> None:
        if not self.model.is_activation_checkpointing:
            self.model.activation_checkpointing_enable({"use_reentrant": False})

    def example(self, length: int, seed: int) -> Encoded:
        """Random tokens, all of them targets, for probes."""
        vocabulary = self.model.get_input_embeddings().weight.shape[0]
        tokens = np.random.default_rng(seed).integers(vocabulary // 2, vocabulary, length + 1, dtype=np.int32)
        return Encoded(tokens[:-1], np.zeros(1, np.int32) if self.family == "classifier" else tokens[1:])

    def autocast(self) -> AbstractContextManager[Any]:
        is_16_bit = self.dtype.itemsize == 2
        return torch.autocast(self.device.type, self.dtype if is_16_bit else None, enabled=is_16_bit)

    @contextmanager
    def compiled(self) -> Iterator[None]:
        """Only a layer's `forward`, so that its hooks, which are FSDP's among others, stay outside the graph.

        So does gradient checkpointing. Inside, it would be only a hint, and the compiler may keep everything.
        """
        recomputing = [layer for layer in self._layers if layer.gradient_checkpointing]
        for layer in self._layers:
            layer.forward = functools.partial(compiled(type(layer).forward), layer)
        for layer in recomputing:
            layer.forward, layer.gradient_checkpointing = functools.partial(_checkpoint, layer.forward), False
        try:
            yield
        finally:
            for layer in self._layers:
                del layer.forward
            for layer in recomputing:
                layer.gradient_checkpointing = True

    @contextmanager
    def unpacked(self) -> Iterator[None]:
        """The model as transformers made it, for `generate`."""
        packs = self.packs
        self._set_packing(False)
        try:
            yield
        finally:
            self._set_packing(packs)

    def _call(self, batch: Batch) -> Tensor:
        with self.autocast():
            logits: Tensor = self.model(**batch.arguments).logits
        return logits

    def _set_packing(self, packs: bool) -> None:
        if packs != self.packs:
            self.packs = packs
            for module in self.model.modules():  # T5's two stacks each have a copy of the config
                if hasattr(config := getattr(module, "config", None), "_attn_implementation"):
                    config._attn_implementation = PACKED_ATTENTION if packs else self._own_attention  # type: ignore[union-attr]

    @torch.no_grad()
    def _try_packing(self) -> None:
        """Pack only if an example comes out as it does alone, and is untouched by what precedes it."""
        last = self.example(5, seed=0)
        alone = self.features(self.collate([last])).double()
        self._set_packing(True)
        try:
            first, second = (
                self.features(self.collate([self.example(7, seed), last]))[-len(alone) :].double() for seed in (1, 2)
            )
            tolerance = 0.05 if self.dtype.itemsize == 2 else 1e-4
            is_sound = (first - alone).norm() <= tolerance * alone.norm() and torch.equal(first, second)
        except Exception:  # each model that cannot take a packed row fails in its own way
            is_sound = False
        self._set_packing(bool(is_sound))


def _checkpoint(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)


def _has_window_below(config: Any, max_length: int) -> bool:
    """Packed attention has no mask, so it cannot limit how far back a token looks."""
    keys = ("sliding_window", "attention_chunk_size", "window_size", "local_attention")
    return any(isinstance(size := getattr(config, key, None), int) and 0 < size < 2 * max_length for key in keys)
