"""Tiny models with random weights, and tokenizers trained on the built-in sample."""

import json
from pathlib import Path

SAMPLE = Path(__file__).resolve().parent.parent / "retorta_ml/data/sample.jsonl"
CHAT_TEMPLATE = (
    "{% for m in messages %}<start>{{ m.role }}\n{{ m.content | trim }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)
CLASSES = ["en", "pt"]
_ENCODER = dict(hidden_size=32, intermediate_size=48, num_attention_heads=4, num_hidden_layers=2)
_DECODER = _ENCODER | dict(num_key_value_heads=2, head_dim=8)
_T5 = dict(d_model=32, d_kv=8, d_ff=48, num_heads=4, num_layers=2, decoder_start_token_id=0)
_BART = dict(d_model=32, encoder_layers=1, decoder_layers=1, encoder_ffn_dim=48, decoder_ffn_dim=48)

# kind: (model type, family, config)
KINDS = {
    "gpt2": ("gpt2", "causal", dict(n_embd=32, n_head=4, n_layer=2)),
    "gpt2-teacher": ("gpt2", "causal", dict(n_embd=48, n_head=4, n_layer=4, vocab_size=448)),
    "llama": ("llama", "causal", _DECODER | dict(attention_dropout=0.1)),
    "llama-teacher": ("llama", "causal", _DECODER | dict(hidden_size=48, num_hidden_layers=3)),
    "foreign": ("llama", "causal", _DECODER | dict(hidden_size=48)),
    "capped": ("gemma2", "causal", _DECODER | dict(final_logit_softcapping=0.5)),
    "scaled": ("granite", "causal", _DECODER | dict(logits_scaling=4.0)),
    "multiplied": ("cohere", "causal", _DECODER | dict(logit_scale=0.25)),
    "windowed": ("mistral", "causal", _DECODER | dict(sliding_window=12)),
    "convolved": ("lfm2", "causal", _DECODER | dict(layer_types=["conv", "full_attention"])),
    "t5": ("t5", "seq2seq", _T5),
    "t5-teacher": ("t5", "seq2seq", _T5 | dict(d_model=48, num_layers=3)),
    "bart": ("bart", "seq2seq", _BART | dict(decoder_start_token_id=1)),
    "bert": ("bert", "encoder", _ENCODER),
    "bert-teacher": ("bert", "classifier", _ENCODER | dict(num_hidden_layers=3, id2label=dict(enumerate(CLASSES)))),
    "roberta": ("roberta", "encoder", _ENCODER | dict(max_position_embeddings=514)),
}


def sample_rows():
    return [json.loads(line) for line in SAMPLE.read_text(encoding="utf-8").splitlines()]


def labelled_rows():
    """The sample alternates between its two languages."""
    return [{"text": row["response"], "label": CLASSES[1 - i % 2]} for i, row in enumerate(sample_rows())]


def make_tokenizer(family="causal", size=400, chat_template=None):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    special = ["<pad>", "<end>", "<start>"]
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=special,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([text for row in sample_rows() for text in row.values()], trainer)
    if family != "causal":
        single = "$A <end>" if family == "seq2seq" else "<start> $A <end>"
        backend.post_processor = processors.TemplateProcessing(single, special_tokens=[("<end>", 1), ("<start>", 2)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", pad_token="<pad>", chat_template=chat_template
    )


def make_foreign_tokenizer():
    """As Llama 2's: pieces that begin with a space, bytes for the letters that it lacks, and a template of its own."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    draft = Tokenizer(models.BPE())
    draft.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    trainer = trainers.BpeTrainer(vocab_size=140, special_tokens=["<pad>", "</s>", "<s>"], show_progress=False)
    draft.train_from_iterator([row["response"] for row in sample_rows()[1::2]], trainer)  # the English half
    learnt = json.loads(draft.to_str())["model"]
    vocabulary = learnt["vocab"] | {f"<0x{byte:02X}>": len(learnt["vocab"]) + byte for byte in range(256)}
    backend = Tokenizer(models.BPE(vocabulary, list(map(tuple, learnt["merges"])), byte_fallback=True))
    backend.pre_tokenizer = draft.pre_tokenizer
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    template = (
        "<s>{% for m in messages %}{{ '[Q]' if m.role == 'user' else '[A]' }}\n{{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}[A]\n{% endif %}"
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="<pad>", chat_template=template
    )


def make_model(kind, **changes):
    import torch
    import transformers

    model_type, family, values = KINDS[kind]
    common = dict(vocab_size=400, pad_token_id=0, eos_token_id=1, bos_token_id=2)
    config = transformers.AutoConfig.for_model(model_type, **common | values | changes)
    classes = {
        "causal": transformers.AutoModelForCausalLM,
        "seq2seq": transformers.AutoModelForSeq2SeqLM,
        "encoder": transformers.AutoModelForMaskedLM,
        "classifier": transformers.AutoModelForSequenceClassification,
    }
    torch.manual_seed(len(kind))
    return classes[family].from_config(config)


class Shelf:
    def __init__(self, folder):
        self.folder = folder

    def __getitem__(self, kind):
        path = self.folder / kind
        if not path.exists():
            make_model(kind).save_pretrained(path)
            template = CHAT_TEMPLATE if kind.startswith("llama") else None
            tokenizer = make_foreign_tokenizer() if kind == "foreign" else make_tokenizer(KINDS[kind][1], 400, template)
            tokenizer.save_pretrained(path)
        return path
