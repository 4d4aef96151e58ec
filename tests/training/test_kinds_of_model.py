"""Whole runs of models with something unusual. Each result must load in plain transformers or peft."""

import json
import string

import peft
import pytest
import sentencepiece
import torch
import transformers
from scipy.stats import pearsonr
from sklearn.metrics import f1_score

import architectures
import tiny
from launcher.api import RequestError
from results import COMPARABLE, assert_same_bits, assert_same_training, weights_of
from support import events_of, write_jsonl

MONTHS = [("January", "February."), ("March", "April."), ("May", "June."), ("July", "August.")]
TUNE = "job=finetune"


def read(run, name):
    return json.loads((run / name).read_text())


@pytest.fixture
def saved(tmp_path):
    def saved(model, tokenizer=None, name="start"):
        model.save_pretrained(tmp_path / name)
        if tokenizer is not False:
            (tokenizer or tiny.make_tokenizer()).save_pretrained(tmp_path / name)
        return tmp_path / name

    return saved


@pytest.fixture
def data(tmp_path):
    def data(rows):
        file = write_jsonl(tmp_path / "rows.jsonl", rows)
        return f"data.train={file}", f"data.valid={file}"

    return data


def with_named_base(folder):
    base = read(folder, "adapter_config.json")["base_model_name_or_path"]
    return peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(base), folder)


@pytest.mark.parametrize("is_tied", [False, True])
def test_an_adapter_stops_at_an_end_of_turn_that_its_base_never_learned(train, saved, data, is_tied):
    tokenizer = tiny.make_tokenizer(chat_template=tiny.CHAT_TEMPLATE.replace("<end>", "<over>"))
    tokenizer.add_special_tokens({"extra_special_tokens": ["<spare0>", "<over>", "<spare1>"]})
    model = tiny.make_model("llama", vocab_size=len(tokenizer), initializer_range=0.2, tie_word_embeddings=is_tied)
    model.get_output_embeddings().weight.data[400:] = 0
    rows = data([{"prompt": prompt, "response": response} for prompt, response in MONTHS])
    words = (
        TUNE,
        f"job.model={saved(model, tokenizer)}",
        *rows,
        "train.lora_rank=16",
        "train.lr=1e-2",
        "train.max_steps=120",
    )
    run = train(*words, "name=whole", "eval.examples=4")
    assert events_of(run, "template_rows")[0]["ids"] == [401]
    assert read(run, "metrics.json")["valid_exact_match"] == 1
    assert not (run / "model/model.safetensors").exists()

    loaded, ends = with_named_base(run / "model"), transformers.GenerationConfig.from_pretrained(run / "model")
    asked = tokenizer.apply_chat_template(
        [{"role": "user", "content": "May"}], add_generation_prompt=True, return_tensors="pt"
    )
    written = loaded.generate(**asked, generation_config=ends, max_new_tokens=20)[0, asked["input_ids"].shape[1] :]
    assert tokenizer.decode(written) == "June.<over>"
    judged = train("job=evaluate", f"job.model={run}/model", rows[0].replace("train", "test", 1), "eval.examples=null")
    assert read(judged, "metrics.json")["test_exact_match"] == 1
    train("job=export", f"job.model={run}/model", f"job.to={run.parent}/merged")
    merged = transformers.AutoModelForCausalLM.from_pretrained(run.parent / "merged")
    assert torch.equal(merged.generate(**asked, max_new_tokens=20)[0, asked["input_ids"].shape[1] :], written)

    train(*words, "name=stopped", stop_at=3)
    assert_same_bits(run, train(*words, "name=stopped"))


@pytest.mark.parametrize("is_stored_quantized", [False, True])
def test_after_a_refit_an_adapter_names_a_base_that_fits_it(train, saved, models, is_stored_quantized):
    start = models["llama"]
    if is_stored_quantized:
        method = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        wide = saved(tiny.make_model("llama", hidden_size=64, intermediate_size=64, head_dim=16), name="wide")
        start = saved(
            transformers.AutoModelForCausalLM.from_pretrained(wide, quantization_config=method, device_map="cpu")
        )
    run = train(TUNE, f"job.model={start}", "train.lora_rank=2", "train.precision=bf16", "refit.mode=always")
    size = len(transformers.AutoTokenizer.from_pretrained(run / "model"))
    assert size > 400
    ids, direct = torch.tensor([[5, size - 1]]), transformers.AutoModelForCausalLM.from_pretrained(run / "model")
    torch.testing.assert_close(with_named_base(run / "model").eval()(ids).logits, direct(ids).logits, atol=0.02, rtol=0)


def test_the_settings_of_lora(train):
    words = TUNE, "job.model={llama}", "train.lora_alpha=7", "train.lora_dropout=0.25"
    run = train(*words, "train.lora_rank=2", "train.lora_targets=[q_proj,v_proj]")
    config = read(run, "model/adapter_config.json")
    assert (config["lora_alpha"], config["lora_dropout"], set(config["target_modules"])) == (
        7,
        0.25,
        {"q_proj", "v_proj"},
    )
    assert {name.split(".")[-3] for _, name in weights_of(run)} == {"q_proj", "v_proj"}
    with pytest.raises(RequestError, match=r"lora_targets has q_prj.*did you mean q_proj"):
        train(*words, "train.lora_rank=2", "train.lora_targets=[q_prj]")


def test_the_routers_loss_is_trained_as_the_config_asks_and_left_out_of_the_figures(train, saved):
    runs = [
        train(
            TUNE,
            f"job.model={saved(architectures.build('mixtral', router_aux_loss_coef=weight), name=str(weight))}",
            "train.samples=1",
        )
        for weight in (0.0, 1.0)
    ]
    assert len({read(run, "metrics.json")["valid_loss_before"] for run in runs}) == 1
    assert not all(map(torch.equal, *(weights_of(run).values() for run in runs)))
    assert events_of(runs[1], "sample")


@pytest.mark.parametrize("kind", ["qwen2_vl", "gemma3"])
def test_a_model_that_sees_is_trained_on_text_and_keeps_its_sight(train, saved, kind):
    start = saved(architectures.build(kind))
    (start / "preprocessor_config.json").write_text("{}")
    run = train(TUNE, f"job.model={start}", "train.weight_decay=0.1", "train.samples=1")
    before, after = (
        transformers.AutoModelForImageTextToText.from_pretrained(f).state_dict() for f in (start, run / "model")
    )
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if "language_model" in name or "lm_head" in name}
    assert (run / "model/preprocessor_config.json").exists()
    assert events_of(run, "sample")


@pytest.mark.parametrize("kind", ["gemma4_text", "gemma3"])
def test_a_student_that_is_cut_from_gemma_loads(train, saved, kind):
    deep = {"num_hidden_layers": 7}
    changes = {"text_config": architectures.SEEING[kind]["text_config"] | deep} if kind == "gemma3" else deep
    run = train("job=distill", f"job.teacher={saved(architectures.build(kind, **changes))}", "job.student_layers=3")
    model, found = transformers.AutoModelForCausalLM.from_pretrained(run / "model", output_loading_info=True)
    assert (model.config.get_text_config().num_hidden_layers, any(found.values())) == (3, False)


def test_scores(train, data):
    rows = [{"text": row["response"], "label": index % 5 + 0.5} for index, row in enumerate(tiny.sample_rows()[:12])]
    run = train(TUNE, "job.model={bert}", *data(rows), "eval.examples=null", "train.max_steps=40", "train.dropout=0")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(run / "model")
    assert (model.config.problem_type, model.config.num_labels) == ("regression", 1)
    inputs = transformers.AutoTokenizer.from_pretrained(run / "model")(
        [r["text"] for r in rows], padding=True, return_tensors="pt"
    )
    scores, metrics = torch.tensor([row["label"] for row in rows]), read(run, "metrics.json")
    own = model(**inputs, labels=scores)
    assert metrics["valid_loss"] == pytest.approx(own.loss.item(), rel=1e-4)
    assert metrics["valid_loss"] < metrics["valid_loss_before"] / 2
    assert metrics["valid_absolute_error"] == pytest.approx((own.logits[:, 0] - scores).abs().mean().item(), rel=1e-4)
    assert metrics["valid_correlation"] == pytest.approx(pearsonr(own.logits[:, 0].tolist(), scores)[0], abs=1e-3)
    whole = data([row | {"label": 3} for row in rows])[0].replace("train", "test", 1)
    judged = train("job=evaluate", f"job.model={run}/model", whole, "data.train=null", "eval.examples=null")
    assert read(judged, "metrics.json")["test_absolute_error"] == pytest.approx(
        (own.logits - 3).abs().mean().item(), rel=1e-4
    )


def test_several_classes(train, data):
    topics = [["food"], ["food", "travel"], [], ["travel", "weather"]]
    rows = [{"text": row["response"], "labels": topics[index % 4]} for index, row in enumerate(tiny.sample_rows()[:12])]
    run = train(TUNE, "job.model={bert}", *data(rows), "eval.examples=null", "train.max_steps=25", "train.dropout=0")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(run / "model")
    assert (model.config.problem_type, list(model.config.label2id)) == (
        "multi_label_classification",
        ["food", "travel", "weather"],
    )
    inputs = transformers.AutoTokenizer.from_pretrained(run / "model")(
        [r["text"] for r in rows], padding=True, return_tensors="pt"
    )
    flags = torch.tensor([[float(name in row["labels"]) for name in model.config.label2id] for row in rows])
    own, metrics = model(**inputs, labels=flags), read(run, "metrics.json")
    assert metrics["valid_loss"] == pytest.approx(own.loss.item(), rel=1e-4)
    for average in ("micro", "macro"):
        assert metrics[f"valid_{average}_f1"] == pytest.approx(f1_score(flags, own.logits > 0, average=average))
    assert metrics["valid_label_f1"] == pytest.approx(
        f1_score(flags, own.logits > 0, average="samples", zero_division=1)
    )


@pytest.mark.parametrize(("problem", "count"), [("regression", 1), ("multi_label_classification", 2)])
def test_the_saved_config_says_what_was_trained(train, saved, labelled, problem, count):
    start = saved(architectures.build("bert", problem_type=problem, num_labels=count), tiny.make_tokenizer("encoder"))
    config = read(train(TUNE, f"job.model={start}", labelled), "model/config.json")
    assert (config["problem_type"], list(config["label2id"])) == ("single_label_classification", tiny.CLASSES)


def train_pieces(file, **ids):
    texts = iter([text for row in tiny.sample_rows() for text in row.values()])
    with file.open("wb") as model:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=texts, model_writer=model, vocab_size=200, minloglevel=2, **ids
        )
    return sentencepiece.SentencePieceProcessor(str(file))


@pytest.mark.parametrize("kind", ["t5", "deberta-v2", "marian"])
def test_a_tokenizer_that_comes_only_in_sentencepieces_format(train, saved, labelled, kind):
    start, ids = (
        saved(architectures.build(kind, vocab_size=200 if kind == "marian" else 400), False),
        dict(pad_id=0, eos_id=1, unk_id=2, bos_id=-1),
    )
    if kind == "marian":
        pieces = train_pieces(start / "source.spm", **ids)
        (start / "target.spm").write_bytes((start / "source.spm").read_bytes())
        (start / "vocab.json").write_text(json.dumps({pieces.id_to_piece(index): index for index in range(200)}))
    elif kind == "t5":
        pieces = train_pieces(start / "spiece.model", **ids)
    else:
        names = dict(pad_piece="[PAD]", eos_piece="[SEP]", unk_piece="[UNK]", bos_piece="[CLS]")
        pieces = train_pieces(start / "spm.model", **ids | {"bos_id": 3}, **names)
    run = train(TUNE, f"job.model={start}", "eval.examples=2", "refit.mode=auto", *[labelled] * (kind == "deberta-v2"))
    tokenizer, text = transformers.AutoTokenizer.from_pretrained(run / "model"), "o que"
    assert tokenizer.decode(tokenizer(text).input_ids, skip_special_tokens=True) == text
    assert events_of(run, "refit_done") or tokenizer(text, add_special_tokens=False).input_ids == pieces.encode(text)
    assert events_of(run, "judged")


@pytest.mark.parametrize("kind", ["m2m_100", "mbart"])
def test_language_codes_are_asked_for_used_and_saved(train, saved, data, kind):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", ".", *string.ascii_letters]
    if kind == "mbart":
        tokenizer, (source, target) = transformers.MBartTokenizer(vocab=[(p, -1.0) for p in pieces]), ("en_XX", "es_XX")
    else:
        tokenizer = transformers.NllbTokenizer(vocab={piece: i for i, piece in enumerate(pieces)}, merges=[])
        source, target = "eng_Latn", "por_Latn"
    ids = dict(bos_token_id=0, pad_token_id=1, eos_token_id=2, decoder_start_token_id=2, forced_eos_token_id=None)
    start = saved(architectures.build(kind, **ids), tokenizer)
    words = TUNE, f"job.model={start}", *data([{"prompt": prompt, "response": response} for prompt, response in MONTHS])
    with pytest.raises(RequestError, match=r"data\.source_lang=.*data\.target_lang="):
        train(*words)
    with pytest.raises(RequestError, match=f"is no language code.*{target}"):
        train(*words, f"data.source_lang={source}", f"data.target_lang={target.lower()}")
    languages = f"data.source_lang={source}", f"data.target_lang={target}"
    run = train(*words, *languages, "train.max_steps=100", "train.lr=1e-2", "train.dropout=0", "eval.examples=4")
    assert read(run, "metrics.json")["valid_exact_match"] == 1

    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(run / "model")
    assert source in tokenizer.decode(tokenizer("May").input_ids)
    written = model.generate(**tokenizer("May", return_tensors="pt"), max_new_tokens=12)[0]
    assert (target in tokenizer.decode(written[:2]), tokenizer.decode(written, skip_special_tokens=True)) == (
        True,
        "June.",
    )


def test_another_chat_template_is_frozen_trained_with_and_saved(train, tmp_path, data):
    (file := tmp_path / "own.jinja").write_text(tiny.CHAT_TEMPLATE)
    turns = [{"messages": [{"role": "user", "content": a}, {"role": "assistant", "content": b}]} for a, b in MONTHS]
    words = TUNE, "job.model={gpt2}", *data(turns)
    with pytest.raises(RequestError, match=r"no chat template.*data\.chat_template"):
        train(*words)
    run, of_model = (train(*words, f"data.chat_template={source}") for source in (file, "{llama}"))
    assert_same_bits(run, of_model)
    assert transformers.AutoTokenizer.from_pretrained(run / "model").chat_template == tiny.CHAT_TEMPLATE


def test_what_a_template_would_lose_is_refused_before_the_queue_also_far_down(train, data):
    plain = [{"role": "user", "content": "Oi"}, {"role": "assistant", "content": "Olá"}]
    rows = [{"messages": plain}] * 1500 + [{"messages": [plain[0], plain[1] | {"thinking": "Hum."}]}]
    with pytest.raises(RequestError, match=r"leaves out an answer's reasoning.*data\.chat_template"):
        train(TUNE, "job.model={llama}", *data(rows))


@pytest.mark.parametrize(
    ("changes", "words", "message"),
    [
        ({"model_type": "unheard_of"}, (), "does not know this architecture"),
        ({"model_type": "whisper", "is_encoder_decoder": True}, (), "cannot load job.model, a whisper"),
        ({"quantization_config": {"quant_method": "awq"}}, ("train.lora_rank=2",), "stored in awq"),
        ({}, ("train.lora_alpha=4",), "add train.lora_rank"),
        ({}, ("data.target_lang=por_Latn",), "has no language codes"),
        ({}, ("data.long=split",), "is for plain text"),
    ],
)
def test_what_cannot_be_trained_is_refused(train, saved, changes, words, message):
    start = saved(tiny.make_model("llama"))
    (start / "config.json").write_text(json.dumps(read(start, "config.json") | changes))
    with pytest.raises(RequestError, match=message):
        train(TUNE, f"job.model={start}", *words)


BOOKS = [{"text": " ".join(f"No dia {day} da viagem {book} choveu." for day in range(60))} for book in range(3)]


def test_every_token_of_a_book_is_trained_and_shown(train, data, models, retorta):
    words = TUNE, f"job.model={models['gpt2']}", *data(BOOKS), "data.max_length=32"
    run, tokenizer = train(*words), tiny.make_tokenizer()
    expected = [token for book in BOOKS for token in [*tokenizer(book["text"]).input_ids[1:], 1]]
    tokens = events_of(run, "tokens")[0]
    assert (tokens["target_tokens"], tokens["lost_tokens"]) == (len(expected), 0)
    shown = [json.loads(line) for line in retorta("data", *words, "--json", "--tokens").stdout.splitlines()]
    assert [label for row in shown for label in row["labels"] if label != -100] == expected
    assert all(
        label in (-100, token) for row in shown for token, label in zip(row["input_ids"], row["labels"], strict=True)
    )
    assert len(shown) == tokens["examples"]


@pytest.mark.parametrize("teacher", ["gpt2-teacher", "foreign"])
def test_books_are_distilled_and_resumed(train, data, teacher):
    words = "job=distill", f"job.teacher={{{teacher}}}", "job.student={gpt2}", *data(BOOKS), "data.max_length=32"
    words += "refit.mode=always", "refit.every_samples=16", "refit.new_tokens=300"
    run = train(*words, "name=whole")
    train(*words, "name=stopped", stop_at=3)
    assert_same_bits(run, train(*words, "name=stopped"))
    assert all(event["share"] > 0.15 for event in events_of(run, "alignment"))


def test_a_large_loss_is_told_before_the_queue_and_in_the_run(train, data, models, retorta):
    words = TUNE, f"job.model={models['gpt2']}", *data(BOOKS), "data.max_length=32", "data.long=truncate"
    (warning,) = (e for e in events_of(train(*words), "warning") if "lost_share" in e and "train" in e["message"])
    told = retorta("plan", *words).stdout.partition("WARNING:")[2].partition("%")[0].rpartition(" ")[2]
    assert float(told) / 100 == pytest.approx(warning["lost_share"], abs=0.01)
    assert warning["lost_share"] > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
@pytest.mark.parametrize("kind", ["mixtral", "mamba", "gemma3"])
def test_two_ranks_learn_what_one_does(train, saved, kind, parallel):
    words = (
        TUNE,
        f"job.model={saved(architectures.build(kind))}",
        *COMPARABLE,
        "train.micro_batch=1",
        "train.max_steps=2",
    )
    several = train(*words, "ranks=2", f"train.parallel={parallel}", "name=two", ranks=2)
    assert_same_training(train(*words, "name=one"), several, tolerance=1e-4)
