"""Steps in which the student answers the prompts itself, and so learns to recover from its own mistakes."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np
import torch

from retorta_ml.data.examples import Family
from retorta_ml.data.tokenizing import IGNORED, Encoded
from retorta_ml.distributed import ranks
from retorta_ml.generation.answering import Answerer, Fits
from retorta_ml.generation.choosing import Decoding
from retorta_ml.memory.answering import AnswerMemory
from retorta_ml.memory.shapes import read_shape
from retorta_ml.models.loading import Model

WARM_UP = 0.25
"""The share of the steps that comes first, until the student answers passably."""
_OVER_LONGEST = 1.25


@dataclasses.dataclass(slots=True)
class Unlabelled(Encoded):
    """Its targets are a model's guess, so only the teacher's distribution is learned at them."""

    source: Encoded | None = None
    """The example whose prompt the student has answered."""


def is_on_policy(step: int, total_steps: int, share: float) -> bool:
    """For steps from 1. After the warm-up, that share of them, evenly spread."""
    after = step - math.ceil(WARM_UP * total_steps)
    return after > 0 and math.ceil(after * share) > math.ceil((after - 1) * share)


def prompt_of(example: Encoded, family: Family) -> list[int]:
    """What precedes the last answer. Of plain text, which is all answer, the first half."""
    if family != "causal":
        return example.inputs.tolist()  # type: ignore[no-any-return]
    untrained = np.flatnonzero(example.targets == IGNORED)
    length = untrained[-1] + 2 if len(untrained) else math.ceil(len(example.inputs) / 2)
    return example.inputs[:length].tolist()  # type: ignore[no-any-return]


def with_answer(prompt: list[int], answer: list[int], family: Family, longest: int) -> Unlabelled:
    """The answer is cut so that the example has at most `longest` tokens, but keeps its first."""
    if family != "causal":
        return Unlabelled(np.array(prompt, np.int32), np.array(answer[:longest], np.int32))
    answer = answer[: max(longest + 1 - len(prompt), 1)]
    targets = [IGNORED] * (len(prompt) - 1) + answer
    return Unlabelled(np.array(prompt + answer[:-1], np.int32), np.array(targets, np.int32))


def sample_answers(student: Model, examples: Sequence[Encoded], longest: int) -> list[Unlabelled]:
    """The ranks share the work, and each gets all. The draw follows torch's seed, which the loop sets for each step."""
    network, family = student.network, student.network.family
    prompts = [prompt_of(example, family) for example in examples]
    expected = (len(e.targets) - (len(p) - 1) * (family == "causal") for e, p in zip(examples, prompts, strict=True))
    seed = int(torch.randint(2**31, ()))
    answerer = Answerer(student, longest, Decoding(math.ceil(_OVER_LONGEST * max(expected)), temperature=1, seed=seed))
    own = range(len(prompts)) if answerer.needs_all_ranks else range(ranks.own(), len(prompts), ranks.count())
    asked = [answerer.prompt_of_tokens(row, prompts[row]) for row in own]
    written = {
        prompt.row: tokens
        for batch in answerer.batches(asked, _fits(student))
        for prompt, tokens in zip(batch, answerer.write(batch), strict=True)
    }
    answers = {row: tokens for part in ranks.gather(written) for row, tokens in part.items()}
    network.reshard_tables()
    last_token = len(student.tokenizer) - 1  # rows that only pad the student's tables are none of the teacher's
    sampled = []
    for row, (example, prompt) in enumerate(zip(examples, prompts, strict=True)):
        sampled.append(with_answer(prompt, [min(token, last_token) for token in answers[row]], family, longest))
        sampled[-1].source = example
    return sampled


def _fits(student: Model) -> Fits:
    network = student.network
    if not (shape := read_shape(network.module.config.to_dict(), network.family)):
        return lambda *_: True
    memory = AnswerMemory(shape, network.device.type, network.dtype.itemsize)
    return functools.partial(memory.fits, memory.within_step())
