import functools

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given, strategies as st

from launcher.config.compose import compose, merge_files
from launcher.config.overrides import expand, parse_overrides, values_of
from launcher.errors import RequestError


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1e-4,3e-4", ["1e-4", "3e-4"]),
        ("1.10,007", ["1.10", "007"]),
        ("cardápio (novo).csv,d'água.csv,d'ouro=2.csv", ["cardápio (novo).csv", "d'água.csv", "d'ouro=2.csv"]),
        ("'a,b',c", ["'a,b'", "c"]),
        ("a\\,b", ["a,b"]),
        ("[a,b],[c]", ["[a,b]", "[c]"]),
        ("[a,b]", ["[a,b]"]),
        ("range(1,4)", ["1", "2", "3"]),
        ("range(0,0.3,0.1)", ["0.0", "0.1", "0.2"]),
        ("choice(a,'b c')", ["a", "b c"]),
        ("sort(3,1,2)", ["1", "2", "3"]),
        ("glob(*t*,exclude=[script,export])", ["distill", "evaluate", "finetune", "generate", "refit"]),
    ],
)
def test_values(text, values):
    assert values_of("job", text) == values


plain = st.text("abc_/", min_size=1, max_size=4)
quoted = st.text("ab ,[]=", min_size=1, max_size=5).map(lambda text: f"'{text}'")
element = plain | quoted | st.lists(plain | quoted, min_size=1, max_size=3).map(lambda items: f"[{','.join(items)}]")


@given(st.lists(element, min_size=2, max_size=5))
def test_a_list_means_what_it_means_to_hydra(elements):
    parser, text = OverridesParser.create(), ",".join(elements)
    points = parser.parse_override(f"k={text}").sweep_string_iterator()
    expected = [parser.parse_override(f"k={point}").value() for point in points]
    assert [parse_overrides([f"k={value}"])["k"] for value in values_of("k", text)] == expected


def test_points_are_the_product_in_hydras_order():
    shared, points = expand(["+cluster=carbono", "seed=1,2", "mem=1G", "train.lr=a,b"])
    assert shared == ["cluster=carbono", "mem=1G"]
    assert ["".join(point.values()) for point in points] == ["1a", "1b", "2a", "2b"]
    assert len(expand(["seed=range(100)", "a=range(10)"])[1]) == 1000


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["seed=range(1001)"], "limit of 1,000"),
        (["seed=range(1000000000000)"], "limit of 1,000"),
        (["seed=range(40)", "a=range(40)"], "1,600 points"),
        (["train.lr=1,5e-4"], "write 1.5e-4"),
        (["train.lr=0,001"], "write 0.001"),
        (["seed=1,"], "empty value"),
        (["seed=range(3,1)"], "no values"),
        (["seed=range(1,3,0)"], "Cannot read"),
        (["seed=range(a)"], "Cannot read"),
        (["train.lr=interval(0,1)"], "range("),
        (["name=a,b"], "one name"),
    ],
)
def test_refusals(words, said):
    with pytest.raises(RequestError) as refusal:
        expand(words)
    assert said in str(refusal.value)


def test_points_that_share_files_compose_as_they_would_alone():
    composer = functools.partial(compose, merge=functools.cache(merge_files))
    for words in (["job=distill", "seed=1", "job.alpha=1"], ["job=distill"], ["job=finetune", "cluster=carbono"]):
        assert composer(words) == compose(words)
