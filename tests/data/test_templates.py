"""The rule: each answer is trained once, after the tokens that the model sees when asked, and nothing else is."""

import functools
import importlib.util
import itertools
import re
from pathlib import Path

import pytest
from hypothesis import given, strategies as st

import tiny
from launcher.api import RequestError
from retorta_ml.data.examples import Example
from retorta_ml.data.tokenizing import IGNORED, Encoder

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "tide",
            "description": "The next high tide.",
            "parameters": {
                "type": "object",
                "properties": {"port": {"type": "string", "description": "Where."}},
                "required": ["port"],
            },
        },
    }
]
CALL = {"id": "call00000", "type": "function", "function": {"name": "tide", "arguments": {"port": "Varn"}}}
ASK, SAY = ({"role": role, "content": text} for role, text in (("user", "When?"), ("assistant", "At six.")))


@functools.cache
def _tokenizer():
    return tiny.make_tokenizer()


def with_template(template):
    tokenizer = _tokenizer()
    tokenizer.chat_template = template
    return tokenizer


def answers_of(tokenizer, messages, tools=None):
    """For each trained stretch, the ids before it and its own."""
    found = []
    for encoded in Encoder(tokenizer, "causal", 10**5).encode([Example(messages=messages, tools=tools)]):
        ids, labels = [*encoded.inputs.tolist(), int(encoded.targets[-1])], [IGNORED, *encoded.targets.tolist()]
        for is_trained, run in itertools.groupby(range(len(ids)), key=lambda index: labels[index] != IGNORED):
            if is_trained and (places := list(run)):
                assert [labels[place] for place in places] == [ids[place] for place in places]
                found.append((ids[: places[0]], [ids[place] for place in places]))
    return found


def trained(template, messages, tools=None):
    tokenizer = with_template(template)
    return [tokenizer.decode(answer) for _, answer in answers_of(tokenizer, messages, tools)]


def assert_rule(tokenizer, messages, tools=None):
    """Each text of `messages` must have a word of its own, such as w3a."""
    found = answers_of(tokenizer, messages, tools)
    turns = [index for index, turn in enumerate(messages) if turn["role"] == "assistant" and "weight" not in turn]
    assert len(found) == len(turns)
    for index, (before, answer) in zip(turns, found, strict=True):
        asked = tokenizer.apply_chat_template(messages[:index], tools=tools, add_generation_prompt=True)
        assert before == asked["input_ids"]
        own = re.findall(r"w\d+[a-z]", str(messages[index]))
        assert sorted(re.findall(r"w\d+[a-z]", tokenizer.decode(answer))) == sorted(own)
        assert answer[-1] in tokenizer.added_tokens_decoder


@st.composite
def templates(draw):
    """Out of the habits that published ones have."""

    def choose(*options):
        return draw(st.sampled_from(options))

    header = choose(
        "'<start>' + m.role + '\\n'", "m.role | upper + ': '", "'[' + m.role + ']'", "'### ' + m.role + '\\n\\n'"
    )
    content = choose(
        "m.content",
        "(m.content | trim)",
        "(m.content if loop.last else m.content.split('</think>')[-1])",
        "m.content.split('</think>')[-1]",
    )
    system = choose("loop.first", "loop.last and m.role == 'user'")
    end = choose("'<end>'", "'<end>\\n'", "' <end>'", "'\\n\\n'", "''")
    asks = choose("add_generation_prompt", "add_generation_prompt", "true")
    opens = choose("", "", "<think>\n", "<think></think>")
    return (
        "{% set system = messages[0].content + '\\n' if messages[0].role == 'system' else '' %}"
        + choose("", "{{ eos_token }}")
        + "{% for m in messages if m.role != 'system' %}"
        + f"{{{{ ({header}) + (system if {system} else '') + {content} + {end} }}}}{{% endfor %}}"
        + f"{{% if {asks} %}}{{% set m = {{'role': 'assistant'}} %}}{{{{ {header} }}}}{opens}{{% endif %}}"
        + choose("", "{% if not add_generation_prompt %}{{ eos_token }}{% endif %}")
    )


@st.composite
def conversations(draw):
    def text(word):
        return (
            draw(st.sampled_from(["", " ", "\n", "o ", "não "]))
            + word
            + draw(st.sampled_from(["", " ", ".", "\n\nSim"]))
        )

    messages = [{"role": "system", "content": text("w0s")}] if draw(st.booleans()) else []
    for number in range(draw(st.integers(1, 4))):
        thought = f"<think>{text(f'w{number}r')}</think>" if draw(st.booleans()) else ""
        answer = {"role": "assistant", "content": thought + text(f"w{number}a")}
        weight = {"weight": 0} if draw(st.integers(0, 4)) == 4 and number < 1 else {}
        messages += [{"role": "user", "content": text(f"w{number}q")}, answer | weight]
    messages[-1].pop("weight", None)
    return messages


@given(templates(), conversations())
def test_the_rule_holds_for_generated_templates_and_conversations(template, messages):
    assert_rule(with_template(template), messages)


def _published():
    """TRL ships those of widely used models."""
    folder = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    return [file for file in sorted(folder.glob("*.jinja")) if "training" not in file.name]


@pytest.mark.parametrize("file", _published(), ids=lambda file: file.stem)
def test_the_rule_holds_for_published_templates(file):
    source = file.read_text(encoding="utf-8")
    tokenizer = tiny.make_tokenizer(chat_template=source.replace("strftime_now(", "'%s' | format("))
    marks = set(re.findall(r"<[|\uff5c][^<>\s'\"]+>|<\w+_turn>|<\w+\|>", source))
    tokenizer.add_special_tokens({"bos_token": "<start>", "extra_special_tokens": sorted(marks)})
    messages = [{"role": "system", "content": "w0s"}] * (file.stem not in ("gemma", "mistral_v3"))
    for number, answer in enumerate(["<think>\nw0r\n</think>\n\nw0a", "w1a", "<think>\nw2r\n</think>\n\nw2a"]):
        messages += [{"role": "user", "content": f"w{number}q"}, {"role": "assistant", "content": answer}]
    if file.stem == "llava_next" or "w0q" not in tokenizer.apply_chat_template(
        messages[:2], tokenize=False
    ):  # a vision model's, which takes parts
        texts = [tokenizer.decode(answer) for _, answer in answers_of(tokenizer, messages)]
        assert [re.findall(r"w\d[a-z]", text) for text in texts] == [["w0r", "w0a"], ["w1a"], ["w2r", "w2a"]]
        return
    assert_rule(tokenizer, messages)

    call = CALL | {"function": {"name": "tide", "arguments": {"port": "w0c"}}}
    result = {"role": "tool", "content": "w0t", "name": "tide", "tool_call_id": CALL["id"]}
    messages = [ASK, {"role": "assistant", "content": "", "tool_calls": [call]}, result, SAY | {"content": "w1a"}]
    try:
        texts = [(tokenizer.decode(a), tokenizer.decode(b)) for a, b in answers_of(tokenizer, messages, TOOLS)]
    except RequestError as error:
        assert "data.chat_template" in str(error)  # noqa: PT017
        assert not re.search(r"\btools\b.*tool_calls|tool_calls.*\btools\b", source, re.DOTALL)
    else:
        assert [re.findall(r"w\d[a-z]", answer) for _, answer in texts] == [["w0c"], ["w1a"]]
        assert "w0t" in texts[1][0]


def test_a_template_that_keeps_its_past_gives_one_example():
    encoder = Encoder(with_template(tiny.CHAT_TEMPLATE), "causal", 200)
    assert len(encoder.encode([Example(messages=[ASK, SAY] * 3)])) == 1


def test_an_answer_that_stands_in_its_question_or_twice_is_trained_where_it_is_given():
    template = tiny.CHAT_TEMPLATE.replace("m.content", "(m.content if loop.last else m.content.split('</think>')[-1])")
    answer = SAY | {"content": "<think>Hum.</think>Yes"}
    assert trained(template, [ASK | {"content": "Say Yes"}, answer, ASK, answer]) == ["<think>Hum.</think>Yes<end>"] * 2


def test_reasoning_in_a_field_is_written_as_the_template_writes_it_or_else_in_its_tags():
    messages = [ASK, SAY | {"reasoning_content": "Hum."}]
    own = tiny.CHAT_TEMPLATE.replace("{{ m.content", "{% if m.thinking %}({{ m.thinking }}){% endif %}{{ m.content")
    assert trained(own, messages) == ["(Hum.)At six.<end>"]
    stripping = tiny.CHAT_TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")
    assert trained(stripping, messages) == ["<think>\nHum.\n</think>\n\nAt six.<end>"]
    opening = stripping.replace("assistant\n{% endif", "assistant\n<think>\n{% endif")
    assert trained(opening, messages) == ["Hum.\n</think>\n\nAt six.<end>"]


@pytest.mark.parametrize(
    "arguments", ["c.function.arguments | tojson", "'' + c.function.arguments", "c.function.arguments"]
)
def test_a_call_has_its_arguments_in_json_however_the_template_takes_them(arguments):
    calls = f"{{% for c in m.tool_calls or [] %}}{{{{ c.function.name }}}}{{{{ {arguments} }}}}{{% endfor %}}<end>"
    messages = [ASK, {"role": "assistant", "content": "", "tool_calls": [CALL]}, {"role": "tool", "content": "6"}, SAY]
    assert trained(tiny.CHAT_TEMPLATE.replace("<end>", calls), messages) == [
        'tide{"port": "Varn"}<end>',
        "At six.<end>",
    ]


@pytest.mark.parametrize(
    ("messages", "tools", "lost"),
    [
        ([ASK, SAY, {"role": "tool", "content": "6"}, SAY], None, "a tool turn"),
        ([{"role": "system", "content": "Be brief."}, ASK, SAY], None, "a system turn"),
        ([ASK, SAY | {"tool_calls": [CALL]}], None, "a tool call"),
        ([ASK, SAY], TOOLS, "the list of tools"),
        ([ASK, SAY | {"reasoning_content": "Hum."}], None, "an answer's reasoning"),
    ],
)
def test_what_a_template_leaves_out_is_refused(messages, tools, lost):
    template = tiny.CHAT_TEMPLATE.replace("in messages", "in messages if m.role in ('user', 'assistant')")
    with pytest.raises(RequestError, match=f"leaves out {lost}.*data.chat_template"):
        trained(template, messages, tools)


def test_the_date_is_the_same_on_every_day():
    tokenizer = with_template(
        "{% if strftime_now is defined %}{{ strftime_now('%d %b %Y, %A') }}{% endif %}" + tiny.CHAT_TEMPLATE
    )
    ((before, _),) = answers_of(tokenizer, [ASK, SAY])
    assert tokenizer.decode(before).startswith("26 Jul 2024, Friday<start>user")
    assert Encoder(tokenizer, "causal", 99).encode_prompt(Example(messages=[ASK])) == (before, False)


def test_a_template_whose_marks_are_not_tokens_ends_an_answer_with_eos():
    assert trained(tiny.CHAT_TEMPLATE.replace("<end>", "<|im_end|>"), [ASK, SAY]) == ["At six.<end>"]


def test_a_template_that_takes_content_in_parts():
    template = tiny.CHAT_TEMPLATE.replace("{{ m.content | trim }}", "{% for p in m.content %}{{ p.text }}{% endfor %}")
    assert trained(template, [ASK, SAY]) == ["At six.<end>"]
