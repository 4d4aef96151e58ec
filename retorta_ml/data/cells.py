"""From a row's cells to an example."""

import json
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

from retorta_ml.data.columns import Columns, fold
from retorta_ml.data.examples import Example, Message
from retorta_ml.data.formats.json_rows import Number, parse_json
from retorta_ml.data.formats.table import Row
from retorta_ml.data.references import is_written_out, listed_texts, parse_cell, squad_texts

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
    cells = _Cells(columns, normalize)
    if columns.is_unlabeled:
        return cells.unlabeled
    if columns.is_predictions:
        return cells.prediction
    return {"prompt": cells.pair, "text": cells.text, "label": cells.labelled, "messages": cells.chat}[columns.shape]


class _Cells:
    """A public method for each kind of row."""

    def __init__(self, columns: Columns, normalize: Sequence[str]) -> None:
        self._columns, self._names, self._may_hold_several = columns, columns.names, columns.may_hold_several
        self._normalize = normalize

    def pair(self, row: Row) -> Example | str:
        prompt, (response, others) = self._prompt(row), self._responses(row)
        if not (prompt and response):
            return "no prompt" if response else "no response"
        return Example(prompt, response, other_responses=others)

    def text(self, row: Row) -> Example | str:
        value = self._cell(row, self._names["text"])
        return Example(text=self._with_context(row, value)) if value else "no text"

    def labelled(self, row: Row) -> Example | str:
        label, example = self._label(row), self.text(row)
        if isinstance(example, str):
            return example
        example.label = label
        return example if label else "no label"

    def chat(self, row: Row) -> Example | str:
        messages = self._messages(row)
        if not _has_spoken("assistant", messages):
            return "no assistant message"
        return Example(messages=self._with_context_first(row, messages))

    def unlabeled(self, row: Row) -> Example | str:
        messages = self._messages(row)
        if messages or "messages" in self._names:
            if not _has_spoken("user", messages):
                return "no user message"
            if messages[-1] == {"role": "assistant", "content": ""}:  # left open for the answer
                messages.pop()
            example = Example(messages=self._with_context_first(row, messages))
        elif prompt := self._prompt(row):
            example = Example(prompt)
        else:
            return "no prompt"
        if "label" in self._names:
            example.label = self._label(row) or None
        elif "response" in self._names and not example.references():
            example.response, example.other_responses = self._responses(row)
        return example

    def prediction(self, row: Row) -> Example | str:
        if not (answer := self._cell(row, "prediction")):
            return "empty answer"
        if fold(self._cell(row, "finished")) in ("false", "falso", "0"):  # it would teach to stop in mid-sentence
            return "unfinished answer"
        if self._columns.shape == "label":
            return self.labelled(row)
        if messages := self._messages(row):
            return Example(messages=[*messages, Message(role="assistant", content=answer)])
        return self.pair(row)

    def _cell(self, row: Row, name: str) -> str:
        return clean_text(_value_of(row, name), self._normalize)

    def _with_context(self, row: Row, text: str) -> str:
        if not self._columns.context:
            return text
        return _BLANK_LINE.join(filter(None, [*(self._cell(row, name) for name in self._columns.context), text]))

    def _with_context_first(self, row: Row, messages: list[Message]) -> list[Message]:
        first = next((message for message in messages if message["role"] == "user"), messages[0])
        first["content"] = self._with_context(row, first["content"])
        return messages

    def _prompt(self, row: Row) -> str:
        prompt = self._cell(row, self._names["prompt"])
        if self._columns.input:
            prompt = _BLANK_LINE.join(filter(None, (prompt, self._cell(row, self._columns.input))))
        return prompt and self._with_context(row, prompt)

    def _responses(self, row: Row) -> tuple[str | None, list[str] | None]:
        """The first, and the others."""
        value, texts = _value_of(row, self._names["response"]), None
        if self._columns.is_predictions:
            texts = listed_texts(parse_cell(row.get("references"))) if self._columns.is_unlabeled else None
        elif self._may_hold_several:
            parsed = parse_cell(value)
            if self._columns.splits_lists and is_written_out(parsed):
                raise BadCell('the list of answers cannot be read; write it as ["one", "another"]')
            texts = listed_texts(parsed) if self._columns.splits_lists else None
            texts = squad_texts(parsed) if texts is None else texts
        if texts is None:
            return clean_text(value, self._normalize) or None, None
        answers = list(dict.fromkeys(filter(None, (clean_text(text, self._normalize) for text in texts))))
        return next(iter(answers), None), answers[1:] or None

    def _label(self, row: Row) -> str:
        if isinstance(row.get(self._names["label"]), list | dict):
            raise BadCell("the label is a list or an object; give each row one label")
        return self._cell(row, self._names["label"]).strip()  # a stray space must not make a new class

    def _messages(self, row: Row) -> list[Message]:
        name = "messages" if self._columns.is_predictions else self._names.get("messages")
        turns = _turns(_value_of(row, name)) if name else []
        return [Message(role=role, content=clean_text(content, self._normalize)) for role, content in turns]


def clean_text(value: Any, normalize: Sequence[str]) -> str:
    """Empty for a blank cell."""
    text = value if type(value) is str else _as_text(value)
    if not text.isascii():
        text = _to_nfc(text)
    if "strip" in normalize or text.isspace():
        text = text.strip()
    return text.lower() if "lower" in normalize else text


def _has_spoken(role: str, messages: list[Message]) -> bool:
    return any(message["role"] == role and message["content"] for message in messages)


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
