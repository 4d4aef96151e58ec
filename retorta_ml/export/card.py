"""The model card. It may be published, so it names no folder and quotes none of the data."""

import json
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from launcher.api import read_lineup
from retorta_ml.export.origin import Origin
from retorta_ml.models.locate import ModelFiles

_TASKS = {"causal": "text-generation", "seq2seq": "text2text-generation", "classifier": "text-classification"}
_SETTINGS = (
    *("job.loss", "job.temperature", "job.alpha", "job.student_layers"),
    *("job.on_policy", "job.teacher_answers", "job.tune_teacher"),
    *("train.batch_size", "train.lora_rank", "train.quantize", "data.max_length", "data.normalize", "seed"),
)
_LOADING = """\
from transformers import {kind}, AutoTokenizer

folder = "."  # this folder, or its name on the hub
tokenizer, model = AutoTokenizer.from_pretrained(folder), {kind}.from_pretrained(folder)
"""
_CHAT = """\
messages = [{"role": "user", "content": "Your question"}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
"""
_PLAIN = 'inputs = tokenizer("Your question\\n", return_tensors="pt")  # in training, a line break ends a prompt\n'
_TEXT = 'inputs = tokenizer("Your text", return_tensors="pt")\n'
_ANSWER = """\
output = model.generate(**inputs, max_new_tokens=64, do_sample=False)[0]
print(tokenizer.decode(output{new}, skip_special_tokens=True))
"""
_CLASS = "print(model.config.id2label[model(**inputs).logits.argmax().item()])\n"
_GGUF = """\
With llama.cpp, to chat or to serve it:

```sh
llama-cli -m {file} --temp 0
llama-server -m {file} --temp 0
```

With Ollama, save this as `Modelfile` beside it:

```text
{modelfile}
```

```sh
ollama create {name} -f Modelfile
ollama run {name}
```"""


def write_card(folder: Path, name: str, files: ModelFiles, origin: Origin, remark: str) -> None:
    card = _card(name, files, origin, remark, "transformers", f"```python\n{_example(files)}```")
    (folder / "README.md").write_text(card, encoding="utf-8")


def card_beside(file: Path) -> Path:
    return file.with_name(f"{file.name}.md")


def write_gguf_card(file: Path, files: ModelFiles, origin: Origin, quantize: str, stops: Sequence[str]) -> None:
    modelfile = [f"FROM {json.dumps(f'./{file.name}', ensure_ascii=False)}", "PARAMETER temperature 0"]
    modelfile += ["PARAMETER repeat_penalty 1", *(f'PARAMETER stop "{stop}"' for stop in stops)]
    if not files.has_chat_template:
        modelfile.append('TEMPLATE """{{ .Prompt }}\n"""')
    name = re.sub(r"[^a-z0-9]+", "-", file.stem.lower()).strip("-") or "model"
    use = _GGUF.format(file=shlex.quote(f"./{file.name}"), modelfile="\n".join(modelfile), name=name)
    remark = f"This file has its weights in {quantize}. The figures are those of the model before that rounding."
    card_beside(file).write_text(_card(file.stem, files, origin, remark, "gguf", use), encoding="utf-8")


def _card(name: str, files: ModelFiles, origin: Origin, remark: str, library: str, use: str) -> str:
    base, teacher = origin.last("model"), origin.last("teacher")
    header: dict[str, Any] = {"library_name": library, "tags": ["retorta", *["distillation"] * bool(teacher)]}
    if files.family != "classifier" or files.labels:
        header["pipeline_tag"] = _TASKS[files.family]
    if base.get("revision"):  # only the hub's models have one
        header["base_model"] = base["name"]
    parts = [f"---\n{yaml.safe_dump(header, sort_keys=False)}---", f"# {_text(name)}"]
    # A run may leave other models too, such as its tuned teacher, and its verdict is not about those.
    lineup = read_lineup(files.folder.parent) if origin.config and files.folder.name == "model" else None
    parts += [_text(lineup.verdict)] if lineup else []
    parts += [_summary(origin), remark]
    if lineup:
        roles, *rows = lineup.table(origin.events)
        parts += ["## Side by side", _table(list(map(_text, roles)), rows), lineup.caption()]
    if "pipeline_tag" in header:
        parts += ["## Use", use]
    if figures := _figures(origin.metrics):
        parts += ["## Held-out figures", _table(["Figure", "Before training", "After"], figures)]
    if origin.config:
        parts += ["## How it was made", _table(["What", "Value"], _recipe(origin))]
    parts.append("The licences of its base model, its data and any teacher apply to it: add them before you publish.")
    return "\n\n".join(parts) + "\n"


def _summary(origin: Origin) -> str:
    if not (base := origin.last("model")):
        return "Exported with Retorta."
    teacher = origin.last("teacher")
    done = f"distilled from {_text(_short(teacher['name']))}" if teacher else "fine-tuned"
    done = done if origin.last("train") else "with its vocabulary refitted"
    return f"{_text(_short(base['name']))}, {done} on {_text(_training_data(origin))}, with Retorta."


def _training_data(origin: Origin) -> str:
    if not (origin.setting("data.unlabeled") and origin.last("teacher")):
        return _source(origin, "data.train")
    answers = f"the teacher's answers to {_source(origin, 'data.unlabeled')}"
    return f"{_source(origin, 'data.train')} and {answers}" if origin.setting("data.train") else answers


def _example(files: ModelFiles) -> str:
    if files.family == "classifier":
        return _LOADING.format(kind="AutoModelForSequenceClassification") + _TEXT + _CLASS
    if files.family == "seq2seq":
        return _LOADING.format(kind="AutoModelForSeq2SeqLM") + _TEXT + _ANSWER.format(new="")
    asking = _CHAT if files.has_chat_template else _PLAIN
    return (
        _LOADING.format(kind="AutoModelForCausalLM") + asking + _ANSWER.format(new='[inputs["input_ids"].shape[1] :]')
    )


def _figures(metrics: dict[str, Any]) -> list[list[Any]]:
    names = (name for name in metrics if name.startswith(("valid_", "test_")) and not name.endswith("_before"))
    return [[name, metrics.get(f"{name}_before", ""), metrics[name]] for name in names]


def _recipe(origin: Origin) -> list[list[Any]]:
    rows: list[list[Any]] = []
    for label, kind in (("base", "model"), ("teacher", "teacher")):
        if event := origin.last(kind):
            rows.append([label, _short(event["name"]) + (f"@{event['revision']}" if event.get("revision") else "")])
    for key, digest in origin.last("data").get("hashes", {}).items():
        source = _training_data(origin) if key == "data.train" and not origin.setting(key) else _source(origin, key)
        rows.append([key, f"{source} (hash {digest[:16]})"])
    if growth := origin.last("refit_done"):
        rows.append(["vocabulary", f"grown to {growth['vocabulary_after']:,} tokens"])
    if training := origin.last("train"):
        rows += [[key, training.get(key)] for key in ("total_steps", "optimizer", "lr")]
        rows += [["precision", origin.precision], *([key, _as_used(origin, key)] for key in _SETTINGS)]
    packages = origin.last("environment").get("packages", {})
    rows.append(["versions", ", ".join(f"{name} {version}" for name, version in packages.items())])
    return [row for row in rows if row[1] not in (None, "", [])]


def _as_used(origin: Origin, key: str) -> Any:
    """A job tells in its `recipe` event what it made of `auto`."""
    asked = origin.setting(key)
    is_open = key.startswith("job.") and asked in (None, "auto")
    return origin.last("recipe").get(key.removeprefix("job."), asked) if is_open else asked


def _source(origin: Origin, key: str) -> str:
    return _short(origin.setting(key) or "Retorta's sample of model-written questions")


def _short(name: str) -> str:
    """Of a path only its last part, or the name of its run."""
    return Path(name.removesuffix("/model")).name if name.startswith("/") else name


def _table(header: list[str], rows: Sequence[Sequence[Any]]) -> str:
    cells = [[_text(f"{cell:.5g}" if isinstance(cell, float) else str(cell)) for cell in row] for row in rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *cells))


def _text(text: str) -> str:
    """As Markdown that shows it literally. An underscore inside a word marks nothing."""
    return re.sub(r"[\\`*\[\]<>|&#~$]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))
