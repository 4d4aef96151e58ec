"""An example, whatever file it came from."""

import dataclasses
from typing import Literal, TypedDict

Shape = Literal["prompt", "text", "label", "messages"]
Family = Literal["causal", "seq2seq", "classifier"]

SHAPES = {"causal": ("prompt", "text", "messages"), "seq2seq": ("prompt", "text"), "classifier": ("label",)}
"""The examples that each family of models learns from."""


class Message(TypedDict):
    role: str
    content: str


@dataclasses.dataclass(slots=True)
class Example:
    """One of four shapes: prompt and response; text; text and label; messages."""

    prompt: str | None = None
    response: str | None = None
    text: str | None = None
    label: str | None = None
    messages: list[Message] | None = None

    def texts(self) -> list[str]:
        """All that a tokenizer will read."""
        if self.messages is not None:
            return [message["content"] for message in self.messages]
        return [text for text in (self.prompt, self.response, self.text) if text is not None]
