"""Stand-ins for the examples that a run has yet to write, by which its child is checked and planned."""

import itertools
from collections.abc import Sequence

from retorta_ml.data.columns import Columns
from retorta_ml.data.examples import Example, Message

_ONE_TOKEN = " the"
_TOKENS_WITHOUT_REFERENCES = 256
_TOKENS_PER_CHARACTER = 0.5  # 1.5 times a reference, at three characters a token


def as_predictions(
    prompts: Sequence[Example], classes: Sequence[str] | None, max_new_tokens: int | None, like: Sequence[Example] = ()
) -> tuple[Columns, list[Example]]:
    """The prompts, each with one of the `classes` or else with the longest answer that it may get.

    Its length follows the references of `like`, or their own.
    """
    if classes:
        labelled = [
            Example(text=asked.question(), label=label) for asked, label in zip(prompts, itertools.cycle(classes))
        ]
        return Columns("label", {"text": "prompt", "label": "prediction"}, is_predictions=True), labelled
    longest = max((len(text) for asked in like or prompts for text in asked.references()), default=0)
    answer = _ONE_TOKEN * (max_new_tokens or round(longest * _TOKENS_PER_CHARACTER) or _TOKENS_WITHOUT_REFERENCES)

    def answered(asked: Example) -> Example:
        if len(turns := asked.conversation()[0]) > 1 or asked.tools:
            return Example(messages=[*turns, Message(role="assistant", content=answer)], tools=asked.tools)
        return Example(asked.question(), answer)

    examples, names = list(map(answered, prompts)), {"prompt": "prompt", "response": "prediction"}
    is_chat = any(example.messages for example in examples)
    return Columns("messages" if is_chat else "prompt", names, is_predictions=True), examples


def unknown_examples(max_length: int) -> tuple[Columns, list[Example]]:
    """Where nothing is known, they are as long as an example may be."""
    return Columns("prompt", {}), [Example("?", _ONE_TOKEN * max_length)]
