"""An example, whatever file it came from."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any, Literal, NotRequired, TypedDict

Shape = Literal["prompt", "text", "label", "messages"]
Family = Literal["causal", "seq2seq", "classifier"]
LabelKind = Literal["class", "classes", "score"]

SHAPES = {"causal": ("prompt", "text", "messages"), "seq2seq": ("prompt", "text"), "classifier": ("label",)}
"""The examples that each family of models learns from."""


class Message(TypedDict):
    """A turn, in the spelling that transformers gives to chat templates."""

    role: str
    content: str
    tool_calls: NotRequired[list[dict[str, Any]]]
    """Each has `type`, perhaps `id`, and `function` with `name` and `arguments`, which are an object."""
    tool_call_id: NotRequired[str]
    name: NotRequired[str]
    reasoning_content: NotRequired[str]
    """Reasoning that the row has in a field. Inline reasoning stays in `content`."""
    weight: NotRequired[Literal[0]]
    """Of an answer that is read and not trained."""


@dataclasses.dataclass(slots=True)
class Example:
    """One of four shapes: prompt and response; text; text and label; messages. An unlabeled one is a prompt alone,
    or messages that end with the user's."""

    prompt: str | None = None
    response: str | None = None
    text: str | None = None
    label: str | None = None
    messages: list[Message] | None = None
    other_responses: list[str] | None = None
    """As right as `response`, though only that is trained."""
    tools: list[dict[str, Any]] | None = None
    """The JSON schemas of the functions that a conversation may call."""
    rejected: Message | None = None
    """Of a preference: the answer that is worse than `response`, or than the last of `messages`."""
    labels: list[str] | None = None
    """Where a text may have several classes: those that it has, sorted. `label` then joins them with commas."""
    score: float | None = None
    """Where the label is a quantity, its value."""

    def texts(self) -> list[str]:
        """All that a tokenizer will read."""
        if self.messages is not None:
            texts = [message["content"] for message in self.messages]
            texts += [message["reasoning_content"] for message in self.messages if "reasoning_content" in message]
            objects = [call["function"] for message in self.messages for call in message.get("tool_calls", ())]
            return texts + [json.dumps(each, ensure_ascii=False) for each in (*objects, *(self.tools or ()))]
        return [text for text in (self.prompt, self.response, self.text) if text is not None]

    def conversation(self) -> tuple[list[Message], str | None]:
        """The messages up to the last question, and the answer to it, if there is one."""
        messages = self.messages or []
        if len(messages) > 1 and messages[-1]["role"] == "assistant":
            return messages[:-1], messages[-1]["content"]
        return messages, None

    def uses_tools(self) -> bool:
        return bool(self.tools) or any(turn["role"] == "tool" or "tool_calls" in turn for turn in self.messages or ())

    def without_turns(self) -> "Example":
        """For a model without a chat template: all that precedes the last answer is the prompt. Tools are lost."""
        if not self.messages:
            return self
        asked, answer = self.conversation()
        if answer is not None and (reasoning := self.messages[-1].get("reasoning_content")):
            answer = f"{reasoning}\n\n{answer}"
        prompt = "\n\n".join(filter(None, (turn["content"] for turn in asked)))
        return dataclasses.replace(self, prompt=prompt, response=answer or self.response, messages=None, tools=None)

    def with_answers(self, trained: Sequence[int]) -> "Example":
        """The conversation up to the last of these turns, with no other trained."""
        turns: list[Message] = [
            turn | {"weight": 0} if turn["role"] == "assistant" and index not in trained else turn
            for index, turn in enumerate((self.messages or [])[: max(trained) + 1])
        ]
        return Example(messages=turns, tools=self.tools)

    def question(self) -> str:
        """What a model is asked, as a person reads it: of a conversation, the last turn before the answer."""
        return self.conversation()[0][-1]["content"] if self.messages else self.prompt or self.text or ""

    def references(self) -> list[str]:
        """The right answers, or the right class. Plain text and an unlabeled example have none."""
        if self.score is not None or self.labels is not None:
            return [self.label or ""] if self.score is None else [repr(self.score)]
        first = self.conversation()[1] or self.response or self.label
        if first and self.messages and (reasoning := self.messages[-1].get("reasoning_content")):
            first = f"{reasoning}\n\n{first}"  # which the model learns to write too
        return [first, *(self.other_responses or ())] if first else []

    def classes(self) -> list[str]:
        if self.labels is not None or self.score is not None:
            return self.labels or []
        return [] if self.label is None else [self.label]


def label_kind(examples: Sequence[Example]) -> LabelKind:
    if any(example.score is not None for example in examples):
        return "score"
    return "classes" if any(example.labels is not None for example in examples) else "class"


@dataclasses.dataclass(frozen=True, slots=True)
class Prediction:
    """What a model made of an example."""

    row: int
    """The example's index in its split."""
    example: Example
    text: str
    """The answer, or the class."""
    finished: bool = True
    """False if the answer was cut off before the model ended it."""
    probability: float | None = None
    """Of the class."""
