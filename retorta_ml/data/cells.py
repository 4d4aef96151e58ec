"""From a row's cells to an example."""

import json
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

from retorta_ml.data.columns import Columns, fold
from retorta_ml.data.examples import Example, Message
from retorta_ml.data.formats.json_rows import Number, parse_json
from retorta_ml.data.formats.table import Row

_BLANK_LINE = "\n\n"
_SPEAKERS = {
    **dict.fromkeys(("system", "developer", "sistema"), "system"),
    **dict.fromkeys(("user", "human", "usuario", "humano"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "assistente"), "assistant"),
    "tool": "tool",
}


class BadCell(Exception):
    """The cause and the fix; the reader adds the file and the line."""


def example_maker(columns: Columns, normalize: Sequence[str]) -> Callable[[Row], Example | str]:
    """A function from a row to its example, or to the reason why it gives none."""
    lower, strip = "lower" in normalize, "strip" in normalize
    names, context, input_name = columns.names, columns.context, columns.input

    def clean(value: Any) -> str:
        """Empty for a blank cell."""
        text = value if type(value) is str else _as_text(value)
        if not text.isascii():
            text = _to_nfc(text)
        if strip or text.isspace():
            text = text.strip()
        return text.lower() if lower else text

    def cell(row: Row, name: str) -> str:
        return clean(_value_of(row, name))

    def with_context(row: Row, text: str) -> str:
        return _BLANK_LINE.join(filter(None, [*(cell(row, name) for name in context), text]))

    def pair(row: Row) -> Example | str:
        prompt, response = cell(row, names["prompt"]), cell(row, names["response"])
        if input_name:
            prompt = _BLANK_LINE.join(filter(None, (prompt, cell(row, input_name))))
        if not (prompt and response):
            return "no prompt" if response else "no response"
        return Example(with_context(row, prompt) if context else prompt, response)

    def text(row: Row) -> Example | str:
        value = cell(row, names["text"])
        return Example(text=with_context(row, value) if context else value) if value else "no text"

    def labelled(row: Row) -> Example | str:
        if isinstance(row.get(names["label"]), list | dict):
            raise BadCell("the label is a list or an object; give each row one label")
        example = text(row)
        if isinstance(example, str):
            return example
        example.label = cell(row, names["label"]).strip()  # a stray space must not make a new class
        return example if example.label else "no label"

    def chat(row: Row) -> Example | str:
        turns = _turns(_value_of(row, names["messages"]))
        messages = [Message(role=role, content=clean(content)) for role, content in turns]
        if not any(message["role"] == "assistant" and message["content"] for message in messages):
            return "no assistant message"
        if context:
            first = next((message for message in messages if message["role"] == "user"), messages[0])
            first["content"] = with_context(row, first["content"])
        return Example(messages=messages)

    return {"prompt": pair, "text": text, "label": labelled, "messages": chat}[columns.shape]


def _value_of(row: Row, name: str) -> Any:
    """JSON rows need not agree on how a key is written."""
    if name in row:
        return row[name]
    return next((value for key, value in row.items() if fold(key) == fold(name)), None)


def _to_nfc(text: str) -> str:
    """With accents as single characters: a tokenizer takes macOS's separate ones for other words."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = ascii(text[error.start]).strip("'")
        raise BadCell(f"{half} is half of a character, such as an emoji cut in two; remove it") from None
    return unicodedata.normalize("NFC", text)


def _as_text(value: Any) -> str:
    if value is None:
        return ""
    first = value[0] if isinstance(value, list) and value else None
    if isinstance(first, dict) and {"role", "content"} <= first.keys():
        raise BadCell("a cell holds chat messages, not text; name its column with data.messages")
    if isinstance(value, bytes):
        raise BadCell("a cell holds bytes, not text; choose another column, or save it as strings")
    if isinstance(value, dict | list):
        return _as_json(value) if value else ""
    return _as_json(value) if isinstance(value, bool) else str(value)


def _as_json(value: Any) -> str:
    """As `json.dumps`, but with numbers as they were written."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_as_json(key)}: {_as_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_as_json, value)) + "]"
    return str(value) if isinstance(value, Number) else _encode(value)


_encode = json.JSONEncoder(ensure_ascii=False, default=str).encode


def _turns(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, str):  # a spreadsheet's cell
        value = parse_json(value, "the cell with the messages") if value.strip() else None
    if value is None:
        return []
    if not isinstance(value, list) or not all(isinstance(turn, dict) for turn in value):
        raise BadCell('the messages are not a list of objects; write [{"role": "user", "content": "..."}]')
    return [_turn(turn) for turn in value]


def _turn(message: Row) -> tuple[str, Any]:
    keys = ("role", "content") if "role" in message else ("from", "value")
    if not all(key in message for key in keys):
        raise BadCell(f"a message has the keys {', '.join(message)}; give it role and content")
    speaker, content = (message[key] for key in keys)
    if not (role := _SPEAKERS.get(fold(str(speaker)))):
        raise BadCell(f"the role {speaker} is not known; use system, user, assistant or tool")
    if message.get("tool_calls"):
        raise BadCell("a message has tool_calls, which are not read; write the calls into its content")
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise BadCell("a message has a part that is not text; remove it")
        content = "".join(part["text"] for part in content)
    return role, content
