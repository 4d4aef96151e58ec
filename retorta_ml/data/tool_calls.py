"""Tools and the calls to them, from their several spellings to the one that chat templates read."""

import re
from typing import Any

from launcher.api import RequestError
from retorta_ml.data.cell_values import BadCell, as_plain, first_of, is_blank, without_nulls
from retorta_ml.data.references import parse_structure

Call = dict[str, Any]

_ARGUMENTS = ("arguments", "args", "parameters", "input")
_TAGGED = re.compile(r"<(tool_call|function_?call)>(.*?)(?:</\1>|\Z)", re.DOTALL)
_REASONING = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)
_CALL = '{"name": "...", "arguments": {...}}'


def read_calls(value: Any, *, fills_gaps: bool) -> list[Call]:
    """With `fills_gaps`, a null among the arguments is only the place of another call's argument."""
    if is_blank(value):
        return []
    if isinstance(value, str):
        return read_calls(_parsed(value, "a tool call", _CALL), fills_gaps=False)
    if isinstance(value, list):
        return [call for item in value for call in read_calls(item, fills_gaps=fills_gaps)]
    function = first_of(value, "function") if isinstance(value, dict) else None
    function = function if isinstance(function, dict) else value
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str) or not name:
        raise BadCell(f"a tool call has no name; write it as {_CALL}")
    arguments = first_of(function, *_ARGUMENTS)
    if isinstance(arguments, str):
        arguments = None if is_blank(arguments) else _parsed(arguments, f"the call of {name}", _CALL)
    elif fills_gaps:
        arguments = without_nulls(arguments)
    if not isinstance(arguments, dict) and not is_blank(arguments):
        raise BadCell(f"the arguments of {name} are not an object; write the call as {_CALL}")
    call = {"type": "function", "function": as_plain({"name": name, "arguments": arguments or {}})}
    identifier = first_of(value, "call_id", "id", "toolUseId")
    return [{"id": str(identifier), **call} if identifier else call]


def split_calls(text: str) -> tuple[str, list[Call]]:
    """Of a turn that is a call: what it says first, and the calls, which may stand in tags."""
    if tagged := [body for _, body in _TAGGED.findall(text)]:
        return _TAGGED.sub("", text).strip(), read_calls(tagged, fills_gaps=False)
    said = found[0] if (found := _REASONING.match(text)) else ""
    return said.strip(), read_calls(text[len(said) :], fills_gaps=False)


def calls_in_answer(text: str, tools: list[dict[str, Any]]) -> list[Call]:
    """If an answer is nothing but calls of these tools, in JSON."""
    if not text.lstrip().startswith(("[", "{")):
        return []
    try:
        written = parse_structure(text, "the answer")
        calls = read_calls(written, fills_gaps=False)
    except (BadCell, RequestError):
        return []
    known, keys = set(tool_names(tools)), {"id", "type", "function", "name", *_ARGUMENTS}
    items = written if isinstance(written, list) else [written]
    is_bare = all(isinstance(item, dict) and item.keys() <= keys for item in items)
    return calls if is_bare and all(call["function"]["name"] in known for call in calls) else []


def read_tools(value: Any, *, fills_gaps: bool) -> list[dict[str, Any]]:
    if is_blank(value):
        return []
    if isinstance(value, str):
        return read_tools(_parsed(value, "the cell with the tools", "a list of JSON schemas"), fills_gaps=False)
    if isinstance(value, list):
        return [tool for item in value for tool in read_tools(item, fills_gaps=fills_gaps)]
    tool = as_plain(without_nulls(value, but=() if fills_gaps else ("default", "const")))
    if not isinstance(tool, dict):
        tool = {}
    if declared := first_of(tool, "functionDeclarations", "function_declarations", "toolSpec"):
        return read_tools(declared, fills_gaps=False)
    function = tool["function"] if "function" in tool else {key: item for key, item in tool.items() if key != "type"}
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadCell('a tool has no name; write it as {"name": "...", "description": "...", "parameters": {...}}')
    function = {"parameters" if key in ("input_schema", "inputSchema") else key: item for key, item in function.items()}
    if isinstance(schema := function.get("parameters"), str):
        schema = {} if is_blank(schema) else _parsed(schema, f"the schema of {function['name']}", "JSON")
        function["parameters"] = as_plain(schema)
    return [{"type": "function", "function": function}]


def tool_names(tools: list[dict[str, Any]]) -> list[str]:
    return [tool["function"]["name"] for tool in tools]


def _parsed(text: str, what: str, form: str) -> Any:
    try:
        value = parse_structure(text, what)
        value = parse_structure(value, what) if type(value) is str else value  # saved as JSON twice over
    except RequestError:
        value = None
    if not isinstance(value, dict | list):
        raise BadCell(f"{what} is not valid JSON ({' '.join(text[:40].split())}); write it as {form}")
    return value
