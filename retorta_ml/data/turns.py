"""A conversation, from the spellings in which it is published to messages."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from launcher.api import RequestError
from retorta_ml.data.cell_values import BadCell, as_json, clean_text, first_of, is_blank, paragraphs, without_nulls
from retorta_ml.data.columns import fold
from retorta_ml.data.examples import Message
from retorta_ml.data.formats.table import Row
from retorta_ml.data.marks import as_mark
from retorta_ml.data.media import kind_of_name, not_read
from retorta_ml.data.references import parse_structure
from retorta_ml.data.tool_calls import read_calls, split_calls

_SPEAKERS = {
    **dict.fromkeys(("system", "developer", "sistema"), "system"),
    **dict.fromkeys(("user", "human", "prompter", "usuario", "humano"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "chatbot", "model", "ai", "assistente"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "environment", "ferramenta"), "tool"),
    **dict.fromkeys(("toolresponse", "toolresult", "tooloutput", "functionresponse", "functionresult"), "tool"),
    "functioncalloutput": "tool",
    **dict.fromkeys(("functioncall", "functioncalls", "toolcall", "toolcalls", "tooluse"), "call"),
    **dict.fromkeys(("reasoning", "thinking"), "reasoning"),
}
_REASONING = ("reasoning_content", "thinking", "reasoning", "thought", "thoughts", "analysis", "tool_plan")
_CALLS = ("tool_calls", "function_call", "tool_call", "function_calls", "toolCalls", "functionCall")
_CALL_IDS = ("tool_call_id", "tool_use_id", "toolUseId", "call_id", "toolCallId")
_TRAINS = ("weight", "loss_weight", "loss", "loss_mask", "train", "training", "trainable", "do_train", "label")
_ASKS = ("user", "human", "prompt", "question", "query", "instruction", "input", "pergunta")
_ANSWERS = ("assistant", "gpt", "bot", "response", "answer", "output", "resposta")
_WRITTEN_OUT = re.compile(r"""\s*\[?\s*\{\s*["'](role|content|from|value|messages)["']\s*:""")
_NOT_A_LIST = 'the messages are not a list of objects; write [{"role": "user", "content": "..."}]'


def as_turns(value: Any, *, from_text: bool) -> Any:
    """A cell that may hold text or messages: the messages, or else None."""
    if isinstance(value, str):
        if not (from_text and _WRITTEN_OUT.match(value)):
            return None
        try:
            value = parse_structure(value, "the cell")
        except RequestError:
            return None
    first = _listed(value)[:1] if isinstance(value, dict | list) else []
    is_turn = bool(first) and isinstance(first[0], dict) and not {"content", "value", *_CALLS}.isdisjoint(first[0])
    return value if is_turn and _speaker(first[0]) else None


def ends_with_question(value: Any) -> bool:
    try:
        last = _listed(value)[-1:]
    except RequestError:
        return False
    return bool(last) and isinstance(last[0], dict) and _speaker(last[0]) in ("user", "tool")


def tools_inside(value: Any) -> list[Any]:
    """Those that a cell of messages declares itself: beside the messages, or on one of them."""
    holders = [value, *_listed(value)[:2]] if isinstance(value, dict | list) else []
    return [first_of(each, "tools", "functions") for each in holders if isinstance(each, dict)]


def is_said(message: Message) -> bool:
    return bool(message["content"] or "tool_calls" in message or "reasoning_content" in message)


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and "weight" not in message


@dataclasses.dataclass(frozen=True)
class TurnReader:
    normalize: Sequence[str]
    ignored: frozenset[str]
    """Folded names of the fields, and of the kinds of parts, that are left out."""
    fills_gaps: bool

    def read(self, value: Any) -> list[Message]:
        messages: list[Message] = []
        for turn in _listed(value):
            for fields in _each_message(turn):
                self._add(messages, fields)
        for message in messages:
            if message["role"] == "assistant" and not is_said(message):
                message["weight"] = 0  # or the model would learn to say nothing
        _name_results(messages)
        return messages

    def read_history(self, value: Any) -> list[Message]:
        """It may also be texts that take turns."""
        turns = _listed(value)
        if turns and all(isinstance(turn, str) for turn in turns):
            if len(turns) % 2:
                raise BadCell('the history has a question without its answer; write it as [["question", "answer"]]')
            turns = [turns[index : index + 2] for index in range(0, len(turns), 2)]
        return self.read(turns)

    def _add(self, messages: list[Message], fields: Row) -> None:
        if self.ignored:
            fields = {key: value for key, value in fields.items() if fold(key) not in self.ignored}
        speaker, content = _speaker(fields), first_of(fields, "content", "value", "parts")
        if fields.get("channel") == "analysis" and speaker == "assistant":
            speaker = "reasoning"
        _check_keys(fields, speaker)
        if len(fields) > 2:
            for key, value in fields.items():
                if (kind := kind_of_name(key)) and not is_blank(value):
                    self._leave_out(kind, key)
        if speaker == "tool":
            messages.append(self._result(fields, first_of(fields, "content", "value", "parts", "output")))
            return
        message = Message(role="assistant" if speaker in ("call", "reasoning") else str(speaker), content="")
        if speaker == "call":
            self._put_call(message, fields, content)
        elif speaker == "reasoning":
            self._put_reasoning(message, content or fields.get("summary"))
        else:
            results = self._put_content(message, content)
            messages += results
            if results and not is_said(message):
                return
        if message["role"] == "assistant" and len(fields) > 2:
            self._put_fields(message, fields)
        last = messages[-1] if messages and messages[-1]["role"] == message["role"] == "assistant" else None
        # Reasoning, words and each call may be turns of their own, though the model writes them in one go.
        if last and (speaker == "call" or ("reasoning_content" in last and not last["content"] and _calls_none(last))):
            _merge(last, message)
        else:
            messages.append(message)

    def _put_fields(self, message: Message, fields: Row) -> None:
        self._put_reasoning(message, next((fields[key] for key in _REASONING if not is_blank(fields.get(key))), None))
        if "tool_calls" not in message:
            self._put_calls(message, next((fields[key] for key in _CALLS if not is_blank(fields.get(key))), None))
        message["content"] = message["content"] or self._text(fields.get("refusal"))
        if not _is_to_train(fields):
            message["weight"] = 0

    def _put_call(self, message: Message, fields: Row, content: Any) -> None:
        if isinstance(content, str) and not is_blank(content):
            said, calls = split_calls(content)
            message["content"], message["tool_calls"] = self._text(said), calls
        elif not any(fields.get(key) for key in _CALLS):
            self._put_calls(message, content or fields)

    def _put_calls(self, message: Message, value: Any) -> None:
        if calls := read_calls(value, fills_gaps=self.fills_gaps):
            message["tool_calls"] = [*message.get("tool_calls", ()), *calls]

    def _put_reasoning(self, message: Message, value: Any) -> None:
        parts = value if isinstance(value, list) else [value]
        texts = (first_of(part, "text", "thinking", "content") if isinstance(part, dict) else part for part in parts)
        if reasoning := paragraphs(*(self._text(text) for text in texts if not isinstance(text, bool))):
            message["reasoning_content"] = paragraphs(message.get("reasoning_content", ""), reasoning)

    def _put_content(self, message: Message, content: Any) -> list[Message]:
        """Return the tools' results among its parts, which are turns of their own."""
        if isinstance(content, dict) and _kind_of_part(content):
            content = [content]
        if not isinstance(content, list):
            message["content"] = self._text(content)
            return []
        texts, results = [], []
        for part in content:
            kind = "text" if isinstance(part, str) else _kind_of_part(part) if isinstance(part, dict) else None
            # Some spellings name the kind with `type`, and others with the key that holds the rest.
            inner = isinstance(part, dict) and next((v for k, v in part.items() if v and fold(k) == kind), None)
            if kind in self.ignored or kind == "redactedthinking":
                continue
            if kind == "text":
                texts.append(part if isinstance(part, str) else first_of(part, "text", "content", "value", "refusal"))
            elif kind in ("thinking", "reasoning"):
                self._put_reasoning(message, inner or part)
            elif kind and _SPEAKERS.get(kind) == "call":
                self._put_calls(message, inner or part)
            elif kind and _SPEAKERS.get(kind) == "tool":
                fields = inner if isinstance(inner, dict) else part
                results.append(self._result(fields, first_of(fields, "content", "response", "output", "result")))
            elif kind and (medium := kind_of_name(kind)):
                self._leave_out(medium, medium)
            else:
                raise BadCell("a message has a part that is not text; remove it")
        message["content"] = self._text("".join(str(text) for text in texts if text is not None))
        return results

    def _result(self, fields: Row, content: Any) -> Message:
        message = Message(role="tool", content="")
        if isinstance(content, list) and content and all(map(_is_part_of_result, content)):
            if results := self._put_content(message, content):
                return results[0] | {"content": "\n".join(result["content"] for result in results)}
        elif isinstance(content, dict | list):
            message["content"] = self._text(as_json(without_nulls(content) if self.fills_gaps else content))
        else:
            message["content"] = self._text(content)
        if identifier := first_of(fields, *_CALL_IDS):
            message["tool_call_id"] = str(identifier)
        if name := fields.get("name"):
            message["name"] = str(name)
        return message

    def _leave_out(self, kind: str, name: str) -> None:
        if not any(kind_of_name(ignored) == kind for ignored in self.ignored):
            raise BadCell(f"a message has a part that is not text, and {not_read(kind, name)}")

    def _text(self, value: Any) -> str:
        return clean_text(value, self.normalize)


def _listed(value: Any) -> list[Any]:
    if isinstance(value, str):  # a spreadsheet's cell
        value = parse_structure(value, "the cell with the messages") if value.strip() else None
    if not isinstance(value, dict):
        return value if isinstance(value, list) else [] if value is None else [value]
    if isinstance(value.get("messages"), list):
        return list(value["messages"])
    columns = [column for column in value.values() if isinstance(column, list)]
    if len(columns) == len(value) and len(set(map(len, columns))) == 1:  # as the hub's library saves a sequence
        return [dict(zip(value, cells, strict=True)) for cells in zip(*columns, strict=True)]
    return [value]


def _each_message(turn: Any) -> list[Row]:
    """One item may be a question with its answer."""
    if isinstance(turn, list | tuple) and len(turn) == 2 and all(isinstance(text, str | None) for text in turn):
        return [{"role": "user", "content": turn[0]}, {"role": "assistant", "content": turn[1]}]
    if not isinstance(turn, dict):
        raise BadCell(_NOT_A_LIST)
    if "role" in turn or "from" in turn or (asked := first_of(turn, *_ASKS)) is None or _speaker(turn):
        return [turn]
    system = [{"role": "system", "content": turn["system"]}] if turn.get("system") else []
    answer = turn | {"role": "assistant", "content": first_of(turn, *_ANSWERS)}
    return [*system, {"role": "user", "content": asked}, answer]


def _speaker(fields: Row) -> str | None:
    name = fields.get("role") or fields.get("from") or fields.get("type")
    return _SPEAKERS.get(fold(name)) if isinstance(name, str) else None


def _check_keys(fields: Row, speaker: str | None) -> None:
    if not speaker and (name := first_of(fields, "role", "from")) is not None:
        raise BadCell(f"the role {name} is not known; use system, user, assistant or tool")
    if speaker and ("content" in fields or "value" in fields or speaker in ("call", "reasoning")):
        return
    if not speaker or {"parts", "output" if speaker == "tool" else "refusal", *_CALLS, *_REASONING}.isdisjoint(fields):
        raise BadCell(f"a message has the keys {', '.join(fields)}; give it role and content")


def _kind_of_part(part: Row) -> str | None:
    names = [part["type"]] if isinstance(part.get("type"), str) else [key for key, value in part.items() if value]
    for kind in map(fold, names):
        if kind in ("text", "inputtext", "outputtext", "refusal"):
            return "thinking" if part.get("thought") is True else "text"
        if kind == "redactedthinking" or _SPEAKERS.get(kind) in ("call", "tool", "reasoning") or kind_of_name(kind):
            return kind
    return "text" if isinstance(part.get("text"), str) else None


def _is_part_of_result(part: Any) -> bool:
    """A result may also be a list of objects of the tool's own, such as the hits of a search."""
    if not isinstance(part, dict) or not _kind_of_part(part):
        return False
    return isinstance(part.get("type"), str) or len(without_nulls(part)) == 1


def _is_to_train(fields: Row) -> bool:
    if not is_blank(fields.get("mask")):
        raise BadCell("an answer has a mask, which may mean to train it or not to; write weight 0 or 1 in its place")
    for key in _TRAINS:
        if not is_blank(value := fields.get(key)) and (mark := as_mark(value)) is not True:
            if mark is False:
                return False
            if key != "label":
                raise BadCell(
                    f"an answer has the {key} {value}, but it is either trained or not; "
                    f"write 0 or 1, or train them all with data.ignore={key}"
                )
    return not as_mark(fields.get("masked"))


def _calls_none(message: Message) -> bool:
    return "tool_calls" not in message


def _merge(first: Message, second: Message) -> None:
    first["content"] = paragraphs(first["content"], second["content"])
    if reasoning := paragraphs(first.get("reasoning_content", ""), second.get("reasoning_content", "")):
        first["reasoning_content"] = reasoning
    if calls := [*first.get("tool_calls", ()), *second.get("tool_calls", ())]:
        first["tool_calls"] = calls
    if "weight" in second:
        first["weight"] = 0


def _name_results(messages: list[Message]) -> None:
    """Some templates write the name or the id of the call that a result answers. Without ids, they come in order."""
    waiting: list[dict[str, Any]] = []
    for message in messages:
        if message["role"] != "tool":
            waiting = list(message.get("tool_calls", ()))
            continue
        identifier, name = message.get("tool_call_id"), message.get("name")
        for call in waiting:
            if call.get("id", identifier) == identifier if identifier else name in (None, call["function"]["name"]):
                waiting.remove(call)
                message.setdefault("name", call["function"]["name"])
                if "id" in call:
                    message["tool_call_id"] = call["id"]
                break
