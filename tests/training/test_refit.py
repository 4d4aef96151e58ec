"""The refit inside whole jobs. tests/growth has the tokenizers' own tests."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, strategies as st

import tiny
from launcher.api import Job, Memory
from retorta_ml import vocabulary as growth
from retorta_ml.data.tokenizing import IGNORED, Encoded
from retorta_ml.tasks.divergences import DistillationLoss
from retorta_ml.tasks.teacher import Alignment
from retorta_ml.training.refit_decision import Decider, reason_to_skip
from support import events_of, write_jsonl

pytestmark = pytest.mark.slow

GPT2 = ("job=finetune", "job.model={gpt2}")
DISTILL = ("job=distill", "job.teacher={gpt2-teacher}", "job.student={gpt2}")
ROUNDS = ("refit.mode=always", "refit.every_samples=16", "refit.new_tokens=300")


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)


def decisions(run):
    return [event for event in events_of(run) if event["event"] in ("refit_done", "refit_skipped")]


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gpt2-teacher"])  # tied, untied, and with spare rows
def test_the_refit_job_appends_rows_that_are_the_mean_of_their_parts(train, models, kind):
    run = train("job=refit", f"job.model={{{kind}}}", "refit.mode=always", "refit.new_tokens=60")
    (old, old_tokenizer), (new, tokenizer) = load(models[kind]), load(run / "model")
    assert len(tokenizer) == len(old_tokenizer) + 60 == 460
    for layer in ("get_input_embeddings", "get_output_embeddings"):
        before, after = getattr(old, layer)().weight, getattr(new, layer)().weight
        assert torch.equal(after[:400], before[:400])
        for token in range(400, 460):
            parts = old_tokenizer.backend_tokenizer.model.tokenize(tokenizer.convert_ids_to_tokens(token))
            torch.testing.assert_close(after[token], before[[part.id for part in parts]].mean(0))
    assert not events_of(run, "step")


@pytest.mark.parametrize("method", ["train.lora_rank=0", "train.lora_rank=2", "train.lora_rank=2 train.quantize=4bit"])
def test_new_rows_are_trained_and_saved_by_every_method(train, method):
    words = "job.model={llama}", "refit.mode=always", "refit.new_tokens=60"
    start, _ = load(train("job=refit", *words) / "model")
    run = train("job=finetune", *words, *method.split())
    trained, _ = load(run / "model")
    for layer in ("get_input_embeddings", "get_output_embeddings"):
        before, after = getattr(start, layer)().weight, getattr(trained, layer)().weight
        assert not torch.equal(after[400:], before[400:])
        assert torch.equal(after[:400], before[:400]) == (method != "train.lora_rank=0")
    # As a teacher it is read back whole, and a student that adopts its tokens can learn from it.
    taught = train("job=distill", f"job.teacher={run}/model", "job.student={llama}")
    assert [event["tokens"] for event in events_of(taught, "tokenizer_adopted")] == [60]
    assert load(taught / "model")[1].get_vocab() == load(run / "model")[1].get_vocab()


def test_auto_refuses_growth_that_makes_the_model_worse_and_leaves_it_untouched(train, tmp_path):
    file = write_jsonl(tmp_path / "d.jsonl", tiny.sample_rows()[:8])
    data = f"data.train={file}", f"data.valid={file}"
    by_heart = train(*GPT2, *data, "train.max_steps=150", "train.lr=1e-2", "train.dropout=0")
    known = "job=finetune", f"job.model={by_heart}/model", *data
    auto, never = (train(*known, f"refit.mode={mode}") for mode in ("auto", "never"))
    (event,) = decisions(auto)
    assert event["event"] == "refit_skipped"
    assert event["bits_per_byte"][0] < event["bits_per_byte"][1]
    assert (auto / "model/model.safetensors").read_bytes() == (never / "model/model.safetensors").read_bytes()


def test_auto_keeps_growth_that_helps_and_not_one_that_saves_little(train):
    (kept,), (slight,) = (decisions(train(*GPT2, "refit.mode=auto", f"refit.new_tokens={n}")) for n in (300, 3))
    assert (kept["event"], kept["vocabulary_after"], kept["tokens_saved"] > 0.05) == ("refit_done", 700, True)
    assert (slight["event"], slight["vocabulary_after"]) == ("refit_skipped", 400)


def test_it_learns_from_the_training_split_alone(train, tmp_path):
    held = write_jsonl(tmp_path / "held.jsonl", [{"prompt": "zxqzxq " * 9, "response": "zxqzxq"}] * 9)
    data = f"data.train={write_jsonl(tmp_path / 'train.jsonl', tiny.sample_rows())}", f"data.valid={held}"
    _, tokenizer = load(train("job=refit", "job.model={gpt2}", "refit.mode=always", *data) / "model")
    assert len(tokenizer) > 400
    assert not any("zx" in token for token in tokenizer.get_vocab())


@given(st.lists(st.tuples(st.integers(0, 6), st.booleans()), min_size=1, max_size=12))
def test_a_teacher_reads_only_its_own_ids_and_predicts_where_the_student_does(tokens):
    runs = {4: [0, 1], 5: [2, 2, 3], 6: [3, 0]}
    inputs = np.array([token for token, _ in tokens], np.int32)
    seen = Alignment(4, list(runs.values())).expand(Encoded(inputs, np.array([5 if t else IGNORED for _, t in tokens])))
    assert seen.inputs.tolist() == [part for token in inputs for part in runs.get(token, [token])]
    expected = [
        [IGNORED] * (len(runs.get(token, [token])) - 1) + [2 if is_target else IGNORED] for token, is_target in tokens
    ]
    assert seen.targets.tolist() == [target for run in expected for target in run]


def test_a_grown_tokens_probability_counts_for_its_first_part():
    probabilities = torch.tensor([[0.1, 0.2, 0.3, 0.15, 0.25]])
    folded = DistillationLoss("kl", 1, 1, 3, torch.tensor([0, 0])).student_log_probs(probabilities.log(), 1)
    torch.testing.assert_close(folded.exp(), torch.tensor([[0.5, 0.2, 0.3]]))


@pytest.mark.parametrize("temperature", [1, 2])
def test_the_label_chooses_among_grown_tokens_that_begin_alike(temperature):
    """Tokens 3 and 4 begin with 0. The last row has no label."""
    student, teacher = np.array([0.1, 0.2, 0.3, 0.15, 0.25]), np.array([0.7, 0.2, 0.1])
    logits = [torch.tensor(temperature * np.log(own)).expand(4, -1) for own in (student, teacher)]
    loss = DistillationLoss("kl", temperature, 1, 3, torch.tensor([0, 0]))
    found = loss.mixed(*logits, torch.tensor([4, 0, 1, IGNORED]), None)
    expected = 4 * (teacher * np.log(teacher / [0.5, 0.2, 0.3])).sum() - np.log([0.25 / 0.5, 0.1 / 0.5, 1]).sum()
    assert float(found) == pytest.approx(temperature**2 * expected, rel=1e-12)


@pytest.mark.parametrize(
    ("words", "said"),
    [((*DISTILL, "job.loss=mse"), "mse"), (("job=distill", "job.teacher={t5-teacher}", "job.student={t5}"), "align")],
)
def test_without_a_sound_alignment_growth_is_skipped(train, words, said):
    (event,) = decisions(train(*words, "refit.mode=always"))
    assert (event["event"], said in event["reason"]) == ("refit_skipped", True)


@pytest.mark.parametrize(
    "words",
    [GPT2, DISTILL, (*GPT2, "train.lora_rank=2"), (*GPT2, "train.optimizer=adamw_8bit"),
     ("job=finetune", "job.model={t5}"), (*GPT2, "data.max_length=12")],
    ids=lambda words: " ".join(words[1:]),
)  # fmt: skip
def test_rounds_during_training_resume_bit_for_bit(train, words):
    undisturbed = train(*words, *ROUNDS, "name=undisturbed")
    rounds = decisions(undisturbed)
    assert [(event["event"], event["step"]) for event in rounds] == [("refit_done", step) for step in (0, 2, 4)]
    assert 500 < rounds[-1]["vocabulary_after"] <= 700
    for step in (2, 3):  # just before a round, and between two
        train(*words, *ROUNDS, stop_at=step)
    resumed = train(*words, *ROUNDS)
    for name in ("model.safetensors", "tokenizer.json"):
        assert (resumed / "model" / name).read_bytes() == (undisturbed / "model" / name).read_bytes()


@pytest.mark.parametrize(("used", "need", "skips"), [(50, 10, False), (80, 5, False), (86, 0, True), (60, 35, True)])
def test_the_guard(used, need, skips):
    assert bool(reason_to_skip(Memory(100, used, "cgroup"), need)) == skips


def test_a_skipped_refit_does_not_run_and_stays_skipped_when_memory_is_ample_again(train, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Job, "memory", lambda job: Memory(100 * 2**30, 86 * 2**30, "cgroup"))
        patch.setattr(growth, "grow", lambda *_, **__: pytest.fail("it ran"))
        train(*GPT2, "refit.mode=always", stop_at=2)
    found = decisions(train(*GPT2, "refit.mode=always"))
    assert [(event["event"], event["memory"]["used"]) for event in found] == [("refit_skipped", 86 * 2**30)] * 2


def test_memory_that_runs_short_midway_stops_workers_first_and_then_the_refit(train, monkeypatch):
    monkeypatch.setattr(Job, "cpus", 2)
    monkeypatch.setattr(Decider, "_is_short_of_memory", lambda _: True)
    run = train(*DISTILL, "refit.mode=always", "refit.workers=2")
    assert [event["event"] for event in events_of(run) if "refit" in event["event"]] == [
        "refit_fallback",
        "refit_skipped",
    ]


def test_without_workers_no_process_is_started(train, monkeypatch):
    for name in ("subprocess.Popen", "os.fork", "os.posix_spawn"):
        monkeypatch.setattr(name, lambda *_, **__: pytest.fail("a process was started"))
    assert events_of(train(*GPT2, "refit.mode=always", "refit.workers=1"), "refit_done")


@pytest.mark.hub
def test_t5_gets_the_letters_of_portuguese_unless_it_has_a_teacher_without_them(train):
    run = train("job=refit", "job.model=google-t5/t5-small", "refit.mode=auto", "refit.min_frequency=1000")
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model")
    assert tokenizer.decode(tokenizer.encode("não há informações"), skip_special_tokens=True) == "não há informações"
    assert not events_of(run, "warning")
    words = "job.teacher=google-t5/t5-small", "job.student_layers=1", "refit.mode=auto", "train.max_steps=1"
    assert [event["unknown"] > 0 for event in events_of(train("job=distill", *words), "warning")] == [True]


def test_a_student_that_grew_in_an_earlier_run_still_distils(train):
    words = "refit.mode=always", "refit.new_tokens=60"
    at_once = train(*DISTILL, *words)
    grown = train("job=refit", "job.model={gpt2}", *words) / "model"
    later = train("job=distill", "job.teacher={gpt2-teacher}", f"job.student={grown}")
    assert (later / "model/model.safetensors").read_bytes() == (at_once / "model/model.safetensors").read_bytes()


def test_an_encoder_is_refitted_on_plain_text_and_gets_no_untrained_head(train, tmp_path, models):
    text = tmp_path / "corpus.txt"
    text.write_text("\n".join(row["response"] for row in tiny.sample_rows()), encoding="utf-8")
    run = train("job=refit", "job.model={bert}", f"data.train={text}", "refit.mode=always")
    config = transformers.AutoConfig.from_pretrained(run / "model")
    assert (config.vocab_size > 400, config.architectures) == (True, ["BertModel"])


def test_new_rows_of_a_large_table_move_in_proportion(train):
    words = "job.model={t5}", "refit.mode=always", "refit.new_tokens=60"
    start = train("job=refit", *words) / "model"
    trained = train("job=finetune", f"job.model={start}", "train.max_steps=1", "train.lr=1e-3") / "model"
    before, after = (transformers.AutoModel.from_pretrained(folder).shared.weight for folder in (start, trained))
    assert (after - before)[:400].abs().max().item() == pytest.approx(1e-3, rel=0.01)
    assert (after - before)[400:].abs().max().item() == pytest.approx(1e-3 * before.std().item() / 0.15, rel=0.02)
