"""From a row's cells to an example."""

import string
from collections.abc import Callable
from typing import Any

from launcher.api import Data
from retorta_ml.data.cell_values import BadCell, clean_text, is_blank, paragraphs, value_of
from retorta_ml.data.columns import Columns, fold
from retorta_ml.data.examples import Example, Message
from retorta_ml.data.formats.table import Row, Table
from retorta_ml.data.labels import put_label
from retorta_ml.data.marks import as_mark
from retorta_ml.data.media import not_read
from retorta_ml.data.preferences import continued, read_transcript, rejected_answer, split_common_start
from retorta_ml.data.references import is_written_out, listed_texts, parse_cell, squad_texts
from retorta_ml.data.side_columns import has_medium, is_list_of_answers, several_answers
from retorta_ml.data.tool_calls import calls_in_answer, read_tools, tool_names
from retorta_ml.data.turns import TurnReader, as_turns, is_trained, tools_inside

MakeExample = Callable[[Row], Example | str]


def example_maker(columns: Columns, data: Data, table: Table) -> MakeExample:
    """A function from a row to its example, or to the reason why it gives none."""
    cells = _Cells(columns, data, table)
    make: MakeExample = {"text": cells.text, "label": cells.labelled}.get(columns.shape, cells.answered)
    if columns.is_unlabeled or columns.is_predictions:
        make = cells.unlabeled if columns.is_unlabeled else cells.prediction

    def without_media(row: Row) -> Example | str:
        for name, kind in columns.media.items():
            if has_medium(row.get(name)):
                raise BadCell(f"it has a cell in {name}, and {not_read(kind, name)}")
        return make(row)

    return without_media if columns.media else make


class _Cells:
    """A public method for each kind of row."""

    def __init__(self, columns: Columns, data: Data, table: Table) -> None:
        self._columns, self._names, self._sides = columns, columns.names, columns.sides
        self._normalize, self._may_hold_several = data.normalize, columns.may_hold_several
        self._turns = TurnReader(data.normalize, frozenset(map(fold, data.ignore)), table.fills_gaps)
        self._has_turns_as_text = not table.has_lists or columns.is_preference
        self._has_more = bool(columns.sides or columns.system_text or columns.context)

    def answered(self, row: Row) -> Example | str:
        if reason := self._held_against(row):
            return reason
        turns, others, rejected = self._asked(row), None, None
        if self._columns.is_preference:
            turns, rejected = self._preference(row, turns)
        elif "response" in self._names:
            answer, others = self._answer(row)
            if self._columns.shape == "messages" and turns and turns[-1]["role"] == "assistant":
                answer, others = [], None
            elif not answer:
                is_unanswerable = squad_texts(parse_cell(value_of(row, self._names["response"]))) is not None
                is_unanswerable = is_unanswerable or as_mark(row.get("is_impossible")) is True
                return "unanswerable question" if is_unanswerable else "no response"
            turns = continued(turns, answer)
        if self._columns.shape == "prompt" and len(turns) < 2:
            return "no prompt" if turns and turns[0]["role"] == "assistant" else "no response"
        if not any(map(is_trained, turns)):
            is_masked = any(turn["role"] == "assistant" and turn["content"] for turn in turns)
            return "every answer has weight 0" if is_masked else "no assistant message"
        if not is_trained(next(turn for turn in reversed(turns) if turn["role"] == "assistant")):
            rejected = None  # and the last answer must not serve as a reference
            while not is_trained(turns[-1]):
                turns.pop()
        example = self._example(row, turns)
        example.other_responses, example.rejected = others, rejected
        return example

    def text(self, row: Row) -> Example | str:
        value = self._cell(row, self._names["text"])
        return Example(text=self._with_context(row, value)) if value else "no text"

    def labelled(self, row: Row) -> Example | str:
        example = self.text(row)
        if isinstance(example, str):
            return example
        self._put_label(row, example)
        return "no label" if example.label is None else example

    def unlabeled(self, row: Row) -> Example | str:
        turns = self._asked(row)
        if not any(turn["role"] == "user" and turn["content"] for turn in turns):
            return "no user message" if turns or "messages" in self._names else "no prompt"
        is_bad = bool(self._held_against(row))
        if turns[-1]["role"] == "assistant" and (is_bad or not is_trained(turns[-1])):  # left open for the answer
            turns.pop()
        example = self._example(row, turns)
        if "label" in self._names:
            self._put_label(row, example)
        elif "response" in self._names and not example.references() and not is_bad:
            answer, example.other_responses = self._answer(row)
            example.response = answer[-1]["content"] or None if answer else None
        return example

    def prediction(self, row: Row) -> Example | str:
        if not (answer := self._cell(row, "prediction")):
            return "empty answer"
        if fold(self._cell(row, "finished")) in ("false", "falso", "0"):  # it would teach to stop in mid-sentence
            return "unfinished answer"
        if self._columns.shape == "label":
            return self.labelled(row)
        if not (turns := self._asked(row)):
            return "no prompt"
        return self._example(row, [*turns, Message(role="assistant", content=answer)])

    def _put_label(self, row: Row, example: Example) -> None:
        put_label(example, value_of(row, self._names["label"]), self._columns.label_form, self._normalize)

    def _cell(self, row: Row, name: str) -> str:
        return clean_text(value_of(row, name), self._normalize)

    def _side(self, row: Row, role: str) -> Any:
        return value_of(row, self._sides[role]) if role in self._sides else None

    def _held_against(self, row: Row) -> str | None:
        for verdict in self._columns.verdicts:
            if is_blank(value := value_of(row, verdict.column)):
                if verdict.must_be_marked:
                    return f"not marked in {verdict.column}"
            elif (mark := as_mark(value)) is None:
                raise BadCell(
                    f"{verdict.column} marks answers as good or bad, and {str(value)[:40]} is neither; write true or "
                    f"false, or train on every row with data.ignore={fold(verdict.column)}"
                )
            elif mark != verdict.good:
                return f"marked as bad in {verdict.column}"
        return None

    def _asked(self, row: Row) -> list[Message]:
        """The row's conversation, or its prompt as one."""
        name = "messages" if self._columns.is_predictions else self._names.get("messages")
        if name and ((turns := self._turns.read(value_of(row, name))) or "prompt" not in self._names):
            return turns
        if "prompt" not in self._names:
            return []
        value = value_of(row, self._names["prompt"])
        if not self._columns.is_predictions and (listed := as_turns(value, from_text=self._has_turns_as_text)):
            return _as_prompt(self._turns.read(listed))
        prompt = clean_text(value, self._normalize)
        if self._columns.is_preference and (transcript := read_transcript(prompt)):
            return _as_prompt(transcript)
        if self._columns.input:
            prompt = paragraphs(prompt, self._cell(row, self._columns.input))
        if prompt and "options" in self._sides:
            prompt = paragraphs(prompt, self._options(row, prompt))
        return [Message(role="user", content=prompt)] if prompt else []

    def _options(self, row: Row, prompt: str) -> str:
        """A line each, marked as the answer names them: by a letter, or by a number from 0."""
        value = parse_cell(self._side(row, "options"))
        if isinstance(value, dict):
            texts, marks = (value["text"], value.get("label")) if "text" in value else (value.values(), list(value))
        else:
            texts, marks = value if isinstance(value, list) else [value], None
        options = [clean_text(text, self._normalize) for text in texts or ()]
        if all(option in prompt for option in options) and ("\n" in prompt or len("".join(options)) > 40):
            return ""
        if not marks:
            answer = self._cell(row, self._names["response"]).strip() if "response" in self._names else ""
            are_marked = all(option.lstrip("(")[1:2] in (")", ".") and not option[0].isdigit() for option in options)
            if len(options) < 2 or are_marked:
                return "\n".join(options)
            is_index = answer.isdigit() and int(answer[:9]) < len(options)
            marks = range(len(options)) if is_index or len(options) > 26 else string.ascii_uppercase
        return "\n".join(f"{mark}. {option}" for mark, option in zip(marks, options, strict=False) if option)

    def _answer(self, row: Row) -> tuple[list[Message], list[str] | None]:
        """Its turns, and the other answers that are as right."""
        name = self._names["response"]
        value, texts = value_of(row, name), None
        if self._columns.is_predictions:
            texts = listed_texts(parse_cell(row.get("references")))
        elif listed := as_turns(value, from_text=self._has_turns_as_text):
            return self._turns.read(listed), None
        elif self._may_hold_several:
            parsed = parse_cell(value)
            if self._columns.splits_lists and is_written_out(parsed):
                raise BadCell('the list of answers cannot be read; write it as ["one", "another"]')
            texts = listed_texts(parsed) if self._columns.splits_lists else None
            texts = squad_texts(parsed) if texts is None else texts
        elif type(value) is not str:
            if self._columns.refuses_lists and is_list_of_answers(value):
                raise BadCell(several_answers(name))
            texts = squad_texts(value) if "answer_start" in str(value) else None
        if texts is None:
            answer = clean_text(value, self._normalize)
            return [Message(role="assistant", content=answer)] if answer else [], None
        answers = list(dict.fromkeys(filter(None, (clean_text(text, self._normalize) for text in texts))))
        return [Message(role="assistant", content=answer) for answer in answers[:1]], answers[1:] or None

    def _preference(self, row: Row, asked: list[Message]) -> tuple[list[Message], Message | None]:
        """The conversation with the chosen answer, and the rejected one."""
        chosen = self._answer(row)[0] if "response" in self._names else []
        value = value_of(row, self._columns.rejected) if self._columns.rejected else None
        if value and is_list_of_answers(value) and self._columns.refuses_lists and not value[1:]:
            value = value[0]
        if listed := as_turns(value, from_text=True):
            rejected = self._turns.read(listed)
        elif is_list_of_answers(value) and self._columns.refuses_lists:
            raise BadCell(f"a cell of {self._columns.rejected} holds several answers; give each pair a row of its own")
        else:
            text = clean_text(value, self._normalize)
            rejected = [Message(role="assistant", content=text)] if text else []
        if "response" in self._names and not chosen:
            return asked[:1] if self._columns.shape == "prompt" else [], None
        if len(chosen) == 1 and len(rejected) < 2:
            better, worse = chosen[0]["content"], rejected[0]["content"] if rejected else ""
            if transcript := read_transcript(better):
                chosen, rejected = transcript, read_transcript(worse) or []
            elif not asked:
                prompt, chosen[0]["content"], worse = split_common_start(better, worse)
                asked = [Message(role="user", content=prompt)] if prompt else []
                rejected = [Message(role="assistant", content=worse)] if worse else []
        turns = continued(asked, chosen)
        if rejected and rejected[0]["role"] == "assistant" and len(rejected) == 1 and len(chosen) != 1:
            is_whole = not chosen or chosen[0]["role"] != "assistant"
            asked = turns[:-1] if is_whole else asked
        return turns, rejected_answer(turns, continued(asked, rejected)) if rejected else None

    def _example(self, row: Row, turns: list[Message]) -> Example:
        """With what the other columns add. A bare question and its answer stay a prompt and a response."""
        if self._has_more:
            turns = self._completed(row, turns)
        tools = self._tools(row, turns)
        last = turns[-1]
        may_be_calls = tools and self._columns.shape == "prompt" and last["role"] == "assistant"
        if may_be_calls and "tool_calls" not in last and (calls := calls_in_answer(last["content"], tools)):
            last["content"], last["tool_calls"] = "", calls
        is_listed = not is_blank(row.get("messages")) if self._columns.is_predictions else "messages" in self._names
        is_bare = [turn["role"] for turn in turns] in (["user"], ["user", "assistant"]) and len(last) == 2
        if is_bare and not (tools or is_listed):
            return Example(turns[0]["content"], last["content"] if turns[1:] else None)
        return Example(messages=turns, tools=tools or None)

    def _completed(self, row: Row, turns: list[Message]) -> list[Message]:
        question = next((turn for turn in turns if turn["role"] == "user"), turns[0])
        history = parse_cell(self._side(row, "history"), numbers=True)
        if isinstance(history, str) and not history.lstrip().startswith("[["):  # such as a patient's
            told, history = clean_text(None if is_blank(history) else history, self._normalize), None
            question["content"] = paragraphs(told, question["content"])
        known = "\n".join(turn["content"] for turn in turns if turn["role"] != "assistant")
        question["content"] = self._with_context(row, question["content"], known)
        if turns[-1]["role"] == "assistant" and "reasoning_content" not in turns[-1]:
            reasoning = self._side(row, "reasoning")
            reasoning = self._joined(reasoning, "\n") if not isinstance(reasoning, bool) else ""
            if reasoning.strip() not in turns[-1]["content"]:
                turns[-1]["reasoning_content"] = reasoning
        earlier = self._turns.read_history(history) if not is_blank(history) else []
        opening = int(turns[0]["role"] == "system")
        if [turn["content"] for turn in earlier] != [turn["content"] for turn in turns[opening:][: len(earlier)]]:
            turns = turns[:opening] + earlier + turns[opening:]
        if system := self._system(row):
            if turns[0]["role"] != "system":
                return [Message(role="system", content=system), *turns]
            if system.strip() not in turns[0]["content"]:
                turns[0]["content"] = paragraphs(system, turns[0]["content"])
        return turns

    def _system(self, row: Row) -> str:
        value = self._columns.system_text or self._side(row, "system")
        if isinstance(value, dict) and not {"content", "parts"}.isdisjoint(value):
            value = value.get("content") or value.get("parts")
        if isinstance(value, list):
            turns = as_turns(value, from_text=False) or [{"role": "system", "content": value}]
            return paragraphs(*(turn["content"] for turn in self._turns.read(turns)))
        return clean_text(value, self._normalize)

    def _tools(self, row: Row, turns: list[Message]) -> list[dict[str, Any]]:
        value = row.get("tools") if self._columns.is_predictions else self._side(row, "tools")
        if value is None:
            asking = row.get(self._names.get("messages") or self._names.get("prompt", ""))
            if isinstance(asking, str) or not as_turns(asking, from_text=False) or "tools" in self._turns.ignored:
                return []
            value = tools_inside(asking)
        tools = read_tools(value, fills_gaps=self._turns.fills_gaps)
        system = turns[0]["content"] if turns[0]["role"] == "system" else ""
        is_declared = "<tools>" in system and all(name in system for name in tool_names(tools))
        return [] if is_declared else tools

    def _with_context(self, row: Row, text: str, known: str | None = None) -> str:
        if not self._columns.context:
            return text
        if not self._columns.finds_context:
            return paragraphs(*(self._cell(row, name) for name in self._columns.context), text)
        found = (self._joined(parse_cell(value_of(row, name)), "\n\n") for name in self._columns.context)
        return paragraphs(*(context for context in found if context.strip() not in (known or text)), text)

    def _joined(self, value: Any, between: str) -> str:
        return clean_text(between.join(value) if is_list_of_answers(value) else value, self._normalize)


def _as_prompt(turns: list[Message]) -> list[Message]:
    """The answers within a prompt are read, and not trained."""
    for turn in turns:
        if turn["role"] == "assistant":
            turn["weight"] = 0
    return turns
