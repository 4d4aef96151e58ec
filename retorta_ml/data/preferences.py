"""Two answers to one question, whether the question stands apart or is the beginning of both."""

import os.path
import re
from collections.abc import Iterable

from retorta_ml.data.examples import Example, Message

_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")
_SENTENCE_END = re.compile(r"(?s:.*)(?:\n|[.?!:]\s)")
_WORD_END = re.compile(r"(?s:.*)\s")


def read_transcript(text: str) -> list[Message] | None:
    """A conversation in one text, whose turns begin with "Human:" and "Assistant:"."""
    before, *parts = _SPEAKER.split(text)
    if before or parts[:1] != ["Human"] or "Assistant" not in parts[::2]:
        return None
    turns = zip(parts[::2], parts[1::2], strict=True)
    messages = [Message(role="user" if who == "Human" else "assistant", content=said.strip()) for who, said in turns]
    return messages if messages[-1]["content"] else messages[:-1]


def split_common_start(chosen: str, rejected: str) -> tuple[str, str, str]:
    """The prompt and the two answers. These may begin alike too, so the prompt ends with a sentence if it has one."""
    common = os.path.commonprefix([chosen.rstrip(), rejected.rstrip()])  # noqa: RUF071
    found = _SENTENCE_END.match(common) or _WORD_END.match(common)
    end = found.end() if found else 0
    return chosen[:end].rstrip(), chosen[end:].lstrip(), rejected[end:].lstrip()


def continued(asked: list[Message], answer: list[Message]) -> list[Message]:
    """The whole conversation. An answer may repeat what was asked, and that may already end with an answer."""
    if answer and answer[0]["role"] in ("system", "user"):
        if asked and asked[-1]["role"] == "assistant" and not _begins_alike(asked, answer):
            return asked + answer
        has_own_system = answer[0]["role"] == "system"
        return [turn for turn in asked[:1] if turn["role"] == "system" and not has_own_system] + answer
    return (asked[:-1] if answer and asked and asked[-1]["role"] == "assistant" else asked) + answer


def rejected_answer(chosen: list[Message], rejected: list[Message]) -> Message | None:
    """Of two whole conversations. None unless their last answer is all that may differ."""
    if not rejected or rejected[-1]["role"] != "assistant" or _said(chosen[:-1]) != _said(rejected[:-1]):
        return None
    answer = rejected[-1].copy()
    answer.pop("weight", None)
    return answer


def sides_of(example: Example) -> list[Example]:
    """The chosen and the rejected, each with that answer alone to train. Nothing, for a row that lacks one."""
    if not example.rejected:
        return []
    if not (turns := example.messages):
        return [Example(example.prompt, answer) for answer in (example.response, example.rejected["content"])]
    sides = (Example(messages=[*turns[:-1], answer], tools=example.tools) for answer in (turns[-1], example.rejected))
    return [side.with_answers([len(turns) - 1]) for side in sides]


def sides_of_all(examples: Iterable[Example]) -> list[Example]:
    return [side for example in examples for side in sides_of(example) or [example]]


def _begins_alike(one: list[Message], other: list[Message]) -> bool:
    first, second = (next((turn["content"] for turn in turns if turn["role"] == "user"), "") for turns in (one, other))
    return first == second


def _said(turns: list[Message]) -> list[object]:
    return [
        (turn["role"], turn["content"], [call["function"] for call in turn.get("tool_calls", ())]) for turn in turns
    ]
