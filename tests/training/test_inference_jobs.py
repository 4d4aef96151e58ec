"""job=generate and job=evaluate, and the answers with which a training ends."""

import json

import pytest
import torch
import transformers

import tiny
from launcher.api import JobError, RequestError
from launcher.runtime.job import Job
from results import assert_same_bits
from retorta_ml.generation import journal
from retorta_ml.generation.answering import Answerer
from support import events_of, write_jsonl

COLOURS = {"céu": "azul", "maçã": "vermelha", "limão": "verde"}
QUESTIONS = [{"prompt": thing.capitalize(), "response": colour} for thing, colour in COLOURS.items()] * 2
LEARNS = (
    "job=finetune",
    "train.max_steps=40",
    "train.lr=1e-2",
    "train.dropout=0",
    "train.batch_size=6",
    "eval.examples=null",
    "generate.max_new_tokens=16",
)
SAMPLING = ("job=generate", "generate.temperature=1", "generate.top_p=0.95", "generate.max_new_tokens=4")


def rows_of(run, name="predictions.jsonl"):
    return list(map(json.loads, (run / name).read_text(encoding="utf-8").splitlines()))


def metrics_of(run):
    return json.loads((run / "metrics.json").read_text())


def warnings_of(run):
    return {event["answers"] for event in events_of(run, "warning") if "answers" in event}


@pytest.fixture
def infer(train):
    return lambda *words, **options: train(*words, "eval.examples=null", **options)


@pytest.fixture
def colours(tmp_path):
    write_jsonl(tmp_path / "cores.jsonl", QUESTIONS)
    return [f"data.{split}=cores.jsonl" for split in ("train", "valid", "test")]


@pytest.fixture
def prompts(tmp_path):
    (tmp_path / "perguntas.txt").write_text("".join(f"Questão {n}?\n" for n in range(100, 600)), encoding="utf-8")
    return "data.unlabeled=perguntas.txt"


@pytest.mark.parametrize(("kind", "method"), [("llama", "train.lora_rank=0"), ("t5", "refit.mode=always")])
def test_a_run_ends_with_its_answers_and_evaluate_gives_the_same(train, infer, colours, kind, method):
    run = train(*LEARNS, f"job.model={{{kind}}}", *colours, method, "name=aluno")
    assert (
        [row["prediction"] for row in rows_of(run)]
        == [row["reference"] for row in rows_of(run)]
        == [*COLOURS.values()] * 2
    )
    metrics = metrics_of(run)
    assert (metrics["valid_exact_match_before"], metrics["valid_exact_match"], metrics["test_rouge_l"]) == (0, 1, 1)
    assert len(rows_of(run, "valid_predictions.jsonl")) == 6
    assert not warnings_of(run)
    assert not list(run.glob("checkpoints/answers*"))
    assert events_of(run, "figure_described")[0]["name"] == "valid_rouge_l"

    judged = infer("job=evaluate", "job.model=run:aluno", colours[2])
    assert rows_of(judged) == rows_of(run)
    tested = {name: value for name, value in metrics.items() if name.startswith("test_")}
    assert metrics_of(judged) == pytest.approx(tested | {"parameters": metrics["parameters"]}, rel=1e-4)
    assert json.loads((judged / "evaluation.json").read_text())["test"]["seen_in_training"] == 6
    assert json.loads((judged / "all_results.json").read_text())["test_exact_match"] == 1


def test_answering_changes_no_weight(train, colours):
    words = "job=finetune", "job.model={gpt2}", "generate.max_new_tokens=4", *colours[::2]
    answered = train(*words, "eval.examples=2")
    assert_same_bits(answered, silent := train(*words, "eval.answer_test=false"))
    assert "test_loss" in metrics_of(silent)
    assert (len(rows_of(answered)), warnings_of(answered) >= {"unfinished"}) == (6, True)
    assert not (silent / "predictions.jsonl").exists()


def test_answers_that_training_has_spoilt_are_warned_of(train, colours, tmp_path):
    train(*LEARNS, "job.model={gpt2}", *colours[:2], "name=bom")
    blanks = write_jsonl(tmp_path / "ruim.jsonl", [row | {"response": " de" * 20} for row in QUESTIONS])
    words = *LEARNS, "job.model=run:bom", f"data.train={blanks}", colours[1], "train.max_steps=16"
    assert warnings_of(train(*words)) >= {"worse", "repeating"}

    kept = train(*words, "train.best_by=valid_exact_match", "train.eval_steps=8")
    assert [event["exact_match"] for event in events_of(kept, "eval")][-2:] == [0, 1]
    assert metrics_of(kept)["valid_rouge_l"] == 1
    assert any("No step bettered" in event["message"] for event in events_of(kept, "warning"))


def test_early_stopping_follows_the_answers_through_a_stop(train, colours):
    words = (
        *LEARNS,
        "job.model={gpt2}",
        *colours[:2],
        "train.max_steps=100",
        "train.warmup=0",
        "train.schedule=constant",
    )
    words += "train.best_by=chrf", "train.patience=2", "train.eval_steps=8"
    whole = train(*words, "name=a")
    scores = [event["chrf"] for event in events_of(whole, "eval")]
    assert scores[0] < 0.5
    assert scores[scores.index(1) :] == [1, 1, 1]
    assert events_of(whole, "eval")[-1]["step"] < 100
    train(*words, "name=b", stop_at=12)
    assert_same_bits(whole, resumed := train(*words, "name=b"))
    assert metrics_of(resumed) == metrics_of(whole)


def test_a_longer_run_answers_more_of_the_same_prompts(train, tmp_path, monkeypatch):
    rows = [{"prompt": f"Dobro de {n}?", "response": str(2 * n)} for n in range(400)]
    words = "job=finetune", "job.model={gpt2}", f"data.train={write_jsonl(tmp_path / 'd.jsonl', rows[200:])}"
    words += f"data.valid={write_jsonl(tmp_path / 'v.jsonl', rows[:200])}", "eval.examples=null", "train.batch_size=200"
    few, more = (
        [row["row"] for row in rows_of(train(*words, f"train.max_steps={steps}", f"seed={steps}"))] for steps in (1, 6)
    )
    assert len(few) == 8
    assert set(few) < set(more)
    assert more == sorted(more)
    assert max(few) > 100  # and so are not the file's first


def test_a_stop_amid_the_test_answers_costs_neither_a_step_nor_an_answer(train, tmp_path, monkeypatch):
    rows = [{"prompt": f"Questão {n}?", "response": "sim"} for n in range(100, 300)]
    words = "job=finetune", "job.model={gpt2}", f"data.train={tiny.SAMPLE}", "generate.temperature=1", "eval.examples=2"
    words += f"data.test={write_jsonl(tmp_path / 't.jsonl', rows)}", "generate.max_new_tokens=4"
    whole, answer, asked = train(*words, "name=a"), Answerer.answer, []

    def stop_in_the_test(answerer, batch, *rest):
        asked.extend(prompt.row for prompt in batch if len(batch) > 2)
        if len(asked) == 128:
            (tmp_path / "runs/b/state/stop").touch()
        return answer(answerer, batch, *rest)

    monkeypatch.setattr(Answerer, "answer", stop_in_the_test)
    monkeypatch.setattr(journal, "_LOOK_FOR_STOP_S", 60)
    stopped = json.loads((train(*words, "name=b", stop_at=-1) / "state/attempt-1.json").read_text())
    assert stopped["saved_step"] == 6
    resumed = train(*words, "name=b")
    assert events_of(resumed, "resumed")[0]["step"] == 6
    assert sorted(asked) == list(range(200))
    assert (rows_of(resumed), metrics_of(resumed)) == (rows_of(whole), metrics_of(whole))


def test_an_attempt_that_saved_no_answer_has_not_advanced(train, monkeypatch):
    monkeypatch.setattr(journal, "_LOOK_FOR_STOP_S", 0)
    monkeypatch.setattr(Job, "stop_requested", True)
    assert not events_of(train("job=finetune", "job.model={gpt2}", "eval.examples=2", stop_at=-1), "checkpoint")


def test_a_metric_that_fails_on_a_real_answer_fails_before_the_first_step(train, tmp_path):
    (tmp_path / "meu.py").write_text("def nota(prediction, reference):\n    return 1 / (prediction == reference)\n")
    with pytest.raises(JobError, match="ZeroDivisionError"):
        train("job=finetune", "job.model={gpt2}", "eval.examples=1", "eval.metrics=meu.py:nota", "name=m")
    assert not events_of(tmp_path / "runs/m", "train")


def test_a_model_that_cannot_generate_is_still_saved(train, infer, prompts, monkeypatch):
    monkeypatch.setattr("retorta_ml.generation.decoder.Decoder.logits", lambda _: torch.ones(2) + torch.ones(3))
    run = train("job=finetune", "job.model={gpt2}", "eval.examples=2", "train.samples=1")
    assert any("No sample" in event["message"] for event in events_of(run, "warning"))
    assert ((run / "model").is_dir(), warnings_of(run)) == (True, {"impossible"})
    with pytest.raises(journal.CannotAnswer, match="RuntimeError: The size"):
        infer("job=generate", "job.model={gpt2}", prompts)


def test_a_classifier_predicts_each_row_as_transformers_does(train, infer, labelled, tmp_path):
    test = labelled.replace("train=", "test=")
    run = train("job=finetune", "job.model={bert}", test, "eval.examples=null", "train.best_by=macro_recall", "name=c")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(run / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model")
    for row in rows_of(run)[:10]:
        best = model(torch.tensor([tokenizer.encode(row["prompt"])])).logits[0].softmax(-1).max(-1)
        assert (row["prediction"], row["probability"]) == (
            tiny.CLASSES[best.indices],
            pytest.approx(best.values.item()),
        )
    assert metrics_of(run)["test_accuracy"] == pytest.approx(events_of(run, "eval")[-1]["accuracy"])

    (tmp_path / "frases.txt").write_text("".join(row["prompt"] + "\n" for row in rows_of(run)[:3]), encoding="utf-8")
    generated = infer("job=generate", "job.model=run:c", "data.train=null", "data.unlabeled=frases.txt")
    assert [row["probability"] for row in rows_of(generated)] == pytest.approx(
        [r["probability"] for r in rows_of(run)[:3]]
    )


def test_a_file_is_the_same_after_a_stop_and_on_other_ranks(infer, prompts):
    words = *SAMPLING, "job.model={llama}", prompts
    whole = infer(*words, "name=a")
    assert [row["prompt"] for row in rows_of(whole)] == [f"Questão {n}?" for n in range(100, 600)]
    assert len({row["prediction"] for row in rows_of(whole)}) > 450
    stopped = infer(*words, "name=b", stop_at=128)
    assert not (stopped / "predictions.jsonl").exists()
    assert events_of(stopped, "checkpoint")[-1]["step"] == 256
    resumed = infer(*words, "name=b", ranks=2)
    assert (resumed / "predictions.jsonl").read_bytes() == (whole / "predictions.jsonl").read_bytes()
    assert [event["step"] for event in events_of(resumed, "resumed")] == [256]
    assert events_of(resumed, "answered")[0]["tokens"] < 0.6 * events_of(whole, "answered")[0]["tokens"]
    assert rows_of(infer(*words, "seed=1")) != rows_of(whole)


def test_only_a_window_of_the_file_is_held(infer, prompts, monkeypatch):
    words = *SAMPLING, "job.model={gpt2}", prompts
    whole, batches, held = infer(*words, "name=a"), Answerer.batches, []
    monkeypatch.setattr(journal, "_WINDOW_EXAMPLES", 50)
    monkeypatch.setattr(
        Answerer, "batches", lambda self, some, fits: held.append(len(some)) or batches(self, some, fits)
    )
    stopped = infer(*words, "name=b", stop_at=100)
    (stopped / "checkpoints/answers-unlabeled/1/answers.json").write_text("[[0, ")
    assert rows_of(infer(*words, "name=b")) == rows_of(whole)
    assert set(held) == {50}


@pytest.mark.parametrize(("kind", "parallel"), [("llama", "fsdp"), ("t5", "fsdp"), ("gpt2", "ddp")])
def test_ranks_end_a_training_with_the_answers_of_its_saved_model(train, infer, tmp_path, kind, parallel):
    rows = [{"prompt": f"Questão {n}?" * (1 + n % 3), "response": "sim"} for n in range(150)]
    same = f"data.test={write_jsonl(tmp_path / 't.jsonl', rows)}", "generate.max_new_tokens=3", "generate.temperature=1"
    words = "job=finetune", f"job.model={{{kind}}}", f"data.train={tiny.SAMPLE}", f"train.parallel={parallel}"
    run = train(*words, *same, "eval.examples=3", "train.best_by=chrf", "train.eval_steps=3", "name=r", ranks=2)
    assert rows_of(run) == rows_of(infer("job=evaluate", "job.model=run:r", *same))


@pytest.mark.parametrize("words", ["job.quantize=none", "job.quantize=4bit", "train.precision=bf16"])
def test_an_adapter_answers_as_it_does_under_peft(train, infer, colours, models, words):
    import peft

    from retorta_ml.models.quantization import prepare_quantized_layers, quantization_config

    run = train(
        *LEARNS, "job.model={llama}", colours[0], "train.lora_rank=8", "train.max_steps=8", "eval.examples=0", "name=l"
    )
    ask = "job=generate", colours[2].replace("test=", "unlabeled="), "generate.max_new_tokens=8", words
    rows = rows_of(infer(*ask, "job.model=run:l"))
    assert rows != rows_of(infer(*ask, "job.model={llama}"))

    dtype = torch.bfloat16 if "bf16" in words else torch.float32
    quantization = quantization_config("4bit" if "4bit" in words else "none", dtype, "causal")
    base = transformers.AutoModelForCausalLM.from_pretrained(
        models["llama"], dtype=dtype, quantization_config=quantization
    )
    prepare_quantized_layers(base)
    model, tokenizer = (
        peft.PeftModel.from_pretrained(base, run / "model"),
        tiny.make_tokenizer(chat_template=tiny.CHAT_TEMPLATE),
    )
    for row in rows:
        turn = [{"role": "user", "content": row["prompt"]}]
        inputs = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
        written = model.generate(**inputs, max_new_tokens=8, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        assert row["prediction"] == tokenizer.decode(written, skip_special_tokens=True)


def test_a_runs_model_reads_text_as_it_did_in_training(train, infer, colours):
    train("job=finetune", "job.model={gpt2}", colours[0], "data.normalize=lower", "name=n")
    run = infer("job=evaluate", "job.model=run:n", colours[2], "generate.max_new_tokens=2")
    assert rows_of(run)[0]["prompt"] == "céu"


def test_plain_text_is_judged_by_its_loss_alone(infer, tmp_path):
    texts = write_jsonl(tmp_path / "t.jsonl", [{"text": row["response"]} for row in tiny.sample_rows()[:5]])
    run = infer("job=evaluate", "job.model={gpt2}", f"data.test={texts}")
    assert set(metrics_of(run)) == {"parameters", "test_loss", "test_perplexity", "test_bits_per_byte"}


def test_a_long_prompt_that_the_check_did_not_reach_keeps_its_place(infer, tmp_path, monkeypatch):
    monkeypatch.setattr("retorta_ml.stages.inference_checks._SCANNED_ROWS", 1)
    (tmp_path / "p.txt").write_text("Oi?\n" + "xyz " * 600 + "\nTchau?\n")
    run = infer("job=generate", "job.model={gpt2}", "data.unlabeled=p.txt", "generate.max_new_tokens=2")
    assert [bool(row["prediction"]) for row in rows_of(run)] == [True, False, True]
    assert "no_room" in warnings_of(run)
    cut = infer("job=generate", "job.model={t5}", "data.unlabeled=p.txt", "generate.max_new_tokens=2")
    assert "truncated" in warnings_of(cut)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("job=generate job.model={gpt2}", "add data.unlabeled=FILE"),
        ("job=generate data.unlabeled=p.jsonl", "job.model is not set"),
        ("job=generate job.model={gpt2} data.train=p.jsonl", "name the file with data.unlabeled"),
        ("job=generate job.model={gpt2} data.unlabeled=empty.txt", "empty.txt"),
        ("job=generate job.model={gpt2} data.unlabeled=p.jsonl data.prompt=enunciado", "no column enunciado"),
        ("job=generate job.model={gpt2} data.unlabeled=long.jsonl", "Example 1,201 of data.unlabeled .* 1,024 tokens"),
        ("job=generate job.model={gpt2} data.unlabeled=p.jsonl eval.metrics=chrf", "judges nothing"),
        ("job=evaluate job.model={gpt2} data.test=long.jsonl", "too long for the context"),
        ("job=evaluate job.model={gpt2} data.test=p.jsonl eval.metrics=accuracy", "judges a classifier"),
        ("job=evaluate job.model={gpt2} data.test=p.jsonl eval.examples=3", "answers every row"),
        ("job=evaluate job.model={gpt2} data.test=labelled.jsonl", "is a causal model"),
        ("job=evaluate job.model={bert} data.train=null data.test=labelled.jsonl", "has not been trained"),
        ("job=evaluate job.model={bert-teacher} data.train=null data.test=fr.jsonl", "the label 'fr'"),
        ("job=finetune job.model={gpt2} train.best_by=rouge", "did you mean rouge_l"),
        ("job=finetune job.model={gpt2} train.best_by=test_loss", "by the test rows"),
        ("job=finetune job.model={gpt2} train.best_by=chrf eval.examples=0", "needs answers"),
    ],
)
def test_what_cannot_work_is_refused_before_the_queue(train, tmp_path, words, message):
    write_jsonl(tmp_path / "p.jsonl", QUESTIONS)
    write_jsonl(tmp_path / "long.jsonl", [*QUESTIONS * 200, {"prompt": "xyz " * 600, "response": "?"}])
    write_jsonl(tmp_path / "fr.jsonl", [{"text": "Oui.", "label": "fr"}])
    (tmp_path / "empty.txt").touch()
    with pytest.raises(RequestError, match=message):
        train("eval.examples=null", *words.split())
    assert not (tmp_path / "runs").exists()
