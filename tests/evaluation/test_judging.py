"""What a run holds once it has been judged, and what it is warned of."""

import dataclasses
import gc
import json
import random
import sys
import unicodedata

import numpy as np
import pytest
import sacrebleu
from sklearn import metrics

from judged import Judged, answers, classes
from retorta_ml.data.examples import Example, Prediction
from retorta_ml.evaluation.faults import is_repeating
from retorta_ml.stages.judging import write_predictions

ROWS = [
    ("A capital é Brasília.", "A capital do Brasil é Brasília."),
    ("em Campo Grande", "Mato Grosso do Sul", "Campo Grande", "em Campo Grande"),
    ("o avô", "a avó"),
    ("\n\n", "três docentes"),
    ("Sim", "Sim, desde que o colegiado aprove o pedido do aluno."),
]


def test_a_judged_run_has_its_rows_its_figures_and_their_intervals():
    judged = Judged(answers(ROWS)).record(available=9, seen_in_training=2)
    entry, rows = judged.evaluation()["test"], judged.rows()
    names = ["rouge_l", "chrf", "token_f1", "exact_match", "empty_share", "unfinished_share", "repeating_share"]
    assert list(entry["figures"]) == list(judged.values) == names
    assert [entry[key] for key in ("predictions", "rows", "available", "seen_in_training")] == [
        "predictions.jsonl",
        *(5, 9, 2),
    ]
    assert judged.run.metrics() == {f"test_{name}": value for name, value in judged.values.items()}
    assert judged.judge.score(judged.predictions) == judged.values
    assert judged.values["exact_match"] == judged.values["empty_share"] == 0.2
    table = np.load(judged.run.path / "scores/test.npy")
    for name, figure in entry["figures"].items():
        assert 0 <= figure["low"] <= figure["value"] < figure["high"] <= 1
        assert table[name].mean() == pytest.approx(figure["value"])
    assert [(row["row"], row["prediction"], row["reference"]) for row in rows] == [
        (index, *row[:2]) for index, row in enumerate(ROWS)
    ]
    assert [row.get("references") for row in rows[:2]] == [None, list(ROWS[1][1:])]
    assert rows[1]["scores"] == dict(zip(names, [1, 1, 1, 1, 0, 0, 0], strict=True))


@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_chrf_is_sacrebleus_for_the_corpus_and_for_each_row(form):
    judged = Judged(answers([(unicodedata.normalize(form, text), *rest) for text, *rest in ROWS])).record()
    references = [[row[index] if index < len(row) else None for row in ROWS] for index in (1, 2, 3)]
    corpus = sacrebleu.corpus_chrf([row[0] for row in ROWS], references).score / 100
    sentences = [sacrebleu.sentence_chrf(text, rest).score / 100 for text, *rest in ROWS]
    assert judged.values["chrf"] == pytest.approx(corpus) != np.mean(sentences)
    assert [row["scores"]["chrf"] for row in judged.rows()] == pytest.approx(sentences)


def test_chrf_follows_its_definition():
    """Of the n-grams of `avô`, 2 of 3, 1 of 2 and 0 of 1 are among the 4, 3 and 2 of `avós`."""
    precision, recall = (2 / 3 + 1 / 2) / 3, (2 / 4 + 1 / 3) / 3
    judged = Judged(answers([("a vô", "avós")]))
    assert judged.judge.score(judged.predictions)["chrf"] == pytest.approx(
        5 * precision * recall / (4 * precision + recall)
    )


@pytest.mark.parametrize("seed", range(5))
def test_a_classifiers_figures_are_scikit_learns(seed):
    draw = random.Random(seed)
    expected = [*draw.choices("abcd", [20, 8, 3, 1], k=58), "e", "a"]  # e is never predicted, and f never right
    predicted = [label if draw.random() < 0.6 else draw.choice("abc") for label in expected[:-2]] + ["a", "f"]
    judged = Judged(classes(predicted, expected)).record()
    entry, report = (
        judged.evaluation()["test"],
        metrics.classification_report(expected, predicted, output_dict=True, zero_division=0),
    )
    macro = report["macro avg"]
    assert list(judged.values) == ["macro_f1", "accuracy", "macro_precision", "macro_recall"]
    assert list(judged.values.values()) == pytest.approx(
        [macro["f1-score"], report["accuracy"], macro["precision"], macro["recall"]]
    )
    for label, found in entry["classes"].items():
        figures = [found[kind] for kind in ("precision", "recall", "f1")]
        assert [*(figure["value"] for figure in figures), found["support"]] == pytest.approx([*report[label].values()])
        assert all(0 <= figure["low"] <= figure["value"] <= figure["high"] <= 1 for figure in figures)
    labels, matrix = list(entry["classes"]), metrics.confusion_matrix(expected, predicted)
    assert entry["confusion"] == [[labels[i], labels[j], count] for (i, j), count in np.ndenumerate(matrix) if count]
    assert judged.rows()[-1] == dict(
        prompt="Texto 59", prediction="f", reference="a", row=59, probability=0.75, scores={"accuracy": 0}
    )


def test_macro_f1_is_the_one_that_validation_gives_during_training():
    import torch

    from retorta_ml.evaluation.sums import classification_figures, count_by_class

    generator = torch.Generator().manual_seed(0)
    logits, targets = torch.randn(40, 6, generator=generator), torch.randint(4, (40,), generator=generator)
    logits[:, 5] = -9
    values = Judged(classes(logits.argmax(-1).tolist(), targets.tolist())).record().values
    figures = classification_figures(count_by_class(logits, targets))
    assert {name: values[name] for name in figures} == pytest.approx(figures)


def test_recording_again_after_a_crash_leaves_whole_files_and_the_other_split():
    judged = Judged(answers(ROWS)).record("valid", file="valid_predictions.jsonl").record()
    before = judged.evaluation(), judged.rows()

    def crashing():
        yield from judged.predictions[:2]
        raise MemoryError

    with pytest.raises(MemoryError):
        judged.record(predictions=crashing())
    assert (judged.evaluation(), judged.rows()) == before
    assert (judged.record().evaluation(), judged.rows()) == before
    assert list(before[0]) == ["valid", "test"]
    assert not list(judged.run.path.rglob(".draft-*"))


def test_the_digest_follows_the_questions_and_references_but_not_their_order_or_the_answers():
    def digest(predictions):
        return Judged(predictions).record().evaluation()["test"]["digest"]

    given = answers(ROWS)
    assert digest(given) == digest([dataclasses.replace(prediction, text="?") for prediction in reversed(given)])
    assert digest(given) != digest(answers([*ROWS[:-1], ("Sim", "Não")])) != digest(given[:-1])


def test_predictions_without_references_are_a_line_each_whatever_they_hold(tmp_path):
    turns = [dict(role=role, content=text) for role, text in [("user", "Oi"), ("assistant", "Olá"), ("user", "E aí?")]]
    texts = ["um\u2028dois\x85três\n", "a\ud83d", " \n\u200b", "sim " * 20]
    examples = [Example("a"), Example(messages=turns), Example(messages=turns[:1]), Example("d")]
    predictions = (Prediction(row, examples[row], texts[row], finished=row < 2) for row in range(4))
    shares = write_predictions(tmp_path / "out.jsonl", predictions)
    rows = list(map(json.loads, (tmp_path / "out.jsonl").read_text(encoding="utf-8").splitlines()))
    assert shares == dict(empty_share=0.25, unfinished_share=0.5, repeating_share=0.25)
    assert [row["prediction"] for row in rows] == texts
    assert rows[1] == dict(prompt="E aí?", prediction="a\ud83d", messages=turns, row=1, finished=True)
    assert rows[2].keys() == {"prompt", "prediction", "row", "finished"}


def test_memory_does_not_grow_with_the_rows():
    judged, blocks = Judged(answers(ROWS)), []

    def predictions():
        for row in range(2001):
            if row in (100, 2000):
                gc.collect()
                blocks.append(sys.getallocatedblocks())
            yield Prediction(row, Example(f"{row}?", f"{row}"), "1")

    assert judged.record(predictions=predictions()).evaluation()["test"]["rows"] == 2001
    assert blocks[1] < blocks[0] + 200


@pytest.mark.parametrize(
    ("kind", "text", "is_finished", "advice"),
    [
        ("empty", "\n\n\n", True, "teacher"),
        ("unfinished", "A resposta, como se verá, é", False, "generate.max_new_tokens"),
        ("repeating", "Eu não sei. " * 6, True, "generate.temperature"),
    ],
)
def test_each_fault_has_its_warning(kind, text, is_finished, advice):
    predictions = answers([("Brasília", "Brasília")] * 12)
    assert not Judged(predictions).record().warnings()
    predictions[:3] = answers([(text, "Brasília")] * 3, finished=is_finished)
    ((found, message),) = Judged(predictions).record("valid").warnings().items()
    assert found == kind
    assert message.startswith("25% of the validation answers")
    assert advice in message


@pytest.mark.parametrize(
    ("text", "repeats"),
    [
        ("A resposta é a resposta é a resposta é a resposta é a res", True),
        ("Primeiro some os dois valores, que dá 12." + "0" * 40, True),
        ("".join(f"{n}. O aluno deve entregar o formulário na secretaria do curso.\n" for n in range(5)), True),
        ("Não, não e não!", False),
        ("Pensando bem... são 1.000.000.000", False),
        ("O gato dorme. O gato dorme.", False),
        ("Brasília" + "\n" * 40, False),
        ("", False),
    ],
)
def test_loops_are_told_from_emphasis(text, repeats):
    assert is_repeating(text) == repeats


def answers_scoring(tenths):
    """With so many of their ten words right."""
    words = list("abcdefghij")
    return answers([(" ".join(words[:right] + list("klmnopqrst")[right:]), " ".join(words)) for right in tenths])


def test_answers_that_got_worse_are_told_and_noise_is_not():
    before = [9, 3, 5, 7, 10, 2, 6, 4, 8, 5, 3, 7, 1, 6, 5, 5]
    worse = [8, 0, 6, 0, 10, 0, 0, 5, 0, 5, 0, 7, 0, 0, 4, 0]
    noisy = [7, 4, 5, 8, 6, 3, 4, 4, 9, 3, 4, 5, 2, 6, 6, 3]
    judged = Judged(answers_scoring(worse)).record("valid", before=answers_scoring(before))
    assert "16 validation rows, ROUGE-L went from 0.537 to 0.281" in judged.warnings()["worse"]
    assert judged.run.metrics()["valid_rouge_l_before"] == pytest.approx(sum(before) / 160)
    assert not Judged(answers_scoring(noisy)).record("valid", before=answers_scoring(before)).warnings()
    assert not Judged(answers_scoring(before)).record("valid", before=answers_scoring(worse)).warnings()


def test_a_classifier_that_always_says_one_class_is_told():
    expected = ["ham"] * 18 + ["spam"] * 2
    judged = Judged(classes(["ham"] * 20, expected)).record()
    assert "'ham'" in judged.warnings()["one_class"]
    assert not Judged(classes(expected, expected)).record().warnings()
    assert not Judged(classes(expected[:9], expected[:9])).record().warnings()
