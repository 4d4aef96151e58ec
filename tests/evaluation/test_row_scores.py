"""An answer's score against one reference."""

import re
import types
import unicodedata
from decimal import Decimal

import pytest
from hypothesis import given, strategies as st
from lm_eval.api.metrics import exact_match_hf_evaluate
from rouge_score.rouge_scorer import RougeScorer

from retorta_ml.evaluation.faults import is_repeating
from retorta_ml.evaluation.final_number import is_numeric_answer, number_match
from retorta_ml.evaluation.overlap import exact_match, rouge_l, token_f1


def sentences(*words):
    return st.lists(st.sampled_from(words), min_size=1, max_size=80).map(" ".join)


ENGLISH = sentences("The", "the", "cat's", "sat,", "on", "a", "well-made", "mat.", "3.5", "-2", "(twice)", "x_y")
PORTUGUESE = sentences("A", "a", "avó", "avô", "AVÓ", "é", "e", "“ação”", "não—", "dá-lhe", "nº", "1.234,56")
PLAIN = sentences("a", "Avó", "avó,", "avô", "é", "e", "(ação)", "não!", "12")


@given(ENGLISH, ENGLISH)
def test_rouge_l_of_english_is_rouge_scores(answer, reference):
    expected = RougeScorer(["rougeL"]).score(reference, answer)["rougeL"].fmeasure
    assert rouge_l(answer, reference) == pytest.approx(expected)


@given(PORTUGUESE, PORTUGUESE)
def test_rouge_l_and_token_f1_of_portuguese_are_rouge_scores_once_that_keeps_accents(answer, reference):
    tokenizer = types.SimpleNamespace(tokenize=lambda text: re.findall(r"\w+", text.lower()))
    expected = RougeScorer(["rougeL", "rouge1"], tokenizer=tokenizer).score(reference, answer)
    assert rouge_l(answer, reference) == pytest.approx(expected["rougeL"].fmeasure)
    assert token_f1(answer, reference) == pytest.approx(expected["rouge1"].fmeasure)


@given(PLAIN, PLAIN)
def test_exact_match_is_the_harnesss_on_text_with_ascii_punctuation(answer, reference):
    for text in (answer, reference.upper() + ".", reference.replace("ó", "ô")):
        expected = exact_match_hf_evaluate([text], [reference], ignore_case=True, ignore_punctuation=True)
        assert exact_match(text, reference) == expected["exact_match"]


@pytest.mark.parametrize(
    ("answer", "reference", "matches"),
    [
        ("  «São  Paulo»…\n", "são paulo", True),
        ("d\u2019água", "d'água", True),
        ("uni\u00adversidade", "Universidade", True),
        ("?", "?", True),
        ("\u22125", "-5", True),
        ("avô", "avó", False),
        ("Sao Paulo", "São Paulo", False),
        ("casa", "a casa", False),
        ("3,5", "35", False),
        ("5", "-5", False),
        ("+", "<", False),
        ("", "?", False),
    ],
)
def test_what_counts_as_the_same_words(answer, reference, matches):
    assert exact_match(answer, reference) == matches


def test_scripts_with_marks_or_without_spaces_have_words_too():
    assert token_f1("नमस्ते दुनिया", "नमस्ते") == pytest.approx(2 / 3)
    assert rouge_l("北京大学", "北京") == pytest.approx(2 / 3)


@given(st.text() | st.text("0123456789.,-/e%R$ #\\{}\n٣"), st.text(min_size=1))
def test_any_text_matches_itself_however_its_accents_are_stored(text, other):
    for score in (exact_match, token_f1, rouge_l, number_match):
        assert score(unicodedata.normalize("NFD", text), unicodedata.normalize("NFC", text)) == 1
        assert 0 <= score(other, text) <= 1
    assert {is_numeric_answer(text), is_repeating(text)} <= {True, False}


@pytest.mark.parametrize(
    ("answer", "reference"),
    [
        ("O total é R$ 1.234,56.", "1,234.56"),
        ("It costs $1,234.56.", "1234,56"),
        ("R$ 1.234", "1234"),
        ("1.234", "#### 1,234"),
        ("São 1.234 alunos.", "1234"),
        ("1234.00", "1.234"),
        ("3,142", "3.142"),
        ("pi is 3.14159, or about 3.142", "3,142"),
        ("2,500", "2,5"),
        ("0,125", "1/8"),
        ("1 234 567,8", "1.234.567,80"),
        ("9 * 2 = 18 dollars.", "She makes 9 * 2 = $<<9*2=18>>18.\n#### 18"),
        ("#### 18\nQuestion 2: Ann has 5", "18"),
        ("#### 1. Passo\nSomando, dá 18", "18"),
        ("So $\\boxed{1{,}000}$, after 3 steps", "1000"),
        ("Fez \u22123,5 °C.", "-3.5"),
        ("Saldo: -R$ 20", "R$ -20,00"),
        ("20-5", "5"),
        ("- 5", "5"),
        ("12,5%", "12.5"),
        ("50 %", "0,5"),
        ("about .5", "0.50"),
        ("2.5e3", "2500"),
        ("em 12/03/2020", "2020"),
        ("1,2,3", "3"),
        ("Não há solução.", "não há solução"),
    ],
)
def test_numbers_that_are_the_same(answer, reference):
    assert number_match(answer, reference) == number_match(reference, answer) == 1


@pytest.mark.parametrize(
    ("answer", "reference"),
    [
        ("1.234,56", "1,234"),
        ("1.234,56", "56"),
        ("R$ 1.234", "1,2340"),
        ("5,000", "5"),
        ("5.000", "5.0"),
        ("2.500", "2,5"),
        ("0.125", "125"),
        ("12,5", "125"),
        ("0.5 + 0.734 = 1.234", "1234"),
        ("-18", "#### 18"),
        ("18, ou talvez 19", "18"),
        ("0,5%", "50%"),
        ("1/0", "1"),
        ("", "0"),
        ("dezoito", "18"),
        pytest.param("9" * 5000, "9", id="endless"),
    ],
)
def test_numbers_that_differ(answer, reference):
    assert number_match(answer, reference) == number_match(reference, answer) == 0


@given(st.integers(-(10**9), 10**9), st.sampled_from([0, 1, 2, 4]), st.sampled_from(["{}", "É R$ {}.", "#### {}"]))
def test_a_number_is_read_back_from_pythons_formatting_in_either_convention(units, places, sentence):
    number = Decimal(units).scaleb(-places)
    for english in (f"{number:,f}", f"{number:f}"):
        for text in (english, english.translate(str.maketrans(".,", ",."))):
            assert number_match(sentence.format(text), f"{number:f}") == 1
            assert number_match(sentence.format(text), f"{number + Decimal(1).scaleb(-places):f}") == 0
