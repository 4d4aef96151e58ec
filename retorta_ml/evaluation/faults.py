"""What can be seen to be wrong with answers without a reference, and what to tell the user of it."""

import dataclasses
from collections.abc import Callable, Mapping

from retorta_ml.context import Reporter
from retorta_ml.data.examples import Prediction
from retorta_ml.evaluation.overlap import visible, words

_PHRASE_WORDS, _FEWEST_PHRASES = 4, 5
_LOOP_TURNS, _SHORTEST_LOOP, _LONGEST_TURN = 3, 24, 400


def is_repeating(text: str) -> bool:
    """Whether it ends in a loop, or most of its phrases were said before."""
    end = text.strip()[::-1]
    for turn in range(1, min(len(end) // _LOOP_TURNS, _LONGEST_TURN) + 1):
        length = max(_LOOP_TURNS * turn, _SHORTEST_LOOP)
        if length <= len(end) and end.startswith(end[turn:length]):
            return True
    said = words(text)
    phrases = list(zip(*(said[start:] for start in range(_PHRASE_WORDS)), strict=False))
    return len(phrases) >= _FEWEST_PHRASES and len(set(phrases)) < len(phrases) / 2


@dataclasses.dataclass(frozen=True)
class Fault:
    is_in: Callable[[Prediction], bool]
    worrying_share: float
    warning: str


FAULTS = {
    "empty_share": Fault(
        lambda prediction: not visible(prediction.text),
        0.1,
        "are empty, or only spaces and line breaks. The model has probably not learnt to answer prompts in this form: "
        "train it for longer or start from an instruct model, and if it was distilled, fine-tune its teacher first.",
    ),
    "unfinished_share": Fault(
        lambda prediction: not prediction.finished,
        0.2,
        "never stop, and were cut off. If they are good as far as they go, raise generate.max_new_tokens. If they "
        "ramble, the model has not learnt to end an answer: train it for longer, with a data.max_length that holds "
        "whole examples.",
    ),
    "repeating_share": Fault(
        lambda prediction: is_repeating(prediction.text),
        0.1,
        "repeat themselves. A small or barely trained model falls into such loops: train it for longer or on more "
        "examples, choose a larger one, or sample with generate.temperature=0.7.",
    ),
}


def warn_of_answers(reporter: Reporter, shares: Mapping[str, float], what: str) -> None:
    """`what` names them in a sentence, as in `the test answers`."""
    for name, fault in FAULTS.items():
        if shares.get(name, 0) >= fault.worrying_share:
            reporter.warn(f"{shares[name]:.0%} of {what} {fault.warning}", answers=name.removesuffix("_share"))
