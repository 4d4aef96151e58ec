"""Choosing each answer's next token from its logits."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from retorta_ml.models.batch import to_device


@dataclasses.dataclass(frozen=True)
class Decoding:
    max_new_tokens: int
    temperature: float = 0.0
    """0 takes the likeliest token."""
    top_p: float = 1.0
    seed: int = 0


class Sampler:
    """Draws a batch's tokens, each prompt from a generator of its own, so that its neighbours do not matter.

    A draw is a race: the token with the highest probability over exponential noise wins. Unlike a search in the
    running sum, that is seldom upset by rounding. It is run among groups of tokens, and then within the winning
    group, which takes 450 random numbers for GPT-2 in place of 50,000.
    """

    def __init__(self, decoding: Decoding, rows: Sequence[int]) -> None:
        self._decoding = decoding
        self._generators = [np.random.default_rng([decoding.seed, row]) for row in rows]

    def keep(self, indices: Sequence[int]) -> None:
        self._generators = [self._generators[index] for index in indices]

    def choose(self, logits: Tensor) -> Tensor:
        temperature, top_p = self._decoding.temperature, self._decoding.top_p
        if not temperature:
            return logits.argmax(-1)
        probabilities = ((logits - logits.amax(-1, keepdim=True)) / temperature).softmax(-1)
        if top_p < 1:
            ordered = probabilities.sort(descending=True).values
            is_needed = ordered.cumsum(-1) - ordered < top_p
            least = ordered.masked_fill_(~is_needed, 1).amin(-1, keepdim=True)
            probabilities = probabilities.masked_fill_(probabilities < least, 0)
        side = math.isqrt(logits.shape[1] - 1) + 1
        groups = torch.nn.functional.pad(probabilities, (0, side * side - logits.shape[1])).unflatten(1, (side, side))
        drawn = np.stack([generator.standard_exponential((2, side), np.float32) for generator in self._generators])
        noise = to_device(torch.from_numpy(drawn.clip(1e-30)), logits.device)
        group = (groups.sum(-1) / noise[:, 0]).argmax(-1)
        members = groups.take_along_dim(group[:, None, None], 1)[:, 0]
        return torch.add(group * side, (members / noise[:, 1]).argmax(-1))


def own_rules(config: Any, ends: list[int], read: int, room: int, device: torch.device) -> list[Any]:
    """What a model's generation config asks of every answer, in the order in which transformers applies it.

    The decoder has `read` tokens, and may write `room` more. The config's ways of searching, such as beams, are unused.
    """
    rules: list[Any] = []
    if config.repetition_penalty not in (None, 1):
        rules.append(transformers.RepetitionPenaltyLogitsProcessor(float(config.repetition_penalty)))
    if config.no_repeat_ngram_size:
        rules.append(transformers.NoRepeatNGramLogitsProcessor(config.no_repeat_ngram_size))
    if config.bad_words_ids:
        rules.append(transformers.NoBadWordsLogitsProcessor(config.bad_words_ids, ends))
    if least := read + config.min_new_tokens if config.min_new_tokens else config.min_length:
        rules.append(transformers.MinLengthLogitsProcessor(least, ends, str(device)))
    if config.forced_bos_token_id is not None:
        rules.append(transformers.ForcedBOSTokenLogitsProcessor(config.forced_bos_token_id))
    if config.forced_eos_token_id is not None:
        rules.append(transformers.ForcedEOSTokenLogitsProcessor(read + room, config.forced_eos_token_id, str(device)))
    if config.suppress_tokens:
        rules.append(transformers.SuppressTokensLogitsProcessor(config.suppress_tokens, str(device)))
    return rules


def rules_count_tokens(config: Any) -> bool:
    """Whether padding would mislead one of `own_rules`."""
    return bool(config.no_repeat_ngram_size or config.min_length or config.forced_eos_token_id is not None)
