"""One question after another, each answered as it is written."""

import dataclasses
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator

from retorta_ml.data.examples import Example, Message
from retorta_ml.generation.answering import Answerer, Prompt


@dataclasses.dataclass
class Reply:
    pieces: Generator[str]
    """Of its text, as it is written. Close it to stop the answer."""
    remarks: list[str]
    """For the user; all of them only once the pieces have been read."""
    fits: bool = True
    probability: float | None = None
    """Of a class."""


class Conversation:
    """A model with a chat template reads the earlier turns too, as far as they fit."""

    def __init__(self, answerer: Answerer, system: str | None = None) -> None:
        self._answerer, model = answerer, answerer.model
        self.remembers = model.network.family == "causal" and model.tokenizer.chat_template is not None
        self._system = [Message(role="system", content=system)] if system else []
        self._turns: list[Message] = []
        self._rows = itertools.count()
        self._prompt(0, "?")  # so that a template which refuses a system message does so at once

    def clear(self) -> None:
        self._turns.clear()

    def ask(self, question: str) -> Reply:
        """The n-th question is sampled as the n-th row of a file is."""
        row, positions = next(self._rows), self._answerer.model.files.max_positions
        if not (alone := self._prompt(row, question)).fits:
            remark = f"it has {len(alone.tokens):,} tokens, and the model reads {positions}: shorten it"
            return Reply(_pieces(), [remark if alone.tokens else "it has nothing that the model can read"], fits=False)
        remarks = ["only its beginning was read, as in training; data.max_length sets how much"] * alone.truncated
        if self._answerer.network.family == "classifier":
            (answer,) = self._answerer.answer([alone])
            return Reply(_pieces(answer.text), remarks, probability=answer.probability)

        # A small model would never remember anything, if it always kept room for the longest answer.
        wanted, before = min(alone.room, positions // 4) if positions else 0, len(self._turns)
        while (prompt := self._prompt(row, question, self._turns)).room < wanted:
            del self._turns[:2]
        if forgotten := (before - len(self._turns)) // 2:
            remarks.append(f"the oldest {forgotten} exchange(s) no longer fit, and were forgotten")
        return Reply(self._write(question, prompt, remarks), remarks)

    def _prompt(self, row: int, question: str, earlier: Iterable[Message] = ()) -> Prompt:
        messages = [*self._system, *earlier, Message(role="user", content=question)]
        return self._answerer.prompt(row, Example(messages=messages) if self.remembers else Example(question))

    def _write(self, question: str, prompt: Prompt, remarks: list[str]) -> Generator[str]:
        said, count = "", 0
        try:
            for piece in spell(self._answerer.stream(prompt), self._decode):
                said, count = said + piece, count + 1
                yield piece
        finally:  # an answer that was stopped stays, as far as it was seen
            if self.remembers and said:
                self._turns += [Message(role="user", content=question), Message(role="assistant", content=said)]
        if count == prompt.room:
            is_limit = count == self._answerer.decoding.max_new_tokens
            cause = "raise generate.max_new_tokens for more" if is_limit else "the model reads no more"
            remarks.append(f"cut off after {count:,} tokens; {cause}")

    def _decode(self, tokens: list[int]) -> str:
        return str(self._answerer.model.tokenizer.decode(tokens, skip_special_tokens=True))


def spell(stream: Iterable[int], decode: Callable[[list[int]], str]) -> Iterator[str]:
    """For each token, the text that has become certain with it, which may be none.

    A token may end within a character, or with a space that the next one takes back, so both are held until more comes.
    """
    tokens, shown = [], 0
    for token in stream:
        tokens.append(token)
        piece = decode(tokens).rstrip("\ufffd").strip()[shown:]
        shown += len(piece)
        yield piece


def _pieces(*texts: str) -> Generator[str]:
    yield from texts
