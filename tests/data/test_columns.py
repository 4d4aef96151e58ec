import json

import pytest

from launcher.api import RequestError
from retorta_ml.data.examples import Example
from retorta_ml.data.reading import SAMPLE

CHAT = [{"role": "user", "content": "Oi"}, {"role": "assistant", "content": "Olá"}]
PAIR = Example(prompt="a", response="b")


@pytest.mark.parametrize(
    ("row", "keys", "expected"),
    [
        ({"prompt": "a", "answer": "b"}, {}, PAIR),
        ({"input": "a", "target": "b"}, {}, PAIR),
        ({"question": "a", "answer": "b", "text": "c", "label": "d"}, {}, PAIR),
        ({"instruction": "a", "output": "b"}, {}, PAIR),
        ({"pergunta": "a", "resposta": "b"}, {}, PAIR),
        ({"Instrução": "a", "SAÍDA": "b"}, {}, PAIR),
        ({"Dúvida do cliente": "a", "resposta": "b"}, {"prompt": "duvida_do_cliente"}, PAIR),
        ({"pergunta": "a", "fala": "b"}, {"response": "fala"}, PAIR),
        ({"text": "a", "summary": "b"}, {"response": "summary"}, PAIR),
        ({"text": "a", "id": 1}, {}, Example(text="a")),
        ({"text": "a", "label": 1}, {}, Example(text="a", label="1")),
        ({"text": "a", "label": 1}, {"text": "text"}, Example(text="a")),
        ({"texto": "a", "tema": "bar "}, {"label": "tema"}, Example(text="a", label="bar")),
        ({"text": "a", "menu": "m"}, {"context": ["menu"]}, Example(text="m\n\na")),
        ({"prompt": "Oi", "messages": CHAT}, {}, Example(messages=CHAT)),
        ({"messages": json.dumps(CHAT)}, {}, Example(messages=CHAT)),
        (
            {"conversations": [{"from": "human", "value": "Oi"}, {"from": "gpt", "value": "Olá"}]},
            {},
            Example(messages=CHAT),
        ),
        (
            {"messages": [{"role": "User", "content": [{"type": "text", "text": "Oi"}]}, CHAT[1]]},
            {},
            Example(messages=CHAT),
        ),
        (
            {"messages": CHAT, "menu": "m"},
            {"context": ["menu"]},
            Example(messages=[{"role": "user", "content": "m\n\nOi"}, CHAT[1]]),
        ),
        ({"prompt": " A ", "response": "B\n"}, {"normalize": ["lower", "strip"]}, PAIR),
        ({"prompt": " A ", "response": "B"}, {"normalize": ["lower"]}, Example(prompt=" a ", response="b")),
    ],
)
def test_shapes_and_names(save, read, row, keys, expected):
    assert list(read(save("a.jsonl", [row]), **keys)) == [expected]


def test_alpaca_keeps_its_input(save, read):
    rows = [{"instruction": "a", "input": text, "output": "b", "text": "c"} for text in ("x", "")]
    reader = read(save("a.jsonl", rows))
    assert [example.prompt for example in reader] == ["a\n\nx", "a"]
    assert reader.columns.describe() == "prompt=instruction + input, response=output (not used: text)"


def test_alpaca_keeps_an_input_that_first_appears_late(save, pairs):
    row = {"instruction": "a", "output": "b"}
    assert pairs(save("a.jsonl", [row] * 1500 + [row | {"input": "x"}]))[-1] == ("a\n\nx", "b")


def test_an_input_named_as_context_comes_once(save, pairs):
    path = save("a.jsonl", [{"instruction": "a", "input": "x", "output": "b"}])
    assert pairs(path, context=["input"]) == [("x\n\na", "b")]


def test_a_menu_is_the_same_context_in_json_and_in_a_cell(save, pairs):
    in_json = save("a.jsonl", '{"menu": {"pão": [1.50, null]}, "dia": 2, "prompt": "a", "response": "b"}')
    in_cell = save("a.csv", 'Menu;dia;prompt;response\n"{""pão"": [1.50, null]}";2;a;b\n')
    for path in in_json, in_cell:
        assert pairs(path, context=["menu", "dia"]) == [('{"pão": [1.50, null]}\n\n2\n\na', "b")]


def test_a_chat_without_an_answer_is_counted(save, read):
    reader = read(save("a.jsonl", [{"messages": CHAT}, {"messages": CHAT[:1]}, {"messages": None}]))
    assert (len(list(reader)), reader.skipped) == (1, {"no assistant message": 2})


def test_the_built_in_sample_reads_whole(read):
    reader = read(SAMPLE)
    assert next(iter(reader)).prompt == "O que é um cluster?"
    assert (reader.columns.shape, len(list(reader)) > 10, reader.skipped) == ("prompt", True, {})


@pytest.mark.parametrize(
    ("row", "keys", "message"),
    [
        ({"a": 1, "b": 2}, {}, r"\(it has a, b\): say which to use with data.prompt"),
        ({"question": 1, "text": 2}, {}, "set data.response to one of question, text"),
        ({"prompt": 1, "answer": 2, "output": 3}, {}, r"could be the response \(answer, output\)"),
        ({"prompt": 1, "answer": 2, "menu": 3}, {"context": ["menus"]}, "data.context: did you mean menu"),
        ({"a": 1, "b": 2}, {"prompt": "a", "text": "b"}, "data.prompt and data.text do not go together"),
        ({"a": 1, "b": 2}, {"prompt": "a", "response": "a"}, "a is named twice"),
        ({"text": CHAT}, {}, "line 1: a cell holds chat messages"),
        ({"text": "a", "label": [1, 0, 2, 2]}, {}, "line 1: the label has a number for each token"),
        ({"id": 1, "messages": ["Oi"]}, {}, "line 1: the messages are not a list of objects"),
        ({"messages": "[{'role': 'user'"}, {}, "line 1, the cell with the messages: it is not valid JSON"),
        ({"messages": [{"role": "chef", "content": "a"}]}, {}, "line 1: the role chef is not known"),
        ({"messages": [{"role": "user", "text": "a"}]}, {}, "line 1: a message has the keys role, text"),
    ],
)
def test_doubt_is_refused(save, read, row, keys, message):
    with pytest.raises(RequestError, match=message):
        read(save("a.jsonl", [row]), **keys)
