"""The columns beside a row's prompt and answer that change what it means. Each is honoured or refused."""

import dataclasses
import difflib
import re
from collections.abc import Sequence
from typing import Any

from launcher.api import Data, RequestError
from retorta_ml.data.cell_values import is_blank
from retorta_ml.data.columns import Columns, Verdict, choose_columns, find_column, fold, listed, usual_responses
from retorta_ml.data.formats.table import FirstRows
from retorta_ml.data.labels import label_form
from retorta_ml.data.marks import as_mark, is_grade, may_judge, verdict_of
from retorta_ml.data.media import kind_of_name, kind_of_value, not_read
from retorta_ml.data.references import parse_cell, squad_texts
from retorta_ml.data.turns import as_turns, ends_with_question

_USUAL = {
    "system": (
        *("system", "systemprompt", "systemmessage", "systeminstruction", "systeminstructions", "sysprompt"),
        *("sistema", "promptdosistema", "promptdesistema", "mensagemdosistema"),
    ),
    "history": (
        *("history", "chathistory", "conversationhistory", "dialoghistory", "dialoguehistory", "previousturns"),
        "historico",
    ),
    "tools": ("tools", "functions", "availabletools", "tooldefinitions", "toolschemas", "ferramentas", "funcoes"),
    "reasoning": (
        *("reasoning", "reasoningcontent", "reasoningtrace", "thinking", "think", "thought", "thoughts"),
        *("cot", "complexcot", "chainofthought", "raciocinio", "pensamento"),
    ),
    "options": ("choices", "options", "alternatives", "alternativas", "opcoes"),
}
_CONTEXT = (
    *("context", "contexts", "passage", "passages", "paragraph", "document", "documents", "article", "story"),
    *("sqlcontext", "contexto", "contextos", "passagem", "trecho", "paragrafo", "documento", "textobase"),
)
_RIVAL = re.compile(r"(response|answer|output|completion|conversation|humanref|resposta)[ab012]")
_WINNER = re.compile(
    r"winner.*|(better|safer)responseid|(overall|human)?preference|preferred|choice|labels?|vencedora?"
)
_RANKING = re.compile(r"(score|rank|reward|rating|label|nota)s|rank(ing)?|rankings")
_RANK_KEYS = {"rank", "score", "reward", "rating", "overall_score", "pm_score"}
_ANSWER_KEYS = {"text", "answer", "response", "content", "output", "completion"}
_ALTERNATIVES = ("responses", "outputs", "completions", "candidates", "generations")
_ROWS_FOR_MEDIA = 20


def understand(first: FirstRows, data: Data, file: object, key: str) -> Columns:
    """All that is read of a table, by its header and its first rows."""
    named = {fold(name) for name in (data.chosen, data.rejected, data.response, data.prompt, data.system) if name}
    if both := next((name for name in data.ignore if fold(name) in named), None):
        raise RequestError(f"data.ignore has {both}, which another data. key names: drop one of the two.")
    ignored = set(map(fold, data.ignore))
    header = [name for name in first.header if fold(name) not in ignored]
    # `chosen` and `rejected` may hold marks in place of answers.
    marks = [name for name in header if fold(name) in {"chosen", "rejected", "preferred", "accepted"} - named]
    marks = marks if len(marks) == 1 and verdict_of(marks[0], first.values(marks[0])) else []
    _refuse_contest(header, data, file, key)
    hidden = {*marks, *(name for name in header if data.system and fold(name) == fold(data.system))}
    columns = choose_columns([name for name in header if name not in hidden], data, file, key)
    return with_side_columns(columns, first, data, file, key)


def with_side_columns(main: Columns, first: FirstRows, data: Data, file: object, key: str) -> Columns:
    columns = dataclasses.replace(main, header=tuple(first.header), sides={}, verdicts=(), media={})
    if columns.is_predictions:
        return columns
    if not data.context:
        columns = dataclasses.replace(columns, context=(), finds_context=False)
    taken, ignored = columns.used(), set(map(fold, data.ignore))
    free = [name for name in first.header if name not in taken and fold(name) not in ignored]
    is_answered = columns.shape in ("prompt", "messages") and "label" not in columns.names
    if is_answered:
        columns = _with_conversation(columns, free, first, data, file)
    elif data.system and not columns.is_unlabeled:
        raise RequestError(
            f"data.system needs prompts or messages, and {file} is read as {columns.describe()}: drop it, "
            "or use data.context."
        )
    free = [name for name in free if name not in columns.used()]
    if not data.context and columns.shape != "text":
        context = tuple(name for name in free if fold(name) in _CONTEXT and not kind_of_value(first.values(name)))
        columns = dataclasses.replace(columns, context=context, finds_context=bool(context))
    if is_answered:
        columns = _with_verdicts(columns, free, first, file)
        if key == "data.train" and "response" in columns.names:
            columns = _with_one_answer(columns, free, first, data, file)
    if "label" in columns.names:
        form = label_form(first.values(columns.names["label"]), data.label_kind)
        columns = dataclasses.replace(columns, label_form=form)
    return _with_media(columns, [name for name in free if name not in columns.used()], first, file)


def _with_conversation(columns: Columns, free: list[str], first: FirstRows, data: Data, file: object) -> Columns:
    sides, system_text = {}, None
    for role, usual in _USUAL.items():
        found = [name for name in free if fold(name) in usual]
        if role == "system" and data.system:
            system_text = data.system if _is_sentence(data.system, first.header) else None
            found = [] if system_text else [find_column(data.system, first.header, "data.system", file)]
        elif role == "tools":  # a list of bare names declares nothing
            found = [name for name in found if _is_empty_or(first.values(name), lambda value: "{" in str(value))]
        elif role == "reasoning":  # it may only say whether, or how much
            found = [name for name in found if _is_empty_or(first.values(name), _is_reasoning)]
        elif role == "options":
            is_prompt = columns.shape == "prompt"
            found = [name for name in found if is_prompt and _is_empty_or(first.values(name), _are_options)]
        if len(found := [name for name in found if not is_blank(first.values(name))] or found[:1]) > 1:
            raise RequestError(
                f"{file} has several columns that could be the {role} ({listed(found)}): "
                f"leave all but one out, as with data.ignore={fold(found[-1])}."
            )
        if found:
            sides[role] = found[0]
    names = columns.names
    answers = usual_responses(free) if columns.shape == "messages" and "response" not in names else []
    if answers and any(map(ends_with_question, first.values(names["messages"]))):
        if answers[1:]:
            raise RequestError(
                f"{file} has several columns that could be the response ({listed(answers)}): "
                "choose one with data.response."
            )
        names = names | {"response": answers[0]}
    return dataclasses.replace(columns, names=names, sides=sides, system_text=system_text)


def _is_sentence(value: str, header: Sequence[str]) -> bool:
    return " " in value.strip() and not difflib.get_close_matches(fold(value), list(map(fold, header)), cutoff=0.8)


def _is_empty_or(values: list[Any], test: Any) -> bool:
    filled = [value for value in values if not is_blank(value)]
    return not filled or any(map(test, filled))


def _is_reasoning(value: Any) -> bool:
    return as_mark(value) is None and fold(str(value)[:20]) not in ("on", "off", "none", "low", "medium", "high")


def _are_options(value: Any) -> bool:
    value = parse_cell(value)
    if isinstance(value, dict):
        return isinstance(value.get("text"), list) or all(len(key) == 1 for key in value)
    return isinstance(value, str) or (isinstance(value, list) and not any(isinstance(v, dict | list) for v in value))


def _with_verdicts(columns: Columns, free: list[str], first: FirstRows, file: object) -> Columns:
    if columns.rejected:  # the pair itself says which answer is good
        return columns
    verdicts, grades = [], []
    for name in filter(may_judge, free):
        if verdict := verdict_of(name, first.values(name)):
            _refuse_class_of_answer(verdict, columns, first, file)
            verdicts.append(verdict)
        elif is_grade(name) and len({str(value) for value in first.values(name) if not is_blank(value)}) > 1:
            grades.append(name)
    return dataclasses.replace(columns, verdicts=tuple(verdicts), grades=tuple(grades))


def _refuse_class_of_answer(verdict: Verdict, columns: Columns, first: FirstRows, file: object) -> None:
    """Where 0 is always the answer "negative" and 1 "positive", honouring the marks would leave one class."""
    if "response" not in columns.names or fold(verdict.column) not in ("label", "labels", "rotulo"):
        return
    marks, answers = first.values(verdict.column), first.values(columns.names["response"])
    pairs = {(as_mark(mark), str(answer)) for mark, answer in zip(marks, answers, strict=False)}
    is_one_each = len(marks) > 8 and len(pairs) == len({m for m, _ in pairs}) == len({a for _, a in pairs}) == 2
    if is_one_each or any(fold(str(mark)) in ("positive", "negative") for mark in marks):
        raise RequestError(
            f"{file}: {verdict.column} may mark good and bad answers, or be a class. If it marks them, call the "
            f"column is_good; to train on every row, add data.ignore={fold(verdict.column)}."
        )


def _with_one_answer(columns: Columns, free: list[str], first: FirstRows, data: Data, file: object) -> Columns:
    """A list may be ranked answers, equally right ones, or what the model should write. Only the user knows."""
    name = columns.names["response"]
    is_meant = bool(data.response or data.chosen or columns.may_hold_several) and fold(name) not in _ALTERNATIVES
    cells = [value for value in first.values(name) if not is_blank(value)]
    values = cells if first.table.has_lists else list(map(parse_cell, cells))
    lists = [value for value in values if isinstance(value, list) and not as_turns(value, from_text=False)]
    if not first.table.has_lists and 2 * len(lists) <= len(values):  # an answer may happen to be code
        lists = []
    ranking = next((other for other in free if _RANKING.fullmatch(fold(other)) and _are_lists(first.values(other))), "")
    if lists and (ranking or (not data.response and any(map(_has_ranks, lists))) or fold(name) in _ALTERNATIVES):
        raise RequestError(
            f"{file}: a cell of {name} holds several answers{f', which {ranking} ranks' * bool(ranking)}. Keep the "
            "best in a column response, or the best and the worst in chosen and rejected, which job=dpo also reads."
        )
    if not is_meant and any(map(is_list_of_answers, lists)):
        raise RequestError(f"{file}: {several_answers(name)}.")
    return dataclasses.replace(columns, refuses_lists=not is_meant)


def is_list_of_answers(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(item) is str for item in value)


def several_answers(name: str) -> str:
    return (
        f"a cell of {name} holds several answers, in a list. If they are ranked, put them in the columns chosen and "
        "rejected; if all are right, call the column references; if the model should write the list, add "
        f"data.response={fold(name)}"
    )


def _are_lists(values: list[Any]) -> bool:
    return any(isinstance(value, list) or (isinstance(value, str) and value.startswith("[")) for value in values)


def _has_ranks(answers: list[Any]) -> bool:
    objects = [answer for answer in answers if isinstance(answer, dict)]
    return squad_texts(answers) is None and any(
        each.keys() & _RANK_KEYS and each.keys() & _ANSWER_KEYS for each in objects
    )


def _refuse_contest(header: Sequence[str], data: Data, file: object, key: str) -> None:
    rivals = [name for name in header if _RIVAL.fullmatch(fold(name))]
    winners = [name for name in header if _WINNER.fullmatch(fold(name))]
    has_own = data.chosen or data.text or data.label or "chosen" in map(fold, header) or usual_responses(header)
    if rivals[1:] and winners and key != "data.unlabeled" and not has_own:
        raise RequestError(
            f"{file} has rival answers ({listed(rivals)}), and {winners[0]} says which is better: sort them into the "
            f"columns chosen and rejected. To train on one column whichever won, name it with data.response and add "
            f"data.ignore=[{','.join(map(fold, winners))}]."
        )


def _with_media(columns: Columns, unused: list[str], first: FirstRows, file: object) -> Columns:
    """A column of such a name may be empty, as in the rows of text alone of a mixed data set."""
    media = {name: kind for name in unused if (kind := kind_of_name(name) or first.table.media.get(name))}
    others = [name for name in unused if name not in media]
    rows = first.rows(others, _ROWS_FOR_MEDIA) if others and columns.shape != "text" else []
    for name in others:
        kinds = [kind_of_value(row[name]) for row in rows if not is_blank(row.get(name))]
        if kinds and all(kinds):
            media[name] = str(kinds[0])
    for name, kind in media.items():
        if any(has_medium(row.get(name)) for row in first.rows([name], 1)):
            raise RequestError(f"{file} has the column {name}, and {not_read(kind, name)}.")
    return dataclasses.replace(columns, media=media)


def has_medium(value: Any) -> bool:
    return not is_blank(value) and not (isinstance(value, bool | str) and as_mark(value) is False and value != "0")
