"""Models with the shapes of known ones and no knowledge, and data of a given length, for a machine with no network."""

import json
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

from benchmarks.contenders import ON_STAND_IN

_LLAMA = dict(model_type="llama", rms_norm_eps=1e-5, tie_word_embeddings=True)
_QWEN = dict(model_type="qwen3", vocab_size=151936, num_hidden_layers=28, tie_word_embeddings=True)
_QWEN |= dict(num_attention_heads=16, num_key_value_heads=8, head_dim=128)
SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    "GPT-2": (
        "causal",
        dict(model_type="gpt2", vocab_size=50257, n_embd=768, n_head=12, n_positions=1024, n_layer=12)
        | dict(attn_pdrop=0.1, resid_pdrop=0.1, embd_pdrop=0.1),
    ),
    "SmolLM2-135M": (
        "causal",
        _LLAMA | dict(vocab_size=49152, hidden_size=576, intermediate_size=1536, num_hidden_layers=30)
        | dict(num_attention_heads=9, num_key_value_heads=3),
    ),
    "Qwen3-0.6B": ("causal", _QWEN | dict(hidden_size=1024, intermediate_size=3072)),
    "Qwen3-1.7B": ("causal", _QWEN | dict(hidden_size=2048, intermediate_size=6144)),
    "Llama-3.2-1B": (
        "causal",
        _LLAMA | dict(vocab_size=128256, hidden_size=2048, intermediate_size=8192, num_hidden_layers=16)
        | dict(num_attention_heads=32, num_key_value_heads=8),
    ),
    "TinyLlama-1.1B": (
        "causal",
        _LLAMA | dict(vocab_size=32000, hidden_size=2048, intermediate_size=5632, num_hidden_layers=22)
        | dict(num_attention_heads=32, num_key_value_heads=4, tie_word_embeddings=False),
    ),
    "T5 small": (
        "seq2seq",
        dict(model_type="t5", vocab_size=32128, d_model=512, d_ff=2048, d_kv=64, num_heads=8, num_layers=6)
        | dict(dropout_rate=0.1, decoder_start_token_id=0),
    ),
    "BERT base": (
        "classifier",
        dict(model_type="bert", vocab_size=30522, hidden_size=768, intermediate_size=3072, num_hidden_layers=12)
        | dict(num_attention_heads=12, max_position_embeddings=512, id2label={0: "a", 1: "b"})
        | dict(hidden_dropout_prob=0.1, attention_probs_dropout_prob=0.1),
    ),
}  # fmt: skip
_CLASSES = {
    "causal": transformers.AutoModelForCausalLM,
    "seq2seq": transformers.AutoModelForSeq2SeqLM,
    "classifier": transformers.AutoModelForSequenceClassification,
}


def with_layers(config: dict[str, Any], layers: int | None) -> dict[str, Any]:
    return {key: layers if layers and key.endswith(("_layer", "_layers")) else value for key, value in config.items()}


def save_blank(name: str, root: Path, layers: int | None = None) -> Path:
    """In bf16, once. Its tokenizer reads each number as one token."""
    folder, (family, shape) = root / name.replace(" ", "-"), SHAPES[name]
    if folder.exists():
        return folder
    config = transformers.AutoConfig.for_model(**with_layers(shape, layers), eos_token_id=1, bos_token_id=1)
    config.pad_token_id = 0
    with torch.device("meta" if ON_STAND_IN else "cuda"):
        model = _CLASSES[family].from_config(config, dtype=torch.bfloat16)
    if ON_STAND_IN:
        _save_zeros(model, folder)
    else:
        model.save_pretrained(folder)
        del model
        torch.cuda.empty_cache()
    words = ["<pad>", "<end>", *map(str, range(2, config.vocab_size))]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<pad>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", pad_token="<pad>")
    tokenizer.save_pretrained(folder)
    return folder


def _save_zeros(model: Any, folder: Path) -> None:
    """As a file with a hole, which takes no disk and no time."""
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    header, size = {}, 0
    for name, weight in model.named_parameters():
        header[name] = {
            "dtype": "BF16",
            "shape": list(weight.shape),
            "data_offsets": [size, size := size + weight.nbytes],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + size)


def write_rows(path: Path, family: str, lengths: Iterable[int]) -> Path:
    """Examples of so many tokens, of which the prompt has a third."""
    draw, rows = random.Random(0), []

    def text(count: int) -> str:
        return " ".join(str(draw.randrange(100, 1000)) for _ in range(count))

    for number, length in enumerate(lengths):
        pair = {"prompt": text(length // 3), "response": text(length - length // 3)}
        rows.append({"text": text(length), "label": "ab"[number % 2]} if family == "classifier" else pair)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
