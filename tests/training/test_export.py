"""An export, loaded by plain transformers, against the model as it stood in memory when training ended."""

import re
import shutil

import pytest
import torch
import transformers
from huggingface_hub import ModelCard

import tiny
from launcher.errors import JobError, RequestError
from launcher.runs.folder import RunFolder
from launcher.runtime import worker
from retorta_ml.export import merging
from retorta_ml.stages import models as stage
from support import events_of, write_jsonl

pytestmark = pytest.mark.slow
TEXT = "Como peço uma GPU à fila? Use a opção --gres."
LORA, GROWN = "train.lora_rank=4", "refit.mode=always"
FAMILIES = {
    "gpt2": transformers.AutoModelForCausalLM,
    "llama": transformers.AutoModelForCausalLM,
    "t5": transformers.AutoModelForSeq2SeqLM,
    "bert": transformers.AutoModelForSequenceClassification,
}


@torch.no_grad()
def logits_of(model, tokenizer):
    ids = tokenizer(TEXT, return_tensors="pt")["input_ids"]
    decoder = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    return model.eval()(input_ids=ids, **decoder).logits.float()


@pytest.fixture
def trained(train, monkeypatch):
    """A run, and its model's logits just before it was saved."""
    save, seen = stage.save_model, []

    def look_and_save(job, model):
        with model.network.unpacked(), model.network.autocast():
            seen.append(logits_of(model.network.module, model.tokenizer))
        save(job, model)

    monkeypatch.setattr(stage, "save_model", look_and_save)
    return lambda kind, *words: (train("job=finetune", f"job.model={{{kind}}}", "train.lr=1e-2", *words), seen[-1])


@pytest.fixture
def export(train, tmp_path):
    def run_export(run, *words):
        train("job=export", f"job.model=run:{run}", "job.to=out", *words)
        return tmp_path / "out"

    return run_export


@pytest.mark.parametrize(
    ("kind", "words", "tolerance"),
    [
        ("gpt2", [], 0),
        ("gpt2", [LORA], 1e-5),
        ("gpt2", [LORA, GROWN], 1e-5),
        ("gpt2", [LORA, "train.quantize=4bit"], 1e-5),
        ("gpt2", [LORA, GROWN, "train.quantize=8bit"], 0.02),
        ("llama", [LORA, "train.precision=bf16"], 0.02),
        ("llama", [LORA, GROWN, "train.precision=bf16"], 0.02),
        ("llama", [LORA, GROWN, "train.quantize=4bit"], 1e-5),
        ("llama", [LORA, "train.quantize=8bit"], 0.02),
        ("t5", [LORA], 1e-5),
        ("t5", [LORA, GROWN, "train.quantize=4bit"], 1e-5),
        ("bert", [LORA, GROWN], 1e-5),
        ("bert", [LORA, "train.quantize=4bit"], 1e-5),
        ("bert", [LORA, "train.precision=bf16"], 0.02),
    ],
    ids=str,
)
def test_it_answers_as_the_trained_model_does(trained, export, monkeypatch, capsys, kind, words, tolerance):
    run, expected = trained(kind, *words)
    folder = export(run)
    assert not list(folder.glob("adapter*"))
    assert "quantization_config" not in (folder / "config.json").read_text()
    model, loading = FAMILIES[kind].from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values())
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert (len(tokenizer) > 400) == (GROWN in words)
    assert tokenizer.chat_template == (tiny.CHAT_TEMPLATE if kind == "llama" else None)
    assert (logits_of(model, tokenizer) - expected).norm() <= (tolerance or 1e-6) * expected.norm()

    monkeypatch.chdir(folder)
    capsys.readouterr()
    exec(re.search(r"```python\n(.*)```", (folder / "README.md").read_text(), re.DOTALL)[1], {})
    printed = capsys.readouterr().out
    assert printed.strip() in tiny.CLASSES if kind == "bert" else printed


def test_it_stops_where_the_trained_model_does(train, export, models, tmp_path):
    base = shutil.copytree(models["llama"], tmp_path / "base")
    transformers.GenerationConfig(eos_token_id=2).save_pretrained(base)
    folder = export(train("job=finetune", f"job.model={base}", LORA))
    assert transformers.GenerationConfig.from_pretrained(folder).eos_token_id == [1, 2]


def test_half_the_size_on_request(trained, export):
    run, expected = trained("llama")
    folder = export(run, "job.precision=bf16")
    model = FAMILIES["llama"].from_pretrained(folder)
    assert model.dtype == torch.bfloat16
    found = logits_of(model, transformers.AutoTokenizer.from_pretrained(folder))
    assert (found - expected).norm() < 0.02 * expected.norm()


def test_an_export_that_lost_its_adapter_is_not_written(trained, export, monkeypatch, tmp_path):
    run, _ = trained("gpt2", LORA)
    monkeypatch.setattr(merging.peft.LoraModel, "merge_and_unload", merging.peft.LoraModel.unload)
    with pytest.raises(JobError, match="does not answer as the trained model does"):
        export(run)
    assert [path.name for path in tmp_path.iterdir() if path.name.startswith(("out", ".draft"))] == []


def test_the_card_has_the_facts_and_no_path_or_markup(train, export, tmp_path):
    data = write_jsonl(tmp_path / "<b>menu|*x*.jsonl", tiny.sample_rows())
    run = train("job=distill", "job.teacher={gpt2-teacher}", "job.student={gpt2}", f"data.train={data}")
    card = ModelCard.load(export(run) / "README.md")
    assert (card.data.pipeline_tag, card.data.tags) == ("text-generation", ["retorta", "distillation"])
    assert r"gpt2, distilled from gpt2-teacher on \<b\>menu\|\*x\*.jsonl" in card.text
    assert f"{events_of(run, 'eval')[-1]['loss']:.5g} |" in card.text
    assert str(tmp_path.parent) not in card.content


def test_nothing_is_overwritten_and_a_restarted_export_knows_its_own(trained, export, tmp_path):
    run, _ = trained("gpt2")
    weights = export(run) / "model.safetensors"
    written = weights.stat().st_mtime_ns
    with pytest.raises(RequestError, match="is not empty"):
        export(run)
    with pytest.raises(RequestError, match="inside the result"):
        export(run, f"job.to={run}/model/out")
    worker.execute(RunFolder(tmp_path / "runs/export"))
    assert weights.stat().st_mtime_ns == written
