"""Rows as they are published. A column that changes what a row means is honoured or refused."""

import json
import textwrap

import pytest

from launcher.api import RequestError
from retorta_ml.data.examples import Example


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


SYSTEM = {"role": "system", "content": "Be brief."}
FUNCTION = {"name": "tide", "description": "High tide.", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": FUNCTION}]
ARGUMENTS = {"port": "Varn", "days": 2}
CALL = {"name": "tide", "arguments": ARGUMENTS}
CALLED = [
    user("When?"),
    assistant("", tool_calls=[{"type": "function", "function": CALL}]),
    {"role": "tool", "content": "14:10", "name": "tide"},
    assistant("At 14:10."),
]


@pytest.fixture
def one(save, read):
    def one(row, **keys):
        (example,) = read(save("a.jsonl", [row]), **keys)
        return example

    return one


@pytest.mark.parametrize(
    ("column", "good", "bad"),
    [
        ("label", True, False),
        ("label", 1, 0),
        ("kto_tag", "True", "False"),
        ("correta", "sim", "não"),
        ("is_bad", 0, 1),
    ],
)
def test_answers_that_are_marked_as_bad_are_skipped(save, read, column, good, bad):
    marks = {"Eight.": good, "Eleven.": bad}
    file = save("a.jsonl", [{"prompt": "Legs?", "completion": text, column: mark} for text, mark in marks.items()])
    reader = read(file)
    assert [example.response for example in reader] == ["Eight."]
    assert reader.skipped == {f"marked as bad in {column}": 1}
    assert len(list(read(file, ignore=[column]))) == 2


def test_a_mark_that_first_appears_far_down_is_honoured(save, read):
    rows = [{"prompt": f"{n}?", "response": "Good."} for n in range(1200)]
    reader = read(save("a.jsonl", [*rows, {"prompt": "?", "response": "Bad.", "label": False}]))
    assert {example.response for example in reader} == {"Good."}


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "A metal?", "chosen": "Copper.", "rejected": "Wool."},
        {"pergunta": "A metal?", "escolhida": "Copper.", "rejeitada": "Wool."},
        {"prompt": [user("A metal?")], "chosen": [assistant("Copper.")], "rejected": [assistant("Wool.")]},
        {"chosen": [user("A metal?"), assistant("Copper.")], "rejected": [user("A metal?"), assistant("Wool.")]},
        {
            "prompt": "A metal?",
            "chosen": [user("A metal?"), assistant("Copper.")],
            "rejected": [user("A metal?"), assistant("Wool.")],
            "messages": [user("A metal?"), assistant("Copper.")],
        },
        {"chosen": "\n\nHuman: A metal?\n\nAssistant: Copper.", "rejected": "\n\nHuman: A metal?\n\nAssistant: Wool."},
        {"chosen": "A metal? Copper.", "rejected": "A metal? Wool."},
        {
            "conversations": [{"from": "human", "value": "A metal?"}],
            "chosen": {"from": "gpt", "value": "Copper."},
            "rejected": {"from": "gpt", "value": "Wool."},
        },
    ],
)
def test_preferences(one, row):
    example = one(row)
    assert (example.question(), example.references(), example.rejected) == ("A metal?", ["Copper."], assistant("Wool."))


def test_preferences_under_other_names(one):
    example = one({"q": "A metal?", "a": "Copper.", "b": "Wool."}, prompt="q", chosen="a", rejected="b")
    assert example == Example("A metal?", "Copper.", rejected=assistant("Wool."))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"instruction": "A metal?", "output": ["Copper.", "Wool."]}, "holds several answers"),
        ({"prompt": "?", "response_a": "a", "response_b": "b", "winner": "a"}, "rival answers"),
        ({"image": "1.png", "question": "Colour?", "answer": "Red."}, "images are not read.*data.ignore=image"),
        ({"file": "1.wav", "question": "Who?", "answer": "Ana."}, "audio is not read.*data.ignore=file"),
        ({"messages": [user([{"type": "image"}, {"type": "text", "text": "?"}]), assistant("Red.")]}, "images are not"),
        ({"messages": [user("?"), assistant("a", weight=0.5)]}, "either trained or not"),
    ],
)
def test_what_cannot_be_honoured_is_refused(one, row, message):
    with pytest.raises(RequestError, match=message):
        one(row)


def test_the_text_beside_an_image_is_read_when_asked(one):
    assert one({"image": "1.png", "question": "Colour?", "answer": "Red."}, ignore=["image"]) == Example(
        "Colour?", "Red."
    )


def test_system_and_history_become_turns(one):
    row = {
        "system": "Be brief.",
        "history": [["First?", "Six."]],
        "instruction": "Last?",
        "input": "",
        "output": "Nine.",
    }
    assert one(row).messages == [SYSTEM, user("First?"), assistant("Six."), user("Last?"), assistant("Nine.")]


@pytest.mark.parametrize("system", ["persona", "Be brief."])
def test_data_system_is_a_column_or_a_sentence(one, system):
    row = {"persona": "Be brief.", "prompt": "Last?", "response": "Nine."}
    assert one(row, system=system).messages == [SYSTEM, user("Last?"), assistant("Nine.")]


def test_a_context_is_read_before_its_question(one, save, read):
    expected = Example("It closed in 1934.\n\nWhen?", "1934")
    row = {"context": "It closed in 1934.", "question": "When?"}
    assert one(row | {"response": "1934"}) == expected
    assert one(row | {"answers": {"text": ["1934"], "answer_start": [13]}}) == expected
    questions = [{"question": "When?", "answers": [{"text": "1934", "answer_start": 13}]}]
    squad = {
        "version": "1.1",
        "data": [{"title": "Mill", "paragraphs": [{"context": row["context"], "qas": questions}]}],
    }
    assert list(read(save("squad.json", json.dumps(squad)))) == [expected]


def test_the_choices_of_a_question_are_read_with_it(one):
    assert one({"question": "Red?", "choices": ["sky", "rose"], "answer": "B"}).prompt == "Red?\n\nA. sky\nB. rose"


@pytest.mark.parametrize(
    "turns",
    [
        CALLED[1:3],
        [assistant(None, tool_calls=[{"function": CALL | {"arguments": json.dumps(ARGUMENTS)}}]), CALLED[2]],
        [assistant(None, function_call=CALL | {"arguments": json.dumps(ARGUMENTS)}), CALLED[2] | {"role": "function"}],
        [{"from": "function_call", "value": json.dumps(CALL)}, {"from": "observation", "value": "14:10"}],
        [
            assistant([{"type": "tool_use", "name": "tide", "input": ARGUMENTS}]),
            user([{"type": "tool_result", "content": "14:10"}]),
        ],
    ],
)
@pytest.mark.parametrize("tools", [TOOLS, json.dumps([FUNCTION])])
def test_tools_and_their_calls(one, turns, tools):
    assert one({"tools": tools, "messages": [CALLED[0], *turns, CALLED[3]]}) == Example(messages=CALLED, tools=TOOLS)


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [user("91?"), assistant("No.", reasoning_content="7 x 13.")]},
        {"messages": [user("91?"), assistant("No.", thinking="7 x 13.")]},
        {
            "messages": [
                user("91?"),
                assistant([{"type": "thinking", "thinking": "7 x 13."}, {"type": "text", "text": "No."}]),
            ]
        },
        {"question": "91?", "reasoning": "7 x 13.", "answer": "No."},
    ],
)
def test_reasoning(one, row):
    assert one(row).messages == [user("91?"), assistant("No.", reasoning_content="7 x 13.")]


def test_an_answer_of_weight_0_is_read_and_marked(one):
    turns = [user("6 x 7?"), assistant("48.", weight=0), user("Again."), assistant("42.")]
    assert one({"messages": [*turns[:3], assistant("42.", weight=1)]}).messages == turns


@pytest.mark.parametrize(
    ("label", "keys", "labels", "score"),
    [
        (["travel", "food"], {}, ["food", "travel"], None),
        ("['travel', 'food']", {}, ["food", "travel"], None),
        ("travel; food", {"label_kind": "classes"}, ["food", "travel"], None),
        ([1, 0, 1], {}, ["0", "2"], None),
        ([], {"label_kind": "classes"}, [], None),
        ("4,5", {"label_kind": "score"}, None, 4.5),
    ],
)
def test_several_classes_and_scores(one, label, keys, labels, score):
    example = one({"text": "Bread by boat.", "label": label}, **keys)
    assert (example.labels, example.score) == (labels, score)


def test_files_of_different_shapes_are_mixed(save, read, tmp_path):
    save("a.csv", "q,a\nWhen?,Six.\n")
    save("b.jsonl", [{"messages": [user("Hi."), assistant("Hello.")]}])
    save("c.txt", "The ferry leaves.\n")
    reader = read(tmp_path, prompt="q", response="a")
    expected = [
        Example("When?", "Six."),
        Example(messages=[user("Hi."), assistant("Hello.")]),
        Example(text="The ferry leaves."),
    ]
    assert (list(reader), reader.first_examples(9), reader.columns.shape) == (expected, expected, "messages")
    save("d.csv", "text,label\nRye.,food\n")
    with pytest.raises(RequestError, match=r"d\.csv is read as .*no one model learns from"):
        read(tmp_path, prompt="q", response="a")


def test_a_key_that_names_no_column_of_any_file_is_refused(save, read, tmp_path):
    for name in ("a.csv", "b.csv"):
        save(name, "prompt,response\nWhen?,Six.\n")
    with pytest.raises(RequestError, match="no column respnse"):
        read(tmp_path, response="respnse")


@pytest.mark.parametrize(
    "rows",
    [
        [("How wide?", '12" at most'), ('"Slack" water?', "A pause")],
        [("Opens?", '"'), ("Inches?", '"'), ("It said?", '"Closed"')],
        [("It said?", '"Closed"'), ("And then?", "Nothing")],
    ],
)
def test_tsv_without_quoting_keeps_its_quotes(save, pairs, rows):
    assert pairs(save("a.tsv", "".join(f"{a}\t{b}\n" for a, b in [("question", "answer"), *rows]))) == rows


def test_tsv_that_a_spreadsheet_quoted(save, pairs):
    assert pairs(save("a.tsv", 'question\tanswer\nTwo?\t"one\ntwo"\nSaid?\t"""Hi"""\n')) == [
        ("Two?", "one\ntwo"),
        ("Said?", '"Hi"'),
    ]
    assert pairs(save("b.tsv", 'question\tanswer\n"So, now?"\tYes\n')) == [("So, now?", "Yes")]


PARAGRAPHS = [
    "The ferry at Varn leaves when the water covers the third step of the quay, and not by any clock. Visitors find "
    "this hard to believe, and most of them miss it once before they learn.",
    "The baker, who has never missed it, sends the morning's loaves across in a tin trunk. The trunk comes back in the "
    "evening with eggs in it, and nobody remembers who began the exchange.",
]


@pytest.mark.parametrize("between", ["\n\n", "\n"])
@pytest.mark.parametrize("width", [50, 72, 80])
def test_wrapped_prose_is_read_by_paragraphs(save, read, width, between):
    file = save("a.txt", between.join(textwrap.fill(paragraph, width) for paragraph in PARAGRAPHS))
    texts = [example.text for example in read(file)]
    assert " ".join(texts) == " ".join(PARAGRAPHS)
    assert texts == PARAGRAPHS or between == "\n"  # where a paragraph that ends in a full line runs on


@pytest.mark.parametrize(
    "line", ["The ferry number {} leaves the quay at six.", "when does the ferry number {} leave the quay"]
)
def test_a_sentence_a_line_stays_so(save, read, line):
    lines = [line.format(number) for number in range(9)]
    assert [example.text for example in read(save("a.txt", "\n".join(lines)))] == lines


CARD = """---
configs:
- config_name: english
  {default}
  data_files:
  - split: train
    path: a-*.jsonl
  - split: test
    path: [b.jsonl]
- config_name: no
  data_dir: north
---
"""


@pytest.fixture
def texts(save, read, tmp_path):
    for name in ("a-1", "a-2", "b", "north/train", "north/test"):
        save(f"{name}.jsonl", [{"text": name}])
    save("README.md", CARD.format(default="default: true"))
    return lambda path="", key="data.train": [example.text for example in read(tmp_path / path, key)]


def test_a_card_names_the_subsets_and_splits(texts):
    assert (texts(), texts(key="data.test"), texts("english/test")) == (["a-1", "a-2"], ["b"], ["b"])
    assert (texts("no"), texts("no", "data.test")) == (["north/train"], ["north/test"])
    with pytest.raises(RequestError, match=r"no file of that split \(it has train, test\)"):
        texts(key="data.valid")


def test_a_card_without_a_default_lists_its_subsets(texts, save):
    save("README.md", CARD.format(default=""))
    with pytest.raises(RequestError, match=r"several subsets \(english, no\)"):
        texts()
