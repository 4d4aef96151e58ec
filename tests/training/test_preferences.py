"""`job=dpo`, against TRL's trainer and a float64 reference."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

import tiny
from launcher.api import RequestError
from results import COMPARABLE, assert_same_bits, assert_same_training
from retorta_ml.data.examples import Example
from retorta_ml.data.pairs import tokenize_pairs
from retorta_ml.data.splits import Split
from retorta_ml.data.tokenizing import Encoder
from retorta_ml.memory.micro_batches import MicroBatchLimit
from retorta_ml.models import chunks
from retorta_ml.models.loading import Model
from retorta_ml.models.network import Network
from retorta_ml.tasks.preference import Preference
from retorta_ml.training.micro_batching import MicroBatcher
from support import events_of, write_jsonl

ROWS = [
    {"prompt": row["prompt"], "chosen": row["response"][:40].strip(), "rejected": "Não sei."}
    for row in tiny.sample_rows()
]


@pytest.fixture
def dpo(tmp_path):
    return "job=dpo", "job.model={llama}", f"data.train={write_jsonl(tmp_path / 'pairs.jsonl', ROWS)}"


@pytest.mark.parametrize("kind", ["gpt2", "capped", "t5"])
@pytest.mark.parametrize("limit", [MicroBatchLimit(), MicroBatchLimit(examples=2)])
def test_loss_and_gradient_in_float64(tmp_path, monkeypatch, kind, limit):
    monkeypatch.setitem(chunks.CHUNK_LOGITS, "cpu", 400 * 25)
    family, (ours, theirs) = tiny.KINDS[kind][1], (tiny.make_model(kind).double().eval() for _ in range(2))
    tokenizer = tiny.make_tokenizer(family)
    examples = [
        Example(r["prompt"], r["chosen"], rejected={"role": "assistant", "content": r["rejected"]}) for r in ROWS[:5]
    ]
    pairs = tokenize_pairs(Split("train", kind, examples), Encoder(tokenizer, family, 99), tmp_path)
    pairs.reference = -40 * torch.rand(5, 2, dtype=torch.float64).numpy()

    def log_probability(answer):
        inputs, targets = (torch.tensor(side).long()[None] for side in (answer.inputs, answer.targets))
        logits = theirs(input_ids=inputs, **{"labels": targets} if family == "seq2seq" else {}).logits
        return -torch.nn.functional.cross_entropy(logits[0], targets[0], reduction="sum")

    gains = torch.stack([torch.stack([log_probability(p.chosen), log_probability(p.rejected)]) for p in pairs])
    gains = gains - torch.tensor(pairs.reference)
    (expected := -torch.nn.functional.logsigmoid(0.02 * (gains[:, 0] - gains[:, 1])).mean()).backward()
    task = Preference(Model(None, Network(ours, family, torch.float64, 99), tokenizer, None), None, beta=0.02)
    assert task.shares_prompts == (kind == "gpt2")
    batcher = MicroBatcher(task, limit)
    assert batcher.backward(batcher.local_batch(list(pairs)), torch.ones(())).item() == pytest.approx(expected.item())
    for found, wanted in zip(ours.parameters(), theirs.parameters(), strict=True):
        torch.testing.assert_close(found.grad, wanted.grad, rtol=1e-4, atol=1e-6)


def test_each_step_agrees_with_trl(train, tmp_path, models):
    import datasets
    import trl

    # Without a template, TRL puts nothing between prompt and answer.
    rows = ROWS[:6]
    file = write_jsonl(tmp_path / "pairs.jsonl", rows)
    words = f"data.train={file}", f"data.valid={file}", "train.batch_size=6", "train.max_steps=4", "job.beta=0.3"
    optimizer = "train.lr=1e-3", "train.schedule=constant", "train.warmup=0", "train.logging_steps=1"
    run = train("job=dpo", "job.model={gpt2}", *words, *optimizer)
    settings = dict(per_device_train_batch_size=6, max_steps=4, learning_rate=1e-3, lr_scheduler_type="constant")
    quietly = dict(logging_steps=1, save_strategy="no", report_to="none", use_cpu=True, bf16=False)
    trainer = trl.DPOTrainer(
        *(transformers.AutoModelForCausalLM.from_pretrained(models["gpt2"]) for _ in range(2)),
        args=trl.DPOConfig(output_dir=str(tmp_path / "trl"), beta=0.3, **settings, **quietly),
        train_dataset=datasets.Dataset.from_list([row | {"prompt": row["prompt"] + "\n"} for row in rows]),
        processing_class=transformers.AutoTokenizer.from_pretrained(models["gpt2"]),
    )
    trainer.train()
    theirs = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert [event["loss"] for event in events_of(run, "step")] == pytest.approx(theirs, abs=2e-4)
    assert theirs[-1] < 0.5 * theirs[0]


@pytest.mark.parametrize("method", ["train.lora_rank=0", "train.lora_rank=2"])
def test_it_learns_reports_and_resumes_without_scoring_again(train, dpo, method):
    words = (*dpo, method, "train.max_steps=12", "data.valid_share=0.3")
    run = train(*words, "name=whole")
    metrics = json.loads((run / "metrics.json").read_text())
    assert (metrics["valid_preference_accuracy_before"], metrics["valid_preference_accuracy"]) == (0.5, 1)
    assert metrics["valid_loss_before"] == pytest.approx(0.693147, abs=1e-5)
    assert events_of(run, "preferred")[0]["low"] > 0.5
    assert events_of(run, "figure_described")[0]["name"] == "valid_preference_accuracy"

    train(*words, "name=stopped", stop_at=5)
    assert_same_bits(run, again := train(*words, "name=stopped"))
    assert all(event["computed"] == event["pairs"] for event in events_of(run, "reference"))
    assert {event["computed"] for event in events_of(again, "reference")} == {0}
    assert load_file(next((run / "model").glob("*.safetensors")))


@pytest.mark.parametrize("parallel", ["ddp", pytest.param("fsdp", marks=pytest.mark.slow)])
def test_two_ranks_learn_what_one_does(train, dpo, parallel):
    several = train(*dpo, *COMPARABLE, "ranks=2", f"train.parallel={parallel}", "name=two", ranks=2)
    assert_same_training(train(*dpo, *COMPARABLE, "runs_dir=other", "name=one"), several)


def test_pairs_whose_answers_do_not_differ_within_the_length_are_counted(train, tmp_path):
    alike = {"prompt": "Oi?", "chosen": "um " * 99 + "sim", "rejected": "um " * 99 + "não"}
    file = write_jsonl(tmp_path / "some.jsonl", [*ROWS[:3], alike, {"prompt": "Oi?", "chosen": "Olá."}])
    run = train("job=dpo", "job.model={gpt2}", f"data.train={file}", f"data.valid={file}", "data.max_length=80")
    tokens = events_of(run, "tokens")[0]
    assert (tokens["examples"], tokens["dropped"]) == (3, 1)
    assert any("1 train rows are left out" in event["message"] for event in events_of(run, "warning"))


@pytest.mark.parametrize(
    ("rows", "words", "message"),
    [
        (tiny.sample_rows(), (), "no chosen and rejected answer.*job=finetune"),
        ([row | {"rejected": row["chosen"]} for row in ROWS], (), "each rejected answer is the chosen one"),
        (ROWS, ("refit.mode=always",), "cannot teach new tokens"),
    ],
)
def test_refusals(train, tmp_path, rows, words, message):
    with pytest.raises(RequestError, match=message):
        train("job=dpo", "job.model={llama}", f"data.train={write_jsonl(tmp_path / 'a.jsonl', rows)}", *words)
