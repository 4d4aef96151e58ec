"""GGUF files in a real llama.cpp, against transformers."""

import json
import random
import re
import unicodedata

import gguf
import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from tokenizers import Regex, normalizers, pre_tokenizers, processors

import tiny
from launcher.errors import JobError, RequestError
from retorta_ml.data.examples import Example
from retorta_ml.data.tokenizing import Encoder
from retorta_ml.export.gguf import writing
from support import conda_programs, serving

pytestmark = pytest.mark.slow
QUESTION = "Como peço uma GPU à fila?"
SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SHAPE = dict(hidden_size=64, intermediate_size=96, num_attention_heads=4, num_key_value_heads=2, num_hidden_layers=2)
LLAMA_3 = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, rope_theta=500.0)
GEMMA = dict(head_dim=32, query_pre_attn_scalar=12, sliding_window=6)
GEMMA_3_ROPES = {
    "full_attention": dict(rope_type="linear", factor=8.0, rope_theta=1e6),
    "sliding_attention": dict(rope_type="default", rope_theta=100.0),
}


def portuguese():
    """The sample, and a seeded jumble of what tokenizers disagree on."""
    bits = re.split("/", "não/Ação/É/à/1.234,56/2024/R$/d'água/guarda-chuva/«já»/—/…/º/🙂/中/?!/it's/ /  /\n/\n\n/\t")
    draw = random.Random(0)
    jumbles = ["É" + "".join(draw.choice(bits) + draw.choice(["", " "]) for _ in range(12)) for _ in range(60)]
    return [unicodedata.normalize("NFC", text) for text in [row["response"] for row in tiny.sample_rows()] + jumbles]


def tokenizer_like(kind):
    is_pieces = kind in ("llama2", "llama2-legacy", "gemma")
    tokenizer = tiny.make_foreign_tokenizer() if is_pieces else tiny.make_tokenizer(chat_template=tiny.CHAT_TEMPLATE)
    backend, spaces = tokenizer.backend_tokenizer, normalizers.Replace(" ", "▁")
    if kind in ("qwen", "llama3"):
        split = pre_tokenizers.Split(Regex(SPLIT % ("{1,3}" if kind == "llama3" else "")), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
        backend.model.ignore_merges = kind == "llama3"
    elif kind == "gemma":
        backend.normalizer, backend.pre_tokenizer = spaces, pre_tokenizers.Split(" ", "merged_with_previous")
    elif kind == "llama2":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        tokenizer.chat_template = tokenizer.chat_template.removeprefix("<s>")
    elif kind == "llama2-legacy":
        backend.normalizer, backend.pre_tokenizer = normalizers.Sequence([normalizers.Prepend("▁"), spaces]), None
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 2)])
    if kind in ("gpt2", "llama2-legacy"):
        tokenizer.chat_template = None
    return tokenizer


def make_model(folder, model_type, tokenizer_kind, **values):
    """Norms and biases are random too, and the weights large enough for attention to matter."""
    tokenizer = tokenizer_like(tokenizer_kind)
    common = dict(vocab_size=448, eos_token_id=1, bos_token_id=2, pad_token_id=0, max_position_embeddings=256)
    shape = dict(n_embd=64, n_head=4, n_layer=2) if model_type == "gpt2" else SHAPE
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **common | shape | values)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        is_scale = weight.ndim == 1 and name.endswith("weight") and not model_type.startswith("gemma")
        weight.data = (float(is_scale) + 0.15 * torch.randn_like(weight)).half().float()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def llama_cpp():
    server = conda_programs("llama.cpp", "9222") / "llama-server"
    return lambda file: serving(
        server, "-m", file, "--threads", "1", "-np", "1", "-c", "256", "--offline", "-fa", "off"
    )


@pytest.fixture
def export(train, tmp_path):
    def run_export(model, *words, to="out.gguf"):
        train("job=export", f"job.model={model}", f"job.to={to}", "job.format=gguf", *words)
        return tmp_path / to

    return run_export


def assert_answers_alike(ask, folder, *, tolerance=0.03, question=QUESTION, has_own_space=False):
    """The same tokens of text and of a chat's prompt, and nearly the same probabilities."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    for text in portuguese():
        found = ask("/tokenize", content=" " * has_own_space + text)["tokens"]
        assert found == tokenizer.encode(text, add_special_tokens=False), text
    prompt = Encoder(tokenizer, "causal", 256).encode_prompt(Example(question, ""))[0]
    rendered = ask("/apply-template", messages=[{"role": "user", "content": question}])["prompt"]
    assert ask("/tokenize", content=rendered, add_special=True)["tokens"] == prompt

    # The server refuses to send half a character, as random weights write, so it is made to write a letter.
    tokens, letter = prompt + tokenizer.encode(portuguese()[0])[:40], tokenizer.convert_tokens_to_ids("a")
    with torch.no_grad():
        expected = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
    for length in range(len(prompt), len(tokens), 8):
        written = ask("/completion", prompt=tokens[:length], n_predict=1, n_probs=5, logit_bias=[[letter, 1000]])
        found = {own["id"]: own["logprob"] for own in written["completion_probabilities"][0]["top_logprobs"]}
        assert list(found.values()) == pytest.approx(expected[length - 1, list(found)].tolist(), abs=tolerance)
    return model, prompt


@pytest.mark.parametrize(
    ("model_type", "tokenizer", "values"),
    [
        ("gpt2", "gpt2", {}),
        ("llama", "llama2", dict(attention_bias=True, mlp_bias=True)),
        ("llama", "llama3", dict(rope_parameters=LLAMA_3 | dict(original_max_position_embeddings=32), head_dim=32)),
        ("mistral", "llama2-legacy", dict(sliding_window=200, tie_word_embeddings=True)),
        ("qwen2", "qwen", dict(rope_scaling=dict(type="yarn", factor=4.0, original_max_position_embeddings=64))),
        ("qwen3", "qwen", dict(head_dim=32, tie_word_embeddings=True)),
        ("gemma", "gemma", dict(head_dim=32)),
        ("gemma2", "gemma", GEMMA | dict(attn_logit_softcapping=3.0, final_logit_softcapping=5.0)),
        ("gemma3_text", "gemma", GEMMA | dict(num_hidden_layers=6, rope_parameters=GEMMA_3_ROPES)),
    ],
)
def test_each_family_reads_and_answers_as_in_transformers(llama_cpp, export, tmp_path, model_type, tokenizer, values):
    folder = make_model(tmp_path / "model", model_type, tokenizer, **values)
    with llama_cpp(export(folder)) as ask:
        assert_answers_alike(ask, folder, has_own_space=tokenizer == "llama2")


@pytest.mark.parametrize(("model_type", "tokenizer"), [("gpt2", "gpt2"), ("llama", "llama3"), ("gemma", "gemma")])
def test_an_adapter_with_a_grown_vocabulary(llama_cpp, train, export, tmp_path, model_type, tokenizer):
    base = make_model(tmp_path / "model", model_type, tokenizer, head_dim=16)
    run = train(
        "job=finetune",
        f"job.model={base}",
        "train.lora_rank=4",
        "refit.mode=always",
        "refit.new_tokens=300",
        "data.max_length=256",
    )
    train("job=export", f"job.model=run:{run}", "job.to=folder")
    assert len(transformers.AutoTokenizer.from_pretrained(tmp_path / "folder")) > 600
    with llama_cpp(export(f"run:{run}")) as ask:
        assert_answers_alike(ask, tmp_path / "folder")
    assert not list(tmp_path.glob(".draft-*"))


def test_q8_0_is_about_half_the_size_and_answers_nearly_alike(llama_cpp, export, tmp_path):
    folder = make_model(tmp_path / "model", "llama", "llama3", intermediate_size=80)
    sizes = [
        sum(
            tensor.n_bytes
            for tensor in gguf.GGUFReader(export(folder, f"job.quantize={kind}", to=f"{kind}.gguf")).tensors
        )
        for kind in ("f16", "q8_0")
    ]
    assert 0.5 < sizes[1] / sizes[0] < 0.62  # rows of 80 do not divide into blocks, and stay in f16
    with llama_cpp(tmp_path / "q8_0.gguf") as ask:
        assert_answers_alike(ask, folder, tolerance=0.3)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_public_models_give_the_same_greedy_answers(llama_cpp, export, name):
    with llama_cpp(export(name)) as ask:
        model, prompt = assert_answers_alike(ask, name, tolerance=0.1, question="Name one metal, in a word.")
        written = ask("/completion", prompt=prompt, n_predict=32, temperature=0, return_tokens=True)["tokens"]
        assert (
            prompt + written == model.generate(torch.tensor([prompt]), max_new_tokens=32, do_sample=False)[0].tolist()
        )
        if "Instruct" in name:
            messages = [{"role": "user", "content": "What is the capital of France?"}]
            (choice,) = ask("/v1/chat/completions", messages=messages, temperature=0, max_tokens=100)["choices"]
            assert (choice["finish_reason"], "Paris" in choice["message"]["content"]) == ("stop", True)


def test_it_stops_at_the_end_of_turn_and_its_card_says_how_to_run_it(export, tmp_path):
    folder = make_model(tmp_path / "model", "llama", "llama3", eos_token_id=0)
    tokenizer = tokenizer_like("llama3")
    tokenizer.eos_token = "<pad>"
    tokenizer.add_special_tokens({"additional_special_tokens": ["<end>"]})
    tokenizer.save_pretrained(folder)
    fields = gguf.GGUFReader(export(folder, to="meu aluno.gguf")).fields
    assert [fields[f"tokenizer.ggml.{key}_token_id"].contents() for key in ("eos", "eot")] == [0, 1]
    card = ModelCard.load(tmp_path / "meu aluno.gguf.md")
    assert card.data.library_name == "gguf"
    for line in ("llama-cli -m './meu aluno.gguf'", 'PARAMETER stop "<end>"', "ollama run meu-aluno"):
        assert line in card.text


@pytest.mark.parametrize(
    ("model", "words", "cause"),
    [
        ("{t5}", [], "is a t5, and GGUF is written for Llama"),
        ("{scaled}", [], "is a granite"),
        ("{gpt2}", ["job.to=out"], "ends in .gguf"),
        ("{gpt2}", ["job.precision=bf16"], "job.precision is for a folder"),
        ("{gpt2}", ["job.format=hf", "job.quantize=q8_0"], "add --format gguf"),
    ],
)
def test_what_cannot_be_written_is_refused_before_the_queue(export, tmp_path, model, words, cause):
    with pytest.raises(RequestError, match=cause):
        export(model, *words)
    assert not list(tmp_path.glob("runs/*"))


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        ("config.json", dict(hidden_activation="relu"), "the activation relu"),
        ("config.json", dict(layer_types=["full_attention"] * 2), "windowed layers in other places"),
        ("config.json", dict(rope_parameters=dict(rope_type="dynamic", factor=2.0)), "scaled by dynamic"),
        ("config.json", dict(architectures=["Gemma2ForSequenceClassification"]), "this is a classifier"),
        ("tokenizer.json", dict(normalizer={"type": "Lowercase"}), "would split text otherwise"),
    ],
)
def test_a_model_that_llama_cpp_would_run_otherwise_is_refused(export, tmp_path, file, changes, cause):
    path = make_model(tmp_path / "model", "gemma2", "gemma") / file
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(RequestError, match=cause):
        export(path.parent)


@pytest.mark.parametrize("name", ["out.gguf", "out.gguf.md"])
def test_no_file_is_replaced_even_one_that_comes_meanwhile(export, tmp_path, monkeypatch, name):
    write = writing.write_gguf
    monkeypatch.setattr(writing, "write_gguf", lambda *words: (tmp_path / name).write_text("mine") and write(*words))
    for _ in ("in the job", "before the queue"):
        with pytest.raises(RequestError, match=f"{name} exists"):
            export("{gpt2}")
    assert [(path.name, path.read_text()) for path in tmp_path.glob("out*")] == [(name, "mine")]
    assert not list(tmp_path.glob(".draft-*"))


def test_weights_beyond_16_bits_are_refused(tmp_path):
    model = tiny.make_model("gpt2")
    model.transformer.h[1].mlp.c_fc.weight.data[0, 0] = 1e5
    with pytest.raises(JobError, match=r"blk\.1\.ffn_up\.weight does not fit"):
        writing.write_gguf(model, tiny.make_tokenizer(), tmp_path / "a.gguf", "a", "f16")


@pytest.mark.warm_workers
def test_the_verb_takes_a_format_a_file_or_a_folder(retorta, models):
    words = "train.max_steps=1", "train.samples=0", "eval.examples=0", "refit.mode=never", "cpus=1"
    retorta("job=finetune", f"job.model={models['llama']}", "name=a", "device=cpu", *words)
    for flags in (["--format", "gguf"], ["--to", "b.gguf", "job.quantize=q8_0"], ["--format", "gguf", "--to", "new/"]):
        retorta("export", "a", "cpus=1", *flags)
    found = {str(path.relative_to(retorta.folder)) for path in retorta.folder.rglob("*.gguf*")}
    assert found == {name + end for name in ("exports/a.gguf", "b.gguf", "new/a.gguf") for end in ("", ".md")}
    assert "fine-tuned" in (retorta.folder / "b.gguf.md").read_text()
