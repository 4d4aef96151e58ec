"""One way to run any family of model: examples in, and a row of features out for each target."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from retorta_ml.data.examples import Family
from retorta_ml.data.tokenizing import IGNORED, Encoded
from retorta_ml.distributed.shards import editing, is_sharded
from retorta_ml.models.attention import PACKED_ATTENTION, has_flash_attention
from retorta_ml.models.batch import Batch, PackingStyle, collate, label_kind_of, router_weight
from retorta_ml.models.head import Head, find_head
from retorta_ml.models.layers import fuse_activations, layer_stacks, text_side
from retorta_ml.models.linear import multiply_into_fp32
from retorta_ml.models.lookup import add_gradients_in_place
from retorta_ml.models.packing import add_packing_hooks
from retorta_ml.models.trainable import Trainable


class Network(Trainable):
    """A transformers model with the shortcuts that it proves to allow: packing, and a head applied apart."""

    def __init__(self, model: Any, family: Family, dtype: torch.dtype, max_length: int) -> None:
        super().__init__(model.eval(), dtype)
        self.family, self.head, self.packs = family, Head(dtype), False
        self.is_sharded = any(map(is_sharded, model.parameters()))
        self.before_pass: Callable[[], None] = lambda: None
        """Called before each pass. A sharded network needs all ranks for one."""
        self.with_tables: Callable[[Callable[[], Tensor]], Tensor] = lambda run_pass: run_pass()
        """Runs each pass. Sharded embeddings are fetched for it, and stay until its backward pass ends."""
        self._layers = [layer for stack in layer_stacks(model) for layer in stack]
        self._own_attention = text_side(model).config._attn_implementation
        self.label_kind = label_kind_of(model.config) if family == "classifier" else "class"
        self.router_weight = router_weight(model)
        self._router_loss: Tensor | None = None
        fuse_activations(model)
        for module in model.modules():  # this looks at the input's values, and so would wait for the GPU
            if hasattr(module, "warn_if_padding_and_no_attention_mask"):
                module.warn_if_padding_and_no_attention_mask = lambda *_: None
        add_gradients_in_place(model)
        multiply_into_fp32(self._layers)
        has_bias = add_packing_hooks(model, is_classifier=family == "classifier")
        flash_dtype = dtype if has_flash_attention(self.device, dtype) else None
        self._style = PackingStyle(flash_dtype, with_grid=has_bias and self.device.type == "cuda")
        self._find_head()
        if not _has_window_below(model.config.get_text_config(), max_length):
            self._try_packing()

    def size(self) -> int:
        """Parameters, less any adapter's."""
        added = sum(p.numel() for n, p in self.module.named_parameters() if "lora_" in n or "original_module" in n)
        return int(self.module.num_parameters() - added)

    def buffers(self) -> dict[str, Tensor]:
        return {}

    def take_router_loss(self) -> Tensor | None:
        loss, self._router_loss = self._router_loss, None
        return loss

    def tables(self) -> list[torch.nn.Parameter]:
        """Input embeddings, and the output layer's weight and bias unless they are tied or absent."""
        layers = self.module.get_input_embeddings(), self.module.get_output_embeddings()
        found = (getattr(layer, name, None) for layer in layers for name in ("weight", "bias"))
        return list({id(table): table for table in found if table is not None}.values())

    @property
    def rows(self) -> int:
        """Of the tables, which may have more than the tokenizer has tokens."""
        return len(self.module.get_input_embeddings().weight)

    @property
    def logits_width(self) -> int:
        config = self.module.config
        return int(config.num_labels if self.family == "classifier" else config.get_text_config().vocab_size)

    def resize(self, rows: int) -> None:
        if rows != self.rows:
            self.module.resize_token_embeddings(rows, mean_resizing=False)
            self._find_head()

    @torch.no_grad()
    def reserve_rows(self, used: int, rows: int) -> None:
        """Have at least `rows`. The new ones are the average of those in use, so the model all but ignores them."""
        if (before := self.rows) < rows:
            self.resize(rows)
            for table in self.tables():
                table[before:] = table[:used].mean(0)

    @torch.no_grad()
    def add_tokens(self, first: int, parts: list[list[int]]) -> None:
        """From the id `first` on. Each starts as the mean of the older tokens that it is made of."""
        self.reserve_rows(first, first + len(parts))
        for table in self.tables() if parts else ():
            with editing(table) as whole:
                whole[first : first + len(parts)] = torch.stack([whole[run].float().mean(0) for run in parts])

    def collate(self, examples: Sequence[Encoded]) -> Batch:
        return collate(examples, self.module, self.family, self._style if self.packs else None)

    def collate_pairs(self, examples: Sequence[Encoded]) -> Batch:
        """Of examples in twos. The prompt that the two have in common is read once."""
        shared = [count for pair in zip(examples[::2], examples[1::2], strict=True) for count in (0, _common(*pair))]
        return collate(examples, self.module, self.family, self._style, shared)

    @torch.no_grad()
    def can_share_prompts(self) -> bool:
        """Whether `collate_pairs` gives what `collate` does."""
        if self.family != "causal" or not self.packs:
            return False
        pair = [self.example(12, seed) for seed in (0, 1)]
        for example in pair:
            example.inputs[:7], example.targets = pair[0].inputs[:7], np.where(np.arange(12) < 7, IGNORED, 0)
        apart, together = (self.features(way(pair)).double() for way in (self.collate, self.collate_pairs))
        self.reshard_tables()
        return self._is_close(together, apart)

    def _is_close(self, found: Tensor, expected: Tensor) -> bool:
        return bool((found - expected).norm() <= (0.05 if self.dtype.itemsize == 2 else 1e-4) * expected.norm())

    def features(self, batch: Batch) -> Tensor:
        """What `head` turns into logits."""
        self.before_pass()
        return self.unsynchronized_features(batch)

    def unsynchronized_features(self, batch: Batch) -> Tensor:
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
    def _find_head(self) -> None:
        if self.family != "classifier":
            batch = self.collate([self.example(4, seed=0)])

            def run_model() -> Tensor:
                self.before_pass()
                return self._call(batch)

            self.head = find_head(self.module, self.dtype, run_model)

    @property
    def recomputes(self) -> bool:
        return bool(self.module.is_activation_checkpointing)

    def recompute_activations(self) -> bool:
        if self.module.supports_gradient_checkpointing and not self.recomputes:
            self.module.activation_checkpointing_enable({"use_reentrant": False})
        return self.recomputes

    def example(self, length: int, seed: int) -> Encoded:
        """Random tokens, all of them targets, for probes."""
        tokens = np.random.default_rng(seed).integers(self.rows // 2, self.rows, length + 1, dtype=np.int32)
        return self.unlabelled(tokens[:-1]) if self.family == "classifier" else Encoded(tokens[:-1], tokens[1:])

    def unlabelled(self, tokens: Sequence[int] | NDArray[np.int32]) -> Encoded:
        """For a classifier, with a label that means nothing."""
        width = self.logits_width if self.label_kind == "classes" else 1
        return Encoded(np.array(tokens, np.int32), np.zeros(width, np.int32))

    @contextmanager
    def unpacked(self, *, sdpa: str = "sdpa") -> Iterator[None]:
        """The model as transformers made it, to generate or be saved. `sdpa` names a stand-in for that attention."""
        packs = self.packs
        self._set_packing(False)
        if self._own_attention == "sdpa":
            self._set_attention(sdpa)
        try:
            yield
        finally:
            self._set_packing(packs)

    def _call(self, batch: Batch) -> Tensor:
        with self.autocast():
            outputs = self.module(**batch.arguments)
        if self.router_weight and self.module.training and isinstance(outputs.get("aux_loss"), Tensor):
            self._router_loss = self.router_weight * outputs.aux_loss
        logits: Tensor = outputs.logits
        return logits

    def _set_packing(self, packs: bool) -> None:
        self.packs = packs
        self._set_attention(PACKED_ATTENTION if packs else self._own_attention)

    def _set_attention(self, name: str) -> None:
        if name != (text := text_side(self.module)).config._attn_implementation:
            for module in text.modules():  # T5's two stacks each have a copy of the config
                if hasattr(config := getattr(module, "config", None), "_attn_implementation"):
                    config._attn_implementation = name  # type: ignore[union-attr]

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
            is_sound = self._is_close(first, alone) and torch.equal(first, second)
        except Exception:  # each model that cannot take a packed row fails in its own way
            is_sound = False
        self._set_packing(bool(is_sound))


def _common(first: Encoded, second: Encoded) -> int:
    """The tokens at the beginning of the second that the first has too, and that predict nothing."""
    count = int(np.argmax(second.targets != IGNORED))
    return count if np.array_equal(first.inputs[:count], second.inputs[:count]) else 0


def _has_window_below(config: Any, max_length: int) -> bool:
    """Packed attention has no mask, so it cannot limit how far back a token looks."""
    keys = ("sliding_window", "attention_chunk_size", "window_size", "local_attention")
    return any(isinstance(size := getattr(config, key, None), int) and 0 < size < 2 * max_length for key in keys)
