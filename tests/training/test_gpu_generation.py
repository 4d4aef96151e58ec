"""Answering on a GPU."""

import json
import warnings

import pytest
import torch

import tiny
from gpus import NEEDS_CUDA
from retorta_ml.generation.answering import Answerer
from retorta_ml.generation.choosing import Decoding
from retorta_ml.memory.answering import AnswerMemory
from retorta_ml.memory.shapes import read_shape
from retorta_ml.models.loading import Model
from retorta_ml.models.locate import ModelFiles
from retorta_ml.models.network import Network
from support import write_jsonl

pytestmark = NEEDS_CUDA


def answerer_of(kind, folder, decoding, **changes):
    module, family = tiny.make_model(kind, **changes).to("cuda", torch.bfloat16), tiny.KINDS[kind][1]
    module.config.save_pretrained(folder)
    network = Network(module, family, torch.bfloat16, 64)
    return Answerer(Model(ModelFiles(kind, folder, None), network, tiny.make_tokenizer(family), None), 64, decoding)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5"])
def test_a_token_waits_for_the_gpu_once(kind, tmp_path):
    answerer = answerer_of(kind, tmp_path, Decoding(8, temperature=1, top_p=0.9))
    answerer.network.module.generation_config.repetition_penalty = 1.1
    answerer._ends = list(range(60))
    (batch,) = answerer.batches([answerer.prompt_of_tokens(row, [7] * (2 + row)) for row in range(12)])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            lengths = [answer.tokens for answer in answerer.answer(batch)]
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert min(lengths) < max(lengths)
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == max(lengths)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5"])
def test_a_batch_takes_no_more_memory_than_its_estimate(kind, tmp_path):
    answerer = answerer_of(kind, tmp_path, Decoding(3, temperature=1, top_p=0.9), vocab_size=2000)
    batch = [answerer.prompt_of_tokens(row, [7] * (100 - row)) for row in range(16)]
    answerer.answer(batch[:1])  # for cuBLAS's workspace
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    answerer.answer(batch)
    shape = read_shape(answerer.network.module.config.to_dict(), answerer.network.family)
    assert 1 <= AnswerMemory(shape, "cuda", 2).batch(16, 100, 3) / (torch.cuda.max_memory_allocated() - before) < 6


@pytest.mark.parametrize(
    "words",
    ["job.model={llama} train.precision=fp32", "job.model={t5} train.precision=fp32", "job.model={bert-teacher}",
     "job.model={gpt2} job.quantize=4bit train.precision=fp32"],
)  # fmt: skip
def test_evaluate_answers_as_on_the_cpu(train, tmp_path, words):
    rows = (tiny.labelled_rows() if "bert" in words else tiny.sample_rows())[:5]
    asked = "job=evaluate", *words.split(), "data.train=null", f"data.test={write_jsonl(tmp_path / 't.jsonl', rows)}"
    asked += "eval.examples=null", "generate.max_new_tokens=4", "generate.temperature=0.5"
    on_gpu, on_cpu = (
        [json.loads(line)["prediction"] for line in (train(*asked, device) / "predictions.jsonl").open()]
        for device in ("device=cuda", "device=cpu")
    )
    assert on_gpu == on_cpu
