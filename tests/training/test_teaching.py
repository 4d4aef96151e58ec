"""What job=distill does around its training, with a small teacher that has really learnt a task."""

import json
import shutil

import pytest
import torch
import transformers

import tiny
from launcher.errors import JobError, RequestError, Stopped
from launcher.runs.folder import RunFolder
from launcher.runtime.job import Job
from results import COMPARABLE, assert_same_bits, assert_same_training
from retorta_ml.data.taught import Answers
from retorta_ml.stages.lineage import Lineage
from support import events_of, write_jsonl

COLOURS = dict(
    mar="azul", céu="azul", sol="dourado", pão="dourado", limão="verde", capim="verde", leite="branco", sal="branco",
    café="preto", carvão="preto", sangue="vermelho", maçã="vermelho",
)  # fmt: skip
OPENINGS = ["Cor de", "Qual a cor de", "Diga a cor de", "E a de", "Que cor tem", "Fale de", "Descreva", "Como é"]
ROWS = [{"prompt": f"{o} {thing}", "response": f"É {c}."} for o in OPENINGS for thing, c in COLOURS.items()]
AUTO = "job=distill", "job.student={gpt2}", "job.tune_teacher=auto", "job.alpha=auto", "eval.examples=auto"
AUTO += ("generate.max_new_tokens=12",)


@pytest.fixture(scope="module")
def expert(tmp_path_factory):
    """Trained with plain transformers."""
    model, tokenizer, folder = tiny.make_model("gpt2-teacher"), tiny.make_tokenizer(), tmp_path_factory.mktemp("expert")
    texts = [f"{row['prompt']}\n{row['response']}<end>" for row in ROWS]
    batch, optimizer = tokenizer(texts, padding=True, return_tensors="pt"), torch.optim.Adam(model.parameters(), 4e-3)
    model.eval()
    for _ in range(120):
        model(**batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return f"job.teacher={folder}"


@pytest.fixture
def data(tmp_path):
    """The labelled rows know only three of the things, and the prompts ask about all."""
    parts = {"train": ROWS[:3] + ROWS[12:15], "valid": ROWS[72:84], "test": ROWS[84:]}
    parts["unlabeled"] = [{"prompt": row["prompt"]} for row in ROWS[24:72]]
    return {name: f"data.{name}={write_jsonl(tmp_path / f'{name}.jsonl', rows)}" for name, rows in parts.items()}


def comparison(run):
    return json.loads((run / "evaluation.json").read_text())["comparison"]


def teacher_answers(run):
    return [json.loads(line) for line in (run / "teacher_answers.jsonl").read_text().splitlines()]


def answered(run):
    return [event["what"] for event in events_of(run, "answered")]


def warnings(run):
    return " ".join(event["message"] for event in events_of(run, "warning"))


def test_a_student_that_is_refitted_learns_its_new_tokens_from_the_teachers_answers(train, expert, data):
    words = "train.max_steps=150", "train.lr=5e-3", "refit.mode=always", "job.tune_teacher=never", "job.alpha=1"
    run = train(*AUTO, expert, *data.values(), *words)
    assert events_of(run, "refit_done")
    # A student that writes only the first parts of its words scores under 0.1.
    assert json.loads((run / "metrics.json").read_text())["test_token_f1"] > 0.4


@pytest.mark.parametrize("student", ["gpt2", "foreign"])
def test_a_good_teacher_teaches_what_the_labels_lack_and_the_run_proves_it(train, expert, data, student):
    words = (
        f"job.student={{{student}}}",
        "job.baseline=true",
        "train.max_steps=200",
        "train.lr=5e-3",
        "job.temperature=1",
    )
    run = train(*AUTO, expert, *data.values(), *words, "train.eval_steps=200")
    found = comparison(run)
    scores = {model["role"]: model["figures"][found["figure"]]["value"] for model in found["models"]}
    assert found["verdict"].startswith("The teacher helped")
    assert found["gap_closed"] == (scores["student"] - scores["baseline"]) / (scores["teacher"] - scores["baseline"])
    assert found["gap_closed"] > 0.5
    assert not (run / "teacher").exists()
    teacher, own, _ = found["models"]
    assert teacher["parameters"] > own["parameters"]
    assert teacher["memory_bytes"] > own["memory_bytes"]
    assert teacher["tokens_per_s"] > 0
    assert bool(events_of(run, "alignment")) == (student == "foreign")


def test_the_teachers_answers_are_made_once_for_all_runs(train, expert, data):
    first, second = (train(*AUTO, expert, *data.values(), "job.alpha=1", f"seed={seed}") for seed in (0, 1))
    assert [row["prediction"] for row in teacher_answers(first)] == [row["response"] for row in ROWS[24:72]]
    assert teacher_answers(second) == teacher_answers(first)
    assert ["unlabeled prompts" in answered(run) for run in (first, second)] == [True, False]
    assert events_of(first, "tokens")[0]["examples"] == 6 + 48


def test_faulty_answers_and_held_out_prompts_are_left_out_and_counted(train, expert, data, tmp_path):
    prompts = write_jsonl(tmp_path / "all.jsonl", [{"prompt": row["prompt"]} for row in ROWS[24:]])
    lengths = [len(tiny.make_tokenizer()(row["response"]).input_ids) + 1 for row in ROWS[:12]]
    room = sorted(lengths)[5]
    words = f"data.unlabeled={prompts}", f"generate.max_new_tokens={room}", "job.tune_teacher=never", "job.alpha=1"
    (counts,) = events_of(run := train(*AUTO, expert, *data.values(), *words), "teacher_answers")
    fitting = sum(length <= room for length in lengths)
    assert (counts["kept"], counts["held_out"], counts["unfinished"]) == (4 * fitting, 2 * fitting, 6 * (12 - fitting))
    assert "raise generate.max_new_tokens" in warnings(run)


def test_several_answers_to_a_prompt_are_sampled(train, expert, data):
    words = "job.teacher_answers=3", "generate.temperature=1.5", "job.tune_teacher=never", "job.alpha=1"
    run = train(*AUTO, expert, *data.values(), *words)
    assert events_of(run, "teacher_answers")[0]["answers"] == 3 * 48
    assert len({(row["prompt"], row["prediction"]) for row in teacher_answers(run)}) > 48


@pytest.mark.parametrize("student", ["gpt2", "t5"])
def test_prompts_alone_are_enough_also_for_another_family(train, expert, data, student):
    run = train(*AUTO, expert, data["unlabeled"], f"job.student={{{student}}}", "train.max_steps=12")
    assert sum(event["examples"] for event in events_of(run, "tokens")) == 48
    assert "judged against its teacher's answers" in comparison(run)["verdict"]
    before, after = (event["loss"] for event in events_of(run, "eval"))
    assert after < before


def test_a_teacher_with_no_sound_answer_is_explained(train, data):
    with pytest.raises(JobError, match=r"Too few of the teacher's 48 answers .* data\.train"):
        train(*AUTO, "job.teacher={gpt2-teacher}", data["unlabeled"])


def test_a_classifiers_probabilities_label_the_texts(train, tmp_path):
    rows = tiny.labelled_rows()
    teacher = train("job=finetune", "job.model={bert}", "train.max_steps=150")
    texts = write_jsonl(tmp_path / "texts.jsonl", [{"text": row["text"]} for row in rows[:80]])
    words = f"job.teacher={teacher}/model", "job.student={roberta}", f"data.unlabeled={texts}", "data.train=null"
    run = train(*AUTO, *words, f"data.test={write_jsonl(tmp_path / 'test.jsonl', rows[80:])}", "train.max_steps=150")
    assert events_of(run, "teacher_answers")[0]["kept"] > 60
    teacher, student = (model["figures"]["accuracy"] for model in comparison(run)["models"])
    assert student["value"] > 0.8
    assert teacher["low"] < teacher["value"]


@pytest.mark.parametrize(("words", "epochs", "baseline_epochs"), [((), 10, 50), (("train.epochs=2",), 2, 10)])
def test_a_classifier_takes_more_passes_over_few_texts(train, tmp_path, words, epochs, baseline_epochs):
    rows = tiny.labelled_rows()
    labelled, valid = (write_jsonl(tmp_path / f"{start}.jsonl", rows[start : start + 8]) for start in (0, 8))
    texts = write_jsonl(tmp_path / "texts.jsonl", [{"text": f"{row['text']} {n}"} for n, row in enumerate(rows[16:48])])
    models = f"job.teacher={train('job=finetune', 'job.model={bert}')}/model", "job.student={roberta}"
    files = f"data.train={labelled}", f"data.valid={valid}", f"data.unlabeled={texts}"
    run = train("job=distill", *models, *files, "job.baseline=true", "train.max_steps=null", *words)
    assert [events_of(run, name)[0]["epochs"] for name in ("train", "baseline_train")] == [epochs, baseline_epochs]


def test_a_teacher_that_would_not_help_is_tuned_once_and_kept(train, data):
    words = *AUTO, "job.teacher={gpt2-teacher}", data["train"], data["valid"]
    first, second = train(*words), train(*words, "seed=1")
    assert events_of(first, "teacher_judged")[0]["objection"]
    assert [events_of(run, "teacher_tuned")[0]["cached"] for run in (first, second)] == [False, True]
    assert [bool(events_of(run, "tuning_step")) for run in (first, second)] == [True, False]
    shutil.rmtree(first.parent / ".retorta-cache")
    assert transformers.AutoModelForCausalLM.from_pretrained(second / "teacher").config.n_layer == 4
    metrics = json.loads((first / "metrics.json").read_text())
    assert metrics["teacher_valid_loss"] < metrics["teacher_valid_loss_before"]


def test_a_teacher_is_tuned_with_lora_where_it_must_be(train, data, monkeypatch):
    monkeypatch.delitem(pytest.importorskip("retorta_ml.stages.distillation.planning").TUNING_METHODS, "in full")
    run = train(*AUTO, "job.teacher={llama-teacher}", data["train"], data["valid"], "job.tune_teacher=always")
    assert events_of(run, "teacher_tuned")[0]["method"] == "with LoRA"
    assert (run / "teacher/adapter_model.safetensors").is_file()


@pytest.mark.parametrize("obstacle", ["never", "no room"])
def test_where_it_cannot_be_tuned_the_student_is_that_of_the_labels_alone(train, data, monkeypatch, obstacle):
    monkeypatch.setattr("retorta_ml.stages.distillation.tuning.memory_of_rank", lambda _: 2**20)
    labels = *COMPARABLE, data["train"], data["valid"]
    words = "job.teacher={gpt2-teacher}", data["unlabeled"], *["job.tune_teacher=never"] * (obstacle == "never")
    run = train(*AUTO, *labels, *words, "job.on_policy=0.5")
    assert obstacle in warnings(run)
    assert comparison(run)["verdict"].startswith("The teacher did not help")
    assert_same_bits(run, train("job=finetune", "job.model={gpt2}", *labels))


def test_an_encoder_that_cannot_classify_yet_is_tuned_into_a_teacher(train):
    run = train(*AUTO, "job.teacher={bert}", "job.student={bert}", "job.alpha=1")
    assert set(transformers.AutoConfig.from_pretrained(run / "teacher").label2id) == set(tiny.CLASSES)


def test_a_teacher_that_was_to_be_tuned_and_has_no_room_is_judged(train, data, monkeypatch):
    monkeypatch.setattr("retorta_ml.stages.distillation.tuning.memory_of_rank", lambda _: 2**20)
    run = train(*AUTO, "job.teacher={gpt2-teacher}", data["train"], data["valid"], "job.tune_teacher=always")
    assert "no room" in warnings(run)
    assert events_of(run, "recipe")[0]["alpha"] == 0


def test_a_run_that_began_without_its_teacher_goes_on_without_it(train, data, monkeypatch):
    words = *AUTO, "job.teacher={gpt2-teacher}", *data.values(), "train.max_steps=40"
    with monkeypatch.context() as patch:
        patch.setattr("retorta_ml.stages.distillation.tuning.memory_of_rank", lambda _: 2**20)
        train(*words, stop_at=30)
    assert events_of(train(*words, "name=roomy"), "teacher_tuned")
    assert not events_of(train(*words), "teacher_tuned")


def test_the_references_alone_decide_the_figures(train, expert, data, tmp_path):
    sums = write_jsonl(tmp_path / "sums.jsonl", [{"prompt": f"{n} mais um", "response": f"{n + 1}"} for n in range(20)])
    words = f"data.train={sums}", data["unlabeled"], "job.tune_teacher=never", "job.alpha=1", "data.normalize=[lower]"
    assert comparison(train(*AUTO, expert, *words))["figure"] == "number_match"
    train(*AUTO, expert, *words, "train.best_by=number_match")


def test_the_teachers_answers_are_normalized_as_the_labels_are(tmp_path):
    file = write_jsonl(tmp_path / "answers.jsonl", [{"prompt": "cor", "prediction": " É Azul."}])
    assert [example.response for example in Answers(file, False, ["lower"])] == ["é azul."]


def test_prompts_that_the_teacher_answered_count_as_trained_on(train, expert, data):
    lineage = Lineage(run := train(*AUTO, expert, data["unlabeled"]))
    assert len(list(lineage)) == events_of(run, "tokens")[0]["examples"] < 48
    assert lineage.is_whole


def test_a_student_that_cannot_generate_is_saved_all_the_same(train, expert, data, monkeypatch):
    monkeypatch.setattr("retorta_ml.generation.decoder.Decoder._run_model", lambda _: 1 / 0)
    run = train(*AUTO, expert, data["train"], data["valid"])
    assert (run / "model").is_dir()
    assert "judged by its loss alone" in warnings(run)


EVERYTHING = "job.tune_teacher=always", "job.baseline=true", "job.on_policy=0.5", "job.teacher_answers=2"


@pytest.mark.slow
def test_a_stop_in_any_part_changes_no_bit(train, expert, data, monkeypatch, tmp_path):
    words = *AUTO, expert, *data.values(), *EVERYTHING, "train.max_steps=4"
    whole, event, seen = train(*words, "runs_dir=whole"), Job.event, set()

    def stop_after_each_new_event(job, name, /, *args, **details):
        event(job, name, *args, **details)
        key = name, details.get("what"), details.get("role"), details.get("split")
        if (name.endswith("step") or name in ("answered", "teacher_tuned", "teacher_answers")) and key not in seen:
            seen.add(key)
            RunFolder(job.path).stop_file.touch()

    monkeypatch.setattr(Job, "event", stop_after_each_new_event)
    stops = 0
    while not list(tmp_path.glob("runs/*/model")):
        try:
            run = train(*words)
        except AssertionError as error:  # the fixture's, which expects no stop
            assert isinstance(error.__context__, Stopped)  # noqa: PT017
            stops += 1
    assert stops >= 6
    assert_same_bits(run, whole)
    assert [model["figures"] for model in comparison(run)["models"]] == [
        m["figures"] for m in comparison(whole)["models"]
    ]


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_ranks_do_all_of_it_as_one_does(train, expert, data, parallel):
    words = *AUTO, *COMPARABLE, expert, *data.values(), *EVERYTHING, "train.max_steps=4"
    alone = train(*words, "runs_dir=alone")
    together = train(*words, "ranks=2", f"train.parallel={parallel}", ranks=2)
    assert [row["prediction"] for row in teacher_answers(together)] == [r["prediction"] for r in teacher_answers(alone)]
    assert_same_training(together, alone, 2e-3)  # the teacher is tuned with Adam and dropout


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("unlabeled job.baseline=true", "add data.train"),
        ("unlabeled job.tune_teacher=always", "add data.train"),
        ("unlabeled data.valid=chats.jsonl", "data.valid has conversations"),
        ("train job.teacher_answers=2", "name that file"),
        ("job.teacher={bert-teacher} job.student={bert} job.on_policy=0.5", "these classify"),
        ("train job.teacher={foreign} job.loss=mse", "drop job.loss"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused_before_the_queue(train, data, words, said, tmp_path):
    turns = [{"role": "user", "content": "Oi"}, {"role": "assistant", "content": "Olá"}]
    write_jsonl(tmp_path / "chats.jsonl", [{"messages": turns}])
    with pytest.raises(RequestError, match=said):
        train(*AUTO, "job.teacher={gpt2-teacher}", *(data.get(word, word) for word in words.split()))
