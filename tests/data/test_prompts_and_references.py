"""data.unlabeled, several references for a prompt, and a run's predictions as data."""

import csv
import io
import json

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings, strategies as st

from launcher.api import Config, Data, RequestError
from retorta_ml.data.examples import Example
from retorta_ml.data.reading import open_readers
from retorta_ml.data.references import parse_cell
from retorta_ml.stages.preview import show_data

USER, ASSISTANT = {"role": "user", "content": "Oi"}, {"role": "assistant", "content": "Olá"}
SQUAD = {"text": ["b", "c", "b"], "answer_start": [1, 2, 3]}
TWO = Example("a", "b", other_responses=["c"])


def as_csv(rows):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize(
    ("row", "keys", "expected"),
    [
        ({"Pergunta": "a", "id": 1}, {}, Example("a")),
        ({"texto": "a", "id": 1}, {}, Example("a")),
        ({"Dúvida do cliente": "a"}, {}, Example("a")),
        ({"dúvida": "a", "menu": "m"}, {"context": ["menu"]}, Example("m\n\na")),
        ({"dúvida": "a", "question": "x"}, {"prompt": "duvida", "response": "fala"}, Example("a")),
        ({"review": "a", "id": 1}, {"text": "review", "label": "nota"}, Example("a")),
        ({"instruction": "a", "input": "x", "text": "y"}, {}, Example("a\n\nx")),
        ({"prompt": " A ", "answer": "B"}, {"normalize": ["lower", "strip"]}, Example("a", "b")),
        ({"prompt": "a", "answer": None}, {}, Example("a")),
        ({"prompt": "a", "answers": ["b", "c"]}, {}, TWO),
        ({"text": "a", "label": "spam "}, {}, Example("a", label="spam")),
        ({"text": "a", "label": ""}, {}, Example("a")),
        ({"text": "a", "question": "x", "label": 1}, {}, Example("a", label="1")),
        ({"text": "a", "summary": "b"}, {"response": "summary"}, Example("a", "b")),
        ({"messages": [USER]}, {}, Example(messages=[USER])),
        ({"messages": [USER, ASSISTANT | {"content": ""}]}, {}, Example(messages=[USER])),
        ({"messages": [USER, ASSISTANT]}, {}, Example(messages=[USER, ASSISTANT])),
        ({"messages": [USER], "reference": "b"}, {}, Example(response="b", messages=[USER])),
    ],
)
def test_prompts_are_found_and_keep_their_reference(save, read, row, keys, expected):
    assert list(read(save("a.jsonl", [row]), "data.unlabeled", **keys)) == [expected]


def test_every_format_gives_the_same_prompts(save, read, tmp_path):
    prompts = ["Tem pão, ou não?", "007", 'Diga "oi"']
    rows = [{"pergunta": prompt} for prompt in prompts]
    book = openpyxl.Workbook()
    for cell in ["pergunta", *prompts]:
        book.active.append([cell])
    book.save(tmp_path / "a.xlsx")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    save("a.txt", "\r\n\r\n".join(prompts).encode("utf-16")), save("a.csv", as_csv(rows)), save("a.jsonl", rows)
    assert list(read(tmp_path / "a.*", "data.unlabeled")) == [Example(prompt) for prompt in prompts] * 5


def test_lines_need_none_of_the_training_file_s_columns(save, read):
    assert list(read(save("a.txt", "a\n"), "data.unlabeled", prompt="dúvida", response="fala")) == [Example("a")]


def test_only_a_row_without_a_prompt_is_skipped(save, read):
    reader = read(save("a.csv", "prompt,answer\na,\n,b\nc,d\n"), "data.unlabeled")
    assert (list(reader), reader.skipped) == ([Example("a"), Example("c", "d")], {"no prompt": 1})


@pytest.mark.parametrize(
    ("name", "content", "keys", "message"),
    [
        ("a.txt", "\n \n", {}, "is empty"),
        ("a.csv", "prompt\n", {}, "has a header but no rows"),
        ("a.csv", "id,dúvida\n1,a\n", {}, "set data.prompt to one of id, dúvida"),
        ("a.csv", "id,dúvida\n1,a\n", {"prompt": "duvidas"}, "did you mean dúvida"),
        ("a.csv", "resposta\nb\n", {}, "no column with a usual name for the prompt"),
        ("a.csv", "Tem pão?\nTem café?\n", {}, "looks like a prompt.*add the header"),
        ("a.txt", "a\n", {"context": ["menu"]}, "no column menu for data.context"),
        ("a.jsonl", [{"messages": [ASSISTANT]}], {}, "no user message: 1"),
        ("a.csv", "prompt,answers\na,['b' 'c']\n", {}, "line 2: the list of answers cannot be read"),
        ("a.csv", "prompt;answers\na;[“b”, “c”]\n", {}, "line 2: the list of answers cannot be read"),
    ],
)
def test_doubtful_prompts_are_refused(save, read, name, content, keys, message):
    with pytest.raises(RequestError, match=message):
        read(save(name, content), "data.unlabeled", **keys)


@pytest.mark.parametrize(
    ("column", "cell", "keys"),
    [
        ("references", ["b", " ", "c"], ["data.train", "data.test"]),
        ("Respostas", ["b", "c"], ["data.valid", "data.test", "data.unlabeled"]),
        ("answers", SQUAD, ["data.train", "data.test"]),
        ("answers", [{"text": "b", "answer_start": 1}, {"text": "c"}], ["data.train", "data.test"]),
    ],
)
def test_several_references(save, read, tmp_path, column, cell, keys):
    row = {"question": "a", column: cell}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "a.parquet")
    files = [save("a.jsonl", [row]), save("a.csv", as_csv([row | {column: json.dumps(cell)}])), tmp_path / "a.parquet"]
    for file in (*files, save("pandas.csv", as_csv([row]))):
        for key in keys:
            assert list(read(file, key)) == [TWO]


@pytest.mark.parametrize(
    ("row", "key", "keys", "response"),
    [
        ({"answers": ["b", "c"]}, "data.train", {}, '["b", "c"]'),
        ({"references": ["b", "c"]}, "data.train", {"response": "references"}, '["b", "c"]'),
        ({"output": ["b", "c"]}, "data.test", {}, '["b", "c"]'),
        ({"output": {"text": ["b"]}}, "data.test", {}, '{"text": ["b"]}'),
        ({"answers": [{"text": "b", "kind": "c"}]}, "data.test", {}, '[{"text": "b", "kind": "c"}]'),
        ({"answers": "[1, 2]"}, "data.test", {}, "[1, 2]"),
        ({"answer": "b", "references": ["a book"]}, "data.test", {}, "b"),
    ],
)
def test_other_lists_are_one_answer(save, read, row, key, keys, response):
    assert list(read(save("a.jsonl", [{"prompt": "a"} | row]), key, **keys)) == [Example("a", response)]


def test_a_model_that_learns_lists_is_judged_by_lists(save):
    lists, plain = (str(save(f"{n}.jsonl", [{"prompt": "a", "answers": c}])) for n, c in enumerate((["b", "c"], "b")))
    assert list(open_readers(Data(train=lists, valid=lists))["valid"]) == [Example("a", '["b", "c"]')]
    assert list(open_readers(Data(train=plain, valid=lists))["valid"]) == [TWO]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.text(st.sampled_from("'\" \\\n,[]{}aã"), max_size=5), max_size=4))
def test_a_list_in_a_cell_comes_back(texts):
    assert parse_cell(json.dumps(texts)) == parse_cell(repr(texts)) == texts


PREDICTIONS = [
    {"row": 0, "prompt": "a", "prediction": "b", "reference": "x", "references": ["x", "y"], "finished": True},
    {"row": 1, "prompt": "c", "prediction": "\n\n", "finished": True},
    {"row": 2, "prompt": "d", "prediction": "cut of", "finished": False},
    {"row": 3, "prompt": "Oi", "messages": [USER, ASSISTANT, USER], "prediction": "Olá", "finished": True},
]


@pytest.mark.parametrize("keys", [{}, {"prompt": "dúvida", "response": "fala", "context": ["menu"]}])
def test_predictions_are_learned_if_they_are_whole(save, read, keys):
    reader = read(save("predictions.jsonl", PREDICTIONS), **keys)
    assert list(reader) == [Example("a", "b"), Example(messages=[USER, ASSISTANT] * 2)]
    assert reader.skipped == {"empty answer": 1, "unfinished answer": 1}


def test_predictions_are_asked_again_with_their_own_references(save, read):
    assert list(read(save("predictions.jsonl", PREDICTIONS), "data.unlabeled")) == [
        Example("a", "x", other_responses=["y"]),
        Example("c"),
        Example("d"),
        Example(messages=[USER, ASSISTANT, USER]),
    ]


def test_predictions_with_a_probability_are_classes(save, read):
    path = save("a.jsonl", [{"row": 0, "prompt": "a", "prediction": "spam", "reference": "ham", "probability": 0.9}])
    assert list(read(path)) == [Example(text="a", label="spam")]
    assert list(read(path, label="reference")) == [Example(text="a", label="ham")]


def test_predictions_that_passed_through_a_spreadsheet(save, pairs):
    assert pairs(save("a.csv", "prompt;prediction;reference;finished\na;b;x;VERDADEIRO\nc;d;y;FALSO\n")) == [("a", "b")]


def test_predictions_go_with_conversations_and_not_with_classes(save):
    train = str(save("a.jsonl", PREDICTIONS[:1]))
    assert len(open_readers(Data(train=train, valid=str(save("b.jsonl", [{"messages": [USER, ASSISTANT]}]))))) == 2
    with pytest.raises(RequestError, match="give both the same columns"):
        open_readers(Data(train=train, valid=str(save("c.csv", "text,label\na,b\n"))))


def test_predictions_that_all_were_cut_off_are_refused(save, read):
    with pytest.raises(RequestError, match=r"unfinished answer: 1\).*higher generate.max_new_tokens"):
        read(save("a.jsonl", PREDICTIONS[2:3]))


@pytest.mark.parametrize(("name", "count"), [("unlabeled", "2 examples,"), ("test", "1 examples (rows skipped")])
def test_a_file_is_shown_without_training_data(save, capsys, name, count):
    path = save("a.jsonl", [{"prompt": "a", "answers": ["b", "c"]}, {"prompt": "d"}])
    config = Config(data=Data(**{name: str(path)}))
    show_data(config, None)
    shown = capsys.readouterr().out
    assert f"{name}: {count}" in shown
    assert "1 with a reference, 1 with several\n  The first asks: a\n  Right: b\n  Right: c" in shown
    show_data(config, None, as_json=True)
    assert capsys.readouterr().out.startswith('{"prompt": "a", "response": "b", "other_responses": ["c"]}\n')
