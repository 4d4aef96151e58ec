"""A conversation through a chat template: what the model sees when it is asked, and what it must then write.

Each answer is rendered as the last turn of the conversation so far. So a template may move the system text or forget
earlier reasoning, and the answer is still learned after the very prompt that the model will be given.
"""

import dataclasses
import datetime
import functools
import json
import os.path
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from launcher.api import RequestError
from retorta_ml.context import first_line
from retorta_ml.data.examples import Example, Message
from retorta_ml.data.turns import is_trained

DATE = datetime.date(2024, 7, 26)
"""What a template takes for today, so that no result depends on the day. Llama 3.1's has it written in."""

_CODES = "".join(f" | replace('%{code}', '{DATE:%{code}}')" for code in (*"aAbBdeFHIjmMpSTyY", "-d", "-m"))
_FIXED_DATE = "{%- macro strftime_now(format) -%}{{ format" + _CODES + " }}{%- endmacro %}"
_MARKUP, _WORD = re.compile(r"<[^<>\s]*>|\[/?[A-Z_]+\]"), re.compile(r"\w+")
_QUESTION, _ANSWER, _TOOL = "zqquestion", "zqanswer", "zqtool"
_FIX = "name another model's template, or a file with one, in data.chat_template"

Tools = Sequence[Mapping[str, Any]] | None
Outline = tuple[tuple[str, bool, bool, int, bool], ...]
"""For each turn: its role, whether it has words and reasoning, its number of calls, and whether it is trained."""


@dataclasses.dataclass(frozen=True)
class Exchange:
    turn: int
    asked: str
    answer: str
    """With the token that ends the turn, if the template has one."""


@dataclasses.dataclass(frozen=True)
class _Dialect:
    """Templates expect a turn in different spellings, and drop it or fail on another."""

    has_parts: bool = False
    has_arguments_as_text: bool = False
    silence: str | None = ""
    has_reasoning_inline: bool = False

    def spell(self, turn: Message) -> dict[str, Any]:
        spelled: dict[str, Any] = {key: value for key, value in turn.items() if key != "weight"}
        if "reasoning_content" in turn:
            spelled["reasoning"] = turn["reasoning_content"]
        if "tool_calls" in turn:
            spelled["content"] = turn["content"] or self.silence
            spelled["tool_calls"] = [self._call(number, call) for number, call in enumerate(turn["tool_calls"])]
        if turn["role"] == "tool":
            spelled.setdefault("tool_call_id", _call_id(0))
        return spelled | {"content": [{"type": "text", "text": turn["content"]}]} if self.has_parts else spelled

    def _call(self, number: int, call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"]
        if self.has_arguments_as_text:
            function = function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
        return {"id": _call_id(number)} | call | {"function": function}


class ChatTemplate:
    """`source` may be several templates by name. `ends` are the tokens that may end a turn, the likelier first."""

    def __init__(
        self, source: str | Mapping[str, str], variables: Mapping[str, Any], ends: Sequence[Collection[str]] = ()
    ) -> None:
        self._sources = {"default": source} if isinstance(source, str) else dict(source)
        self._variables, self._ends = variables, ends
        self._dialect, self._sound = _Dialect(), set[tuple[Outline, bool]]()
        question = [Message(role="user", content=_QUESTION)]
        if _QUESTION not in self._tried(question):
            self._dialect = _Dialect(has_parts=True)
            if _QUESTION not in self._tried(question):
                self._dialect = _Dialect()
        self._knows_calls = self._knows_reasoning = False

    @functools.cached_property
    def opening(self) -> str:
        """What follows a question, when the model is asked."""
        return self._render([Message(role="user", content=_QUESTION)], None, asks=True).rpartition(_QUESTION)[2]

    @functools.cached_property
    def end_of_turn(self) -> str | None:
        for tokens in self._ends:
            if found := [(self._around[1].find(end), -len(end), end) for end in tokens if end in self._around[1]]:
                return min(found)[2]
        return None

    @property
    def outlines_checked(self) -> int:
        return len(self._sound)

    def asked(self, turns: Sequence[Message], tools: Tools) -> str:
        return self._render(self._prepared(turns, tools), tools, asks=True)

    def exchanges(self, turns: Sequence[Message], tools: Tools) -> list[Exchange]:
        self.check(turns, tools)
        return list(self._exchanges(self._prepared(turns, tools), tools))

    def check(self, turns: Sequence[Message], tools: Tools) -> None:
        """Refuse a conversation of which the template would leave something out. One of each outline is tried."""
        outline = tuple(
            (t["role"], bool(t["content"]), "reasoning_content" in t, len(t.get("tool_calls", ())), is_trained(t))
            for t in turns
        )
        if (outline, bool(tools)) in self._sound:
            return
        marked, declared = _marked(outline), [_tool(_TOOL)] if tools else None
        for exchange in self._exchanges(self._prepared(marked, declared), declared):
            asked, answer = exchange.asked.lower(), exchange.answer.lower()
            read = {_TOOL: "the list of tools"} if tools else {}
            for turn in marked[: exchange.turn]:
                read |= _marks(turn, is_earlier=True)
            for text, marks in ((asked, read), (answer, _marks(marked[exchange.turn]))):
                if lost := next((what for mark, what in marks.items() if mark not in text), None):
                    fix = _FIX + ", or drop it with data.ignore=[reasoning,reasoning_content,thinking]" * (
                        "reasoning" in lost
                    )
                    raise RequestError(f"The model's chat template leaves out {lost}, which the data has: {fix}.")
            if any(mark in answer for mark in read):
                raise RequestError(f"The model's chat template does not keep an answer apart from its prompt: {_FIX}.")
        self._sound.add((outline, bool(tools)))

    def _exchanges(self, turns: list[Message], tools: Tools) -> Iterator[Exchange]:
        for index, turn in enumerate(turns):
            if index and is_trained(turn):
                asked = self._render(turns[:index], tools, asks=True)
                answer = self._answer(asked, turns[:index], turn, tools)
                if _loses_words(turn["content"], answer):  # as its reasoning, which the model does write
                    marked = self._answer(asked, turns[:index], turn | {"content": _ANSWER}, tools)
                    answer = marked.replace(_ANSWER, turn["content"].strip())
                yield Exchange(index, asked, _without_overlap(self.opening, self._closed(answer)))

    def _answer(self, asked: str, earlier: list[Message], turn: Message, tools: Tools) -> str:
        whole = self._render([*earlier, turn], tools, asks=False)
        if whole.startswith(asked):
            return whole[len(asked) :]
        # The prompt was rewritten, or opens what this answer does not have. Another answer shows where it begins.
        other = self._render([*earlier, Message(role="assistant", content=_ANSWER)], tools, asks=False)
        before = other.rpartition(_ANSWER)[0].removesuffix(self._around[0])
        common = os.path.commonprefix([before, whole])  # noqa: RUF071
        return whole[len(common if common == before else re.sub(r"[<\[][^<>\[\]\s]*\Z", "", common)) :]

    def _closed(self, answer: str) -> str:
        """Without what follows the token that ends it."""
        end = self.end_of_turn
        after = self._around[1].partition(end)[2] if end else self._around[1]
        return answer.removesuffix(after) if answer.endswith(after) else answer.rstrip()

    @functools.cached_property
    def _around(self) -> tuple[str, str]:
        """What the model writes before and after the words of an answer."""
        turns = [Message(role="user", content=_QUESTION), Message(role="assistant", content=_ANSWER)]
        before, _, after = self._render(turns, None, asks=False).rpartition(_ANSWER)
        between = before.rpartition(_QUESTION)[2]
        return between.removeprefix(self.opening) if between.startswith(self.opening) else "", after

    def _prepared(self, turns: Sequence[Message], tools: Tools) -> list[Message]:
        """The first turn of each kind shows how the template takes it."""
        if not self._knows_calls and any("tool_calls" in turn for turn in turns):
            self._knows_calls = True
            self._choose_spelling_of_calls(tools)
        if not any("reasoning_content" in turn for turn in turns):
            return list(turns)
        if not self._knows_reasoning:
            self._knows_reasoning = True
            probe = _marked((("user", True, False, 0, False), ("assistant", True, True, 0, True)))
            is_lost = probe[1]["reasoning_content"] not in self._tried(probe)
            knows_tags = any("</think>" in source for source in self._sources.values())
            self._dialect = dataclasses.replace(self._dialect, has_reasoning_inline=is_lost and knows_tags)
        return list(map(_with_reasoning_inline, turns)) if self._dialect.has_reasoning_inline else list(turns)

    def _choose_spelling_of_calls(self, tools: Tools) -> None:
        probe, usual = _marked((("user", True, False, 0, False), ("assistant", False, False, 1, True))), self._dialect
        for silence, as_text in (("", False), ("", True), (None, False), (None, True)):
            self._dialect = dataclasses.replace(usual, has_arguments_as_text=as_text, silence=silence)
            text = self._tried(probe, tools and [_tool(_TOOL)])
            if all(mark in text for mark in _marks(probe[1])) and "{'value':" not in text:
                return
        self._dialect = usual

    def _tried(self, turns: list[Message], tools: Tools = None) -> str:
        try:
            return self._render(turns, tools, asks=turns[-1]["role"] == "user")
        except RequestError:
            return ""

    def _render(self, turns: Sequence[Message], tools: Tools, *, asks: bool) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template  # slow to import, though without torch

        sources, spelled = self._sources, list(map(self._dialect.spell, turns))
        source = (tools and sources.get("tool_use")) or sources.get("default") or next(iter(sources.values()))
        # The line break is the one that jinja drops after a tag, so the template begins as it did.
        source = f"{_FIXED_DATE}\n{source}" if "strftime_now" in source else source
        options: dict[str, Any] = {"tools": tools or None, "chat_template": source, "add_generation_prompt": asks}
        try:
            return str(render_jinja_template([spelled], **options, **self._variables)[0][0])
        except Exception as error:  # a template is a program, and may fail in any way
            raise RequestError(
                f"The model's chat template refuses a row ({first_line(error)}): mend the row, or {_FIX}."
            ) from None


def turns_of(example: Example) -> list[Message]:
    answer = [Message(role="assistant", content=example.response)] if example.response is not None else []
    return example.messages or [Message(role="user", content=example.prompt or ""), *answer]


def _call_id(number: int) -> str:
    return f"call{number:05}"  # Mistral's templates insist on nine letters and digits


def _tool(name: str) -> dict[str, Any]:
    properties = {"value": {"type": "string", "description": "A value."}}
    parameters = {"type": "object", "properties": properties, "required": ["value"]}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}


def _marked(outline: Outline) -> list[Message]:
    """A conversation in which each text is a word that occurs nowhere else."""
    turns = []
    for index, (role, has_words, has_reasoning, calls, trained) in enumerate(outline):
        turn = Message(role=role, content=f"zq{index}words" * has_words)
        if has_reasoning:
            turn["reasoning_content"] = f"zq{index}reasoning"
        if calls:
            named = (
                {"name": f"zq{index}name{n}x", "arguments": {"value": f"zq{index}value{n}x"}} for n in range(calls)
            )
            turn["tool_calls"] = [{"type": "function", "function": function} for function in named]
        if role == "tool":
            turn["name"] = "lookup"
        if role == "assistant" and not trained:
            turn["weight"] = 0
        turns.append(turn)
    return turns


def _marks(turn: Message, *, is_earlier: bool = False) -> dict[str, str]:
    """What a marked turn must show, with its description. An earlier answer may be shortened."""
    calls, role = [call["function"] for call in turn.get("tool_calls", ())], turn["role"]
    marks = {mark: "a tool call" for call in calls for mark in (call["name"], call["arguments"]["value"])}
    if turn["content"] and not (is_earlier and calls):
        words = "the words beside a tool call" if calls else "an earlier answer" if is_earlier else "an answer"
        marks[turn["content"]] = words if role == "assistant" else f"a {role} turn"
    if "reasoning_content" in turn and not is_earlier:
        marks[turn["reasoning_content"]] = "an answer's reasoning"
    return marks


def _with_reasoning_inline(turn: Message) -> Message:
    turn = turn.copy()
    if reasoning := turn.pop("reasoning_content", None):
        turn["content"] = f"<think>\n{reasoning.strip()}\n</think>\n\n{turn['content']}"
    return turn


def _loses_words(said: str, written: str) -> bool:
    if said.strip() in written:
        return False
    own, kept = (Counter(_WORD.findall(_MARKUP.sub(" ", text))) for text in (said, written))
    return bool(own - kept)


def _without_overlap(opening: str, answer: str) -> str:
    """A prompt may already open the reasoning."""
    is_open = opening.rstrip().endswith("<think>") and answer.lstrip().startswith("<think>")
    return answer.lstrip().removeprefix("<think>").lstrip("\n") if is_open else answer
