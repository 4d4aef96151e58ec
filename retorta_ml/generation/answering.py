"""A model's answers to examples: the text that it writes, or the class that it chooses."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TypeVar

import torch

from launcher.api import Stopped, is_out_of_gpu_memory
from retorta_ml.data.examples import Example
from retorta_ml.data.tokenizing import Encoder
from retorta_ml.generation.choosing import Decoding, Sampler, own_rules, rules_count_tokens
from retorta_ml.generation.decoder import SDPA_WITHOUT_WAITS, Decoder, takes_padding
from retorta_ml.models.loading import Model
from retorta_ml.models.network import Network

T = TypeVar("T")

STEP_TOKENS = {"cpu": 24, "cuda": 256}
"""What a pass costs however few rows it has, in tokens of a prompt: reading the weights, or launching the kernels."""
_FINISHED_SHARE = 1 / 8  # dropping rows copies the cache, so it waits until this many have finished

Fits = Callable[[int, int, int], bool]
"""Whether a batch may have so many prompts, of so many tokens, and write so many more for each."""


@dataclasses.dataclass(frozen=True)
class Prompt:
    row: int
    """It seeds the sampling."""
    tokens: list[int]
    room: int
    """The most tokens that its answer may have."""
    truncated: bool = False

    @property
    def fits(self) -> bool:
        return self.room > 0


@dataclasses.dataclass(frozen=True)
class Answer:
    text: str
    finished: bool
    """False if the room ran out before the model ended it."""
    tokens: int
    """That were written, with the one that ends it."""
    probability: float | None = None
    """Of a class."""


class Answerer:
    """`max_length` is where an encoder's input is cut, as in training. A causal model reads all of a prompt."""

    def __init__(self, model: Model, max_length: int, decoding: Decoding) -> None:
        self.model, self.network, self.decoding = model, model.network, decoding
        self._encoder = Encoder(model.tokenizer, self.network.family, max_length, model.labels)
        self._ends = ends_of(self.network, self._encoder)

    def prompt(self, row: int, example: Example) -> Prompt:
        return self.prompt_of_tokens(row, *self._encoder.encode_prompt(example))

    def prompt_of_tokens(self, row: int, tokens: list[int], truncated: bool = False) -> Prompt:
        room = 1 if self.network.family == "classifier" else self.decoding.max_new_tokens
        if positions := self.model.files.max_positions:
            room = min(room, positions - (len(tokens) if self.network.family == "causal" else 1))
        return Prompt(row, tokens, room if tokens else 0, truncated)

    def batches(self, prompts: Sequence[Prompt], fits: Fits = lambda *_: True) -> list[list[Prompt]]:
        """Of prompts that fit, the longest first. A batch ends where more padding would cost more than another one."""
        is_causal = self.network.family == "causal"
        may_pad = not is_causal or (
            takes_padding(self.network) and not rules_count_tokens(self.network.module.generation_config)
        )
        batches: list[list[Prompt]] = []
        width = padding = 0
        for prompt in sorted(prompts, key=lambda prompt: -len(prompt.tokens)):
            padding += width - len(prompt.tokens)
            is_cheap = padding <= may_pad * prompt.room * STEP_TOKENS[self.network.device.type]
            is_alike = bool(batches) and prompt.room == batches[-1][0].room
            if is_alike and is_cheap and fits(len(batches[-1]) + 1, width, prompt.room):
                batches[-1].append(prompt)
            else:
                batches.append([prompt])
                width, padding = len(prompt.tokens), 0
        return batches

    @property
    def needs_all_ranks(self) -> bool:
        """The ranks of a sharded model help each other with whole passes, and a decoder's step is no whole pass."""
        return self.network.is_sharded and self.network.family == "seq2seq"

    def answer(self, batch: Sequence[Prompt], should_stop: Callable[[], bool] = lambda: False) -> list[Answer]:
        """For one of `batches`."""
        if self.network.family == "classifier":
            return self._halving(self._classify, batch)
        return list(map(self._spell, batch, self.write(batch, should_stop)))

    def write(self, batch: Sequence[Prompt], should_stop: Callable[[], bool] = lambda: False) -> list[list[int]]:
        """The tokens of each answer, with the one that ends it."""
        return self._halving(lambda part: self._complete(part, should_stop), batch)

    def texts(self, prompts: Sequence[Prompt]) -> list[str | None]:
        """For a few prompts, in their order. None for one that does not fit."""
        batches = self.batches([prompt for prompt in prompts if prompt.fits])
        texts = {p.row: a.text for batch in batches for p, a in zip(batch, self.answer(batch), strict=True)}
        return [texts.get(prompt.row) for prompt in prompts]

    def stream(self, prompt: Prompt) -> Iterator[int]:
        """An answer's tokens as they are written, without the one that ends it."""
        with contextlib.closing(self._write([prompt])) as steps:
            yield from (token for written in steps for _, token in written if token not in self._ends)

    def _halving(self, work: Callable[[Sequence[Prompt]], list[T]], batch: Sequence[Prompt]) -> list[T]:
        """For as long as a GPU has no memory for the batch."""
        try:
            return work(batch)
        except RuntimeError as error:
            if len(batch) == 1 or not is_out_of_gpu_memory(error) or self.network.is_sharded:
                raise
        half = len(batch) // 2  # outside the handler, whose traceback holds the tensors
        return self._halving(work, batch[:half]) + self._halving(work, batch[half:])

    def _complete(self, batch: Sequence[Prompt], should_stop: Callable[[], bool]) -> list[list[int]]:
        answers: list[list[int]] = [[] for _ in batch]
        with contextlib.closing(self._write(batch)) as steps:
            for written in steps:
                if should_stop():
                    raise Stopped
                for index, token in written:
                    answers[index].append(token)
        return answers

    def _spell(self, prompt: Prompt, tokens: list[int]) -> Answer:
        has_end = tokens[-1] in self._ends
        is_forced = len(tokens) == prompt.room and self.network.module.generation_config.forced_eos_token_id is not None
        text = self.model.tokenizer.decode(tokens[: len(tokens) - has_end], skip_special_tokens=True)
        return Answer(text, has_end and not is_forced, len(tokens))

    def _write(self, batch: Sequence[Prompt]) -> Generator[list[tuple[int, int]], None, None]:
        """For each step, the next token of each answer that goes on, after its index in the batch."""
        network = self.network
        network.module.eval()
        with torch.no_grad(), network.unpacked(sdpa=SDPA_WITHOUT_WAITS), network.autocast():
            decoder = Decoder(network, [prompt.tokens for prompt in batch])
            sampler, room = Sampler(self.decoding, [prompt.row for prompt in batch]), batch[0].room
            config, read = network.module.generation_config, decoder.tokens.shape[1]
            rules = own_rules(config, self._ends, read, room, network.device)
            in_batch, going_on = list(range(len(batch))), set(range(len(batch)))
            for _ in range(room):
                logits = decoder.logits()
                for rule in rules:
                    logits = rule(decoder.tokens, logits)
                decoder.append(chosen := sampler.choose(logits))
                # The one wait for a GPU, which stopping needs.
                written = [pair for pair in zip(in_batch, chosen.tolist(), strict=True) if pair[0] in going_on]
                yield written
                going_on = {index for index, token in written if token not in self._ends}
                if not going_on:
                    return
                if len(going_on) <= (1 - _FINISHED_SHARE) * len(in_batch):
                    kept = [place for place, index in enumerate(in_batch) if index in going_on]
                    decoder.keep(kept)
                    sampler.keep(kept)
                    in_batch = sorted(going_on)

    @torch.no_grad()
    def _classify(self, batch: Sequence[Prompt]) -> list[Answer]:
        self.network.module.eval()
        examples = [self.network.unlabelled(prompt.tokens) for prompt in batch]
        logits, labels = self.network.features(self.network.collate(examples)).float().cpu(), self.model.labels or []
        if self.network.label_kind == "score":
            return [Answer(f"{score:.6g}", True, 1) for score in logits[:, 0].tolist()]
        if self.network.label_kind == "classes":
            chosen = (", ".join(sorted(itertools.compress(labels, row))) for row in (logits > 0).tolist())
            return [Answer(t, True, 1, p) for t, p in zip(chosen, logits.abs().sigmoid().prod(1).tolist(), strict=True)]
        best = logits.softmax(-1).max(-1)
        return [Answer(labels[i], True, 1, p) for i, p in zip(best.indices.tolist(), best.values.tolist(), strict=True)]


def ends_of(network: Network, encoder: Encoder) -> list[int]:
    """The tokens that end an answer: the model's own, and its template's end of turn, which need not be among them."""
    if network.family == "classifier":
        return []
    own = network.module.generation_config.eos_token_id
    ends = {*(own if isinstance(own, list) else [own]), encoder.tokenizer.eos_token_id, encoder.end_of_turn()}
    return sorted(end for end in ends if end is not None)


def stop_at_end_of_turn(network: Network, encoder: Encoder) -> None:
    """Have transformers' own `generate` stop where we do, once the model is saved."""
    if ends := ends_of(network, encoder):
        own = network.module.generation_config.eos_token_id
        if set(ends) != set(own if isinstance(own, list) else [own]):
            network.module.generation_config.eos_token_id = ends
