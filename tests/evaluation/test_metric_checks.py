"""Which figures a run gives, what is refused before the queue, and a metric of the user's own."""

import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from judged import Judged, answers, checked, classes
from launcher.errors import JobError, RequestError
from retorta_ml.data.examples import Example
from retorta_ml.stages.metric_checks import answer_figures
from support import ROOT

SHARES = ["empty_share", "unfinished_share", "repeating_share"]
USUAL = ["rouge_l", "chrf", "token_f1", "exact_match", *SHARES]
ANSWERED, LABELLED = [Example("Capital?", "Brasília")], [Example(text="Ótimo", label="1")]


def figures(words, examples, family="causal"):
    return list(answer_figures(checked(words, family, examples).config, family, examples))


def write(name, code):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(textwrap.dedent(code).lstrip(), encoding="utf-8")


@pytest.mark.parametrize(
    ("reference", "is_number"),
    [
        ("18", True),
        ("R$ 1.234,56.", True),
        ("-12,5%", True),
        ("Sobram 9 * 2 = 18.\n#### 18", True),
        ("Somando, a resposta é 18.", True),
        ("So we get $\\boxed{18}$.", True),
        ("Foi fundada em 1979.", False),
        ("3 docentes", False),
    ],
)
def test_the_final_number_leads_where_the_references_are_numbers(reference, is_number):
    assert figures([], [Example("?", reference)]) == ["number_match"] * is_number + USUAL


def test_the_users_order_holds_however_it_is_typed():
    for typed in ("exact_match,rouge_l", "[exact_match, rouge_l]", "empty_share,exact_match, rouge_l,exact_match"):
        assert figures([f"eval.metrics={typed}"], ANSWERED) == ["exact_match", "rouge_l", *SHARES]
    assert figures(["eval.metrics=accuracy"], LABELLED, "classifier") == ["accuracy"]
    assert figures([], [Example(text="Era uma vez")]) == []


def test_only_chrf_needs_a_package():
    assert checked([], "causal", ANSWERED).preflight.packages == ["sacrebleu"]
    assert checked(["eval.metrics=rouge_l"], "causal", ANSWERED).preflight.packages == []


@pytest.mark.parametrize(
    ("typed", "examples", "message"),
    [
        ("ROUGE-L", ANSWERED, "did you mean rouge_l?"),
        ("bleu", ANSWERED, "FILE.py:FUNCTION"),
        ("perplexity", ANSWERED, "gives it anyway"),
        ("accuracy", ANSWERED, "judges a classifier.*exact_match"),
        ("rouge_l", LABELLED, "is a classifier.*macro_f1"),
        ("number_match", ANSWERED, "only 0 of the first 1 references"),
        ("rouge_l", [Example(text="Era uma vez")], "the data has none"),
        ("meu.py", ANSWERED, "names no function"),
        ("outro.py:acerto", ANSWERED, "Cannot read outro.py"),
        ("meu.py:acerta", ANSWERED, "did you mean acerto?"),
        ("meu.py:sozinho", ANSWERED, "two texts"),
        ("meu.py:rouge_l", ANSWERED, "rename the function"),
        ("meu.py:acerto,torto.py:acerto", ANSWERED, "rename the function"),
        ("torto.py:acerto", ANSWERED, "torto.py, line 1"),
    ],
)
def test_a_metric_that_cannot_work_is_refused(typed, examples, message):
    write("meu.py", "def acerto(a, b): ...\ndef sozinho(a): ...")
    write("torto.py", "def acerto(a, b)")
    with pytest.raises(RequestError, match=message):
        checked([f"eval.metrics={typed}"], "classifier" if examples is LABELLED else "causal", examples)


def test_the_checks_import_neither_the_users_file_nor_anything_slow():
    write("meu.py", "import torch\ndef acerto(a, b): ...")
    code = """
        import sys
        from launcher.api import Config, Preflight
        from retorta_ml.data.examples import Example
        from retorta_ml.stages.metric_checks import check_metrics
        preflight = Preflight(Config(), None, False)
        preflight.config.eval.metrics = ["chrf", "meu.py:acerto"]
        check_metrics(preflight, "causal", [Example("?", "!")])
        print(*preflight.copies, *{"torch", "numpy", "sacrebleu"} & set(sys.modules))
    """
    shown = subprocess.check_output([sys.executable, "-c", textwrap.dedent(code)], env={"PYTHONPATH": ROOT}, text=True)
    assert shown == "metrics/acerto/meu.py\n"


def test_an_own_metric_takes_the_best_reference_and_is_frozen_with_what_it_imports():
    write("minhas/medidas_de_texto.py", "def tamanho(text): return len(text)")
    code = """
        from medidas_de_texto import tamanho
        def começo(prediction, reference): return prediction[0] == reference[0]
        def distância(prediction, reference): return abs(tamanho(prediction) - tamanho(reference))
    """
    write("minhas/meu.py", code)
    given = answers([("sim", "não", "sempre"), ("talvez", "não"), ("nunca", "não")])
    judged = Judged(given, "eval.metrics=[minhas/meu.py:distância:lower,minhas/meu.py:começo]").record()
    assert list(judged.judge.figures.items())[:2] == [("distância", "lower"), ("começo", "higher")]
    assert [[row["scores"][name] for row in judged.rows()] for name in ("distância", "começo")] == [
        [0, 3, 2],
        [1, 0, 1],
    ]
    found = judged.evaluation()["test"]["figures"]
    assert found["distância"]["high"] > 3 > 1 >= found["começo"]["high"]
    assert (judged.run.work_dir / "metrics/começo/medidas_de_texto.py").is_file()


def test_an_own_metric_judges_classes_too():
    write("meu.py", "def estrelas(prediction, reference): return abs(int(prediction) - int(reference))")
    judged = Judged(classes([1, 5, 3], [1, 2, 3]), "eval.metrics=meu.py:estrelas:lower").record()
    assert judged.values == {"estrelas": 1}
    assert judged.rows()[1]["scores"] == {"estrelas": 3, "accuracy": 0}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return 1 / len(prediction)", "failed for the answer '' .*meu.py, line 2: ZeroDivisionError"),
        ("return 1 if prediction else float('nan')", "gave nan for the answer '' and the reference 'não'"),
        ("return 1 if prediction else None", "gave None"),
        ("return '1'", "gave '1' for the answer 'sim'"),
        ("return 1\nimport not_installed", "could not be loaded .*line 3: ModuleNotFoundError"),
    ],
)
def test_an_own_metric_that_goes_wrong_is_named_with_its_row(body, message):
    write("meu.py", f"def acerto(prediction, reference):\n    {body}")
    with pytest.raises(JobError, match=f"The metric meu.py:acerto {message}.*--refreeze"):
        Judged(answers([("sim", "sim"), ("", "não")]), "eval.metrics=meu.py:acerto").record()


JUDGING_JOB = """
    from retorta_ml.data.examples import Example, Prediction
    from retorta_ml.stages.judging import Judge
    from retorta_ml.stages.metric_checks import check_metrics

    EXAMPLES = [Example("Capital?", "Brasília")]

    def check(preflight):
        check_metrics(preflight, "causal", EXAMPLES)

    def run(job):
        predictions = [Prediction(0, EXAMPLES[0], "")]
        Judge(job, "causal", EXAMPLES, None).record("test", predictions, file="p", available=1, seen_in_training=0)
"""


def test_a_run_keeps_its_copy_of_a_metric_until_it_is_refrozen(retorta):
    retorta.add_job("judge", JUDGING_JOB)
    words = "job=judge", "eval.metrics=meu.py:acerto", "name=um", "device=cpu"
    write("meu.py", "def acerto(prediction, reference): return len(reference) / len(prediction)")
    assert "ZeroDivisionError" in retorta(*words, expect=1).stdout
    Path("meu.py").unlink()
    assert "ZeroDivisionError" in retorta("resume", "um", "cpus=1", expect=1).stdout
    write("meu.py", "def acerto(prediction, reference): return 0.25")
    assert "your code has changed" in retorta.refuses(*words)
    retorta("resume", "um", "--refreeze")
    assert retorta.status("um")["metrics"]["test_acerto"] == 0.25
