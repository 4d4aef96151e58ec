"""An example, whatever file it came from."""

import dataclasses
from typing import Any, Literal, NotRequired, TypedDict

Shape = Literal["prompt", "text", "label", "messages"]
Family = Literal["causal", "seq2seq", "classifier"]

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
    """If the label's cell is a list: all the classes that the text has, sorted. `label` then joins them with commas."""

    def texts(self) -> list[str]:
        """All that a tokenizer will read."""
        if self.messages is not None:
            return [message["content"] for message in self.messages]
        return [text for text in (self.prompt, self.response, self.text) if text is not None]

    def conversation(self) -> tuple[list[Message], str | None]:
        """The messages up to the last question, and the answer to it, if there is one."""
        messages = self.messages or []
        if len(messages) > 1 and messages[-1]["role"] == "assistant":
            return messages[:-1], messages[-1]["content"]
        return messages, None

    def question(self) -> str:
        """What a model is asked, as a person reads it: of a conversation, the last turn before the answer."""
        return self.conversation()[0][-1]["content"] if self.messages else self.prompt or self.text or ""

    def references(self) -> list[str]:
        """The right answers, or the right class. Plain text and an unlabeled example have none."""
        first = self.conversation()[1] or self.response or self.label
        return [first, *(self.other_responses or ())] if first else []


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
